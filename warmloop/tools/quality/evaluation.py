"""How well search serves labelled queries. A label that names no tool is an error, never a silent miss."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from warmloop.conversation.blocks import notice
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.errors import ConfigError
from warmloop.policies.permissions import Permissions
from warmloop.tools import lookup
from warmloop.tools.catalog import Catalog
from warmloop.tools.quality.jsonl import read_lines
from warmloop.tools.tool import Tool


@dataclass(frozen=True)
class Labelled:
    query: str
    gold: tuple[Tool, ...]
    """The tools that it should find."""

    def recall(self, found: Iterable[Tool]) -> float:
        return len(set(found).intersection(self.gold)) / len(self.gold)


@dataclass(frozen=True)
class Trial:
    labelled: Labelled
    found: tuple[Tool, ...]
    shown: tuple[Tool, ...]
    """Those whose schemas a model would get."""
    named: tuple[Tool, ...]
    """Those that it would get by name alone."""

    @property
    def tokens(self) -> int:
        """Of the schemas and the list of names, which travels as one more definition."""
        names = estimate_tokens(notice("note_00000000", lookup.not_loaded(self.named))) if self.named else 0
        return sum(tool.wire.tokens for tool in self.shown) + names

    @property
    def missed(self) -> list[Tool]:
        return [tool for tool in self.labelled.gold if tool not in self.found]


@dataclass(frozen=True)
class Scores:
    """Means over the queries. All but the last two are percentages."""

    recall: float
    top_1: float
    recall_shown: float
    recall_named: float
    """Of the schemas and the names together."""
    schemas_shown: float
    tokens: float


def read_queries(path: Path, tools: Iterable[Tool]) -> list[Labelled]:
    """Read `{"query": ..., "gold": [...]}` from each line. A label is an id, `server/name` or a unique bare name."""
    exact: dict[str, Tool] = {}
    bare: dict[str, list[Tool]] = {}
    for tool in tools:
        exact |= dict.fromkeys((tool.id, tool.wire_name, f"{tool.server}/{tool.name}"), tool)
        bare.setdefault(tool.name, []).append(tool)

    def named(label: str) -> Tool:
        match [exact[label]] if label in exact else bare.get(label, []):
            case [tool]:
                return tool
            case [tool, *_]:
                raise ConfigError(f"several tools are named {label!r}; add the server, as in '{tool.server}/{label}'")
        raise ConfigError(f"no tool is named {label!r}")

    def labelled(row: Json) -> Labelled:
        query, gold = row.get("query"), row.get("gold")
        labels: list[Any] = gold if isinstance(gold, list) else [gold]
        if not isinstance(query, str) or not query.strip():
            raise ConfigError('"query" must be text that is not blank')
        if not labels or not all(isinstance(label, str) for label in labels):
            raise ConfigError('"gold" must be the name of a tool, or a list of names')
        return Labelled(
            query, tuple(dict.fromkeys(named(label if label in exact else label.strip()) for label in labels))
        )

    if queries := list(read_lines(path, labelled)):
        return queries
    raise ConfigError(f"{path} holds no queries")


def try_query(
    catalog: Catalog, labelled: Labelled, limit: int = 5, where: Callable[[Tool], bool] = lambda tool: not tool.flaw
) -> Trial:
    """Rank a query, and answer it as a model's search would be answered."""
    found = catalog.search(labelled.query, limit, where=where)[:limit]
    scores, runners_up, _ = lookup.find(catalog, Permissions(), {"query": labelled.query}, where)
    shown, named = lookup.split_by_size(scores, runners_up)
    return Trial(labelled, tuple(found), tuple(shown), tuple(named))


def score(trials: Sequence[Trial]) -> Scores:
    return Scores(
        recall=100 * fmean(each.labelled.recall(each.found) for each in trials),
        top_1=100 * fmean(each.labelled.recall(each.found[:1]) > 0 for each in trials),
        recall_shown=100 * fmean(each.labelled.recall(each.shown) for each in trials),
        recall_named=100 * fmean(each.labelled.recall(each.shown + each.named) for each in trials),
        schemas_shown=fmean(len(each.shown) for each in trials),
        tokens=fmean(each.tokens for each in trials),
    )
