"""Spans and counts for a run, its calls, its searches and its rewrites. Tools appear by id, and never by schema."""

from __future__ import annotations

import uuid
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import wraps
from time import perf_counter
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeAlias, TypeVar

from opentelemetry import trace
from structlog.contextvars import bound_contextvars, get_contextvars

from warmloop.conversation.blocks import text_block, text_of
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.entries import Answer, Discovery, Entry, Preload, Reply, StepDown, Summary
from warmloop.conversation.events import CallFinished, CallStarted, Compacted, Event, ToolsFound
from warmloop.conversation.result import Result, ToolCall
from warmloop.conversation.searches import Search
from warmloop.conversation.usage import total_lost
from warmloop.runtime.builtin import RESERVED_NAMES
from warmloop.runtime.tracing.opt_in import disclose
from warmloop.telemetry import content, metrics, spans
from warmloop.telemetry.legible import message_of
from warmloop.telemetry.logs import get_logger

if TYPE_CHECKING:
    from warmloop.runtime.calls.gate import Outcome
    from warmloop.runtime.run import Run

log = get_logger(__name__)

P = ParamSpec("P")
T = TypeVar("T")
Step: TypeAlias = Callable[Concatenate["Run", P], Coroutine[Any, Any, T]]

_LISTED_TOOLS = 10


@dataclass(slots=True)
class _Tally:
    calls: int = 0
    started: set[str] = field(default_factory=set)
    unused: set[str] = field(default_factory=set)


_tally: ContextVar[_Tally] = ContextVar("tally")


def step(name: str) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Coroutine[Any, Any, T]]]:
    """Give a function the span `warmloop.NAME`."""

    def decorate(function: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
        @wraps(function)
        async def traced(*args: P.args, **kwargs: P.kwargs) -> T:
            with spans.span(f"warmloop.{name}"):
                return await function(*args, **kwargs)

        return traced

    return decorate


def agent_run(drive: Step[P, Result[Any]]) -> Step[P, Result[Any]]:
    @wraps(drive)
    async def traced(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Result[Any]:
        name, conversation, bound = run.settings.name, run.conversation.id, get_contextvars()
        run_id = str((bound.get("conversation_id") == conversation and bound.get("run_id")) or uuid.uuid4().hex)
        labels = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": metrics.agent_label(name)}
        attributes = labels | {
            "gen_ai.agent.name": name,
            "gen_ai.provider.name": run.session.endpoint.provider,
            "gen_ai.request.model": run.settings.model,
            "gen_ai.conversation.id": conversation,
            "warmloop.run.id": run_id,
        }
        token, started = _tally.set(tally := _Tally()), perf_counter()
        with (
            bound_contextvars(conversation_id=conversation, run_id=run_id),
            spans.span(f"invoke_agent {name}", attributes) as span,
        ):
            try:
                result = await drive(run, *args, **kwargs)
                tally.unused -= {call.tool for call in result.pending}
                span.set_attribute("warmloop.run.status", result.status)
                disclose(run, span, lambda: _exchange(run, result))
                return result
            except BaseException as error:
                labels |= {"error.type": spans.error_type(error)}
                _disclose_error(run, error)
                raise
            finally:
                _tally.reset(token)
                _close_run(run, tally, labels, perf_counter() - started)

    return traced


def _exchange(run: Run, result: Result[Any]) -> Json:
    prompt = getattr(run.state.prompt and run.state.prompt.speech, "content", ())
    return {
        "gen_ai.input.messages": [content.message("user", prompt)],
        "gen_ai.output.messages": [content.message("assistant", [text_block(result.text)])],
    }


def _close_run(run: Run, tally: _Tally, labels: Json, seconds: float) -> None:
    # Tokens stand on `chat` spans alone, as a backend adds up all that it finds.
    lost = total_lost(run.cache)
    spans.annotate({"warmloop.run.cost": run.cost, "warmloop.run.lost": lost, "warmloop.run.unused": len(tally.unused)})
    metrics.run_duration.record(seconds, labels)
    metrics.run_requests.record(len(run.cache), labels)
    metrics.run_calls.record(tally.calls, labels)
    if tally.unused:
        metrics.unused_tools.add(len(tally.unused))


def tool_call(execute: Step[P, Outcome]) -> Step[P, Outcome]:
    """For a function whose second argument is a `ToolCall`, or has one as its `call`."""

    @wraps(execute)
    async def traced(run: Run, /, *args: P.args, **kwargs: P.kwargs) -> Outcome:
        call: Any = getattr(args[0], "call", args[0])
        labels = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": metrics.tool_label(call.tool)}
        started = perf_counter()
        with spans.span(f"execute_tool {call.tool}", _tool_attributes(call.id, call.tool)) as span:
            try:
                outcome = await execute(run, *args, **kwargs)
                if outcome.content.is_error:
                    spans.fail(span, outcome.exception or "tool_error")
                    labels["error.type"] = "tool_error"
                _disclose_call(run, call, outcome.content.blocks, outcome.exception)
                return outcome
            except BaseException as error:
                labels["error.type"] = spans.error_type(error)
                raise
            finally:
                metrics.tool_duration.record(perf_counter() - started, labels)

    return traced


def _tool_attributes(call_id: str, tool: str) -> Json:
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": call_id,
    }


def _disclose_call(run: Run, call: ToolCall, blocks: Iterable[Json], error: Exception | None) -> None:
    disclose(
        run,
        trace.get_current_span(),
        lambda: {"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": text_of(blocks)},
    )
    if error:
        _disclose_error(run, error)


def _disclose_error(run: Run, error: BaseException) -> None:
    disclose(run, trace.get_current_span(), lambda: {"exception.message": message_of(error)})


def observe_event(run: Run, event: Event) -> None:
    tally = _tally.get(None) or _Tally()
    match event:
        case CallStarted(call):
            tally.calls += 1
            tally.started.add(call.id)
            tally.unused.discard(call.tool)
        case CallFinished(call) if call.id in tally.started:
            tally.started.remove(call.id)
        case CallFinished(call):
            tally.unused.discard(call.tool)
            # The name of a tool that doesn't exist is the model's own text.
            name = call.tool if call.tool in RESERVED_NAMES or run.session.catalog.get(call.tool) else "unknown"
            with spans.span(
                "warmloop.refusal", {"warmloop.refusal.tool": name, "gen_ai.tool.call.id": call.id}
            ) as span:
                spans.fail(span, event.exception or "refused")
                _disclose_call(run, call, event.content, event.exception)
        case ToolsFound() if event.scores:
            scores = [round(float(score), 3) for score in event.scores[:_LISTED_TOOLS]]
            spans.annotate({"warmloop.search.tools": event.tools[:_LISTED_TOOLS], "warmloop.search.scores": scores})
        case Compacted():
            metrics.compactions.add(1)


def observe_entry(run: Run, entry: Entry, searches: Iterable[Search]) -> None:
    """Look at an entry that the log is about to take, and at the searches that it ends."""
    for search in searches:
        # A local search has its span open already.
        with spans.span("warmloop.search") if search.is_server else nullcontext():
            _observe_search(run, search)
    match entry:
        case Answer() if (call := run.state.calls.get(entry.call_id)) and call.started and (tally := _tally.get(None)):
            tally.started.add(call.id)  # one that an earlier run began was interrupted, not refused
        case Reply() if any(block["type"] == "compaction" for block in entry.blocks):
            spans.mark("warmloop.compaction", {"warmloop.compaction.server": True})
        case Preload():
            spans.mark("warmloop.rediscovery", _loaded("warmloop.rediscovery", entry.found))
        case Summary():
            spans.annotate({"warmloop.compaction.summary_tokens": estimate_tokens(entry.text)})
        case StepDown():
            log.info("Going on without %s.", entry.feature, feature=entry.feature)
            metrics.steps_down.add(1, {"warmloop.feature": entry.feature.partition(":")[0]})
            with spans.span("warmloop.step_down", {"warmloop.feature": entry.feature}) as span:
                disclose(run, span, lambda: {"warmloop.step_down.evidence": entry.evidence})


def _observe_search(run: Run, search: Search) -> None:
    labels = {"warmloop.search.side": "server" if search.is_server else "local"}
    metrics.searches.add(1, labels)
    if not search.tools:
        metrics.empty_searches.add(1, labels)
    if tally := _tally.get(None):
        tally.unused.update(each.tool for each in search.loaded)
    if (span := trace.get_current_span()).is_recording():
        hits: Json = {"warmloop.search.hits": len(search.tools), "warmloop.search.tools": search.tools[:_LISTED_TOOLS]}
        span.set_attributes(labels | hits | _loaded("warmloop.search", search.loaded))
        disclose(run, span, lambda: {"warmloop.search.query": search.query, "warmloop.search.missed": search.missed})


def _loaded(namespace: str, found: Sequence[Discovery]) -> Json:
    return {
        f"{namespace}.loaded": len(found),
        f"{namespace}.loaded_tools": [each.tool for each in found[:_LISTED_TOOLS]],
        f"{namespace}.tokens_added": sum(estimate_tokens(each.definition) for each in found),
    }
