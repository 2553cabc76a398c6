"""One live connection, through the SDK. A fault leaves as a `ServerError` or `ToolError`, with no secret."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client import MCPMessage, SendNext
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.errors import ConfigError
from warmloop.tools.mcp import faults, resources
from warmloop.tools.mcp.channel import Channel, Exchange, NotingIds, Outgoing, current_exchange, exchange
from warmloop.tools.mcp.elicitation import Elicitation
from warmloop.tools.mcp.http import http_transport
from warmloop.tools.mcp.listing import CALL
from warmloop.tools.mcp.login import auth_for
from warmloop.tools.mcp.muting import end_sdk_span, filter_logs
from warmloop.tools.mcp.question import Elicit
from warmloop.tools.mcp.secrets import Secrets, Tokens
from warmloop.tools.mcp.server import Headers, McpServer, ServerError, ServerState
from warmloop.tools.mcp.stdio import stdio_transport

SIDE_REQUEST_SECONDS = 3.0
"""How long a request may take that is only made to learn about the server."""
MOST_QUOTED = 4_000


class Session:
    """A connection, while `open()` is entered. Any task may send on it."""

    client: Client

    def __init__(self, server: McpServer, headers: Headers, state: ServerState, elicit: Elicit | None) -> None:
        self.server, self._headers, self._state = server, headers, state
        self.elicitation = Elicitation(server.name, elicit) if elicit else None
        self.was_called = False
        self.probing = anyio.Lock()
        self.is_lost = False
        """The server has been found to have forgotten this session."""
        self.has_resources: bool | None = None
        self.channel = Channel()
        self.changed = anyio.Event()
        """Set when the tools may differ from the last listing."""
        self.is_subscribed = False
        self.revision = ""
        self.handshake_failed = False
        """The server was reached, and didn't get through the handshake. It may want the other kind."""

    @asynccontextmanager
    async def open(self, *, old_handshake: bool) -> AsyncIterator[None]:
        """Connect. Any exception, from the block too, leaves as a `ServerError`."""
        filter_logs()
        with exchange() as handshake:
            try:
                async with self.channel.open(), self._transport() as outgoing, AsyncExitStack() as stack:
                    stack.callback(self.channel.close)  # so that our own shutdown is not taken for the cause
                    self.client = Client(
                        nullcontext((self.channel.received, NotingIds(outgoing))),
                        mode="legacy" if old_handshake else "auto",
                        client_info=types.Implementation(name="warmloop", version=version("warmloop")),
                        message_handler=self._on_message,
                        elicitation_callback=self.elicitation.on_question if self.elicitation else None,
                        middleware=[self._around_request],
                        validate_tool_results=False,
                    )
                    self.handshake_failed = True
                    await stack.enter_async_context(self.client)
                    self.handshake_failed, handshake.rejection = False, None
                    self.revision = self.client.protocol_version
                    yield
            except Exception as group:
                error, rejection = _first(group), handshake.rejection
                is_unrelated = handshake.never_ran and (not rejection or rejection.status not in (400, 404))
                wait = rejection.retry_after if rejection else getattr(error, "retry_after", None) or 0
                self.handshake_failed &= not (is_unrelated or wait or isinstance(error, OAuthError))
                advice = self.secrets.line(faults.advice_in(error, handshake), MOST_QUOTED)
                raise ServerError(f"{self.explain(error, handshake)} {advice}".rstrip(), wait) from None

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Outgoing]:
        server = self.server
        async with AsyncExitStack() as stack:
            if not server.command:
                try:
                    transport = http_transport(server, self._headers, auth_for(server, self._state), self.channel)
                except ConfigError as error:
                    raise ServerError(str(error)) from None
            elif sys.platform == "win32":
                # There the SDK ends the whole process tree itself, with a job object.
                program = StdioServerParameters(
                    command=server.command, args=list(server.args), env=dict(server.env), cwd=server.cwd
                )
                nowhere = stack.enter_context(open(os.devnull, "w"))  # noqa: ASYNC230, PTH123, SIM115
                transport = self.channel.carried_by(stdio_client(program, nowhere))
            else:
                transport = stdio_transport(server, self.channel)
            yield await stack.enter_async_context(transport)

    async def _around_request(self, message: MCPMessage[Any], call_next: SendNext) -> Json:
        """All our middleware as one layer, since the SDK copies a request for each."""
        if message.method == "server/discover" and self.server.command:
            call_next = partial(_discover_with_timeout, call_next=call_next)
        return await end_sdk_span(message, partial(_keep_raw_result, call_next=call_next))

    @property
    def is_modern(self) -> bool:
        return self.revision in MODERN_PROTOCOL_VERSIONS

    @property
    def secrets(self) -> Secrets:
        tokens = {f"authorization {number}": each for number, each in enumerate(self.channel.credentials)}
        return Secrets(self.server, {**self._headers, **tokens})

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.channel.credentials.keys() - self._headers.values())

    def explain(self, error: BaseException, seen: Exchange | None = None) -> str:
        """Say in one line what went wrong, with the end of its stderr unless that could quote someone's call."""
        error, secrets = _first(error), self.secrets
        cause = faults.cause_of(error, self.server, seen.rejection if seen else None)
        if self.channel.reason and not isinstance(error, OAuthError):
            cause = self.channel.reason
        stderr_tail = "" if self.was_called else secrets.line(self.channel.stderr.decode(errors="replace"))
        return secrets.line(cause, MOST_QUOTED) + (f". Its stderr ends: {stderr_tail}" if stderr_tail else "")

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ResourceListChangedNotification) and not self.has_resources:
            self.has_resources = None
            self.changed.set()
        if isinstance(message, types.ToolListChangedNotification):
            self.changed.set()

    async def listen(self, tried: anyio.Event) -> None:
        """Subscribe to change notices, which servers of 2026-07-28 and later send only on request."""
        pause = 1
        with exchange(), suppress(ListenNotSupportedError):
            while True:
                try:
                    async with self.client.listen(tools_list_changed=True) as notices:
                        if not notices.honored.tools_list_changed:
                            break
                        if tried.is_set():
                            self.changed.set()  # notices are not replayed
                        tried.set()
                        self.is_subscribed, pause = True, 1
                        async for _ in notices:
                            self.changed.set()
                except (SubscriptionLost, ConnectionClosedError):
                    tried.set()
                except (MCPError, OAuthError):
                    if not tried.is_set():
                        break  # it offers none
                self.is_subscribed = False
                await anyio.sleep(pause)
                pause = min(pause * 2, 60)
        tried.set()


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def mirrors_headers(tool: object) -> bool:
    return '"x-mcp-header"' in to_text(tool)


_EMPTY_RESULTS: dict[str, Json] = {
    CALL: {"content": []},
    "tools/list": {"tools": []},
    resources.LIST: {"resources": []},
    resources.TEMPLATES: {"resourceTemplates": []},
    resources.READ: {"contents": []},
}


async def _keep_raw_result(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """Take lists and results before the SDK checks them: it drops a whole one for a single bad item."""
    result = await call_next(message)
    seen = current_exchange.get()
    if not seen or message.method not in _EMPTY_RESULTS:
        return result
    seen.result = result
    if result.get("resultType", "complete") != "complete":
        return result
    placeholder = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", **_EMPTY_RESULTS[message.method]}
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        # The SDK still needs the tools that have it copy an argument into a header.
        placeholder["tools"] = list(filter(mirrors_headers, result["tools"]))
        placeholder |= {} if result.get("nextCursor") is None else {"nextCursor": str(result["nextCursor"])}
    return placeholder


async def _discover_with_timeout(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """Some programs ignore `server/discover`, and the SDK would wait on it for longer than a search waits.

    One that was only slow to start loses nothing: the SDK asks again if it then refuses `initialize`.
    """
    with anyio.move_on_after(SIDE_REQUEST_SECONDS):
        return await call_next(message)
    raise MCPError(types.REQUEST_TIMEOUT, "it gave no answer to server/discover")
