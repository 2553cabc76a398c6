"""The one loop, for the library, the command line and the worker alike.

It takes each next step from the log and keeps nothing else, so to resume a conversation is just to run it.
"""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import anyio

from warmloop.conversation.blocks import text_of
from warmloop.conversation.entries import Note, Prompt, Reply, SideRequest
from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.conversation.result import Result, Status, ToolCall
from warmloop.conversation.state import State
from warmloop.runtime import output
from warmloop.runtime.cache.refresh import Refresher, refresher
from warmloop.runtime.calls.gate import decided
from warmloop.runtime.calls.scheduling import abandon_calls, answer_calls
from warmloop.runtime.context.compaction import compact_now
from warmloop.runtime.run import Run
from warmloop.runtime.turn import take_turn

_ENDINGS: dict[str | None, Status] = {
    "end_turn": "completed",
    "stop_sequence": "completed",
    "max_tokens": "max_tokens",
    "model_context_window_exceeded": "context_window_exceeded",
    "server_timeout": "server_timeout",
    "refusal": "refusal",
    "schema_enforcement_failed": "invalid_output",
}


async def drive(
    run: Run, prompt: Prompt | None, approvals: Mapping[str, bool | str], resumed_after: float | None
) -> Result[Any]:
    if resumed_after is not None and not (isinstance(resumed_after, int | float) and resumed_after >= 0):
        raise ConfigError(f"resumed_after must be a number of seconds, zero or more, not {resumed_after!r}")
    await _take_input(run, prompt, approvals)
    if resumed_after is not None:
        _count_since_prompt(run)
    elapsed, limit = resumed_after or 0.0, run.settings.max_seconds
    status: Status = "max_seconds"
    with anyio.move_on_after(None if limit is None else limit - elapsed):
        async with refresher(run) as keep_warm:
            status = await _loop(run, keep_warm, started=run.settings.clock() - elapsed)
    return _result(run, status)


async def _loop(run: Run, keep_warm: Refresher, started: float) -> Status:
    state, settings = run.state, run.settings
    while True:
        if state.pending:
            await keep_warm.during(answer_calls(run))
            if state.pending:
                return "approval_required"
        if not state.needs_reply and (status := await _ending(run)):
            return status
        if limit := run.limit_reached(settings.clock() - started):
            return limit
        await take_turn(run)


async def _take_input(run: Run, prompt: Prompt | None, approvals: Mapping[str, bool | str]) -> None:
    state = run.state
    if prompt and approvals:
        raise ConversationError("give a prompt or approvals, not both: a new prompt refuses the waiting calls")
    if prompt is None and state.prompt is None:
        raise ConversationError("the conversation is empty, so the run needs a prompt")
    if unknown := approvals.keys() - {call.id for call in _awaiting_approval(run.state)}:
        raise ConversationError(f"no call awaits approval under the id {min(unknown)!r}")
    for call_id, verdict in approvals.items():
        run.record(decided(call_id, verdict))
    if prompt:
        abandon_calls(run)
        run.record(prompt)
    await run.save()


def _count_since_prompt(run: Run) -> None:
    """Count towards the limits what earlier attempts at the last prompt have logged."""
    for entry in takewhile(lambda each: not isinstance(each, Prompt), reversed(run.conversation.entries)):
        if isinstance(entry, Reply | SideRequest):
            run.spending.count(entry, run.session.model)


async def _ending(run: Run) -> Status | None:
    """The model has stopped. That ends the run, unless there is something to tell it."""
    reply = run.state.reply
    assert reply
    status = _ENDINGS.get(reply.stop_reason, "incomplete")
    if status == "context_window_exceeded" and run.settings.compaction and await compact_now(run, overflowed=True):
        await run.append(Note("Your reply was cut off when the context filled. There is room now, so go on."))
        return None
    if run.output and status in ("completed", "invalid_output"):
        if (correction := run.output.read(text_of(reply.blocks, ""))) is None:
            return "completed"
        if run.output.failures >= output.ATTEMPTS:
            return "invalid_output"
        await run.append(Note(correction))
        return None
    return status


def _awaiting_approval(state: State) -> tuple[ToolCall, ...]:
    requests = (call.request for call in state.pending if not (call.decision or call.started))
    return tuple(ToolCall(each.call_id, each.tool, each.arguments) for each in requests if each)


def _result(run: Run, status: Status) -> Result[Any]:
    last = next(entry for entry in reversed(run.conversation.entries) if isinstance(entry, Prompt | Reply))
    reply = last if isinstance(last, Reply) else None  # one from before the prompt is another run's
    text = text_of(reply.blocks, "") if reply else ""
    if reply and status == "refusal":
        text = (reply.message.get("stop_details") or {}).get("explanation") or ""
    value = run.output.value if run.output and status == "completed" else None
    total, cache = run.spending.total, tuple(run.spending.cache)
    return Result(status, text, total.usage, total.cost, run.conversation, _awaiting_approval(run.state), value, cache)
