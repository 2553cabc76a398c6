"""The ASGI application. Each request is processed at once as it arrives, so concurrent ones never interleave."""

import asyncio
import traceback
from contextlib import suppress

from pydantic_core import to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmloop.testing.api.endpoint import Answer, Endpoint
from warmloop.testing.api.stream import to_events
from warmloop.testing.api.wire import ApiError, InjectedError, ScriptError
from warmloop.testing.gateway import proxy
from warmloop.testing.gateway.faults import Fault
from warmloop.testing.gateway.platforms import Route
from warmloop.testing.record import Request
from warmloop.testing.settings import Settings


class App:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._endpoint = Endpoint(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http, settings = HttpRequest(scope, receive), self._settings
        try:
            content = await http.body()
        except ClientDisconnect:
            return
        request = Request(scope["path"], dict(http.headers), len(content), settings.clock())
        headers = {"request-id": f"req_emu{len(settings.requests) + len(settings.token_counts):06}"}
        route, faults = Route(), set(settings.faults)
        try:
            route = Route.of(request.path)
            (settings.token_counts if route.counting else settings.requests).append(request)
            answer = self._answer(request, route, content, faults)
        except ApiError as error:
            request.error, request.refused = error.message, not isinstance(error, InjectedError)
            request.status, body = proxy.report_error(faults, error, request.body)
            content = to_json(route.error(body | {"request_id": headers["request-id"]}))
            response = Response(content, request.status, headers | error.headers, "application/json")
            await response(scope, receive, send)
            return
        if latency := settings.latency if answer.latency is None else answer.latency:
            with suppress(TimeoutError):
                await asyncio.wait_for(receive(), latency)
                answer.settle(False)  # The client has left.
                return
        answer.begin()
        answer.settle(not answer.failure)
        streamed = request.body.get("stream") and not route.counting
        kind, content = _stream(answer, route, faults) if streamed else _whole(answer)
        headers |= answer.headers | {"content-type": kind}
        await _send(content, headers, answer.failure and answer.failure.how, receive, send)

    def _answer(self, request: Request, route: Route, content: bytes, faults: set[Fault]) -> Answer:
        try:
            return self._endpoint.answer(request, route, content, faults)
        except ApiError:
            raise
        except Exception:
            raise ScriptError(f"the emulator could not play this request\n{traceback.format_exc()}") from None


def _stream(answer: Answer, route: Route, faults: set[Fault]) -> tuple[str, bytes]:
    events = answer.recorded or to_events(answer.message, cut=answer.cut)
    if Fault.LATE_USAGE in faults and not answer.recorded:
        events[0]["message"]["usage"] = proxy.scale(events[0]["message"]["usage"], 0)
    if answer.failure:
        events = events[: max(len(events) - 4, 1)]  # Short of the last block's last delta.
        events += [answer.failure.as_error().body()] if answer.failure.how == "error" else []
    return route.frame(events)


def _whole(answer: Answer) -> tuple[str, bytes]:
    message = answer.message
    if answer.cut:
        *finished, call = message["content"]
        message = message | {"content": [*finished, call | {"input": {}}]}
    content = to_json(message)
    return "application/json", content[: len(content) // 2] if answer.failure else content


async def _send(content: bytes, headers: dict[str, str], ending: object, receive: Receive, send: Send) -> None:
    pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": 200, "headers": pairs})
    await send({"type": "http.response.body", "body": content, "more_body": ending in ("drop", "stall")})
    if ending == "drop":
        raise ConnectionAbortedError
    if ending == "stall":
        await receive()
