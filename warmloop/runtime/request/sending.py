"""Sending a request until it gets a whole reply. Every attempt that began is billed."""

import random
from collections.abc import Callable
from typing import NamedTuple

import anyio
import anyio.lowlevel

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.events import Retrying
from warmloop.conversation.usage import Bill
from warmloop.policies import retry
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.api.stream import StreamReader
from warmloop.runtime.request.arguments import RealNames
from warmloop.runtime.request.billing import bill_for, likely_usage
from warmloop.runtime.request.building import Request
from warmloop.runtime.run import Run
from warmloop.telemetry import spans
from warmloop.telemetry.chat import ChatSpan
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)


class Response(NamedTuple):
    message: Json
    bill: Bill
    unfinished: tuple[int, ...] = ()
    input_errors: tuple[tuple[int, str], ...] = ()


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
    reader, at = StreamReader(RealNames(run.emit, run.state.tools.known) if is_read else None), run.settings.clock()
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
