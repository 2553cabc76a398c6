"""Shared basics: token counts, digests, errors and field checks."""

import math
from hashlib import blake2b
from typing import Any

from pydantic_core import to_json

Json = dict[str, Any]

BYTES_PER_TOKEN = 2.5
SHORT, LONG = 300, 3600
LATEST_VERSION = "2026-10-21"
ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    418: "script_error",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def count_tokens(value: Any) -> int:
    """The emulated size of a text, or of any other value as compact JSON."""
    encoded = value.encode() if isinstance(value, str) else to_json(value)
    return math.ceil(len(encoded) / BYTES_PER_TOKEN)


def digest(*values: Any) -> int:
    """A 64-bit hash. It is an integer because tuples of integers hash quickly, and alike in every process."""
    return int.from_bytes(blake2b(to_json(values), digest_size=8).digest())


class ApiError(Exception):
    """An answer other than 200."""

    def __init__(
        self, message: str, status: int = 400, *, code: str | None = None, details: Json | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.details = ({"error_code": code} if code else {}) | (details or {})
        self.headers: dict[str, str] = {}

    def body(self) -> Json:
        kind = ERROR_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        details = {"details": self.details} if self.details else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}


class InjectedError(ApiError):
    """An error that the test asked for, so not the client's fault."""


class ScriptError(ApiError):
    """A script that can't be played. The status is 418, which no client retries or blames a feature for."""

    def __init__(self, message: str) -> None:
        super().__init__(f"Script error: {message}", 418)


def extra_input(path: str) -> str:
    return f"{path}: Extra inputs are not permitted"


def unknown_tag(path: str, tag: str) -> str:
    return f"{path}: Input tag '{tag}' found using 'type' does not match any of the expected tags"


def check_fields(value: Any, path: str, required: dict[str, Any], optional: dict[str, Any] | None) -> None:
    """Reject a missing or mistyped field, and an unknown one unless `optional` is None."""
    if not isinstance(value, dict):
        raise ApiError(f"{path or 'body'}: Input should be a valid dictionary")
    prefix = f"{path}." if path else ""
    for name in required:
        if name not in value:
            raise ApiError(f"{prefix}{name}: Field required")
    for name, item in value.items():
        kind = required.get(name) or (object if optional is None else optional.get(name))
        if kind is None:
            raise ApiError(extra_input(f"{prefix}{name}"))
        if not isinstance(item, kind):
            raise ApiError(f"{prefix}{name}: Input should be a valid {getattr(kind, '__name__', kind)}")


def read_marker(holder: Json, path: str) -> tuple[int, ...]:
    """The TTL in seconds of the cache marker on a block, a tool or a body, if it has one."""
    marker = holder.get("cache_control")
    if marker is None:
        return ()
    path = f"{path}.cache_control".lstrip(".")
    check_fields(marker, path, {"type": str}, {"ttl": str})
    if marker["type"] != "ephemeral":
        raise ApiError(f"{path}.type: Input should be 'ephemeral'")
    ttl = {"5m": SHORT, "1h": LONG}.get(marker.get("ttl", "5m"))
    if ttl is None:
        raise ApiError(f"{path}.ttl: Input should be '5m' or '1h'")
    return (ttl,)
