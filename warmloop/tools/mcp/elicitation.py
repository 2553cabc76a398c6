"""Puts a server's questions to the application, each with the context of the run whose call caused it.

Since 2026-07-28 a question is a call's result. Before that it is a request that names no call, so on such a
connection the calls of different contexts take turns.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio
from mcp import types
from mcp.client import ClientRequestContext
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from warmloop.conversation.encoding import Json, plain_copy
from warmloop.telemetry.logs import get_logger
from warmloop.tools.callbacks import awaited
from warmloop.tools.mcp.muting import unmuted
from warmloop.tools.mcp.question import Elicit, Question
from warmloop.tools.tool import running_call

log = get_logger(__name__)

LAST_MOMENT_SECONDS = 0.25


@dataclass
class _Turn:
    context: object
    calls: int = 0
    over: anyio.Event = field(default_factory=anyio.Event)


class Elicitation:
    """Answers the questions on one connection."""

    def __init__(self, server: str, elicit: Elicit) -> None:
        self._server, self._elicit = server, elicit
        self._turn: _Turn | None = None
        self._queue = anyio.Lock()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Hold a call back until all those in flight have its context."""
        context, began = _run_context(), anyio.current_time()
        async with self._queue:
            if self._turn and self._turn.context is not context:
                await self._turn.over.wait()
            # Calls that queue together time out together. One sent at its last moment would be of unknown outcome.
            now = anyio.current_time()
            if anyio.current_effective_deadline() - now < min(now - began, LAST_MOMENT_SECONDS):
                await anyio.sleep_forever()
            turn = self._turn = self._turn or _Turn(context)
            turn.calls += 1
        try:
            yield
        finally:
            turn.calls -= 1
            if not turn.calls:
                self._turn = None
                turn.over.set()

    async def on_question(self, context: ClientRequestContext, params: types.ElicitRequestParams) -> types.ElicitResult:
        if context.session.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return await self._ask(params, _run_context())
        result = types.ElicitResult(action="cancel")
        if not (turn := self._turn):
            return result

        async def ask() -> None:
            nonlocal result
            result = await self._ask(params, turn.context)
            tasks.cancel_scope.cancel()

        # Nobody should be left with a question whose call has ended.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask)
            await turn.over.wait()
            tasks.cancel_scope.cancel()
        return result

    async def were_visited(self, links: list[types.ElicitRequestURLParams]) -> bool:
        """Ask the user of the current call to visit each page, and return whether they accepted all."""
        for link in links:
            if (await self._ask(link, _run_context())).action != "accept":
                return False
        return bool(links)

    async def _ask(self, params: types.ElicitRequestParams, context: object) -> types.ElicitResult:
        if isinstance(params, types.ElicitRequestURLParams):
            question = Question(self._server, params.message, url=params.url)
        else:
            question = Question(self._server, params.message, schema=plain_copy(params.requested_schema))
        try:
            with unmuted():
                return _result(question, await awaited(self._elicit(question, context)))
        except Exception as error:  # the application's own code, whose messages may hold secrets
            log.warning("Answering a question of MCP server %r raised %s.", self._server, type(error).__name__)
            return types.ElicitResult(action="cancel")


def _run_context() -> object:
    call = running_call.get(None)
    return call.context if call else None


def _result(question: Question, answer: object) -> types.ElicitResult:
    if answer is None or answer is False:
        return types.ElicitResult(action="cancel" if answer is None else "decline")
    if not (answer is True or isinstance(answer, dict)):
        raise TypeError("elicit must return a dict, True, False or None")
    if question.schema is None:
        return types.ElicitResult(action="accept")
    fields: Json = question.schema.get("properties", {})
    defaults = {name: each["default"] for name, each in fields.items() if isinstance(each, dict) and "default" in each}
    given = {name: each for name, each in (answer.items() if isinstance(answer, dict) else ()) if each is not None}
    return types.ElicitResult(action="accept", content=defaults | plain_copy(given))
