"""An index never changes once built, so any number of threads and catalogs can search it at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from warmloop.conversation.errors import ConfigError
from warmloop.tools.search.hits import Hit
from warmloop.tools.search.keywords import Keywords, Scores
from warmloop.tools.search.names import Names
from warmloop.tools.search.pattern import pattern_scores
from warmloop.tools.search.plugins import Ranker
from warmloop.tools.tool import Tool

MAX_QUERY_CHARS = 4000
NEAR_ZERO = 0.05


class Index:
    """Ranks a fixed, non-empty list of tools. `about` holds what is said of each server."""

    def __init__(self, tools: Sequence[Tool], about: Mapping[str, str], ranker: Ranker | None) -> None:
        self._tools = tools
        self._ranker = ranker
        self._names = Names(tools)
        self._keywords = Keywords(tools, about)
        self._servers = np.array([tool.server for tool in tools], dtype=object)

    def rank(
        self, query: str, limit: int, server: str | None, regex: bool, where: Callable[[Tool], bool] | None
    ) -> list[Hit]:
        """Return the tools that `query` names, then the best of the rest up to `limit`."""
        query = query[:MAX_QUERY_CHARS]
        scores = self._scores(query, regex)
        if server is not None:
            scores = np.where(self._servers == server, scores, np.float32(0))

        def wanted(row: int) -> bool:
            tool = self._tools[row]
            return server in (None, tool.server) and (where is None or where(tool))

        hits: dict[int, Hit] = {}
        for rows in self._names.mentioned(query):
            for row in islice(filter(wanted, sorted(rows, key=lambda row: -scores[row])), limit):
                hits[row] = Hit(self._tools[row], float(scores[row]), exact=True)
        floor = 0.0
        for row in _best_first(scores):
            if len(hits) >= limit or scores[row] < floor:
                break
            if row not in hits and wanted(row):
                hits[row] = Hit(self._tools[row], float(scores[row]))
                floor = floor or NEAR_ZERO * scores[row]
        return list(hits.values())

    def _scores(self, query: str, regex: bool) -> Scores:
        if regex:
            return np.array(pattern_scores(query, self._tools), np.float32)
        if self._ranker is None:
            return self._keywords.scores(query)
        scores = np.asarray(self._ranker(query, self._tools), np.float32)
        if scores.shape != (len(self._tools),):
            raise ConfigError(f"The ranker must return one score for each of the {len(self._tools)} tools.")
        return scores


def _best_first(scores: Scores) -> Iterator[int]:
    """Yield the rows that score above zero, ties in catalog order, sorting only as far as is read."""
    rows = np.flatnonzero(scores > 0)
    batch = 32
    while rows.size:
        left = scores[rows]
        leading = left >= np.partition(left, -min(batch, left.size))[-min(batch, left.size)]
        yield from rows[leading][np.argsort(-left[leading], kind="stable")].tolist()
        rows = rows[~leading]
        batch *= 8
