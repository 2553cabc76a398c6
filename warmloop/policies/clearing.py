"""What can be cleared from a context, and whether that is worth a rewrite."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from warmloop.conversation.blocks import HISTORY_TOOL_NAME, block_tokens
from warmloop.conversation.context import Item, Round
from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Answer, Clearing, Preload, Reply
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.models import Prices

KEPT_ROUNDS = 10
_FEWER_ROUNDS = (KEPT_ROUNDS, 6, 3)
_SMALLEST_CLEARING, _SMALLEST_SHARE_OF_TRIGGER = 4_500, 0.15
_LEFT_AT_THE_TRIGGER, _LEFT_BELOW_THE_TRIGGER = 0.5, 0.25  # of the room between the prefix and the trigger
_SHARE_AT_A_PROMPT, _SHARE_IN_A_TURN = 0.4, 0.7  # a rewrite between prompts interrupts no line of thought
_STUB_TOKENS = 40
_SMALLEST_RESULT = 4 * _STUB_TOKENS


class Plan(NamedTuple):
    clearing: Clearing
    tokens: int
    """About how many it frees."""

    def is_substantial(self, trigger: int) -> bool:
        """Each rewrite costs the model its earlier thinking, so even a free one has to be worth something."""
        return self.tokens >= min(_SMALLEST_CLEARING, trigger * _SMALLEST_SHARE_OF_TRIGGER)


@dataclass(slots=True)
class _Backlog:
    """What could have been cleared since the last rewrite. It reads each item of the context once."""

    seen: int = 0
    rounds: list[int] = field(default_factory=list)
    """The index of each round in the context."""
    tokens: int = 0
    """Of the old results now."""
    reads: int = 0
    """Those tokens, summed over the requests that have carried them."""


def _new_backlog(_: State) -> _Backlog:
    return _Backlog()


def _backlog(state: State) -> _Backlog:
    kept = state.once(_new_backlog, version=len(state.rewrites))
    for index in range(kept.seen, len(state.context)):
        entry = state.context[index].entry
        if isinstance(entry, Reply) and index >= state.stale:
            kept.reads += kept.tokens
        elif isinstance(entry, Round):
            kept.rounds.append(index)
            if len(kept.rounds) > KEPT_ROUNDS:
                kept.tokens += sum(tokens for _, tokens in _large_results(state, kept.rounds[-KEPT_ROUNDS - 1]))
    kept.seen = len(state.context)
    return kept


def plan(state: State, kept_rounds: int = KEPT_ROUNDS, *, is_warm: bool = False) -> Plan:
    """Clear all that may go before the last so many rounds of calls, but for what a warm cache has settled."""
    rounds = _backlog(state).rounds[:-kept_rounds]
    end = rounds[-1] + 1 if rounds else 0
    results = dict(each for index in rounds for each in _large_results(state, index))
    start = min(_settled_items(state), end) if is_warm else 0
    schemas = _unused_schemas(state, state.context[start:end], [*state.context[:start], *state.context[end:]])
    before = state.context[end - 1].position + 1 if end else 0
    return Plan(Clearing(before, tuple(results), tuple(schemas)), sum(results.values()) + sum(schemas.values()))


def instead_of_summary(state: State, size: int, trigger: int, *, is_warm: bool) -> Clearing | None:
    """A clearing that frees enough where a summary is due. Over the trigger, it may keep fewer rounds."""
    prefix, is_forced = render(state).prefix_tokens, size > trigger
    target = prefix + (trigger - prefix) * (_LEFT_AT_THE_TRIGGER if is_forced else _LEFT_BELOW_THE_TRIGGER)
    plans = (plan(state, kept, is_warm=is_warm) for kept in (_FEWER_ROUNDS if is_forced else [KEPT_ROUNDS]))
    return next(
        (each.clearing for each in plans if each.is_substantial(trigger) and size - each.tokens <= target), None
    )


def if_substantial(state: State, trigger: int, *, is_warm: bool) -> Clearing | None:
    return chosen.clearing if (chosen := plan(state, is_warm=is_warm)).is_substantial(trigger) else None


def pays(state: State, size: int, prices: Prices, *, at_prompt: bool) -> bool:
    """Whether reading old results has by now cost nearly as much as writing the other messages again would.

    Nobody knows how long the conversation will last, so as with refreshes, the past stands in for the future.
    """
    old = _backlog(state)
    write = prices.cache_write_1h if state.ttl == "1h" else prices.cache_write_5m
    rewrite = (size - render(state).settled_tokens - old.tokens) * (write - prices.cache_read)
    return old.reads * prices.cache_read > max(rewrite, 0) * (_SHARE_AT_A_PROMPT if at_prompt else _SHARE_IN_A_TURN)


def _settled_items(state: State) -> int:
    rendering = render(state)
    return bisect_right(list(accumulate(rendering.sizes)), rendering.settled_tokens - rendering.prefix_tokens)


def _large_results(state: State, index: int) -> Iterator[tuple[str, int]]:
    """The ids of those of a round's results that a stub may replace, with the tokens that this would free."""
    item = state.context[index]
    assert isinstance(item.entry, Round)
    for answer in item.entry.answers:
        blocks = answer.content if answer.shown is None else answer.shown
        if answer.is_kept or (tokens := sum(map(block_tokens, blocks))) <= _SMALLEST_RESULT:
            continue
        # A citation counts the sources before its own.
        is_cited = any(block["type"] != "text" and (block.get("citations") or {}).get("enabled") for block in blocks)
        if not is_cited and state.archive.has_result(item, answer):
            yield answer.call_id, tokens - _STUB_TOKENS


def _unused_schemas(state: State, old: Sequence[Item], recent: Sequence[Item]) -> dict[str, int]:
    """By tool id, the tokens of each. One that a recent search has named may be about to be used."""
    wanted = {HISTORY_TOOL_NAME, *state.tools.last_used}
    for carrier in _carriers(recent):
        wanted.update((each.tool for each in carrier.found), carrier.recalled if isinstance(carrier, Answer) else ())
    found = (each for carrier in _carriers(old) for each in carrier.found)
    return {each.tool: estimate_tokens(each.definition) for each in found if each.tool not in wanted}


def _carriers(items: Sequence[Item]) -> Iterator[Reply | Answer | Preload]:
    return (each for item in items for each in item.entries if isinstance(each, Reply | Answer | Preload))
