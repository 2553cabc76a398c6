"""Every tool call passes here under the tool's real name, whether it came directly, wrapped or from a script.

The order is fixed: deny rules, before-hook, validation, allow rules or approval of these exact arguments, the
tool with its timeout, after-hook. Whatever goes wrong on the way closes the gate. `admit` takes the steps up to the
decision, and `complete` the rest.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread

from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Answer, ApprovalRequest, Decision, Start
from warmloop.conversation.events import CallFinished, CallStarted
from warmloop.conversation.result import ToolCall
from warmloop.conversation.state import Call
from warmloop.policies.permissions import Permissions
from warmloop.runtime.builtin import RESERVED_NAMES
from warmloop.runtime.calls.results import as_content, failure
from warmloop.runtime.run import Run
from warmloop.telemetry.logs import get_logger
from warmloop.tools.schema.wire import InvalidArgumentsError
from warmloop.tools.tool import CallContext, Content, Tool, ToolError, running_call

log = get_logger(__name__)

MAY_RACE = "This call was not run, because one before it may still be running."


@dataclass(frozen=True, slots=True)
class Cleared:
    call: ToolCall
    invoke: Callable[[], Awaitable["Outcome"]]
    may_act: bool = True
    """Whether its start has to be logged. Only reading the log itself needs no such record."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """The call needs approval, and there is nobody here to ask."""

    call: ToolCall


@dataclass(frozen=True, slots=True)
class Outcome:
    call: ToolCall
    content: Content
    exception: Exception | None = None
    value: Any = None
    """What the tool returned, whose type tells a script how to read the content."""
    may_be_running: bool = False


async def find_tool(run: Run, name: str) -> Tool | None:
    """The tool that the model means by a name, unless it is gone or denied."""
    session = run.session
    tool_id = found.tool if (found := run.state.known.get(name)) else name
    if not session.catalog.get(tool_id):
        await session.connections.settled()
    tool = session.catalog.get(tool_id)
    return tool if tool and not run.permissions.denies(tool) and session.definition(tool) else None


async def admit(run: Run, tool: Tool, call: ToolCall, logged: Call | None) -> Cleared | Waiting | Outcome:
    """Decide whether a call may run. `logged` holds any earlier decision on it."""
    try:
        call = replace(call, arguments=await _checked_arguments(run, tool, call))
        if (decision := _earlier_decision(call, logged)) is None and not _needs_approval(run.permissions, tool, call):
            return Cleared(call, partial(_run_tool, run, tool, call))
        if decision is None and (approve := run.settings.approve):
            decision = decided(call.id, await _awaited(approve, deepcopy(call), run.context))
    except Exception as error:
        return failed(call, error, "The call was not run, because a check on it failed")

    if logged is None or logged.request != _request(call):
        await run.append(_request(call))
    if decision is None:
        return Waiting(call)
    if logged is None or logged.decision is not decision:
        await run.append(decision)
    if decision.approved:
        return Cleared(call, partial(_run_tool, run, tool, call))
    return Outcome(call, failure(f"The user refused this call. {decision.reason}".strip()))


async def _checked_arguments(run: Run, tool: Tool, call: ToolCall) -> Json:
    arguments = deepcopy(call.arguments)
    if hook := run.settings.before_call:
        changed = await _awaited(hook, replace(call, arguments=arguments), run.context)
        arguments = arguments if changed is None else changed
    try:
        checked: Json = plain_copy(tool.wire.check(arguments))
    except InvalidArgumentsError as error:
        # The model hears only of faults in what it sent, since a hook may have added a secret.
        tool.wire.check(call.arguments)
        raise ValueError(f"before_call returned arguments that don't fit. {error}") from None
    return checked


def decided(call_id: str, verdict: object) -> Decision:
    """Only `True` approves, so the reason for a denial can't be taken for consent."""
    return Decision(call_id, verdict is True, verdict if isinstance(verdict, str) else "")


def _request(call: ToolCall) -> ApprovalRequest:
    return ApprovalRequest(call.id, call.tool, call.arguments)


def _earlier_decision(call: ToolCall, logged: Call | None) -> Decision | None:
    if logged is None or logged.decision is None:
        return None
    return logged.decision if not logged.decision.approved or logged.request == _request(call) else None


def _needs_approval(permissions: Permissions, tool: Tool, call: ToolCall) -> bool:
    if not permissions.allows(tool):
        return True
    if not callable(tool.needs_approval):
        return tool.needs_approval
    # Leaving an argument out must not be a way round the question.
    properties = tool.wire.definition["input_schema"].get("properties", {}).items()
    defaults = {key: each["default"] for key, each in properties if isinstance(each, dict) and "default" in each}
    return bool(tool.needs_approval(deepcopy(defaults | call.arguments)))


async def complete(run: Run, verdict: Cleared | Outcome, to_answer: Callable[[Outcome], Answer]) -> Outcome:
    """Run a call if it was cleared, and log its answer."""
    if isinstance(verdict, Outcome):
        decline(run, verdict, to_answer(verdict))
        await run.save()
        return verdict
    call = verdict.call
    with run.observer.tool(call) as observe:
        if verdict.may_act:
            await anyio.lowlevel.checkpoint_if_cancelled()
            await run.append(Start(call.id, call.tool, call.arguments))  # from here on, its outcome may be unknown
        run.emit(CallStarted(call))
        outcome = await verdict.invoke()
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


async def _run_tool(run: Run, tool: Tool, call: ToolCall) -> Outcome:
    outcome = await _invoke(run, tool, call)
    if hook := run.settings.after_call:
        try:
            if (changed := await _awaited(hook, deepcopy(call), outcome.content, run.context)) is not None:
                is_error = changed.is_error if isinstance(changed, Content) else outcome.content.is_error
                return replace(outcome, content=replace(as_content(changed), is_error=is_error), value=changed)
        except Exception as error:
            withheld = failed(call, error, "The call was made, but its result is withheld, as a check on it failed")
            return replace(withheld, may_be_running=outcome.may_be_running)
    return outcome


async def _invoke(run: Run, tool: Tool, call: ToolCall) -> Outcome:
    timeout = tool.timeout or run.settings.tool_timeout
    token = running_call.set(CallContext(run.context, call.id, run.conversation.id))
    try:
        with anyio.move_on_after(timeout):
            value = await _call_handler(tool.handler, deepcopy(call.arguments))
            return Outcome(call, as_content(value), value=value)
    except Exception as error:
        return failed(call, error, "The tool failed")
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # A tool that exits, or awaits a task that somebody cancelled, has failed. The run has not.
        return failed(call, RuntimeError(f"the tool raised {error!r}"), "The tool failed")
    finally:
        running_call.reset(token)
    message = f"The call timed out after {timeout:g} seconds. Its outcome is unknown."
    return Outcome(call, failure(message), TimeoutError(message), may_be_running=not tool.read_only)


async def _call_handler(handler: Callable[[Json], Any], arguments: Json) -> Any:
    if inspect.iscoroutinefunction(handler):
        return await handler(arguments)
    # A thread can't be stopped, so a timeout leaves it behind. Its own limiter keeps it from starving others.
    value = await anyio.to_thread.run_sync(handler, arguments, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return await value if inspect.isawaitable(value) else value


async def _awaited(function: Callable[..., Any], *arguments: object) -> Any:
    value = function(*arguments)
    return await value if inspect.isawaitable(value) else value


def failed(call: ToolCall, error: Exception, what: str) -> Outcome:
    """The text of an exception may hold secrets, so the model sees it only where it was written for the model."""
    if isinstance(error, ToolError | InvalidArgumentsError):
        return Outcome(call, failure(str(error).strip() or f"{what}."), error)
    log.warning("A call to %r raised %s.", call.tool, type(error).__name__)
    return Outcome(call, failure(f"{what} with {type(error).__name__}."), error)
