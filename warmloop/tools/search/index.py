"""An index is of a fixed list of tools, so any number of threads and catalogs can search it at once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from warmloop.conversation.errors import ConfigError
from warmloop.tools.search.embeddings import Embeddings
from warmloop.tools.search.hits import Hit, Ranking
from warmloop.tools.search.keywords import Keywords, Scores
from warmloop.tools.search.lexicon import Lexicon
from warmloop.tools.search.names import Names, is_only_names, without_names
from warmloop.tools.search.pattern import pattern_scores
from warmloop.tools.search.plugins import Ranker
from warmloop.tools.search.query import parse
from warmloop.tools.search.semantic import SemanticScorer
from warmloop.tools.tool import Tool

MAX_QUERY_CHARS = 4000
NEAR_ZERO = 0.05  # of the best score
FEEDBACK_HITS = 5
RELATED_BONUS = 0.15  # of the best score: once for a tool that reads like the hits, and once for one beside them
CONVINCING_CHANCE = 0.3
SMALL_SERVER = 40  # in a larger one, to be beside a hit says little

RowTest = Callable[[int], bool]


class Index:
    """Ranks a non-empty list of tools. `about` holds what is said of each server."""

    def __init__(
        self,
        tools: Sequence[Tool],
        about: Mapping[str, str],
        lexicon: Lexicon,
        embeddings: Embeddings | None,
        ranker: Ranker | None,
    ) -> None:
        self._tools = tools
        self._ranker = ranker
        self._numbers = {name: i for i, name in enumerate(dict.fromkeys(tool.server for tool in tools))}
        self._servers = np.array([self._numbers[tool.server] for tool in tools], np.intp)
        self._keywords = Keywords(tools, lexicon, self._servers, [about.get(name or "", "") for name in self._numbers])
        is_named = np.array([name is not None for name in self._numbers])
        self._in_small_server = (is_named & (np.bincount(self._servers) <= SMALL_SERVER)).take(self._servers)
        self._names = Names(tools)
        self._semantic = SemanticScorer(tools, self._servers, embeddings) if embeddings else None

    def rank(
        self,
        query: str,
        limit: int,
        more: int,
        server: str | None,
        regex: bool,
        where: Callable[[Tool], bool] | None,
        learned: Mapping[str, float],
    ) -> Ranking:
        """Return the tools that `query` names, the best of the rest up to `limit`, and `more` runners-up."""
        query = query[:MAX_QUERY_CHARS]
        named = self._names.mentioned(query)
        scores, convincing = self._match(query, without_names(query, named), regex, server)
        if learned and not regex:
            scores, convincing = self._with_learned(scores, convincing, learned)
        if server is not None:
            scores = np.where(self._servers == self._numbers.get(server, -1), scores, np.float32(0))

        def wanted(row: int) -> bool:
            tool = self._tools[row]
            if server not in (None, tool.server) or (regex and not scores[row]):
                return False
            return where is None or where(tool)

        hits: dict[int, Hit] = {}
        for rows in named.values():
            for row in islice(filter(wanted, sorted(rows, key=lambda row: -scores[row])), limit):
                hits[row] = Hit(self._tools[row], float(scores[row]), exact=True)
        floor = 0.0
        for row in _best_first(scores):
            if len(hits) >= limit or scores[row] < floor:
                break
            if row in hits or wanted(row):
                floor = floor or NEAR_ZERO * scores[row]
                hits.setdefault(row, Hit(self._tools[row], float(scores[row]), weak=not convincing(row)))
        if not regex and is_only_names(query, named):
            return Ranking([hit for hit in hits.values() if hit.exact or not more], [])
        if more and hits and not (regex or self._ranker):
            scores = self._with_related(scores, list(hits)[:FEEDBACK_HITS])
        rest = (self._tools[row] for row in _best_first(scores) if row not in hits and wanted(row))
        return Ranking(list(hits.values()), list(islice(rest, more + max(limit - len(hits), 0) if more else 0)))

    def keyword_matches(self, text: str) -> dict[str, float]:
        scores = self._keywords.scores(parse(text, self._keywords.completions))
        rows = list(islice(_best_first(scores), FEEDBACK_HITS))
        return {self._tools[row].id: float(scores[row] / scores[rows[0]]) for row in rows}

    def _with_learned(
        self, scores: Scores, convincing: RowTest, learned: Mapping[str, float]
    ) -> tuple[Scores, RowTest]:
        """Raise each tool that such queries have led to, by its chance times the best score."""
        chances = np.zeros_like(scores)
        for tool_id, chance in learned.items():
            if chance >= NEAR_ZERO:
                chances[[row for row in self._names.named(tool_id) if self._tools[row].id == tool_id]] = chance
        raised = np.maximum(scores, 0) + chances * (scores.max() if scores.max() > 0 else 1)
        return raised, lambda row: chances[row] >= CONVINCING_CHANCE or (scores[row] > 0 and convincing(row))

    def _with_related(self, scores: Scores, best_rows: Sequence[int]) -> Scores:
        """Add the tools that go with the best hits. A task often needs one that shares no word with the query."""
        scores = scores / (scores.max() or np.float32(1))
        likeness = self._keywords.likeness({row: float(scores[row]) for row in best_rows})
        beside = self._keywords.best_of_server(scores) ** 2 * self._in_small_server
        scores += RELATED_BONUS * (likeness + beside)
        return scores

    def _match(self, query: str, need: str, regex: bool, server: str | None) -> tuple[Scores, RowTest]:
        """Score every tool, and give a test of whether one serves `need`, the query less its names."""
        if not query.strip():  # a server's tools can be listed, but not the whole catalog
            return np.full(len(self._tools), server is not None, np.float32), lambda row: True
        if regex:
            return np.array(pattern_scores(query, self._tools), np.float32), lambda row: True
        if self._ranker:
            scores = np.asarray(self._ranker(query, self._tools), np.float32)
            if scores.shape != (len(self._tools),):
                raise ConfigError(f"The ranker must return one score for each of the {len(self._tools)} tools.")
            return scores, lambda row: True

        parsed = parse(query, self._keywords.completions)
        scores = self._keywords.scores(parsed)
        close = np.zeros(len(scores), np.bool_)
        if self._semantic:
            scores, close = self._semantic.blend(query, scores)
        if need != query:
            parsed = parse(need, self._keywords.completions)
        return (
            scores,
            lambda row: bool(parsed.topics) and (close[row] or self._keywords.convincing(parsed, row)),
        )


def _best_first(scores: Scores) -> Iterator[int]:
    """Yield the rows that score above zero, ties in catalog order, sorting only as far as is read."""
    rows = np.flatnonzero(scores > 0)
    batch = 32
    while rows.size:
        left = scores[rows]
        nth = -min(batch, left.size)
        leading = left >= np.partition(left, nth)[nth]
        yield from rows[leading][np.argsort(-left[leading], kind="stable")].tolist()
        rows = rows[~leading]
        batch *= 8
