"""One `chat` span for each request that is sent, so that the spans' tokens add up to the bill."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import TYPE_CHECKING

import anyio
from opentelemetry.trace import Span, SpanKind

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Summary
from warmloop.conversation.errors import ModelError
from warmloop.conversation.usage import Bill
from warmloop.policies.cache.diagnosis import Purpose, api_reason
from warmloop.runtime.tracing.opt_in import disclose, new_input
from warmloop.telemetry import content, metrics, spans
from warmloop.telemetry.logs import get_logger

if TYPE_CHECKING:
    from warmloop.runtime.run import Run

log = get_logger(__name__)


class ModelCall:
    def __init__(self, run: Run, span: Span, labels: Json, on_start: Callable[[], None]) -> None:
        self._run, self._span, self._labels, self._on_start = run, span, labels, on_start
        self.started = perf_counter()

    def begin(self) -> None:
        """The response has begun."""
        waited = perf_counter() - self.started
        self._span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        metrics.first_chunk.record(waited, self._labels)
        self._on_start()

    def billed(self, message: Json, bill: Bill) -> None:
        usage = bill.usage
        tokens = spans.known(
            {
                "gen_ai.usage.input_tokens": usage.total_input_tokens,
                "gen_ai.usage.output_tokens": usage.output_tokens,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read_input_tokens,
                "gen_ai.usage.cache_write.input_tokens": usage.cache_creation_input_tokens,
            }
        )
        self._count(tokens, bill)
        if self._span.is_recording():
            self._span.set_attributes(tokens | _response(message, bill))
            reply = message.get("content") or ()
            finished = {"finish_reason": message.get("stop_reason")}
            disclose(
                self._run,
                self._span,
                lambda: {"gen_ai.output.messages": [content.message("assistant", reply) | finished]},
            )

    def _count(self, tokens: Json, bill: Bill) -> None:
        labels, cache = self._labels, bill.cache
        for name, count in tokens.items():
            metrics.tokens[name].add(count, labels)
            if histogram := metrics.tokens_per_call.get(name):
                histogram.record(count, labels)
        if bill.cost is not None:
            metrics.cost.add(bill.cost, labels)
        if cache.cause:
            labels = labels | {"warmloop.cache.outcome": cache.outcome, "warmloop.cache.cause": cache.cause}
            metrics.misses.add(1, labels)
            if cache.lost:
                metrics.lost.add(cache.lost, labels)
            if cache.is_miss:
                log.info("A request missed the cache. %s", cache.detail, cause=cache.cause, lost=cache.lost)


@contextmanager
def model_call(run: Run, purpose: Purpose, on_start: Callable[[], None] = lambda: None) -> Iterator[ModelCall]:
    model = run.settings.model
    labels = {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": run.session.endpoint.provider,
        "gen_ai.request.model": metrics.model_label(model),
    }
    refreshing = spans.span("warmloop.refresh") if purpose in ("refresh", "prefix") else nullcontext()
    with refreshing, spans.span(f"chat {model}", labels | {"gen_ai.request.model": model}, SpanKind.CLIENT) as span:
        if span.is_recording():
            _describe_request(run, span, purpose)
        call = ModelCall(run, span, labels, on_start)
        try:
            yield call
        except BaseException as error:
            labels = labels | {"error.type": spans.error_type(error)}
            if isinstance(error, ModelError) and error.status:
                span.set_attribute("http.response.status_code", error.status)
            disclose(run, span, lambda: {"exception.message": str(error)})  # noqa: F821 (it is called at once)
            raise
        finally:
            metrics.chat_duration.record(perf_counter() - call.started, labels)


async def wait_to_retry(seconds: float) -> None:
    with spans.span("warmloop.retry", {"warmloop.retry.delay": float(seconds)}):
        await anyio.sleep(seconds)


def _describe_request(run: Run, span: Span, purpose: Purpose) -> None:
    state, prefix = run.state, run.state.prefix
    attributes: Json = {"gen_ai.conversation.id": run.conversation.id, "warmloop.request.purpose": purpose}
    if prefix and purpose != "one_off":
        attributes["warmloop.delivery"] = prefix.delivery
        if state.context and isinstance(state.context[0].speech, Summary):
            attributes["gen_ai.conversation.compacted"] = True
    span.set_attributes(attributes)
    if prefix and purpose == "turn":
        system = [{"type": "text", "content": prefix.system}] if prefix.system and not run.turns else None
        disclose(run, span, lambda: {"gen_ai.system_instructions": system, "gen_ai.input.messages": new_input(state)})


def _response(message: Json, bill: Bill) -> Json:
    cache, stop_reason = bill.cache, message.get("stop_reason")
    return spans.known(
        {
            "gen_ai.response.id": message.get("id"),
            "gen_ai.response.model": message.get("model"),
            "gen_ai.response.finish_reasons": stop_reason and (stop_reason,),
            "warmloop.cost": bill.cost,
            "warmloop.cache.outcome": cache.outcome,
            "warmloop.cache.expected_tokens": cache.expected_tokens,
            "warmloop.cache.cause": cache.cause,
            "warmloop.cache.detail": cache.detail or None,
            "warmloop.cache.lost": cache.lost if cache.cause else None,
            "warmloop.cache.api_reason": api_reason(message),
        }
    )
