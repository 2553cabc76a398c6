"""Runs a tool under its timeout, and makes an outcome of whatever it returns or raises."""

import asyncio
import inspect
import math
import threading
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import anyio
import anyio.to_thread
from anthropic.lib.tools import ToolError as SdkToolError

from warmloop.conversation.encoding import Json
from warmloop.conversation.events import CallProgress
from warmloop.conversation.result import ToolCall
from warmloop.runtime.calls.results import failure, with_text_of_long_pdfs
from warmloop.runtime.run import Run
from warmloop.telemetry.logs import get_logger, stack_of
from warmloop.tools.content import ResultReader
from warmloop.tools.schema.wire import InvalidArgumentsError
from warmloop.tools.tool import CallContext, Content, SendState, Tool, ToolError, running_call, send_state

log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Outcome:
    call: ToolCall
    content: Content
    exception: Exception | None = None
    value: str | Content | None = None
    """What the tool returned, whose type tells a script how to read the content."""
    may_be_running: bool = False
    remark: str = ""
    """What the runtime has to tell the model beside the result."""


class _Progress:
    """Brings a call's progress to the run's own thread, until the call is over: its thread may outlive it."""

    def __init__(self, run: Run, call: ToolCall) -> None:
        self.is_over = False
        self._run, self._call = run, call
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()

    def __call__(self, message: str, done: float | None, total: float | None) -> None:
        if self.is_over:
            return
        if threading.get_ident() == self._thread:
            self._run.emit(CallProgress(self._call.id, self._call.tool, message, done, total))
        else:
            self._loop.call_soon_threadsafe(self, message, done, total)


async def run_tool(run: Run, tool: Tool, call: ToolCall) -> Outcome:
    """Run a call that has been cleared, and then the after-hook."""
    timeout = tool.timeout or run.settings.tool_timeout or math.inf
    # An endless generator is to be cut off before the call would time out.
    reader = ResultReader(tool.id, timeout / 2, may_scale=not _drives_a_screen(run, call))
    outcome = await _invoke(run, tool, call, reader, timeout)
    if hook := run.settings.after_call:
        try:
            if (changed := await reader.finish(hook(deepcopy(call), outcome.content, run.context))) is not None:
                content = await reader.content(changed, is_error=outcome.content.is_error)
                outcome = replace(outcome, content=content, value=changed)
            outcome = replace(outcome, content=deepcopy(outcome.content))  # the hook may keep what it was shown
        except Exception as error:
            withheld = failed(call, error, "The call was made, but its result is withheld, as a check on it failed")
            return replace(withheld, may_be_running=outcome.may_be_running)
    content = await with_text_of_long_pdfs(outcome.content, run.settings.max_result_tokens)
    return outcome if content is outcome.content else replace(outcome, content=content)


def _drives_a_screen(run: Run, call: ToolCall) -> bool:
    """Whether it is the API's computer or browser tool, with which the model clicks at its screenshots' own pixels."""
    is_member = bool((logged := run.state.calls.get(call.id)) and logged.block.get("toolset_name"))
    return is_member or any(e.get("name") == call.tool and "display_width_px" in e for e in run.settings.all_api_tools)


async def _invoke(run: Run, tool: Tool, call: ToolCall, reader: ResultReader, timeout: float) -> Outcome:
    progress = _Progress(run, call) if run.emit else None
    token = running_call.set(CallContext(run.context, call.id, run.conversation.id, progress))
    sending_token = send_state.set(sending := SendState())
    try:
        with anyio.move_on_after(timeout) as scope:
            value = await reader.finish(await _call_handler(tool.handler, deepcopy(call.arguments), reader))
    except Exception as error:
        return failed(call, error, "The tool failed")
    except (SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        # A tool that exits, or awaits a task that somebody cancelled, has failed. The run has not.
        fault = RuntimeError(f"the tool raised {error!r}")
        fault.__cause__ = error
        return failed(call, fault, "The tool failed")
    finally:
        running_call.reset(token)
        if progress:
            progress.is_over = True
        send_state.reset(sending_token)
    if scope.cancelled_caught and sending.is_unsent and tool.third_party:
        message = f"The call was not made. It timed out after {timeout:g} seconds, while waiting to be sent."
        return Outcome(call, failure(message), TimeoutError(message))
    if scope.cancelled_caught and reader.so_far:
        value = reader.so_far()
        return Outcome(call, await reader.content(value), value=value, may_be_running=not tool.read_only)
    if scope.cancelled_caught:
        message = f"The call timed out after {timeout:g} seconds. Its outcome is unknown."
        return Outcome(call, failure(message), TimeoutError(message), may_be_running=not tool.read_only)
    return Outcome(call, await reader.content(value), value=value)


async def _call_handler(handler: Callable[[Json], Any], arguments: Json, reader: ResultReader) -> Any:
    if inspect.iscoroutinefunction(handler):
        return await handler(arguments)
    # A thread can't be stopped, so a timeout leaves it behind. Its own limiter keeps it from starving others.
    return await anyio.to_thread.run_sync(
        lambda: reader.encode(handler(arguments)), abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
    )


def failed(call: ToolCall, error: Exception, what: str) -> Outcome:
    """The text of an exception may hold secrets, so the model sees it only where it was written for the model."""
    if isinstance(error, ToolError | SdkToolError | InvalidArgumentsError):
        return Outcome(call, failure(str(error).strip() or f"{what}."), error)
    log.warning("A call to %r raised %s.\n%s", call.tool, type(error).__name__, stack_of(error))
    return Outcome(call, failure(f"{what} with {type(error).__name__}."), error)
