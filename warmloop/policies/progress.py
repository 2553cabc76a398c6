"""Noticing a run that gets nowhere, and how much room its next reply gets."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise, takewhile
from operator import attrgetter, itemgetter

from warmloop.conversation.context import Round
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Answer, Entry, Options, Prompt, Reply
from warmloop.conversation.parts import is_cut
from warmloop.conversation.state import State
from warmloop.policies.models import Model

USUAL_MAX_TOKENS = 16_000
"""What any endpoint is taken to allow."""
EMPTY_REPLIES_TO_STOP = 3

_THINKING_MAX_TOKENS = 64_000  # thinking counts against it, and newer models always think
_ROUNDS_COMPARED = 20
_REPEATS_TO_NOTE = 3
_FAILURES_TO_STOP = 5
_signature = itemgetter("name", "input")
_UNFINISHED = ("pause_turn", "compaction", "model_context_window_exceeded", "max_tokens")


def default_max_tokens(model: Model) -> int:
    return min(model.max_output, _THINKING_MAX_TOKENS) if model.max_output else USUAL_MAX_TOKENS


def room_for_reply(max_tokens: int, cut_off_calls: int, model: Model) -> int:
    """Each call that was cut off quadruples the room, up to the model's cap."""
    return max(min(max_tokens << 2 * min(cut_off_calls, 10), model.max_output or _THINKING_MAX_TOKENS), max_tokens)


def within_window(max_tokens: int, context_tokens: int, window: int, thinking: Json | None) -> int:
    """Some endpoints reject a request whose input and `max_tokens` together pass the window."""
    least = max(USUAL_MAX_TOKENS, (thinking or {}).get("budget_tokens", 0) + 1_024)
    return min(max_tokens, max(window - round(context_tokens * 1.1), least))


def with_repetition_noted(state: State, answer: Answer) -> Answer:
    """Tell the model when it keeps getting one result for one call. It may be polling, so nothing is stopped."""
    call = _signature(state.calls[answer.call_id].block)
    earlier = (old for calls in islice(_rounds(state), _ROUNDS_COMPARED) for made, old in calls if made == call)
    times = 1 + sum(1 for _ in takewhile(lambda old: old.content == answer.content, earlier))
    if times < _REPEATS_TO_NOTE:
        return answer
    remark = (
        f"You have made this same call {times} times, with the same result. "
        "Unless you are waiting for that to change, try something else."
    )
    return replace(answer, remark=f"{answer.remark}\n{remark}".strip())


def keeps_failing(state: State) -> bool:
    """Whether the latest rounds were the same calls, which all failed alike or had results that were rejected."""
    rounds: list[list[tuple[tuple[str, Json], Answer]]] = []
    for latest in islice(_rounds(state), _FAILURES_TO_STOP):
        if rounds and [call for call, _ in latest] != [call for call, _ in rounds[0]]:
            return False
        rounds.append(latest)
    if len(rounds) < _FAILURES_TO_STOP:
        return False
    if all(any(is_cut(answer) for _, answer in each) for each in rounds[1:]):  # the latest hasn't been sent yet
        return True
    failures = [[answer.is_error and answer.content for _, answer in each] for each in rounds]
    return all(failures[0]) and all(each == failures[0] for each in failures)


def is_stalled(log: Sequence[Entry], most_replies: int) -> bool:
    """Whether the latest replies, of which only so many count, can't end the run and bring it no further."""
    replies: list[Reply] = []
    has_same_room = True
    for entry in takewhile(lambda each: not isinstance(each, Prompt), reversed(log)):
        has_same_room &= not (isinstance(entry, Options) and len(replies) == 1)
        if isinstance(entry, Reply):
            if entry.stop_reason not in _UNFINISHED or len(replies) == min(most_replies, _FAILURES_TO_STOP):
                break
            replies.append(entry)
    if len(replies) < 2:
        return False
    if has_same_room and all(each.stop_reason == "max_tokens" for each in replies[:2]):
        return True  # a call doesn't fit the model's cap
    said = [[block.get("input") or block.get("text") for block in each.blocks] for each in replies]
    is_full = all(each.stop_reason == "model_context_window_exceeded" for each in replies)
    is_paused = all(each.stop_reason != "max_tokens" for each in replies) and all(each == said[0] for each in said)
    return len(replies) == _FAILURES_TO_STOP and (is_full or is_paused)


def is_empty(reply: Reply) -> bool:
    """Whether a reply has nothing in it, or ends in a call that never arrived or never ran."""
    last = next(filter(None, reversed(reply.content)), None)
    is_dangling = last is not None and last["type"] in ("server_tool_use", "mcp_tool_use")
    lacks_call = reply.stop_reason == "tool_use" and not any(block["type"] == "tool_use" for block in reply.blocks)
    return not reply.blocks or lacks_call or (is_dangling and reply.stop_reason == "end_turn")


def empty_replies(state: State) -> int:
    """How many of the latest replies in a row were empty."""
    replies = (item.entry for item in reversed(state.context) if isinstance(item.entry, Reply))
    return sum(1 for _ in takewhile(is_empty, islice(replies, state.replies)))


def _rounds(state: State) -> Iterator[list[tuple[tuple[str, Json], Answer]]]:
    """The calls of each round since the last prompt, with their answers, latest first."""
    for later, earlier in pairwise(map(attrgetter("entry"), reversed(state.context))):
        if isinstance(later, Round) and isinstance(earlier, Reply):
            calls = [_signature(block) for block in earlier.blocks if block["type"] == "tool_use"]
            yield list(zip(calls, later.answers, strict=False))
        elif isinstance(later, Prompt):
            return
