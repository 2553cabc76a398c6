"""Keyword search serves alone until every vector is ready, and whenever the embedder fails."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warmloop.telemetry.logs import get_logger
from warmloop.tools.search.embeddings import Embeddings
from warmloop.tools.search.keywords import Scores
from warmloop.tools.search.minilm import MiniLM
from warmloop.tools.search.query import without_locations
from warmloop.tools.tool import Tool

log = get_logger(__name__)

WEIGHT = 0.55
WEIGHT_IN_OTHER_SCRIPTS = 0.15  # the built-in model reads little but English
SERVER_WEIGHT = 0.5  # how far a tool's vector moves towards its server's, which says what a terse tool is about
KEYWORD_DAMPING = 5.0  # added to the best keyword score before dividing by it, so that a poor best counts less
UNRELATED = 0.1  # the cosine up to which texts have nothing in common
CONVINCING = 0.3  # and that from which a match isn't weak


class SemanticScorer:
    """The vectors of a fixed list of tools. `servers` numbers each tool's server."""

    def __init__(self, tools: Sequence[Tool], servers: NDArray[np.intp], embeddings: Embeddings) -> None:
        self._tools = tools
        self._servers = servers
        self._embeddings = embeddings
        self._matrix: Scores | None = None

    def blend(self, query: str, keywords: Scores) -> tuple[Scores, NDArray[np.bool_]]:
        """Return `keywords` mixed with closeness in meaning, and which tools are convincingly close."""
        none = np.zeros(len(keywords), np.bool_)
        cosines = self._cosines(query)
        if cosines is None:
            return keywords, none
        understood = not isinstance(self._embeddings.embedder, MiniLM) or _in_latin_script(query)
        weight = WEIGHT if understood else WEIGHT_IN_OTHER_SCRIPTS
        floor = min(cosines.min(), UNRELATED)
        closeness = (cosines - floor) / max(cosines.max() - floor, UNRELATED)
        scores = weight * closeness + (1 - weight) * keywords / (keywords.max() + KEYWORD_DAMPING)
        scores[(keywords == 0) & (cosines <= UNRELATED)] = 0
        return scores, cosines >= CONVINCING if understood else none

    def _cosines(self, query: str) -> Scores | None:
        if self._matrix is None and not all(tool in self._embeddings.vectors for tool in self._tools):
            return None
        try:
            if self._matrix is None:
                self._matrix = self._stack()
            [vector] = self._embeddings.embed([without_locations(query)])
            return self._matrix @ np.frombuffer(vector, np.float32)
        except Exception as error:  # its text may quote the query
            log.warning("The embedder failed with %s, so this search used keywords alone.", type(error).__name__)
            return None

    def _stack(self) -> Scores:
        joined = bytearray().join(self._embeddings.vectors[tool] for tool in self._tools)
        matrix = np.frombuffer(joined, np.float32).reshape(len(self._tools), -1)
        for server in np.unique(self._servers):
            rows = np.flatnonzero(self._servers == server)
            matrix[rows] += SERVER_WEIGHT * matrix[rows].mean(axis=0)
        matrix /= np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        return matrix


def _in_latin_script(text: str) -> bool:
    letters = [character for character in text if character.isalpha()]
    return sum(letter > "\u024f" for letter in letters) <= 0.2 * len(letters)
