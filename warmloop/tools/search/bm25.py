"""BM25 over weighted fields, with Lucene's formula.

Every change in a server builds it again, so it is built in a few array operations. bm25s loops over the documents.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]


class BM25:
    """Each document is a list of terms for each field, and a term counts as often as its field's weight."""

    def __init__(
        self, documents: Sequence[Sequence[Sequence[str]]], weights: Sequence[int], k1: float, b: float
    ) -> None:
        size = self._size = len(documents)
        sizes = np.fromiter(map(len, _fields(documents)), np.intp).reshape(size, -1)
        ids: defaultdict[str, int] = defaultdict(count().__next__)
        # Each occurrence is one number, which sorts by term and then by document.
        pairs = np.fromiter(map(ids.__getitem__, chain.from_iterable(_fields(documents))), np.int64, sizes.sum())
        pairs *= size
        pairs += np.repeat(np.arange(size, dtype=np.int32), sizes.sum(axis=1))
        order = pairs.argsort()
        pairs = pairs[order]
        firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
        weighed = np.repeat(np.tile(np.array(weights, np.float32), size), sizes.ravel())
        frequencies = np.add.reduceat(weighed[order], firsts)
        pairs = pairs[firsts]

        self.ids = dict(ids)
        self.document_counts = np.bincount(pairs // size, minlength=len(ids))
        self._starts = np.concatenate(([0], self.document_counts.cumsum()))
        self._rows = (pairs % size).astype(np.int32)
        rarity = np.log1p((size - self.document_counts + 0.5) / (self.document_counts + 0.5)).astype(np.float32)
        lengths = sizes @ weights + 1  # so that their mean is never zero
        damping = (k1 * (1 - b + b * lengths / lengths.mean())).astype(np.float32)
        self._scores = np.repeat(rarity, self.document_counts) * frequencies / (frequencies + damping[self._rows])

    def scores(self, weights: Mapping[str, float]) -> Scores:
        """Score every document, for terms with these weights."""
        scores = np.zeros(self._size, np.float32)
        for term, weight in weights.items():
            if (number := self.ids.get(term)) is not None:
                span = slice(self._starts[number], self._starts[number + 1])
                np.add.at(scores, self._rows[span], weight * self._scores[span])
        return scores


def _fields(documents: Sequence[Sequence[Sequence[str]]]) -> Iterator[Sequence[str]]:
    """Unlike `chain`, a generator lets other threads run while numpy reads it."""
    return (field for document in documents for field in document)
