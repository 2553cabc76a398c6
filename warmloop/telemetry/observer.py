"""Spans and counts for one run, made from the plain values that it is shown. Tools appear by id, never by schema."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from opentelemetry import trace
from opentelemetry.trace import Span
from structlog.contextvars import bound_contextvars, get_contextvars

from warmloop.conversation.blocks import text_block, text_of
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.entries import (
    Clearing,
    Discovery,
    Entry,
    Preload,
    Reply,
    SideRequest,
    StepDown,
    Summary,
    Withdrawal,
)
from warmloop.conversation.events import CallFinished, ToolsFound
from warmloop.conversation.result import Result, ToolCall
from warmloop.conversation.searches import Search
from warmloop.conversation.state import State
from warmloop.conversation.usage import Bill, Total, total_lost
from warmloop.policies.cache.diagnosis import Purpose
from warmloop.telemetry import content, metrics, spans
from warmloop.telemetry.chat import ChatSpan, chat_span
from warmloop.telemetry.content import Capture
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_LISTED_TOOLS = 10


class Observer:
    def __init__(
        self,
        *,
        agent: str,
        provider: str,
        server: tuple[str, int],
        model: str,
        conversation_id: str,
        secrets: Callable[[], Iterable[str]],
    ) -> None:
        self._agent, self._conversation_id, self._capture = agent, conversation_id, Capture(secrets)
        self._common = {
            "gen_ai.provider.name": provider,
            "gen_ai.request.model": model,
            "gen_ai.conversation.id": conversation_id,
        }
        self._server = {"server.address": server[0], "server.port": server[1]}
        self._calls = 0
        self._unused: set[str] = set()
        self._preloaded: dict[str, bool] = {}
        """Whether each tool that a profile loaded has been called."""
        self._bills: list[Bill] = []

    def note_model(self, model: str) -> None:
        """The run's later requests are for another model."""
        self._common["gen_ai.request.model"] = model

    @contextmanager
    def run(self) -> Iterator[None]:
        bound, conversation = get_contextvars(), self._conversation_id
        run_id = str((bound.get("conversation_id") == conversation and bound.get("run_id")) or uuid.uuid4().hex)
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": metrics.agent_label(self._agent)}
        attributes = labels | self._common | {"gen_ai.agent.name": self._agent, "warmloop.run.id": run_id}
        with (
            bound_contextvars(conversation_id=conversation, run_id=run_id),
            spans.span(f"invoke_agent {self._agent}", attributes) as span,
        ):
            try:
                with metrics.timed(metrics.run_duration, labels):
                    yield
            except BaseException as error:
                self._capture.error(span, error)
                raise
            finally:
                self._count_run(span, labels)

    def _count_run(self, span: Span, labels: Json) -> None:
        if span.is_recording():  # tokens stand on `chat` spans alone, as a backend adds up all that it finds
            cost, lost = Total.of(self._bills).cost, total_lost(bill.cache for bill in self._bills)
            spans.annotate(
                {"warmloop.run.cost": cost, "warmloop.run.lost": lost, "warmloop.run.unused": len(self._unused)}
            )
        if self._preloaded:
            for key, is_used in (("used", True), ("unused", False)):
                tools = [tool for tool, was_called in self._preloaded.items() if was_called == is_used]
                span.set_attribute(f"warmloop.run.preloads_{key}", tools)
        metrics.run_requests.record(len(self._bills), labels)
        metrics.run_calls.record(self._calls, labels)
        if self._unused:
            metrics.unused_tools.add(len(self._unused))

    def result(self, result: Result[Any]) -> None:
        self._unused -= {call.tool for call in result.pending}
        span, prompt = trace.get_current_span(), result.conversation.state.prompt
        span.set_attribute("warmloop.run.status", result.status)
        self._capture(
            span,
            lambda: {
                "gen_ai.input.messages": content.messages(filter(None, [prompt])),
                "gen_ai.output.messages": [content.message("assistant", [text_block(result.text)])],
            },
        )

    def chat(self, purpose: Purpose, state: State) -> AbstractContextManager[ChatSpan]:
        return chat_span(self._common | self._server, self._capture, purpose, state)

    @contextmanager
    def tool(self, call: ToolCall) -> Iterator[Callable[[CallFinished], None]]:
        """The span of a call that runs. Yields what to call with its outcome."""
        self._calls += 1
        if call.tool in self._preloaded:
            self._preloaded[call.tool] = True
        self._unused.discard(call.tool)
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": metrics.tool_label(call.tool)}
        attributes = {"gen_ai.tool.name": call.tool, "gen_ai.tool.type": "function", "gen_ai.tool.call.id": call.id}

        def finished(outcome: CallFinished) -> None:
            if outcome.is_error:
                labels["error.type"] = "tool_error"
            self._describe_call(span, outcome, "tool_error")

        with (
            spans.span(f"execute_tool {call.tool}", labels | attributes) as span,
            metrics.timed(metrics.tool_duration, labels),
        ):
            yield finished

    def denial(self, outcome: CallFinished, *, is_known: bool) -> None:
        """A call did not run. The name of a tool that isn't known is the model's own text."""
        call = outcome.call
        self._unused.discard(call.tool)
        attributes = {"warmloop.refusal.tool": call.tool if is_known else "unknown", "gen_ai.tool.call.id": call.id}
        with spans.span("warmloop.refusal", attributes) as span:
            self._describe_call(span, outcome, "refused")

    def _describe_call(self, span: Span, outcome: CallFinished, failure: str) -> None:
        if outcome.is_error:
            spans.fail(span, outcome.exception or failure)
        arguments = outcome.call.arguments
        self._capture(
            span, lambda: {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": text_of(outcome.content)}
        )
        self._capture.error(span, outcome.exception)

    def scores(self, found: ToolsFound) -> None:
        """A local search has ranked its hits."""
        if found.scores:
            scores = [round(float(score), 3) for score in found.scores[:_LISTED_TOOLS]]
            spans.annotate({"warmloop.search.tools": found.tools[:_LISTED_TOOLS], "warmloop.search.scores": scores})

    def entry(self, entry: Entry, searches: Iterable[Search]) -> None:
        """The log has taken an entry, which ends these searches."""
        for search in searches:
            # A local search has its span open already.
            with spans.span("warmloop.search") if search.is_server else nullcontext():
                self._search(search)
        if isinstance(entry, Reply | SideRequest):
            self._bills.append(entry.bill)
        self._mark(entry)

    def _mark(self, entry: Entry) -> None:
        match entry:
            case Reply() if entry.is_compaction:
                metrics.compactions.add(1)
                spans.mark("warmloop.compaction", {"warmloop.compaction.server": True})
            case Summary():
                metrics.compactions.add(1)
                spans.annotate({"warmloop.compaction.summary_tokens": estimate_tokens(entry.text)})
            case Clearing():
                metrics.clearings.add(1)
                counts = {"warmloop.clearing.results": len(entry.results), "warmloop.clearing.tools": len(entry.tools)}
                spans.mark("warmloop.clearing", counts)
            case Preload(is_predicted=True):
                self._preloaded |= {each.tool: False for each in entry.found}
                spans.mark("warmloop.preload", _loaded("warmloop.preload", entry.found))
            case Preload():
                spans.mark("warmloop.rediscovery", _loaded("warmloop.rediscovery", entry.found))
            case Withdrawal() if entry.reason != "replaced":
                # The evidence may quote what was rejected.
                log.warning("Part of the conversation has left the context, as %s.", entry.reason.replace("_", " the "))
                attributes = {"warmloop.withdrawal.reason": entry.reason, "warmloop.withdrawal.parts": len(entry.parts)}
                with spans.span("warmloop.withdrawal", attributes) as span:
                    self._capture(span, lambda: {"warmloop.withdrawal.evidence": entry.evidence})
            case StepDown():
                log.info("Going on without %s.", entry.feature, feature=entry.feature)
                metrics.steps_down.add(1, {"warmloop.feature": entry.feature.partition(":")[0]})
                with spans.span("warmloop.step_down", {"warmloop.feature": entry.feature}) as span:
                    self._capture(span, lambda: {"warmloop.step_down.evidence": entry.evidence})

    def _search(self, search: Search) -> None:
        labels = {"warmloop.search.side": "server" if search.is_server else "local"}
        metrics.searches.add(1, labels)
        if not search.tools:
            metrics.empty_searches.add(1, labels)
        self._unused.update(each.tool for each in search.loaded)
        if (span := trace.get_current_span()).is_recording():
            hits: Json = {
                "warmloop.search.hits": len(search.tools),
                "warmloop.search.tools": search.tools[:_LISTED_TOOLS],
            }
            span.set_attributes(labels | hits | _loaded("warmloop.search", search.loaded))
            self._capture(
                span, lambda: {"warmloop.search.query": search.query, "warmloop.search.missed": search.missed}
            )


def _loaded(namespace: str, found: Sequence[Discovery]) -> Json:
    return {
        f"{namespace}.loaded": len(found),
        f"{namespace}.loaded_tools": [each.tool for each in found[:_LISTED_TOOLS]],
        f"{namespace}.tokens_added": sum(estimate_tokens(each.definition) for each in found),
    }
