"""The one loop, for the library, the command line and the worker alike.

It takes each next step from the log and keeps nothing else, so to resume a conversation is just to run it.
"""

from copy import deepcopy
from itertools import takewhile
from typing import Any

import anyio

from warmloop.conversation.entries import Interruption, Note, Prompt, Reply, SideRequest, Start
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.rendering import render
from warmloop.conversation.result import Result, Status, ToolCall
from warmloop.policies.progress import EMPTY_REPLIES_TO_STOP, empty_replies, is_empty, is_stalled, keeps_failing
from warmloop.runtime import output
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.cache.refresh import Refresher, refresher
from warmloop.runtime.calls.approvals import Approvals
from warmloop.runtime.calls.scheduling import answer_calls
from warmloop.runtime.context.compaction import compact_now
from warmloop.runtime.inputs.intake import take_input, take_steers
from warmloop.runtime.inputs.steering import Inbox
from warmloop.runtime.inputs.terms import fall_back
from warmloop.runtime.run import Run
from warmloop.runtime.spending import OverBudgetError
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
    run: Run,
    prompt: Prompt | None,
    approvals: Approvals,
    resumed_after: float | None,
    inbox: Inbox,
) -> Result[Any]:
    if resumed_after is not None and not (isinstance(resumed_after, int | float) and resumed_after >= 0):
        raise ConfigError(f"resumed_after must be a number of seconds, zero or more, not {resumed_after!r}")
    start = len(run.conversation.entries)
    try:
        take_input(run, prompt, approvals)
        inbox.open(run)
        await run.save()
        if resumed_after is not None:
            _count_since_prompt(run)
        status = await _within_limits(run, inbox, elapsed=resumed_after or 0.0)
    except anyio.get_cancelled_exc_class():
        if run.state.needs_reply or run.state.pending:
            run.record(Interruption("cancelled"))
        raise
    finally:
        inbox.close()
    await run.save()
    return _result(run, status, start)


async def drive_child(run: Run, prompt: Prompt | None) -> Result[Any]:
    """Decisions and steers come through the top run. A child's limits count from its prompt, across pauses."""
    return await drive(run, prompt, {}, 0.0, Inbox())


async def _within_limits(run: Run, inbox: Inbox, elapsed: float) -> Status:
    limit = run.settings.max_seconds
    with anyio.move_on_after(None if limit is None else limit - elapsed):
        async with refresher(run) as keep_warm:
            try:
                return await _loop(run, keep_warm, started=run.settings.clock() - elapsed)
            except OverBudgetError:
                return "max_cost"
            finally:
                inbox.close()
    return "max_seconds"


async def _loop(run: Run, keep_warm: Refresher, started: float) -> Status:
    state, settings = run.state, run.settings
    while True:
        if state.is_steered:
            take_steers(run)
            await run.save()
        if state.pending:
            with run.spending.enclosing():
                await keep_warm.during(answer_calls(run))
            if state.is_steered:
                continue
            if state.pending:
                return _pause(run)
            if keeps_failing(state):
                return "no_progress"
        status = None if state.needs_reply else await _ending(run)
        if state.steers:
            continue
        if status:
            return status
        if limit := _limit_reached(run, settings.clock() - started):
            return limit
        try:
            await take_turn(run)
        except RequestError as error:
            if not await fall_back(run, error.failure):
                raise


def _pause(run: Run) -> Status:
    """Why calls are still open: one awaits approval, or the money ran out within a sub-agent."""
    return "max_cost" if run.spending.is_over_budget() and not run.conversation.pending else "approval_required"


def _limit_reached(run: Run, seconds: float) -> Status | None:
    has_stalled = is_stalled(run.conversation.entries, run.spending.turns)
    return "no_progress" if has_stalled else run.spending.limit_reached(seconds)


def _count_since_prompt(run: Run) -> None:
    """Count towards the limits what earlier attempts at the last prompt have logged."""
    for entry in takewhile(
        lambda each: not isinstance(each, Prompt) or each.steers, reversed(run.conversation.entries)
    ):
        if isinstance(entry, Reply | SideRequest):
            run.spending.carry_over(entry)


async def _ending(run: Run) -> Status | None:
    """The model has stopped. That ends the run, unless there is something to tell it."""
    reply = run.state.reply
    assert reply
    status = _ENDINGS.get(reply.stop_reason, "incomplete")
    if is_empty(reply) and status in ("completed", "incomplete"):
        return await _after_empty_reply(run)
    if status == "context_window_exceeded" and run.settings.compaction and await compact_now(run, overflowed=True):
        await run.append(Note("Your reply was cut off when the context filled. There is room now, so go on."))
        return None
    if run.output and status in ("completed", "invalid_output"):
        if (correction := run.output.read(reply.text)) is None:
            return "completed"
        if run.output.failures >= output.ATTEMPTS:
            return "invalid_output"
        await run.append(Note(correction))
        return None
    return status


async def _after_empty_reply(run: Run) -> Status | None:
    """Ask again: first as before, in case a server failed, and then with a word to the model."""
    empty = min(empty_replies(run.state), run.spending.turns)  # a resumed run gets its own tries
    if empty >= EMPTY_REPLIES_TO_STOP:
        return "no_progress"
    if empty != 1 or not render(run.state).ends_with_input:
        await run.append(Note("Your reply was empty, or its call didn't arrive. Go on, or give your answer."))
    return None


def _result(run: Run, status: Status, start: int) -> Result[Any]:
    last = next(entry for entry in reversed(run.conversation.entries) if isinstance(entry, Prompt | Reply))
    reply = last if isinstance(last, Reply) else None  # one from before the prompt is another run's
    text = reply.text if reply else ""
    if reply and status == "refusal":
        text = reply.explanation
    value = run.output.value if run.output and status == "completed" else None
    total, cache = run.spending.total, tuple(run.spending.cache)
    starts = (entry for entry in run.conversation.entries[start:] if isinstance(entry, Start))
    calls = tuple(ToolCall(each.call_id, each.tool, deepcopy(each.arguments)) for each in starts)
    pending = run.conversation.pending
    return Result(status, text, total.usage, total.cost, run.conversation, pending, value, cache, calls)
