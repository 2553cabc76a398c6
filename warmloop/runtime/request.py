"""Building a request from the log, and sending it until it gets a whole reply. Every attempt that began is billed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import anyio

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import SideRequest, defers
from warmloop.conversation.events import Retrying
from warmloop.conversation.rendering import render
from warmloop.conversation.usage import Bill
from warmloop.policies import retry
from warmloop.policies.cache.diagnosis import Purpose
from warmloop.policies.compaction import SUMMARY_TOKENS
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.probes import COMPACTION_BETA
from warmloop.runtime.api.endpoint import AFFINITY_HEADER
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.api.stream import StreamReader
from warmloop.runtime.billing import bill_for
from warmloop.runtime.run import Run
from warmloop.telemetry import spans
from warmloop.telemetry.chat import ChatSpan
from warmloop.telemetry.logs import get_logger
from warmloop.tools import connector

log = get_logger(__name__)


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    headers: dict[str, str]
    tokens: int
    """Our estimate of its input."""
    purpose: Purpose = "one_off"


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
    state, rendering = run.state, render(run.state)
    purpose: Purpose = "summary" if aside else "prefix" if prefix_only else "refresh" if refresh else "turn"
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
    fields.pop("diagnostics", None)
    if purpose == "turn" and asks_for_diagnostics(run):
        fields["diagnostics"] = {"previous_message_id": state.reply.message.get("id") if state.reply else None}
    body = rendering.body(fields, state.ttl, offered=offered, aside=aside, resend=refresh, prefix_only=prefix_only)
    sent_headers = {AFFINITY_HEADER: quote(run.conversation.id), **headers(run, betas(run))}
    return Request(body, sent_headers, rendering.tokens, purpose)


def asks_for_diagnostics(run: Run) -> bool:
    """Most platforms reject this field, so it goes only to Anthropic's own, or where `extra_body` names it."""
    is_wanted = run.session.endpoint.is_anthropic or "diagnostics" in run.settings.extra_body
    return is_wanted and Feature.DIAGNOSTICS not in run.lost


def betas(run: Run) -> list[str]:
    """The betas that the conversation needs, and that the endpoint hasn't rejected."""
    session, prefix = run.session, run.state.prefix
    needed = [
        *run.settings.betas,
        session.endpoint.deferral_beta if prefix and defers(prefix.delivery) else None,
        COMPACTION_BETA if prefix and "context_management" in prefix.settings else None,
        connector.BETA if run.settings.connectors else None,
    ]
    return [beta for beta in needed if beta and Feature.beta(beta) not in run.lost]


def headers(run: Run, beta_names: Sequence[str]) -> dict[str, str]:
    given = {name.lower(): value for name, value in (*run.settings.extra_headers.items(), *run.headers.items())}
    if beta_names:
        others = given.get("anthropic-beta", run.session.endpoint.client_betas)
        given["anthropic-beta"] = ",".join(filter(None, (others, *beta_names)))
    return given


async def send(run: Run, request: Request, on_start: Callable[[], None] = lambda: None) -> Response:
    """Stream a reply, and try again after a failure that passes by itself."""
    attempt = 0
    while True:
        try:
            return await send_once(run, request, on_start)
        except RequestError as error:
            failure, attempt = error.failure, attempt + 1
            if not failure.is_transient or attempt > run.settings.max_retries:
                raise
        delay = retry.delay(failure, attempt, random.random())
        log.info("Retrying a request.", status=failure.status, attempt=attempt)
        run.emit(Retrying(failure.message, delay))
        with spans.span("warmloop.retry", {"warmloop.retry.delay": delay}):
            await anyio.sleep(delay)


async def send_once(run: Run, request: Request, on_start: Callable[[], None] = lambda: None) -> Response:
    """One streamed attempt. A turn's text goes to the run's listener as it arrives."""
    reader, at = StreamReader(run.listener if request.purpose == "turn" else None), run.settings.clock()
    with run.observer.chat(request.purpose, run.state) as span:

        def bill_so_far() -> Bill | None:
            message = reader.so_far()
            return bill_for(run, request.purpose, request.tokens, message, at, is_final=False) if message else None

        def begin() -> None:
            on_start()
            span.first_chunk()
            if run.tracker:
                run.tracker.track_stream(bill_so_far)

        try:
            received = await run.session.endpoint.stream(request.body, request.headers, reader, begin)
        except BaseException:
            if reader.message:
                run.record(SideRequest("discarded", _bill(run, request, reader.message, at, span)))
            raise
        finally:
            if run.tracker:
                run.tracker.track_stream(None)
        run.session.knowledge.note_model(received.get("x-litellm-model-name"), reader.message.get("model"))
        return Response(reader.message, _bill(run, request, reader.message, at, span), reader.unfinished)


async def send_unstreamed(run: Run, request: Request) -> Response:
    """One attempt, for a request that the API won't stream."""
    at, knowledge = run.settings.clock(), run.session.knowledge
    with run.observer.chat(request.purpose, run.state) as span:
        message = await run.session.endpoint.post("/v1/messages", request.body, request.headers)
        knowledge.note_model(knowledge.served_model, message.get("model"))  # an earlier stream's header knows better
        return Response(message, _bill(run, request, message, at, span))


def _bill(run: Run, request: Request, message: Json, at: float, span: ChatSpan) -> Bill:
    bill = bill_for(run, request.purpose, request.tokens, message, at)
    span.billed(message, bill)
    return bill
