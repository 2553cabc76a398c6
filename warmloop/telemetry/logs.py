"""Logs go through structlog into the host's `logging` set-up, which this package never configures."""

import logging
import traceback

import structlog
from opentelemetry import trace
from structlog.stdlib import BoundLogger
from structlog.typing import EventDict

# `logging` raises on an extra with one of these names, and the host may have bound any name.
_RESERVED = frozenset(vars(logging.makeLogRecord({}))).union(("message", "asctime"))


def get_logger(name: str) -> BoundLogger:
    """Return a logger whose keyword arguments, and the ids of the moment, become attributes of the log record."""
    return BoundLogger(
        logging.getLogger(name),
        processors=[
            structlog.stdlib.filter_by_level,
            _add_ids,
            structlog.stdlib.PositionalArgumentsFormatter(),
            structlog.stdlib.render_to_log_kwargs,
        ],
        context={},
    )


def stack_of(error: BaseException) -> str:
    """Where an exception and its causes were raised. It has no messages and no source, as either may hold secrets."""
    chain = [error]
    while len(chain) < 10:
        last = chain[-1]
        cause = last.__cause__ or (None if last.__suppress_context__ else last.__context__)
        if cause is None and isinstance(last, BaseExceptionGroup):
            cause = last.exceptions[0]
        if cause is None or cause in chain:
            break
        chain.append(cause)
    lines = []
    for each in reversed(chain):
        lines.append("Traceback (most recent call last):")
        for frame, number in list(traceback.walk_tb(each.__traceback__))[-50:]:
            lines.append(f'  File "{frame.f_code.co_filename}", line {number}, in {frame.f_code.co_name}')
        lines.append(type(each).__name__)
    return "\n".join(lines)


def _add_ids(_logger: object, _method: str, event: EventDict) -> EventDict:
    ids = {key: value for key, value in structlog.contextvars.get_contextvars().items() if key not in _RESERVED}
    if (span := trace.get_current_span().get_span_context()).is_valid:
        ids |= {"trace_id": trace.format_trace_id(span.trace_id), "span_id": trace.format_span_id(span.span_id)}
    return {**ids, **event}
