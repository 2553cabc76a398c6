"""BM25 over texts that only grow in number. bm25s can't add to an index, so there is one for each few hundred texts."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from warmloop.tools.search.keywords import BM25
from warmloop.tools.search.lexicon import numbering
from warmloop.tools.search.terms import terms

_SEGMENT = 256
_CANDIDATES, _RERANKED = 500, 150
_WINDOW = 8  # terms, or about a sentence


class Passages:
    def __init__(self) -> None:
        self.texts: list[str] = []
        self._segments: list[BM25] = []

    def extend(self, texts: Iterable[str]) -> None:
        """Only the last segment is built again, so the cost is that of the new texts."""
        before = len(self.texts)
        self.texts += texts
        if len(self.texts) > before:
            starts = range(before - before % _SEGMENT, len(self.texts), _SEGMENT)
            self._segments[before // _SEGMENT :] = [_index(self.texts[at : at + _SEGMENT]) for at in starts]

    def search(self, query: str) -> list[int]:
        """The numbers of the texts that match, best first. Those that hold the query as it is written lead."""
        if not self.texts:
            return []
        wanted = set(terms(query))
        counts = [{term: _count(segment, term) for term in wanted} for segment in self._segments]
        rarity = {term: _idf(sum(each[term] for each in counts), len(self.texts)) for term in wanted}
        # Each segment knows how rare a term is only within itself.
        scores = np.concatenate(
            [
                segment.scores({term: rarity[term] / _idf(count, segment.size) for term, count in own.items()})
                for segment, own in zip(self._segments, counts, strict=True)
            ]
        )
        ranked: list[int] = np.argsort(scores, kind="stable")[::-1].tolist()  # the latest wins a tie
        best = ranked[:_CANDIDATES]
        for number in best[:_RERANKED]:
            scores[number] += _closeness(terms(self.texts[number]), rarity)
        best.sort(key=lambda number: -scores[number])
        exact = self._holding(query.strip().strip('"').casefold(), [*best, *ranked[_CANDIDATES:]])
        return list(dict.fromkeys([*exact, *(number for number in best if scores[number] > 0)]))

    def _holding(self, literal: str, numbers: list[int]) -> list[int]:
        """Those of these texts that hold a literal, and first those in which it is no part of a longer word."""
        escaped = re.escape(literal)
        whole = re.compile(rf"{escaped}(?<!\w{escaped})(?!\w)")  # the literal leads, so that the scan is quick
        found = [number for number in numbers if literal and literal in self.texts[number].casefold()]
        return sorted(found, key=lambda number: not whole.search(self.texts[number].casefold()))


def _index(texts: list[str]) -> BM25:
    numbers = numbering()
    documents = [[0, *map(numbers.__getitem__, terms(text))] for text in texts]
    # The texts are about as long as each other, and a word that one repeats says little more.
    return BM25(documents, dict(numbers), k1=0.5, b=0.3)


def _closeness(text: Sequence[str], rarity: Mapping[str, float]) -> float:
    """The most of a query that any few terms in a row hold. In a log, its words also meet by chance, lines apart."""
    windows = ({*text[at : at + _WINDOW]} for at, term in enumerate(text) if term in rarity)
    return max((math.fsum(rarity.get(term, 0) for term in window) for window in windows), default=0)


def _count(segment: BM25, term: str) -> int:
    return int(segment.document_counts[segment.numbers[term]]) if term in segment.numbers else 0


def _idf(count: int, size: int) -> float:
    return math.log(1 + (size - count + 0.5) / (count + 0.5))
