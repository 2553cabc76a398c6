"""One live connection, through the SDK. A fault leaves as a `ServerError` or `ToolError`, with no secret."""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client import MCPMessage, SendNext
from mcp.client.oauth import OAuthError
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError
from mcp.types import METHOD_NOT_FOUND, Implementation, ToolListChangedNotification
from pydantic import ValidationError

from warmloop.conversation.encoding import Json, plain_copy, to_text
from warmloop.tools.mcp.channel import Channel, Exchange, Outgoing, current_exchange, exchange
from warmloop.tools.mcp.http import answered, http_transport
from warmloop.tools.mcp.listing import Listing
from warmloop.tools.mcp.muting import filter_logs, seal_span
from warmloop.tools.mcp.results import ServerResult, to_content
from warmloop.tools.mcp.secrets import Secrets
from warmloop.tools.mcp.server import Headers, McpServer, ServerError
from warmloop.tools.mcp.stdio import stdio_transport
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content, ToolError

MAX_TOOLS = 20_000
MAX_PAGES = 1_000

_OUTCOME_UNKNOWN = "The outcome is unknown: the call may have taken effect, so check before repeating it."


class Session:
    """Lists and calls a server's tools while `open()` is entered. Any task may call."""

    _client: Client

    def __init__(self, server: McpServer, headers: Headers) -> None:
        self._server, self._headers = server, headers
        self._secrets = Secrets(server, headers)
        self._was_called = False
        self.channel = Channel()
        self.changed = anyio.Event()
        """Set when the tools may differ from the last listing."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Connect. Any exception, from the block too, leaves as a `ServerError`."""
        filter_logs()
        with exchange() as handshake, self.channel.incoming, self.channel.received:
            try:
                async with self._transport() as outgoing, AsyncExitStack() as stack:
                    stack.callback(self.channel.close)  # so that our own shutdown is not taken for the cause
                    self._client = Client(
                        nullcontext((self.channel.received, outgoing)),
                        client_info=Implementation(name="warmloop", version=version("warmloop")),
                        message_handler=self._on_message,
                        middleware=[seal_span, _keep_raw_result],
                        validate_tool_results=False,
                    )
                    await stack.enter_async_context(self._client)
                    handshake.status = None
                    yield
            except Exception as error:
                raise ServerError(self.explain(error, handshake)) from None

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Outgoing]:
        server = self._server
        async with AsyncExitStack() as stack:
            if not server.command:
                transport = http_transport(server, self._headers, self.channel)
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

    def explain(self, error: BaseException, seen: Exchange | None = None) -> str:
        """Say in one line what went wrong, with the end of its stderr unless that could quote someone's call."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if self.channel.reason:
            cause = self.channel.reason
        elif isinstance(error, OAuthError):
            cause = f"authorization failed: {error}"
        elif isinstance(error, httpx2.HTTPStatusError):
            cause = answered(error.response.status_code)
        elif seen and seen.status:
            cause = answered(seen.status)
        elif isinstance(error, ConnectionClosedError):
            cause = "the connection closed"
        elif isinstance(error, ServerError | MCPError):
            cause = str(error)
        else:
            cause = f"the connection failed with {type(error).__name__}"  # its text may quote a token
        last_words = "" if self._was_called else self._secrets.line(self.channel.stderr.decode(errors="replace"))
        return self._secrets.line(cause) + (f". Its stderr ends: {last_words}" if last_words else "")

    async def list_tools(self) -> Listing:
        self.changed = anyio.Event() if self.changed.is_set() else self.changed
        tools: list[Any] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._page(cursor)
            if not isinstance(page.get("tools"), list):
                raise ServerError("its answer to tools/list holds no list of tools")
            tools += page["tools"]
            if len(tools) > MAX_TOOLS:
                raise ServerError(f"it lists more than the limit of {MAX_TOOLS:,} tools")
            if not page.get("nextCursor"):
                return Listing(tools, self._client.instructions)
            cursor = str(page["nextCursor"])
        raise ServerError(f"its tool list has more than the limit of {MAX_PAGES:,} pages")

    async def _page(self, cursor: str | None) -> Json:
        with exchange() as seen:
            try:
                await self._client.list_tools(cursor=cursor)
            except MCPError as error:
                if error.code == METHOD_NOT_FOUND and not self._client.server_capabilities.tools:
                    return {"tools": []}  # it offers only prompts or resources
                cause = answered(seen.status) if seen.status else f"listing its tools failed: {error}"
                raise ServerError(cause) from None
            except ValidationError:
                pass  # a malformed tool among those that the SDK is shown; the page itself is kept
        return seen.result

    async def _on_message(self, message: object) -> None:
        if isinstance(message, ToolListChangedNotification):
            self.changed.set()

    async def listen(self, tried: anyio.Event) -> None:
        """Subscribe to change notices, which servers of 2026-07-28 and later send only on request."""
        with exchange(), suppress(ListenNotSupportedError):
            while True:
                try:
                    async with self._client.listen(tools_list_changed=True) as notices:
                        if not notices.honored.tools_list_changed:
                            break
                        if tried.is_set():
                            self.changed.set()  # notices are not replayed
                        tried.set()
                        async for _ in notices:
                            self.changed.set()
                except (SubscriptionLost, ConnectionClosedError):
                    tried.set()
                except MCPError:
                    if not tried.is_set():
                        break  # it offers none
                await anyio.sleep(1)
        tried.set()

    async def call(self, name: str, arguments: Json) -> Content | None:
        """Call a tool. None means that the connection was gone, and the call is known not to have run."""
        self._was_called = True
        with exchange() as seen:
            try:
                # A lone surrogate would break the transport for every other call too.
                await self._client.call_tool(name, plain_copy(arguments))
            except MCPError as error:
                if seen.never_ran and self.channel.closed.is_set():
                    return None
                raise ToolError(self._call_failure(error, seen)) from None
            except ValidationError:
                raise ToolError(
                    f"MCP server {self._server.name!r} asked for input, or sent no valid result. {_OUTCOME_UNKNOWN}"
                ) from None
            except OAuthError as error:
                raise ToolError(f"MCP server {self._server.name!r}: {self.explain(error)}") from error
        content = await in_thread(to_content, seen.result)
        if content.is_error:
            return ServerResult([b | {"text": self._secrets.hide(b["text"])} for b in content.blocks], is_error=True)
        return content

    def _call_failure(self, error: MCPError, seen: Exchange) -> str:
        server = f"MCP server {self._server.name!r}"
        if isinstance(error, ConnectionClosedError) or (seen.status or 0) >= 500:
            return f"The connection to {server} failed during the call: {self.explain(error, seen)}. {_OUTCOME_UNKNOWN}"
        status = f" ({answered(seen.status)})" if seen.status else ""
        return f"{server} refused the call{status}: {self._secrets.hide(str(error))}"


async def _keep_raw_result(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """Take lists and results before the SDK checks them: it drops a whole one for a single bad item."""
    result = await call_next(message)
    seen = current_exchange.get()
    if not seen or result.get("resultType", "complete") != "complete":
        return result
    if message.method == "tools/call":
        seen.result = result
        return {"resultType": "complete", "content": []}
    if message.method == "tools/list":
        seen.result = result
        tools = result["tools"] if isinstance(result.get("tools"), list) else []
        # The SDK still needs the tools that have it copy an argument into a header.
        mirrored = [tool for tool in tools if '"x-mcp-header"' in to_text(tool)]
        more = {"nextCursor": str(result["nextCursor"])} if result.get("nextCursor") else {}
        return {"resultType": "complete", "ttlMs": 0, "cacheScope": "private", "tools": mirrored, **more}
    return result
