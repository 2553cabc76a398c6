"""Sending a request until it gets a whole reply. Every attempt that the endpoint began to answer is billed."""

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar
from urllib.parse import quote

from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.events import Retrying
from warmloop.conversation.rendering import render
from warmloop.conversation.usage import Bill
from warmloop.policies import retry
from warmloop.policies.cache.diagnosis import Purpose
from warmloop.policies.compaction import SUMMARY_TOKENS
from warmloop.policies.delivery import defers
from warmloop.policies.fallback.probes import COMPACTION_BETA
from warmloop.runtime import tracing
from warmloop.runtime.api.endpoint import AFFINITY_HEADER
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.api.stream import StreamReader
from warmloop.runtime.billing import bill_for
from warmloop.runtime.run import Run
from warmloop.telemetry.logs import get_logger
from warmloop.tools import connector

log = get_logger(__name__)
T = TypeVar("T")

_DIAGNOSTICS = "diagnostics"


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    headers: dict[str, str]
    tokens: int
    """Our estimate of its input."""
    purpose: Purpose = "one_off"
    diagnostics: bytes = b""
    """The part of the body that asks for the API's cache diagnostics."""


class Response(NamedTuple):
    message: Json
    bill: Bill
    unfinished: tuple[int, ...] = ()


def next_request(
    run: Run,
    *,
    offered: Sequence[bytes] = (),
    aside: str | None = None,
    refresh: bool = False,
    prefix_only: bool = False,
) -> Request:
    """The request that the log calls for, or a side request that shares its cache."""
    state, rendering = run.state, render(run.conversation)
    fields: Json = {**(state.options.fields if state.options else {}), "stream": not refresh}
    if refresh:
        fields["max_tokens"] = 0
    if aside:
        fields["max_tokens"] = max(fields.get("max_tokens", 0), SUMMARY_TOKENS)
    if aside and "output_config" in fields:
        fields["output_config"] = {key: value for key, value in fields["output_config"].items() if key != "format"}
    if state.mid_turn and state.reply and (container := state.reply.message.get("container")):
        fields["container"] = container["id"]
    if run.settings.connectors:
        fields["mcp_servers"] = [each.server() for each in run.settings.connectors]
    diagnostics = _diagnostics(run, is_asked=fields.pop(_DIAGNOSTICS, None) is not None)
    ttl = state.options.ttl if state.options else None
    body = rendering.body(fields, ttl, offered=offered, aside=aside, resend=refresh, prefix_only=prefix_only)
    return Request(
        b"".join((memoryview(body)[:-1], diagnostics, b"}")) if diagnostics else body,
        {AFFINITY_HEADER: quote(run.conversation.id), **headers(run, betas(run))},
        rendering.tokens,
        "summary" if aside else "prefix" if prefix_only else "refresh" if refresh else "turn",
        diagnostics,
    )


def _diagnostics(run: Run, is_asked: bool) -> bytes:
    """Most platforms refuse this field, so it goes only to Anthropic's own, or where `extra_body` names it."""
    if not (is_asked or run.session.endpoint.is_anthropic) or _DIAGNOSTICS in run.lost:
        return b""
    previous = run.state.reply.message.get("id") if run.state.reply else None
    return b',"diagnostics":' + to_bytes({"previous_message_id": previous})


def betas(run: Run) -> list[str]:
    """The betas that the conversation needs, and that the endpoint hasn't refused."""
    session, prefix = run.session, run.state.prefix
    needed = [
        *run.settings.betas,
        session.endpoint.deferral_beta if prefix and defers(prefix.delivery) else None,
        COMPACTION_BETA if prefix and "context_management" in prefix.settings else None,
        connector.BETA if run.settings.connectors else None,
    ]
    return [beta for beta in needed if beta and f"beta:{beta}" not in run.lost]


def headers(run: Run, beta_names: Sequence[str]) -> dict[str, str]:
    given = {name.lower(): value for name, value in (*run.settings.extra_headers.items(), *run.headers.items())}
    if beta_names:
        others = given.get("anthropic-beta", run.session.endpoint.client_betas)
        given["anthropic-beta"] = ",".join(filter(None, (others, *beta_names)))
    return given


async def send(
    run: Run,
    request: Request,
    *,
    show: bool = False,
    on_start: Callable[[], None] = lambda: None,
    retries: int | None = None,
) -> Response:
    """Stream a reply. With `show`, its text goes to the run's listener as it arrives."""

    async def attempt(request: Request) -> Response:
        reader, at = StreamReader(run.listener if show else None), run.settings.clock()
        with tracing.model_call(run, request.purpose, on_start) as call:
            try:
                received = await run.session.endpoint.stream(request.body, request.headers, reader, call.begin)
            except BaseException:
                if reader.message:
                    run.record(SideRequest("discarded", _bill(run, request, reader.message, at, call)))
                raise
            _note_model(run, received.get("x-litellm-model-name"), reader.message.get("model"))
            return Response(reader.message, _bill(run, request, reader.message, at, call), reader.unfinished)

    attempts = 1 + (run.settings.max_retries if retries is None else retries)
    return await _dropping_diagnostics(run, request, lambda sent: _with_retries(run, partial(attempt, sent), attempts))


async def send_unstreamed(run: Run, request: Request) -> Response:
    """One attempt, for a request that isn't worth waiting to repeat."""

    async def attempt(request: Request) -> Response:
        at = run.settings.clock()
        with tracing.model_call(run, request.purpose) as call:
            message = await run.session.endpoint.post("/v1/messages", request.body, request.headers)
            if run.session.knowledge.served_model is None:  # a header of an earlier stream knows better
                _note_model(run, message.get("model"))
            return Response(message, _bill(run, request, message, at, call))

    return await _dropping_diagnostics(run, request, attempt)


async def _dropping_diagnostics(run: Run, request: Request, ask: Callable[[Request], Awaitable[T]]) -> T:
    """The field only observes, so a refusal of it must cost the conversation nothing."""
    try:
        return await ask(request)
    except RequestError as error:
        if not (request.diagnostics and error.status in (400, 422) and _DIAGNOSTICS in error.failure.message):
            raise
    answer = await ask(replace(request, body=request.body.removesuffix(request.diagnostics + b"}") + b"}"))
    run.session.knowledge.lose(_DIAGNOSTICS, "the endpoint refused the field", run.settings.clock())
    return answer


async def _with_retries(run: Run, attempt: Callable[[], Awaitable[T]], attempts: int) -> T:
    def failure_of(call: RetryCallState) -> retry.Failure:
        error = call.outcome and call.outcome.exception()
        assert isinstance(error, RequestError)
        return error.failure

    def announce(call: RetryCallState) -> None:
        failure = failure_of(call)
        log.info("Retrying a request.", status=failure.status, attempt=call.attempt_number)
        run.emit(Retrying(failure.message, call.upcoming_sleep))

    retrying = AsyncRetrying(
        retry=retry_if_exception(lambda error: isinstance(error, RequestError) and error.failure.is_transient),
        stop=stop_after_attempt(attempts),
        wait=lambda call: retry.delay(failure_of(call), call.attempt_number, random.random()),
        before_sleep=announce,
        sleep=tracing.wait_to_retry,
        reraise=True,
    )
    async for trying in retrying:
        with trying:
            return await attempt()
    raise AssertionError("tenacity raises the last error")


def _note_model(run: Run, *names: object) -> None:
    """Behind an alias, the response may still say which model answered. The first name given wins."""
    if name := next((each for each in names if isinstance(each, str) and each), None):
        run.session.knowledge.served_model = name


def _bill(run: Run, request: Request, message: Json, at: float, call: tracing.ModelCall) -> Bill:
    bill = bill_for(run, request.purpose, request.tokens, message, at)
    call.billed(message, bill)
    return bill
