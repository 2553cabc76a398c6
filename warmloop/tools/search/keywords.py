"""Field-weighted BM25 over a fixed list of tools.

It keeps arrays, and no Python container for each tool. Making thousands of those at each change of the catalog
would set off a full garbage collection, which stops every thread.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, compress

import bm25s
import numpy as np
from numpy.typing import NDArray

from warmloop.tools.search import fields
from warmloop.tools.search.lexicon import Document, Lexicon, numbering, pack, unpack
from warmloop.tools.search.query import Query, completions
from warmloop.tools.search.terms import terms
from warmloop.tools.tool import Tool

Scores = NDArray[np.float32]

NAME_BONUS = 0.3  # for a tool whose whole name is in the query
SERVER_BONUS = 0.2  # for the tools of the server that has the best match
ABOUT_WEIGHT = 0.5  # of a match in a server's description or instructions
RARE = 0.02  # the share of tools that a term can be in and still single one out
FEEDBACK_TERMS = 20
PADDING = pack([0])  # starts each document, since bm25s divides by their mean length


@dataclass(frozen=True)
class _Weighted:
    """Documents as bm25s reads them, made one at a time, since together they would double the index's memory."""

    documents: Sequence[Document]

    def __len__(self) -> int:
        return len(self.documents)

    def __iter__(self) -> Iterator[Sequence[int]]:
        # BM25 knows no fields, but repeating a field's terms weights it just as BM25F would.
        for name, server, description, arguments in self.documents:
            yield unpack(PADDING + name * 8 + server * 4 + description * 2 + arguments)


class BM25:
    """bm25s, with a weight for each term of a query."""

    def __init__(
        self, documents: _Weighted | Sequence[Sequence[int]], numbers: Mapping[str, int], k1: float, b: float
    ) -> None:
        self.numbers = numbers
        self.size = len(documents)
        self._index = bm25s.BM25(k1=k1, b=b, int_dtype=np.min_scalar_type(max(self.size, len(numbers))))
        # Unlike `index`, this writes no debug line into the host's log.
        self._index.scores = self._index.build_index_from_ids([*numbers.values()], documents, show_progress=False)
        self.document_counts: NDArray[np.int64] = np.diff(self._index.scores["indptr"])

    def scores(self, weights: Mapping[str, float]) -> Scores:
        by_weight = defaultdict(list)
        for term, weight in weights.items():
            if term in self.numbers:
                by_weight[weight].append(self.numbers[term])
        scores = np.zeros(self.size, np.float32)
        for weight, numbers in by_weight.items():
            scores += weight * self._index.get_scores_from_ids(numbers)
        return scores


class _NameShares:
    """Each term's share of the names that it is in. The rarer the term, the larger its share."""

    def __init__(self, documents: Sequence[Document], index: BM25) -> None:
        self._numbers = index.numbers
        self._size = len(documents)
        rows = np.repeat(np.arange(self._size), [len(unpack(document.name)) for document in documents])
        numbers = np.array(unpack(b"".join(document.name for document in documents)), np.int64)
        _, firsts = np.unique(numbers * self._size + rows, return_index=True)  # in order of term, once for each tool
        numbers, self._rows = numbers[firsts], rows[firsts]
        self._counts = np.bincount(numbers, minlength=len(self._numbers))
        self._ends = self._counts.cumsum()
        rarity = np.log((self._size + 1) / (index.document_counts[numbers] + 0.5))
        self._shares = (rarity / np.bincount(self._rows, rarity)[self._rows]).astype(np.float32)

    def covered(self, weights: Mapping[str, float]) -> Scores:
        """Return the share of each tool's name that these terms of the index make up."""
        numbers = np.array([self._numbers[term] for term in weights], np.intp)
        counts = self._counts[numbers]
        # The places of all the terms' entries, since a call to numpy for each term would cost more than its work.
        places = np.arange(counts.sum()) + (self._ends[numbers] - counts.cumsum()).repeat(counts)
        shares = np.array([*weights.values()], np.float32).repeat(counts) * self._shares[places]
        np.add.at(covered := np.zeros(self._size, np.float32), self._rows[places], shares)
        return covered


class Keywords:
    """The words of a fixed list of tools. `servers` numbers each tool's server, as an index into `about`."""

    def __init__(
        self, tools: Sequence[Tool], lexicon: Lexicon, servers: NDArray[np.intp], about: Sequence[str]
    ) -> None:
        self._documents, numbers = lexicon.read(tools)
        self._terms = list(numbers)
        self._tools = BM25(_Weighted(self._documents), numbers, k1=4, b=0.5)
        self._names = _NameShares(self._documents, self._tools)

        self._servers = servers
        self._about_terms = [terms(text[: fields.MAX_CHARS]) for text in about]
        about_numbers = numbering()
        about_documents = [[about_numbers[term] for term in ("", *each)] for each in self._about_terms]
        self._about = BM25(about_documents, about_numbers, k1=1.5, b=0.75)
        self.completions = completions(chain(compress(self._terms, self._tools.document_counts), about_numbers))

    def scores(self, query: Query) -> Scores:
        """Score every tool."""
        known = {term: weight for term, weight in query.weights.items() if term in self._tools.numbers}
        scores = self._tools.scores(known)
        scores *= 1 + NAME_BONUS * self._names.covered(known)
        if not self._about.numbers.keys().isdisjoint(query.weights):
            scores += (ABOUT_WEIGHT * self._about.scores(query.weights)).take(self._servers)
        if best := scores.max():
            scores *= 1 + SERVER_BONUS * self.best_of_server(scores) / best
        return scores

    def best_of_server(self, scores: Scores) -> Scores:
        """Return, for each tool, the best score among its server's tools."""
        best = np.zeros(len(self._about_terms), np.float32)
        np.maximum.at(best, self._servers, scores)
        return best.take(self._servers)

    def likeness(self, examples: Mapping[int, float]) -> Scores:
        """Score every tool from 0 to 1 by the telling words of these weighted rows: pseudo-relevance feedback."""
        texts = [list(set(unpack(self._documents[row].name + self._documents[row].description))) for row in examples]
        numbers, places = np.unique(np.fromiter(chain(*texts), np.intp), return_inverse=True)
        weights = np.bincount(places, np.repeat([*examples.values()], [*map(len, texts)]))
        rarity = np.log((len(self._documents) + 1) / (self._tools.document_counts[numbers] + 0.5))
        telling = numbers[np.argsort(-weights * rarity, kind="stable")[:FEEDBACK_TERMS]]
        scores = self._tools.scores({self._terms[number]: 1.0 for number in telling.tolist()})
        return scores / (scores.max() or np.float32(1))

    def convincing(self, query: Query, row: int) -> bool:
        """Say whether a tool shares a word of its name with the query, or a rare word, or two common ones.

        Actions don't count, and related words count half. A threshold on the score would be simpler, but
        would shift with the length of the query and the size of the catalog.
        """
        name, server, description, arguments = map(self._spelled, self._documents[row])
        title = {*name, *server}
        if not title.isdisjoint(query.topics):
            return True
        prose = {*description, *self._about_terms[self._servers[row]]}
        text = title.union(prose, arguments)
        evidence = 0.0
        for term, related in query.topics.items():
            if term in prose and self._rare(term):
                evidence += 1
            elif term in text or not title.isdisjoint(related):
                evidence += 0.5
            elif not text.isdisjoint(related):
                evidence += 0.25
        return evidence >= (1 if len(query.topics) > 1 else 0.5)

    def _spelled(self, packed: bytes) -> Iterator[str]:
        return map(self._terms.__getitem__, unpack(packed))

    def _rare(self, term: str) -> bool:
        tools = self._tools.document_counts[self._tools.numbers[term]] if term in self._tools.numbers else 0
        return bool(tools <= max(1, RARE * len(self._documents)))
