"""One `chat` span for each request that is sent, so that the spans' tokens add up to the bill."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter

from opentelemetry.trace import Span, SpanKind

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Prompt, Summary
from warmloop.conversation.errors import ModelError
from warmloop.conversation.state import State
from warmloop.conversation.usage import Bill
from warmloop.policies.cache.diagnosis import Purpose, api_reason
from warmloop.telemetry import content, metrics, spans
from warmloop.telemetry.content import Capture
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_SHARED_LABELS = ("gen_ai.provider.name", "server.address", "server.port")
_MODALITY = {"gen_ai.token.modality": "unknown"}  # the API doesn't count text and images apart


class ChatSpan:
    def __init__(self, span: Span, labels: Json, capture: Capture) -> None:
        self._span, self._labels, self._capture = span, labels, capture
        self._started = perf_counter()

    def first_chunk(self) -> None:
        waited = perf_counter() - self._started
        self._span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        metrics.first_chunk.record(waited, self._labels)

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
            finished = {"finish_reason": message.get("stop_reason")}
            blocks = message.get("content") or ()
            self._capture(
                self._span, lambda: {"gen_ai.output.messages": [content.message("assistant", blocks) | finished]}
            )

    def _count(self, tokens: Json, bill: Bill) -> None:
        labels, cache = self._labels, bill.cache
        with_modality = labels | _MODALITY
        for name, count in tokens.items():
            metrics.tokens[name].add(count, with_modality)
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
def chat_span(common: Json, capture: Capture, purpose: Purpose, state: State) -> Iterator[ChatSpan]:
    """`common` are the attributes that the request shares with its run."""
    model = common["gen_ai.request.model"]
    labels = {"gen_ai.operation.name": "chat"} | {name: common[name] for name in _SHARED_LABELS}
    attributes = common | labels | {"warmloop.request.purpose": purpose}
    labels["gen_ai.request.model"] = metrics.model_label(model)
    refreshing = spans.span("warmloop.refresh") if purpose in ("refresh", "prefix") else nullcontext()
    with (
        refreshing,
        spans.span(f"chat {model}", attributes, SpanKind.CLIENT) as span,
        metrics.timed(metrics.chat_duration, labels),
    ):
        if span.is_recording() and state.prefix and purpose != "one_off":
            span.set_attribute("warmloop.delivery", state.prefix.delivery)
            if state.context and isinstance(state.context[0].entry, Summary):
                span.set_attribute("gen_ai.conversation.compacted", True)
            if purpose == "turn":
                capture(span, lambda: _new_input(state))
        try:
            yield ChatSpan(span, labels, capture)
        except BaseException as error:
            if isinstance(error, ModelError) and error.status:
                span.set_attribute("http.response.status_code", error.status)
            capture.error(span, error)
            raise


def _new_input(state: State) -> Json:
    """What the model hasn't answered yet. The whole history on each span would grow with the square of its length."""
    items, system = state.unanswered, state.prefix.system if state.prefix else ""
    starts_run = system and any(isinstance(item.entry, Prompt) for item in items)
    return {
        "gen_ai.system_instructions": starts_run and [{"type": "text", "content": system}],
        "gen_ai.input.messages": content.messages(items),
    }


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
