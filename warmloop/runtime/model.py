"""Sending a request until it gets a whole reply. Every attempt that the endpoint began to answer is billed."""

import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple, TypeVar
from urllib.parse import quote

import anyio
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception, stop_after_attempt

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.events import Retrying
from warmloop.conversation.usage import UNKNOWN_USAGE, Bill, Usage, add_known
from warmloop.policies import retry
from warmloop.policies.delivery import Feature, defers
from warmloop.policies.models import model_named
from warmloop.runtime.endpoint import RequestError
from warmloop.runtime.rendering import render
from warmloop.runtime.run import Run
from warmloop.runtime.stream import StreamReader
from warmloop.telemetry.logs import get_logger
from warmloop.tools import connector

log = get_logger(__name__)
T = TypeVar("T")

# LiteLLM sends all requests with one value of this to one backend, and so to one cache.
_AFFINITY_HEADER = "x-litellm-session-id"
_COMPACTION_BETA = "compact-2026-01-12"


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    headers: dict[str, str]
    tokens: int
    """Our estimate of its input."""


class Response(NamedTuple):
    message: Json
    bill: Bill
    unfinished: tuple[int, ...] = ()


def next_request(
    run: Run, *, offered: Sequence[bytes] = (), aside: str | None = None, refresh: bool = False
) -> Request:
    """The request that the log calls for, or a side request that shares its cache."""
    state, rendering = run.state, render(run.conversation)
    fields: Json = {**(state.options.fields if state.options else {}), "stream": not refresh}
    if refresh:
        fields["max_tokens"] = 0
    if aside and "output_config" in fields:
        fields["output_config"] = {key: value for key, value in fields["output_config"].items() if key != "format"}
    if state.mid_turn and state.reply and (container := state.reply.message.get("container")):
        fields["container"] = container["id"]
    if run.settings.connectors:
        fields["mcp_servers"] = [each.server() for each in run.settings.connectors]
    ttl = state.options.ttl if state.options else None
    body = rendering.body(fields, ttl, offered=offered, aside=aside, resend=refresh)
    tokens = rendering.tokens
    return Request(body, {_AFFINITY_HEADER: quote(run.conversation.id), **headers(run, betas(run))}, tokens)


def betas(run: Run) -> list[str]:
    """The betas that the conversation needs, and that the endpoint hasn't refused."""
    session, prefix = run.session, run.state.prefix
    needed = [
        *run.settings.betas,
        session.endpoint.deferral_beta if prefix and defers(prefix.delivery) else None,
        _COMPACTION_BETA if prefix and "context_management" in prefix.settings else None,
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
    run: Run, request: Request, *, show: bool = False, on_start: Callable[[], None] = lambda: None
) -> Response:
    """Stream a reply. With `show`, its text goes to the run's listener as it arrives."""

    async def attempt() -> Response:
        reader, at = StreamReader(run.listener if show else None), run.settings.clock()
        try:
            response_headers = await run.session.endpoint.stream(request.body, request.headers, reader, on_start)
        except BaseException:
            if reader.message:
                run.record(SideRequest("discarded", _bill(run, request, reader.message, at)))
            raise
        _note_model(run, reader.message.get("model"), response_headers.get("x-litellm-model-name"))
        return Response(reader.message, _bill(run, request, reader.message, at), reader.unfinished)

    return await _with_retries(run, attempt)


async def send_unstreamed(run: Run, request: Request) -> Response:
    """One attempt, for a request that isn't worth waiting to repeat."""
    at = run.settings.clock()
    message = await run.session.endpoint.post("/v1/messages", request.body, request.headers)
    return Response(message, _bill(run, request, message, at))


async def _with_retries(run: Run, attempt: Callable[[], Awaitable[T]]) -> T:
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
        stop=stop_after_attempt(run.settings.max_retries + 1),
        wait=lambda call: retry.delay(failure_of(call), call.attempt_number, random.random()),
        before_sleep=announce,
        sleep=anyio.sleep,
        reraise=True,
    )
    return await retrying(attempt)


def _note_model(run: Run, *names: object) -> None:
    """Behind an alias, the response may still say which model answered."""
    given = [name for name in names if isinstance(name, str) and name]
    if given:
        run.session.knowledge.served_model = next((each for each in given if model_named(each).version), given[0])


def _bill(run: Run, request: Request, message: Json, at: float) -> Bill:
    if not message.get("usage") or Feature.USAGE in run.lost:
        return Bill(at, UNKNOWN_USAGE, None, request.tokens)
    # Each pass of the model is priced by the size of its own prompt.
    costs = map(run.session.model.cost, Usage.iterations(message["usage"]))
    return Bill(at, Usage.reported(message["usage"]), reduce(add_known, costs), request.tokens)
