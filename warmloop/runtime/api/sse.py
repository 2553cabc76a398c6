"""Reading a response's body as server-sent events, however a gateway frames them and ends them."""

import json
import math
from contextlib import suppress
from typing import Any, TypeAlias

import anthropic
import anyio
import httpx2
from anthropic._streaming import async_iter_response_bytes
from pydantic_core import from_json

from warmloop.conversation.encoding import Json, from_model
from warmloop.conversation.errors import ModelError
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError, web_page
from warmloop.runtime.api.stream import StreamReader

Events: TypeAlias = anthropic.AsyncStream[object]

LINGER_SECONDS = 5.0
"""How long to wait after `message_stop` for the body's end, which frees the connection and may bring the usage."""

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_ORDINARY = ('{"type":"', '{"type": "')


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


async def _feed(events: Events, reader: StreamReader) -> None:
    """Reads from the SDK's decoder, since the stream's own iterator drops events that have no `event` line."""
    has_stopped = False
    with anyio.CancelScope() as scope:
        async for event in events._decoder.aiter_bytes(async_iter_response_bytes(events.response, events._client)):
            name, text = event.event, event.data
            is_ordinary = name not in (None, "message", "error") and text.startswith(_ORDINARY)
            reader.feed(_parse(text) if is_ordinary else _with_type(events, name, text))
            if reader.has_stopped is not has_stopped:
                has_stopped = reader.has_stopped
                scope.deadline = anyio.current_time() + LINGER_SECONDS if has_stopped else math.inf


def _parse(text: str) -> Any:
    try:
        return from_json(text)  # several times as fast as `json`
    except ValueError:
        return json.loads(text)  # which also takes half of a surrogate pair, as some gateways send


def _with_type(events: Events, name: str | None, text: str) -> Json:
    """An event's data with its type, whether that is in its `event` line, in its data, or in both."""
    if name == "error":
        raise _error(events, text)
    text = text.strip() or "{}"
    is_json = text.startswith("{") or (name or "").startswith(("message_", "content_block_"))
    if text == "[DONE]" or not is_json:  # proxies add "[DONE]" to broken streams too, so it proves nothing
        return {"type": "ping"}
    data: Json = _parse(text)
    kind = data.get("type") or (None if name == "message" else name)
    if data.get("error") or kind == "error":
        raise _error(events, json.dumps(data | {"type": "error"}))
    return data | {"type": kind}


def _error(events: Events, text: str) -> anthropic.APIStatusError:
    body: object = text
    with suppress(ValueError, RecursionError):
        body = _parse(text)
    return events._client._make_status_error(str(body), body=body, response=events.response)


async def _whole_message(response: httpx2.Response) -> Json | None:
    """Some gateways ignore `stream`, or send errors with a 200. `None` if this is a stream, however it is labelled."""
    content_type = response.headers.get("content-type", "")
    if "json" not in content_type and "html" not in content_type:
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
