"""The SDK's logs and spans quote URLs, arguments and what servers say, so on our connections they are muted.

All our use of the SDK happens inside `muted()`. The host's own clients are logged and traced as before.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mcp.client import MCPMessage, SendNext
from opentelemetry import context, propagate, trace

from warmloop.conversation.encoding import Json
from warmloop.telemetry import spans

_OTHER_LOGGERS = (
    "client",  # the SDK's session
    "httpx2",
    *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks")),
    "opentelemetry.sdk.trace",  # warns of each write to a span that `end_sdk_span` has ended
)

_caller: ContextVar[context.Context | None] = ContextVar("caller", default=None)
"""The trace context around `muted()`."""


def filter_logs() -> None:
    # A filter doesn't reach the records of a logger's children, so each logger needs its own.
    own_loggers = [name for name in list(logging.root.manager.loggerDict) if name.startswith("mcp.")]
    for name in (*own_loggers, *_OTHER_LOGGERS):
        logging.getLogger(name).addFilter(_is_not_ours)


def _is_not_ours(_: logging.LogRecord) -> bool:
    return _caller.get() is None


@contextmanager
def muted() -> Iterator[None]:
    """Drop the SDK's log records, and give its spans an unsampled parent, which most samplers heed."""
    outer = _caller.get()
    token = _caller.set(context.get_current() if outer is None else outer)
    ours = trace.get_current_span().get_span_context()
    unsampled = trace.NonRecordingSpan(trace.SpanContext(ours.trace_id or 1, ours.span_id or 1, is_remote=False))
    try:
        with trace.use_span(unsampled):
            yield
    finally:
        _caller.reset(token)


@contextmanager
def unmuted() -> Iterator[None]:
    """For the application's own code, when the SDK calls back."""
    attached = context.attach(_caller.get() or context.Context())
    token = _caller.set(None)
    try:
        yield
    finally:
        _caller.reset(token)
        context.detach(attached)


async def end_sdk_span(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """Middleware that sends our own trace context, and ends the SDK's span before it can record an error's text."""
    if message.is_notification:
        return await call_next(message)
    carrier: Json = dict.fromkeys(propagate.get_global_textmap().fields)
    propagate.inject(carrier, _caller.get())
    try:
        return await call_next(message.with_meta(carrier))
    except Exception as error:
        sdk_span = trace.get_current_span()
        spans.fail(sdk_span, error)
        sdk_span.end()
        raise
