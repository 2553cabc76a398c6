"""Logs go through structlog into the host's `logging` set-up, which this package never configures."""

import logging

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


def _add_ids(_logger: object, _method: str, event: EventDict) -> EventDict:
    ids = {key: value for key, value in structlog.contextvars.get_contextvars().items() if key not in _RESERVED}
    if (span := trace.get_current_span().get_span_context()).is_valid:
        ids |= {"trace_id": trace.format_trace_id(span.trace_id), "span_id": trace.format_span_id(span.span_id)}
    return {**ids, **event}
