"""Spans that say what happened and how it failed, but hold no text from users, tools or models."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeAlias

from opentelemetry import context, trace
from opentelemetry.trace import INVALID_SPAN, Span, SpanKind, StatusCode

Attributes: TypeAlias = Mapping[str, Any]

_tracer = trace.get_tracer("warmloop")
_STACK_FRAMES = 12


@contextmanager
def span(name: str, attributes: Attributes | None = None, kind: SpanKind = SpanKind.INTERNAL) -> Iterator[Span]:
    """A child of the current span, and current itself within the block."""
    started = _tracer.start_span(name, kind=kind, attributes=known(attributes or {}))
    if started is INVALID_SPAN:  # nobody traces
        yield started
        return
    token = context.attach(trace.set_span_in_context(started))
    try:
        yield started
    except BaseException as error:
        fail(started, error)
        raise
    finally:
        context.detach(token)
        started.end()


def mark(name: str, attributes: Attributes) -> None:
    """A span for something that took no time here."""
    _tracer.start_span(name, attributes=known(attributes)).end()


def annotate(attributes: Attributes) -> None:
    trace.get_current_span().set_attributes(known(attributes))


def known(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def error_type(error: BaseException) -> str:
    return type(error).__name__ if isinstance(error, Exception) else "cancelled"


def fail(failed: Span, error: BaseException | str) -> None:
    """Record an exception's type and stack, or just a kind of failure. Source lines can hold literals, so none goes."""
    if not failed.is_recording():
        return
    kind = error if isinstance(error, str) else error_type(error)
    failed.set_attribute("error.type", kind)
    failed.set_status(StatusCode.ERROR)
    if isinstance(error, Exception):
        frames = list(traceback.walk_tb(error.__traceback__))[-_STACK_FRAMES:]
        lines = (f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}' for frame, line in frames)
        failed.add_event("exception", {"exception.type": kind, "exception.stacktrace": "\n".join(lines)})


@contextmanager
def mcp_connection(server: str) -> Iterator[Callable[[], None]]:
    """Around the whole life of a connection. Yields what to call once it is up, which ends the span."""
    started = _tracer.start_span("warmloop.mcp.connect", attributes={"warmloop.mcp.server": server})
    try:
        with trace.use_span(started, record_exception=False, set_status_on_exception=False):
            yield started.end
    except BaseException as error:
        fail(started, error)
        raise
    finally:
        if started.is_recording():
            started.end()
