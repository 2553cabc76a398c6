"""Building a request from the log, and sending it until it gets a whole reply. Every attempt that began is billed."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote

import anyio
import anyio.lowlevel

from warmloop.conversation.blocks import is_forced, unforced
from warmloop.conversation.encoding import Json, estimate_tokens, to_bytes
from warmloop.conversation.entries import SideRequest, defers
from warmloop.conversation.events import Retrying
from warmloop.conversation.rendering import render
from warmloop.conversation.usage import Bill
from warmloop.policies import retry
from warmloop.policies.cache.diagnosis import Purpose
from warmloop.policies.compaction import SUMMARY_TOKENS, context_size
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.probes import COMPACTION_BETA
from warmloop.policies.progress import within_window
from warmloop.runtime.api.endpoint import AFFINITY_HEADER
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.api.stream import StreamReader
from warmloop.runtime.arguments import RealNames
from warmloop.runtime.billing import bill_for, likely_usage
from warmloop.runtime.run import Run
from warmloop.runtime.settings import Settings
from warmloop.telemetry import spans
from warmloop.telemetry.chat import ChatSpan
from warmloop.telemetry.logs import get_logger
from warmloop.tools import connector

log = get_logger(__name__)

_FIELDS_OF_A_TURN = frozenset(
    (
        "max_tokens",
        "diagnostics",
        "thinking",
        "tool_choice",
        "output_config",
        "context_management",
        "container",
        "mcp_servers",
    )
)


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
    input_errors: tuple[tuple[int, str], ...] = ()


def next_request(
    run: Run,
    *,
    offered: Sequence[bytes] = (),
    aside: str | None = None,
    refresh: bool = False,
    prefix_only: bool = False,
    keep_format: bool = True,
) -> Request:
    """The request that the log calls for, or a side request that shares its cache."""
    state, rendering = run.state, render(run.state)
    purpose: Purpose = "summary" if aside else "prefix" if prefix_only else "refresh" if refresh else "turn"
    fields: Json = request_fields(run) | {"stream": not refresh}
    if purpose != "turn":  # the log may still have those of the agent that ran it last
        fields |= _own_fields(run.settings)
    if refresh:
        fields["max_tokens"] = 0
    if aside:
        fields["max_tokens"] = max(fields.get("max_tokens", 0), SUMMARY_TOKENS)
    if aside and is_forced(fields.get("tool_choice")):
        fields["tool_choice"] = unforced(fields["tool_choice"])
    if not keep_format and "output_config" in fields:
        fields["output_config"] = {key: value for key, value in fields["output_config"].items() if key != "format"}
    if state.mid_turn and state.reply and (container := state.reply.container_id):
        own = fields.get("container")  # it may name the application's skills
        fields["container"] = own | {"id": container} if isinstance(own, dict) else container
    if purpose == "turn" and asks_for_diagnostics(run):
        fields["diagnostics"] = {"previous_message_id": state.reply.message.get("id") if state.reply else None}
    body = rendering.body(fields, state.ttl, offered=offered, aside=aside, resend=refresh, prefix_only=prefix_only)
    return Request(body, conversation_headers(run), rendering.tokens, purpose)


def request_fields(run: Run) -> Json:
    """The fields of a request beside its prompt: those in the log, and the connectors, whose tokens are not."""
    state, settings = run.state, run.settings
    fields = {
        key: value for key, value in (state.options.fields if state.options else {}).items() if key != "diagnostics"
    }
    if "max_tokens" in fields:
        thinking = fields.get("thinking") or settings.thinking
        fields["max_tokens"] = within_window(
            fields["max_tokens"], context_size(state), run.session.model.window, thinking
        )
    if settings.connectors:
        fields["mcp_servers"] = [each.server() for each in settings.connectors]
    return fields


def conversation_headers(run: Run) -> dict[str, str]:
    return {AFFINITY_HEADER: quote(run.state.root or run.conversation.id), **headers(run, betas(run))}


def one_off_request(run: Run, prompt: Json, beta_names: Sequence[str]) -> Request:
    """A request that shares nothing with the conversation but the application's own fields, such as a region."""
    body = {
        **_own_fields(run.settings),
        "model": run.settings.model,
        "max_tokens": 1,
        "stream": prompt.get("max_tokens") != 0,
    }
    return Request(to_bytes(body | prompt), headers(run, beta_names), estimate_tokens(prompt))


def _own_fields(settings: Settings[Any]) -> Json:
    """The application's fields that every request carries, whatever it is for."""
    extra = {key: value for key, value in settings.extra_body.items() if key not in _FIELDS_OF_A_TURN}
    return extra | ({"metadata": settings.metadata} if settings.metadata else {})


def asks_for_diagnostics(run: Run) -> bool:
    """Most platforms reject this field, so it goes only to Anthropic's own, or where `extra_body` names it."""
    is_wanted = run.session.endpoint.is_anthropic or "diagnostics" in run.settings.extra_body
    return is_wanted and Feature.DIAGNOSTICS not in run.lost


def betas(run: Run) -> list[str]:
    """The betas that the conversation needs, and that the endpoint hasn't rejected."""
    session, prefix = run.session, run.state.prefix
    needed = [
        session.endpoint.deferral_beta if prefix and defers(prefix.delivery) else None,
        COMPACTION_BETA if prefix and "context_management" in prefix.settings else None,
        connector.BETA if run.settings.connectors else None,
    ]
    return [*own_betas(run), *(beta for beta in needed if beta and Feature.beta(beta) not in run.lost)]


def own_betas(run: Run) -> list[str]:
    """The application's betas, which its `extra_body` may depend on."""
    return [beta for beta in run.settings.betas if Feature.beta(beta) not in run.lost]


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
    run.emit.raise_fault()
    run.spending.require_budget()
    await anyio.lowlevel.checkpoint_if_cancelled()
    is_read = bool(run.emit) and request.purpose == "turn"
    reader, at = StreamReader(RealNames(run.emit, run.state.known) if is_read else None), run.settings.clock()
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
        except BaseException as error:
            if message := reader.message or _unseen_response(run, request, error):
                text = reader.text() if is_read and isinstance(error, anyio.get_cancelled_exc_class()) else ""
                run.record(SideRequest("discarded", _bill(run, request, message, at, span), text))
            raise
        finally:
            if run.tracker:
                run.tracker.track_stream(None)
        run.session.knowledge.note_model(received.get("x-litellm-model-name"), reader.message.get("model"))
        bill = _bill(run, request, reader.message, at, span)
        return Response(reader.message, bill, reader.unfinished, tuple(reader.input_errors.items()))


async def send_unstreamed(run: Run, request: Request) -> Response:
    """One attempt, for a request that the API won't stream."""
    run.spending.require_budget()
    await anyio.lowlevel.checkpoint_if_cancelled()
    at, knowledge = run.settings.clock(), run.session.knowledge
    with run.observer.chat(request.purpose, run.state) as span:
        try:
            message = await run.session.endpoint.post("/v1/messages", request.body, request.headers)
        except BaseException as error:
            if unseen := _unseen_response(run, request, error):
                run.record(SideRequest("refresh", _bill(run, request, unseen, at, span)))
            raise
        knowledge.note_model(knowledge.served_model, message.get("model"))  # an earlier stream's header knows better
        return Response(message, _bill(run, request, message, at, span))


def _unseen_response(run: Run, request: Request, error: BaseException) -> Json | None:
    """What to bill a request by if it was cancelled while it waited. A probe that times out has a bill of its own."""
    is_cancelled = isinstance(error, anyio.get_cancelled_exc_class()) and request.purpose != "one_off"
    return {"usage": likely_usage(run, request.purpose, request.tokens)} if is_cancelled else None


def _bill(run: Run, request: Request, message: Json, at: float, span: ChatSpan) -> Bill:
    bill = bill_for(run, request.purpose, request.tokens, message, at)
    span.billed(message, bill)
    return bill
