"""Reading a response's body as server-sent events, however a gateway frames them and ends them."""

import json
import math
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import anthropic
import anyio
import httpx2
from anthropic._streaming import ServerSentEvent, async_iter_response_bytes

from warmloop.conversation.encoding import Json, from_model
from warmloop.conversation.errors import ModelError
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError, web_page
from warmloop.runtime.api.stream import StreamReader

LINGER_SECONDS = 5.0
"""How long to wait after `message_stop` for the body's end, which frees the connection and may bring the usage."""

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_ORDINARY = ('{"type":"', '{"type": "')


class Events(anthropic.AsyncStream[object]):
    """A response's events, whether each is named in its `event` line, in its data, or in both.

    With `object`, and no other type, the SDK hands each one over as parsed JSON.
    """

    async def _iter_events(self) -> AsyncIterator[ServerSentEvent]:
        async for event in self._decoder.aiter_bytes(async_iter_response_bytes(self.response, self._client)):
            if event.event not in (None, "message") and event.data.startswith(_ORDINARY):
                yield event
            elif event.data.strip() != "[DONE]":  # proxies add it to broken streams too, so it proves nothing
                yield _named(event)


async def read_response(events: Events, reader: StreamReader) -> None:
    """Feed a response to `reader` and close it. What goes wrong after the message is whole doesn't matter."""
    try:
        await _read_to_end(events, reader)
    except _MALFORMED as error:
        raise RequestError(Failure(f"the response's stream is malformed: {error!r}", 200)) from error
    if not reader.is_complete:
        raise RequestError(Failure("the response's stream ended before its message did", 200))


async def _read_to_end(events: Events, reader: StreamReader) -> None:
    try:
        if (whole := await _whole_message(events.response)) is not None:
            reader.feed(whole | {"type": "message"})
        else:
            await _feed(events, reader)
    except (anthropic.APIError, httpx2.RequestError, *_MALFORMED) as error:
        is_lost = isinstance(error, anthropic.APIConnectionError | httpx2.RequestError)
        reader.close(has_failed=not (is_lost or reader.has_stopped))
        if not reader.is_complete:
            raise
    except BaseException:
        reader.close(has_failed=True)
        raise
    else:
        reader.close()


async def _feed(events: AsyncIterable[Any], reader: StreamReader) -> None:
    has_stopped = False
    with anyio.CancelScope() as scope:
        async for event in events:
            reader.feed(event)
            if reader.has_stopped is not has_stopped:
                has_stopped = reader.has_stopped
                scope.deadline = anyio.current_time() + LINGER_SECONDS if has_stopped else math.inf


def _named(event: ServerSentEvent) -> ServerSentEvent:
    """An event with its name in both places."""
    name = None if event.event == "message" else event.event
    text = event.data.strip() or "{}"
    if name == "error":
        return event
    if not (text.startswith("{") or (name or "").startswith(("message_", "content_block_"))):
        return ServerSentEvent(event="ping")  # a keep-alive in plain words
    data = json.loads(text)
    name = "error" if data.get("error") else data.get("type") or name
    return ServerSentEvent(event=name, data=json.dumps(data | {"type": name}))


async def _whole_message(response: httpx2.Response) -> Json | None:
    """Some gateways ignore `stream`, or send errors with a 200. `None` if this is a stream, however it is labelled."""
    if not any(kind in response.headers.get("content-type", "") for kind in ("json", "html")):
        return None
    await response.aread()
    if page := web_page(response.text):
        raise ModelError(f"the base URL seems wrong, since the endpoint answered with {page}")
    if not response.text.lstrip().startswith("{"):
        return None
    body: Json = from_model(response.text)
    if isinstance(body.get("content"), list):
        return body
    if body.keys() & {"error", "msg", "message", "detail"}:
        raise anthropic.APIStatusError(response.text, response=response, body=body)
    raise ModelError("the base URL seems wrong, since the endpoint's answer is not a message of the Messages API")
