"""A script reaches nothing but the gate that it is handed, and only its output comes back.

Each script has a process of its own. No tool call outlives the script that made it.
"""

import json
import math
import re
from collections.abc import Awaitable, Callable, Collection, Iterable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import date, time
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self

import anyio
from anyio.abc import TaskGroup

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.typecheck import check_fields
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content, ToolError

if TYPE_CHECKING:
    from pydantic_monty import AsyncMonty, AsyncMontySession, ResourceLimits

DEFINITION: Json = {
    "name": "run_code",
    "description": (
        "Run a Python script that calls tools, to chain many calls or to filter large results. You see only "
        "what it prints and the value of its last expression. Call a tool as `await tool_name(key=value)` or "
        '`await call_tool("tool-name", {"key": value})`, and several at once with `asyncio.gather` (no '
        "keywords). A call returns parsed JSON or text, and raises `ToolError` if it fails. This is a subset "
        "of Python, with no `yield`, files, network or environment, and no state between scripts. You can "
        "import asyncio, base64, collections, csv, dataclasses, datetime, decimal, functools, hashlib, "
        "itertools, json, math, random, re and statistics."
    ),
    "input_schema": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
}

MAX_SCRIPTS = 32
MAX_ARGUMENT_CHARS = 1_000_000
_QUEUE_SECONDS = 60
_ERROR_CHARS = 2_000


@dataclass(frozen=True)
class CodeLimits:
    """What one script may use. Passing a limit ends it."""

    seconds: float = 30
    """Time spent computing, and as much again asleep. Waits for tools and approvals don't count."""
    memory_mb: int = 256
    output_chars: int = 50_000
    calls: int = 200

    def __post_init__(self) -> None:
        check_fields(self, CodeLimits)
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise ConfigError(f"CodeLimits.{name} must be a positive number, not {value!r}")


class Sandbox:
    """Runs the model's scripts, many at once, inside `async with`."""

    def __init__(self, limits: CodeLimits | None = None) -> None:
        if find_spec("pydantic_monty") is None:
            raise ConfigError('Running code needs the `code` extra: pip install ".[code]"')
        self.limits = limits or CodeLimits()
        self._stack: AsyncExitStack | None = None
        self._pool: AsyncMonty | None = None

    async def __aenter__(self) -> Self:
        self._stack, self._starting = AsyncExitStack(), anyio.Lock()
        return self

    async def __aexit__(self, *exception: object) -> None:
        stack, self._stack, self._pool = self._stack, None, None
        if stack is not None:
            with anyio.CancelScope(shield=True):
                await stack.aclose()

    async def run(self, code: str, tools: Collection[str], call: Callable[[str, Json], Awaitable[Any]]) -> Content:
        """Run a script in which `tools` are functions, and `call_tool` takes any name.

        `call` returns plain JSON or raises `ToolError`. Any other exception is a fault of the host: it ends
        the script, which never sees it, and is raised from here.
        """
        pool = await self._open_pool()
        limits: ResourceLimits = {
            "max_feed_duration_secs": self.limits.seconds,
            "max_total_sleep_secs": self.limits.seconds,
            "max_memory": int(self.limits.memory_mb * 2**20),
            "max_suspensions": 1_000 + 10 * int(self.limits.calls),  # a call takes a few round trips
        }
        session = pool.checkout(limits=limits, os_policy={"sleep_system_max": math.inf})
        try:
            async with anyio.create_task_group() as group:
                script = _Script(self.limits, call, group)
                await script.run(session, code, tools)
        except ExceptionGroup as faults:
            raise faults.exceptions[0] from faults.exceptions[0].__cause__
        return script.result()

    async def _open_pool(self) -> "AsyncMonty":
        from pydantic_monty import AsyncMonty

        if self._stack is None:
            raise RuntimeError("A Sandbox runs scripts only inside `async with`")
        async with self._starting:
            if self._pool is None:
                # Scripts mostly wait for tools, so there are more processes than cores.
                pool = AsyncMonty(
                    max_processes=MAX_SCRIPTS, checkout_timeout=_QUEUE_SECONDS, max_checkouts_per_worker=1
                )
                self._pool = await self._stack.enter_async_context(pool)
            return self._pool


class _Script:
    """One run: its output so far, its calls, and why it was stopped."""

    def __init__(self, limits: CodeLimits, call: Callable[[str, Json], Awaitable[Any]], group: TaskGroup) -> None:
        self._limits = limits
        self._call = call
        self._group = group
        self._output: list[str] = []
        self._room = int(limits.output_chars)
        self._in_order = anyio.Lock()
        self._calls = 0
        self._unanswered = 0
        self._error: str | None = None

    async def run(self, session: "AsyncMontySession", code: str, tools: Collection[str]) -> None:
        from pydantic_monty import MontyError, MontyRuntimeError, MontySyntaxError

        code = code.encode(errors="replace").decode()
        names: Json = {n: partial(self._call_function, n) for n in set(re.findall(r"\w+", code)) if n in tools}
        names["call_tool"] = self._call_by_name
        try:
            async with session:
                value = await session.feed_run(
                    code,
                    inputs={"ToolError": RuntimeError},
                    external_lookup=names,
                    print_callback=lambda _, text: self._write(text),
                )
            self._write_value(value)
        except (MontyRuntimeError, MontySyntaxError) as error:
            self._stop(error.display())
        except MontyError as error:
            self._stop(f"The script was stopped: {error}")
        except TimeoutError:
            self._stop("Too many scripts are running. Try again, or call the tools directly.")
        self._group.cancel_scope.cancel()

    def result(self) -> Content:
        parts = ["".join(self._output).rstrip(), self._error]
        if self._unanswered:
            parts.append(f"Tool calls cancelled while running, with unknown outcome: {self._unanswered}.")
        text = "\n".join(filter(None, parts)) or "The script printed and returned nothing."
        return Content([text_block(text)], is_error=self._error is not None)

    def _stop(self, reason: str) -> None:
        if len(reason) > _ERROR_CHARS:  # a traceback ends with the cause, and a long message starts with it
            reason = f"{reason[: _ERROR_CHARS // 2]} … {reason[-_ERROR_CHARS // 2 :]}"
        self._error = self._error or reason
        self._group.cancel_scope.cancel()

    def _write(self, text: str) -> None:
        if self._room >= 0:
            self._output.append(text[: self._room])
            self._room -= len(text)
        if self._room < 0:
            self._stop(f"Stopped at the limit of {self._limits.output_chars:,} characters of output.")

    def _write_value(self, value: object) -> None:
        try:
            if value is not None:
                self._write(value if isinstance(value, str) else _encode(value, self._room, allow_nan=True))
        except (TypeError, ValueError, RecursionError) as error:
            self._stop(f"The script's value can't be shown as JSON ({error}). Print it instead.")

    async def _call_by_name(self, name: object, arguments: object = None) -> Any:
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise TypeError("call_tool takes a tool's name and a dict of arguments")
        return await self._bridge(name, arguments or {})

    async def _call_function(self, name: str, /, *positional: object, **arguments: object) -> Any:
        if positional:
            raise TypeError(f"{name} takes its arguments by keyword")
        return await self._bridge(name, arguments)

    async def _bridge(self, name: str, arguments: Json) -> Any:
        """Monty awaits this in a task that it never cancels, so the call itself runs in our task group."""
        async with self._in_order:
            self._calls += 1
            if self._calls > self._limits.calls:
                self._stop(f"Stopped at the limit of {self._limits.calls:,} tool calls.")
            elif not self._group.cancel_scope.cancel_called:
                encoded = await in_thread(_encode, arguments, MAX_ARGUMENT_CHARS, False)
                if len(encoded) > MAX_ARGUMENT_CHARS:
                    self._stop(f"Stopped at the limit of {MAX_ARGUMENT_CHARS:,} characters of arguments.")
        if self._group.cancel_scope.cancel_called:
            raise RuntimeError("the script has ended")
        answer = _Answer(anyio.Event())
        self._group.start_soon(self._answer, name, json.loads(encoded), answer)
        await answer.ready.wait()
        if answer.error is not None:
            raise RuntimeError(answer.error)  # the script's `ToolError`: Monty has only built-in exceptions
        return answer.value

    async def _answer(self, name: str, arguments: Json, answer: "_Answer") -> None:
        try:
            await anyio.lowlevel.checkpoint_if_cancelled()
            self._unanswered += 1
            try:
                value = await self._call(name, arguments)
                answer.value, answer.error = plain_copy(value), None  # Monty takes only valid Unicode
            except ToolError as error:
                answer.error = str(error).encode(errors="replace").decode()
            self._unanswered -= 1
        finally:
            answer.ready.set()


@dataclass
class _Answer:
    ready: anyio.Event
    value: Any = None
    error: str | None = "the script has ended"


def _encode(value: object, limit: int, allow_nan: bool) -> str:
    """JSON, cut short soon after the limit: lists that share their items can be tiny, yet endless as text."""
    encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), allow_nan=allow_nan, default=_plain)
    chunks = []
    for chunk in encoder.iterencode(value):
        chunks.append(chunk)
        if (limit := limit - len(chunk)) < 0:
            break
    return "".join(chunks)


def _plain(value: object) -> object:
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    return value.attributes if hasattr(value, "attributes") else str(value)  # an instance of a script's class
