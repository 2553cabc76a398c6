"""Field-weighted BM25. A tool is tokenised once, however often the catalog around it changes."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from weakref import WeakKeyDictionary

import bm25s
import numpy as np
from numpy.typing import NDArray

from warmloop.tools.search import fields
from warmloop.tools.search.query import Query
from warmloop.tools.search.terms import terms
from warmloop.tools.tool import Tool

Scores = NDArray[np.float32]

NAME_BONUS = 0.3  # for a tool whose whole name is in the query
SERVER_BONUS = 0.2  # for the tools of the server that has the best match
ABOUT_WEIGHT = 0.5  # of a match in a server's description or instructions
RARE = 0.02  # the share of tools that a term can be in and still single one out


@dataclass(frozen=True, slots=True)
class _Document:
    name: tuple[str, ...]
    server: tuple[str, ...]
    description: tuple[str, ...]
    arguments: tuple[str, ...]

    def weighted(self) -> tuple[str, ...]:
        """BM25 knows no fields, but repeating a field's terms weights it just as BM25F would."""
        return self.name * 8 + self.server * 4 + self.description * 2 + self.arguments


_documents: WeakKeyDictionary[Tool, _Document] = WeakKeyDictionary()


def _document(tool: Tool) -> _Document:
    if (document := _documents.get(tool)) is None:
        document = _documents[tool] = _Document(
            terms(tool.name[: fields.MAX_CHARS]),
            terms(tool.server or ""),
            terms(fields.description(tool)),
            # A schema repeats its words for each field, which makes it no more about them.
            tuple(dict.fromkeys(terms(fields.arguments(tool)))),
        )
    return document


class _BM25:
    """bm25s, with a weight for each term of a query."""

    def __init__(self, documents: Iterable[Sequence[str]], k1: float, b: float) -> None:
        ids: defaultdict[str, int] = defaultdict(count().__next__)
        # The empty term pads each document, since bm25s divides by their mean length.
        corpus = [array("I", [ids[""], *map(ids.__getitem__, document)]) for document in documents]
        self.ids = dict(ids)
        self._size = len(corpus)
        self._index = bm25s.BM25(k1=k1, b=b)
        # Unlike `index`, this writes no debug line into the host's log.
        self._index.scores = self._index.build_index_from_ids([*ids.values()], corpus, show_progress=False)
        self.document_counts: NDArray[np.int64] = np.diff(self._index.scores["indptr"])

    def scores(self, weights: Mapping[str, float]) -> Scores:
        by_weight = defaultdict(list)
        for term, weight in weights.items():
            if term in self.ids:
                by_weight[weight].append(self.ids[term])
        scores = np.zeros(self._size, np.float32)
        for weight, ids in by_weight.items():
            scores += weight * self._index.get_scores_from_ids(ids)
        return scores


class Keywords:
    """The words of a fixed list of tools. `servers` numbers each tool's server, as an index into `about`."""

    def __init__(self, tools: Sequence[Tool], servers: NDArray[np.intp], about: Sequence[str]) -> None:
        self._documents = [_document(tool) for tool in tools]
        self._tools = _BM25(map(_Document.weighted, self._documents), k1=4, b=0.5)
        self._servers = servers
        self._about_terms = [terms(text[: fields.MAX_CHARS]) for text in about]
        self._about = _BM25(self._about_terms, k1=1.5, b=0.75)
        self.vocabulary = sorted(self._tools.ids.keys() | self._about.ids.keys())

        # Each term's share of its tool's name, by rarity, as three parallel arrays.
        names = [tuple(dict.fromkeys(document.name)) for document in self._documents]
        self._name_rows = np.repeat(np.arange(len(tools)), [len(name) for name in names])
        self._name_ids = np.array([self._tools.ids[term] for name in names for term in name], np.intp)
        rarity = np.log((len(tools) + 1) / (self._tools.document_counts[self._name_ids] + 0.5))
        self._name_shares = rarity / np.bincount(self._name_rows, rarity)[self._name_rows]

    def scores(self, query: Query) -> Scores:
        """Score every tool."""
        scores = self._tools.scores(query.weights)
        scores *= 1 + NAME_BONUS * self._name_coverage(query)
        scores += ABOUT_WEIGHT * self._about.scores(query.weights)[self._servers]
        if best := scores.max():
            best_of_server = np.zeros(len(self._about_terms), np.float32)
            np.maximum.at(best_of_server, self._servers, scores)
            scores *= 1 + SERVER_BONUS * best_of_server[self._servers] / best
        return scores

    def convincing(self, query: Query, row: int) -> bool:
        """Say whether a tool shares a word of its name with the query, or a rare word, or two common ones.

        Actions don't count, and related words count half. A threshold on the score would be simpler, but
        would shift with the length of the query and the size of the catalog.
        """
        document = self._documents[row]
        title = {*document.name, *document.server}
        prose = {*document.description, *self._about_terms[self._servers[row]]}
        text = title.union(prose, document.arguments)
        evidence = 0.0
        for term, related in query.topics.items():
            if term in title or (term in prose and self._rare(term)):
                evidence += 1
            elif term in text or not title.isdisjoint(related):
                evidence += 0.5
            elif not text.isdisjoint(related):
                evidence += 0.25
        return evidence >= (1 if len(query.topics) > 1 else 0.5)

    def _rare(self, term: str) -> bool:
        tools = self._tools.document_counts[self._tools.ids[term]] if term in self._tools.ids else 0
        return bool(tools <= max(1, RARE * len(self._documents)))

    def _name_coverage(self, query: Query) -> NDArray[np.float64]:
        weights = np.zeros(len(self._tools.ids))
        for term in query.weights.keys() & self._tools.ids.keys():
            weights[self._tools.ids[term]] = query.weights[term]
        covered = self._name_shares * weights[self._name_ids]
        return np.bincount(self._name_rows, covered, len(self._documents)).astype(np.float64)
