"""HTTP in and out. A request is judged in one go as it arrives, so concurrent ones never interleave."""

import asyncio
import traceback
from contextlib import suppress

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warmloop.testing.endpoint import Answer, Endpoint, staged_error
from warmloop.testing.record import Request
from warmloop.testing.settings import Settings
from warmloop.testing.wire import ApiError, Json, ScriptError, StagedError


class App:
    def __init__(self, settings: Settings, requests: list[Request], token_counts: list[Request]) -> None:
        self._settings = settings
        self._endpoint = Endpoint(settings)
        self._requests = requests
        self._token_counts = token_counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        try:
            content = await http.body()
        except ClientDisconnect:
            return
        request = Request(scope["path"], dict(http.headers), len(content), self._settings.clock())
        headers = {"request-id": f"req_emu{len(self._requests) + len(self._token_counts):06}"}
        try:
            answer = self._answer(request, content)
        except ApiError as error:
            request.status, request.error = error.status, error.message
            request.refused = not isinstance(error, StagedError)
            body = to_json(error.body() | {"request_id": headers["request-id"]})
            await Response(body, error.status, headers | error.headers, "application/json")(
                scope, receive, send
            )
            return
        latency = self._settings.latency if answer.latency is None else answer.latency
        if latency:
            with suppress(TimeoutError):
                await asyncio.wait_for(receive(), latency)
                return  # The client has left.
        answer.begin()
        await _send(answer, request, headers, receive, send)

    def _answer(self, request: Request, content: bytes) -> Answer:
        counting = request.path == "/v1/messages/count_tokens"
        if not counting and request.path != "/v1/messages":
            raise ApiError("Not found", 404)
        (self._token_counts if counting else self._requests).append(request)
        try:
            body = from_json(content, allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(f"The request body is not valid JSON: {error}") from None
        request.body = body if isinstance(body, dict) else {}
        betas = {beta.strip() for beta in request.headers.get("anthropic-beta", "").split(",")}
        try:
            prompt = self._endpoint.read(
                body, request.headers.get("anthropic-version", ""), counting=counting
            )
            request.body = prompt.body
            if counting:
                self._endpoint.check(prompt, betas)
                return Answer({"input_tokens": prompt.tokens})
            return self._endpoint.answer(request, prompt, betas)
        except ApiError:
            raise
        except Exception:
            raise ScriptError(f"the emulator could not play this request\n{traceback.format_exc()}") from None


async def _send(
    answer: Answer, request: Request, headers: dict[str, str], receive: Receive, send: Send
) -> None:
    how = answer.failure.how if answer.failure else None
    if request.body.get("stream"):
        events = answer.events()
        if answer.failure:
            events = events[: max(len(events) - 4, 1)]  # Up to the last delta of the last block.
            events += [staged_error(answer.failure).body()] if how == "error" else []
        kind, content = "text/event-stream", b"".join(map(_frame, events))
    else:
        message = answer.message
        if answer.cut:
            message = message | {
                "content": [*message["content"][:-1], message["content"][-1] | {"input": {}}]
            }
        kind, content = "application/json", to_json(message)
        content = content[: len(content) // 2] if how else content
    pairs = [(name.encode(), value.encode()) for name, value in (headers | {"content-type": kind}).items()]
    await send({"type": "http.response.start", "status": 200, "headers": pairs})
    await send({"type": "http.response.body", "body": content, "more_body": how in ("drop", "stall")})
    if how == "drop":
        raise ConnectionAbortedError
    if how == "stall":
        await receive()


def _frame(event: Json) -> bytes:
    return b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event))
