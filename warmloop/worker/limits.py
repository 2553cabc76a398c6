"""Limits on a request, checked before it is parsed. Parsing costs by the value, far more than by the byte."""

from starlette.requests import Request
from starlette.types import Message, Receive

from warmloop.worker.access import HttpError

MAX_JSON_VALUES = 10_000
MAX_HEADERS = 200
MAX_QUERY_BYTES = 2048


def check_head(request: Request) -> None:
    if len(request.scope["headers"]) > MAX_HEADERS:
        raise HttpError(431, f"the request has more than {MAX_HEADERS} headers")
    if len(request.scope["query_string"]) > MAX_QUERY_BYTES:
        raise HttpError(414, f"the query is over the limit of {MAX_QUERY_BYTES} bytes")


def bounded_body(request: Request, max_bytes: int) -> Receive:
    """The request's `receive`, which gives the body in one piece, if that is within the limits."""
    too_large = f"the body is over the limit of {max_bytes} bytes"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HttpError(413, too_large)

    async def receive() -> Message:
        body = bytearray()
        while (message := await request.receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > max_bytes:
                raise HttpError(413, too_large)
            if not message.get("more_body"):
                return {**message, "body": _checked(bytes(body))}
        return message

    return receive


def _checked(body: bytes) -> bytes:
    if b"\0" in body:  # Python would read it as UTF-16 or UTF-32, whose values we can't count
        raise HttpError(400, "the body must be JSON in UTF-8")
    if _has_too_many_values(body):
        raise HttpError(413, f"the body has more than {MAX_JSON_VALUES} JSON values")
    return body


def _has_too_many_values(body: bytes) -> bool:
    """Count the commas and opening brackets outside strings: one comes before each value but the outermost."""
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_JSON_VALUES:  # a value and its key have four at most
        return True
    syntax = b"".join(unescaped.split(b'"')[::2])
    return sum(map(syntax.count, b",[{")) >= MAX_JSON_VALUES
