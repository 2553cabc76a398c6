"""Which failures pass by themselves, and how long to wait for that."""

from dataclasses import dataclass

LONGEST_WAIT = 60.0
"""Seconds. A longer `retry-after` is cut to this."""

_LASTING_ERRORS = frozenset(
    {
        "invalid_request_error",
        "authentication_error",
        "billing_error",
        "permission_error",
        "not_found_error",
        "request_too_large",
        "validationException",
        "enforced_spend_limit_reached",
    }
)


@dataclass(frozen=True, slots=True)
class Failure:
    """A request that got no whole reply."""

    message: str
    status: int | None = None
    """`None` where the connection failed, and 200 where the stream did."""
    kind: str | None = None
    code: str | None = None
    body: object = None
    retry_after: float | None = None
    should_retry: bool | None = None
    """The server's own word on it."""
    paths: tuple[str, ...] = ()
    """Where in the request the API says that the fault is, such as `messages.3.content.0`."""
    request_id: str | None = None

    @property
    def is_overload(self) -> bool:
        """Bedrock and Vertex, and gateways before them, say so with a 503."""
        return self.status in (503, 529) or self.kind in ("overloaded_error", "serviceUnavailableException")

    @property
    def is_transient(self) -> bool:
        if self.should_retry is not None:
            return self.should_retry
        if self.code in _LASTING_ERRORS:
            return False
        if self.status is None or self.status == 200:
            return self.kind not in _LASTING_ERRORS
        return self.status in (408, 409, 429) or self.status >= 500


def delay(failure: Failure, attempt: int, jitter: float) -> float:
    """Seconds to wait after the given attempt, counted from 1. `jitter` is a random number below 1."""
    if failure.retry_after is not None:
        return min(max(failure.retry_after, 0.0), LONGEST_WAIT)
    return min(0.5 * 2.0 ** min(attempt - 1, 16), LONGEST_WAIT) * (1 - jitter / 4)
