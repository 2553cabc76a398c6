"""Every tool call passes here under the tool's real name, whether it came directly, wrapped or from a script.

The order is fixed: deny rules, mending, before-hook, validation, allow rules or approval of these exact arguments,
the tool with its timeout, after-hook. Whatever goes wrong on the way closes the gate. `admit` takes the steps up to
the decision, and `complete` the rest.
"""

from collections.abc import Awaitable, Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from warmloop.conversation.calls import Approval
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Answer, ApprovalRequest, Decision, Start
from warmloop.conversation.events import CallFinished, CallStarted
from warmloop.conversation.open_calls import Call
from warmloop.conversation.result import ToolCall
from warmloop.runtime.calls.approvals import decided, earlier_decision, needs_approval
from warmloop.runtime.calls.children import run_child
from warmloop.runtime.calls.invocation import Outcome, failed, run_tool
from warmloop.runtime.calls.results import failure
from warmloop.runtime.client_tools import with_result
from warmloop.runtime.run import Run
from warmloop.runtime.sub_agent import SubAgent
from warmloop.tools.builtin import RESERVED_NAMES
from warmloop.tools.callbacks import awaited
from warmloop.tools.schema.wire import InvalidArgumentsError
from warmloop.tools.tool import Tool

SPOKE_FIRST = "This call was not run, as the user spoke first."
MAY_RACE = "This call was not run, because one before it may still be running."


@dataclass(frozen=True, slots=True)
class Cleared:
    call: ToolCall
    invoke: Callable[[], Awaitable[Outcome | None]]
    """Gives `None` for a sub-agent that has paused."""
    logs_start: bool = True
    """Not for reading the log itself, nor for going on with a sub-agent."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """The call needs approval, and there is nobody here to ask. Or the model has a message to read first."""

    call: ToolCall


async def find_tool(run: Run, name: str) -> Tool | None:
    """The tool that the model means by a name, unless it is gone or denied."""
    session = run.session
    tool_id = run.state.tools.id_of(name)
    if clients := session.client_tools.get(tool_id):
        return None if run.permissions.denies(clients) else clients
    if not session.catalog.get(tool_id):
        await session.connections.settled()
    tool = session.catalog.get(tool_id)
    return tool if tool and not run.permissions.denies(tool) and session.definition(tool) else None


async def admit(
    run: Run, tool: Tool, call: ToolCall, logged: Call, *, may_ask: bool = True
) -> Cleared | Waiting | Outcome:
    """Decide whether a call may run. `logged` holds any earlier decision on it."""
    if run.is_steered and not logged.has_client_result:
        return Waiting(call)
    if logged.start and logged.nested:  # it passed the gate when it began
        return replace(_cleared(run, tool, replace(call, arguments=logged.start.arguments)), logs_start=False)
    try:
        call = replace(call, arguments=logged.edit.after) if logged.edit else call
        call = replace(call, arguments=plain_copy(await _checked_arguments(run, tool, call)))
        decision = earlier_decision(call, logged)
        if decision is None and not needs_approval(run.permissions, tool, call, run.context):
            return _cleared(run, tool, call)
        if decision is None and may_ask and tool.id not in run.session.client_tools:
            decision = await _ask(run, call)
    except Exception as error:
        return failed(call, error, "The call was not run, because a check on it failed")

    if decision is None or decision is not logged.decision:
        request = ApprovalRequest(call.id, call.tool, call.arguments)
        if logged.request != request or logged.decision:
            await _log(run, logged, request)
        if decision is None:
            return Waiting(call)
        await _log(run, logged, decision)
        if decision.arguments is not None:
            return await admit(run, tool, call, logged, may_ask=False)
    if decision.approved:
        return _cleared(run, with_result(tool, decision), call)
    return Outcome(call, failure(f"The user refused this call. {decision.reason}".strip()))


def _cleared(run: Run, tool: Tool, call: ToolCall) -> Cleared:
    if isinstance(tool, SubAgent):
        return Cleared(call, partial(run_child, run, tool, call))
    return Cleared(call, partial(run_tool, run, tool, call))


async def _log(run: Run, logged: Call, entry: ApprovalRequest | Decision) -> None:
    await run.append(entry)
    if entry.call_id not in run.state.calls:  # the state doesn't follow a script's calls
        logged.advance(entry)


async def _ask(run: Run, call: ToolCall) -> Decision | None:
    """The decision of the nearest callback that makes one. `None` if none does, or if the user speaks first."""
    with anyio.CancelScope() as scope:
        run.asking.add(scope)
        try:
            for approve, shown in _callbacks(run, call):
                verdict = Approval.PAUSE if run.is_steered else await awaited(approve(deepcopy(shown), run.context))
                if decision := decided(call.id, verdict, run.settings.clock()):
                    return decision
        finally:
            run.asking.discard(scope)
    return None


def _callbacks(run: Run, call: ToolCall) -> Iterator[tuple[Callable[..., Any], ToolCall]]:
    """From a run upwards, each with the call under the id that it has there. A fork's callback is its parent's."""
    for each in run.lineage:
        if (approve := each.settings.approve) and not (each.parent and each.parent.run.settings.approve == approve):
            yield approve, call
        call = replace(call, id=f"{each.parent.call_id}/{call.id}") if each.parent else call


async def _checked_arguments(run: Run, tool: Tool, call: ToolCall) -> Json:
    if (hook := run.settings.before_call) is None:
        return tool.wire.read(call.arguments)
    arguments = deepcopy(sent := tool.wire.mend(call.arguments))
    changed = await awaited(hook(replace(call, arguments=arguments), run.context))
    try:
        return tool.wire.check(arguments if changed is None else changed)
    except InvalidArgumentsError as error:
        # The model hears only of faults in what it sent, since a hook may have added a secret.
        tool.wire.check(sent)
        raise ValueError(f"before_call returned arguments that don't fit. {error}") from None


async def complete(run: Run, verdict: Cleared | Outcome, to_answer: Callable[[Outcome], Answer]) -> Outcome | None:
    """Run a call if it was cleared, and log its answer. A sub-agent that pauses has none yet."""
    if isinstance(verdict, Outcome):
        decline(run, verdict, to_answer(verdict))
        await run.save()
        return verdict
    call = verdict.call
    with run.observer.tool(call) as observe:
        run.emit.raise_fault()
        await anyio.lowlevel.checkpoint_if_cancelled()
        run.emit(CallStarted(call))
        run.emit.raise_fault()
        if verdict.logs_start:
            await run.append(Start(call.id, call.tool, call.arguments))  # from here on, its outcome may be unknown
        if (outcome := await verdict.invoke()) is None:
            return None
        answer = to_answer(outcome)
        observe(finished := CallFinished(call, answer.content, answer.is_error, outcome.exception))
    run.record(answer)
    run.emit(finished)
    await run.save()
    return outcome


def decline(run: Run, outcome: Outcome, answer: Answer) -> None:
    """Answer a call without running it."""
    finished, name = CallFinished(outcome.call, answer.content, answer.is_error, outcome.exception), outcome.call.tool
    if not outcome.may_be_running:  # one that an earlier run began was interrupted, not denied
        run.observer.denial(finished, is_known=name in RESERVED_NAMES or bool(run.session.catalog.get(name)))
    run.record(answer)
    run.emit(finished)
