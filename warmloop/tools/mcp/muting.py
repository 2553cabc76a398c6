"""The SDK's logs and spans quote URLs, arguments and what servers say, so on our connections there are none.

All our use of the SDK happens inside an `exchange()`. The host's own clients are logged and traced as before.
"""

import logging
from typing import Any

from mcp.shared import _otel
from opentelemetry.trace import NoOpTracer, Span, Tracer

from warmloop.tools.mcp.channel import current_exchange

# The logger of the SDK's session, and those of its HTTP stack, some of which don't exist before the first request.
_OTHER_LOGGERS = ("client", "httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks")))


def mute_sdk() -> None:
    # A filter doesn't reach the records of a logger's children, so each logger needs its own.
    own_loggers = [name for name in list(logging.root.manager.loggerDict) if name.startswith("mcp.")]
    for name in (*own_loggers, *_OTHER_LOGGERS):
        logging.getLogger(name).addFilter(_is_not_ours)
    # The SDK takes no tracer and has no switch, and a sampler need not heed an unsampled parent.
    if not isinstance(_otel._tracer, _UnlessOurs):
        _otel._tracer = _UnlessOurs(_otel._tracer)


def _is_not_ours(_: object = None) -> bool:
    return current_exchange.get() is None


class _UnlessOurs(NoOpTracer):
    """On our connections it only passes on the current trace context, so that a server's spans hang under ours."""

    def __init__(self, real: Tracer) -> None:
        self._real = real

    def start_span(self, *args: Any, **kwargs: Any) -> Span:
        if _is_not_ours():
            return self._real.start_span(*args, **kwargs)
        return super().start_span(*args, **kwargs)
