"""Streamable HTTP and SSE. A request counts as not run only if it never connected, or got a 3xx or 4xx."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from http.client import responses
from typing import Any

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from warmloop.tools.mcp.channel import MAX_MESSAGE_BYTES, Channel, Exchange, Outgoing, current_exchange
from warmloop.tools.mcp.server import Headers, McpServer


@asynccontextmanager
async def http_transport(server: McpServer, headers: Headers, channel: Channel) -> AsyncIterator[Outgoing]:
    assert server.url
    client = _WatchedClient(server, headers, channel)
    if server.transport == "sse":
        transport = sse_client(
            server.url, httpx_client_factory=lambda *_, **__: client, max_sse_event_size=MAX_MESSAGE_BYTES
        )
        async with channel.carried_by(transport) as outgoing:
            yield outgoing
    else:
        transport = streamable_http_client(
            server.url,
            http_client=client,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        )
        async with client, channel.carried_by(transport) as outgoing:
            yield outgoing


def answered(status: int) -> str:
    hint = "; check its credentials" if status in (401, 403) else ""
    return f"it answered HTTP {status} {responses.get(status, '')}".rstrip() + hint


class _WatchedClient(httpx2.AsyncClient):
    """Sees the statuses and network errors that the SDK flattens or swallows."""

    def __init__(self, server: McpServer, headers: Headers, channel: Channel) -> None:
        super().__init__(
            headers=dict(headers),
            auth=server.auth,
            # The caller times each call, and a stream of notices may be silent for hours.
            timeout=httpx2.Timeout(30, read=None, pool=None),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        )
        self._channel = channel
        # After one failed POST the SSE transport sends nothing more, and tells nobody.
        self._fragile = server.transport == "sse"

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        posting = request.method == "POST"
        exchange = (posting and current_exchange.get()) or Exchange()
        exchange.posts += 1
        try:
            response = await super().send(request, **options)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            exchange.turned_away += 1
            self._channel.close(f"can't reach {request.url.netloc.decode()}: {str(error) or 'timed out'}")
            raise
        except httpx2.RequestError as error:
            if self._fragile:
                self._channel.close(f"a request failed with {type(error).__name__}")
            raise
        status = response.status_code
        exchange.status = status if status >= 400 else None
        exchange.turned_away += 300 <= status < 500
        # The protocol says 404 for a forgotten session, but many servers say 400.
        forgotten = posting and status in (400, 404) and "mcp-session-id" in request.headers
        if forgotten or (self._fragile and status >= 400):
            self._channel.close(answered(status))
        return response
