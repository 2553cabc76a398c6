"""Ranking keeps every plausible match. How many of them are worth their tokens is decided here alone."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from warmloop.tools.tool import Tool

# Below this share of the best score, a schema's tokens cost more than the searches that it saves.
SHARE_OF_BEST = 0.6
# Most of what search adds to a bill is schemas that are never called, and the long ones above all.
TOKENS_PER_NEED = 1_200
# A name costs a thirtieth of a schema, and a fifth of the right tools lie between the 5th rank and the 30th.
RUNNERS_UP = 25
NAME_CHARS = 440
NAME_CHARS_IF_CLEAR = 150
CLEAR_LEAD = 2.0  # times the score of the second hit


@dataclass(frozen=True)
class Hit:
    """A tool that a query matched."""

    tool: Tool
    score: float
    """Higher is better. Scores compare only within one query."""
    exact: bool = False
    """The query gave this tool's name."""
    weak: bool = False
    """The tool has too little in common with the query to be offered as an answer."""


class Ranking(NamedTuple):
    hits: list[Hit]
    runners_up: list[Tool]
    """The next candidates, best first, however weak."""


def worth_naming(ranking: Ranking) -> list[Tool]:
    """Return the tools that the model should hear of, best first. They are fewer where the best hit is clear."""
    hits, runners_up = ranking
    best, second, *_ = [*(hit.score for hit in hits), 0.0, 0.0]
    is_clear = bool(hits) and not hits[0].weak and best >= CLEAR_LEAD * second
    room = NAME_CHARS_IF_CLEAR if is_clear else NAME_CHARS
    fitting = bisect_right([*accumulate(len(tool.name) for tool in runners_up)], room)
    return [*(hit.tool for hit in hits), *runners_up[:fitting]]


def _contenders(hits: Sequence[Hit]) -> list[Hit]:
    best = max((hit.score for hit in hits if not hit.weak), default=0.0)
    return [hit for hit in hits if hit.exact or (not hit.weak and hit.score >= SHARE_OF_BEST * best)]


def worth_showing(hits: Sequence[Hit]) -> list[Hit]:
    """Choose the hits whose schemas the model should see: the named ones, the best, and what else fits the budget."""
    shown: list[Hit] = []
    room = TOKENS_PER_NEED
    for hit in _contenders(hits):
        size = 0 if hit.tool.flaw else hit.tool.wire.tokens
        if hit.exact or not shown or size <= room:
            shown.append(hit)
            room -= size
    return shown
