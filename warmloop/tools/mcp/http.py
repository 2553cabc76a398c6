"""Streamable HTTP and SSE. A request counts as not run only if it never connected, or got a 3xx or 4xx."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from mcp.client.oauth import Challenge, OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from warmloop.tools.mcp.channel import MAX_MESSAGE_BYTES, Channel, Exchange, Outgoing, Rejection, current_exchange
from warmloop.tools.mcp.faults import MessageTooLargeError, answered
from warmloop.tools.mcp.login import refresh_token_of
from warmloop.tools.mcp.server import Headers, McpServer

_KEPT_CREDENTIALS = 8
_KEPT_BODY_BYTES = 16 * 1024
_GAVE_UP = (408, 499)
"""A gateway sends these when it stops waiting, whatever the server has done by then."""


@asynccontextmanager
async def http_transport(
    server: McpServer, headers: Headers, auth: httpx2.Auth | None, channel: Channel
) -> AsyncIterator[Outgoing]:
    assert server.url
    client = _WatchedClient(server, headers, auth, channel)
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


class _WatchedClient(httpx2.AsyncClient):
    """Sees the statuses and network errors that the SDK flattens or swallows."""

    def __init__(self, server: McpServer, headers: Headers, auth: httpx2.Auth | None, channel: Channel) -> None:
        super().__init__(
            headers=dict(headers),
            auth=auth,
            # The caller times each call, and a stream of notices may be silent for hours.
            timeout=httpx2.Timeout(30, read=None, pool=None),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            event_hooks={"request": [self._note_credentials], "response": [_bound_body]},
        )
        self._channel, self._url = channel, str(server.url)
        # After one failed POST the SSE transport sends nothing more, and tells nobody.
        self._stops_after_failure = server.transport == "sse"

    async def _note_credentials(self, request: httpx2.Request) -> None:
        if (sent := request.headers.get("authorization")) and sent not in self._channel.credentials:
            new = filter(None, (await refresh_token_of(self.auth, self._url), sent))
            self._channel.credentials = dict.fromkeys([*self._channel.credentials, *new][-_KEPT_CREDENTIALS:])

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        posting = request.method == "POST"
        exchange = (posting and current_exchange.get()) or Exchange()
        exchange.posts += 1
        exchange.session_id = request.headers.get("mcp-session-id")
        try:
            response = await super().send(request, **options)
        except OAuthError:
            exchange.stopped_posts += 1
            raise
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            exchange.stopped_posts += 1
            self._channel.close(f"can't reach {request.url.netloc.decode()}: {str(error) or 'timed out'}")
            raise
        except httpx2.RequestError as error:
            if self._stops_after_failure:
                self._channel.close(f"a request failed with {type(error).__name__}")
            raise
        status = response.status_code
        exchange.stopped_posts += 300 <= status < 500 and status not in _GAVE_UP
        exchange.rejection = (
            await _rejection(response) if status >= 400 and (posting or self._stops_after_failure) else None
        )
        if exchange.rejection and (self._stops_after_failure or (status == 404 and exchange.session_id)):
            self._channel.close(answered(exchange.rejection))
        return response


async def _rejection(response: httpx2.Response) -> Rejection:
    body = (await response.aread())[:_KEPT_BODY_BYTES].decode(errors="replace")
    is_page = "html" in response.headers.get("content-type", "")
    challenge = Challenge.from_response(response, str(response.url))
    scopes = challenge.scopes if challenge and challenge.insufficient_scope else ()
    return Rejection(response.status_code, "" if is_page else body, _retry_after(response), scopes)


def _retry_after(response: httpx2.Response) -> float:
    value = response.headers.get("retry-after", "")
    with suppress(ValueError, OverflowError):
        return float(int(value)) if value.isdigit() else max(parsedate_to_datetime(value).timestamp() - time.time(), 0)
    return 0


async def _bound_body(response: httpx2.Response) -> None:
    """The SDK limits each event of a stream, but reads any other body whole."""
    if not (response.is_success and response.headers.get("content-type", "").lower().startswith("text/event-stream")):
        response.stream = _BoundedBody(httpx2.Response(200, headers=response.headers, stream=response.stream))
        response.headers.pop("content-encoding", None)


class _BoundedBody(httpx2.AsyncByteStream):
    """A response's body after decompression, which ends in an error at the limit."""

    def __init__(self, encoded: httpx2.Response) -> None:
        self._encoded = encoded

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._encoded.aiter_bytes():
            if (size := size + len(chunk)) > MAX_MESSAGE_BYTES:
                raise MessageTooLargeError(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
            yield chunk

    async def aclose(self) -> None:
        await self._encoded.aclose()
