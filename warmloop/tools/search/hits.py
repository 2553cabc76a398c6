"""Ranking keeps every plausible match. How many of them are worth their tokens is decided here alone."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmloop.tools.tool import Tool

# Below this share of the best score, a schema's tokens cost more than the searches that it saves.
SHARE_OF_BEST = 0.6
# Most of what search adds to a bill is schemas that are never called, and the long ones above all.
TOKENS_PER_NEED = 1_200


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


def worth_naming(hits: Sequence[Hit]) -> list[Hit]:
    """Choose, from the top hits of one query, those that the model should hear of."""
    best = max((hit.score for hit in hits if not hit.weak), default=0.0)
    return [hit for hit in hits if hit.exact or (not hit.weak and hit.score >= SHARE_OF_BEST * best)]


def worth_showing(hits: Sequence[Hit]) -> list[Hit]:
    """Choose those whose schemas it should see too: the named ones, the best, and what else fits the budget."""
    shown: list[Hit] = []
    room = TOKENS_PER_NEED
    for hit in worth_naming(hits):
        size = 0 if hit.tool.flaw else hit.tool.wire.tokens
        if hit.exact or not shown or size <= room:
            shown.append(hit)
            room -= size
    return shown
