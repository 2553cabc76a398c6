"""Field-weighted BM25. A tool is tokenised once, however often the catalog around it changes."""

from collections.abc import Mapping, Sequence
from weakref import WeakKeyDictionary

import bm25s
import numpy as np
from numpy.typing import NDArray

from warmloop.tools.search import fields
from warmloop.tools.search.terms import terms
from warmloop.tools.tool import Tool

Scores = NDArray[np.float32]

_documents: WeakKeyDictionary[Tool, tuple[str, ...]] = WeakKeyDictionary()


def _document(tool: Tool) -> tuple[str, ...]:
    if tool not in _documents:
        _documents[tool] = (
            terms(tool.name) * 8
            + terms(tool.server or "") * 4
            + terms(fields.description(tool)) * 2
            + terms(fields.arguments(tool))
        )
    return _documents[tool]


class Keywords:
    """An index of the words of a fixed list of tools."""

    def __init__(self, tools: Sequence[Tool], about: Mapping[str, str]) -> None:
        extra = {server: tuple(set(terms(text[: fields.MAX_CHARS]))) for server, text in about.items()}
        self._bm25 = bm25s.BM25(k1=4, b=0.4)
        corpus = [["", *_document(tool), *extra.get(tool.server or "", ())] for tool in tools]
        self._bm25.index(corpus, show_progress=False)

    def scores(self, query: str) -> Scores:
        """Score every tool."""
        scores: Scores = self._bm25.get_scores_from_ids(self._bm25.get_tokens_ids(set(terms(query))))
        return scores
