"""Finds a server's messages in its output. Servers print banners and debug lines among them, and break the rules."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from mcp.types import INTERNAL_ERROR, PARSE_ERROR, ErrorData, JSONRPCError, JSONRPCMessage, jsonrpc_message_adapter

_MOST_TRIES = 20
_START = re.compile(r'^\{|\{\s*"(?:jsonrpc|id|result|error|method|params)"')
_ID = r'"id"\s*:\s*"?(\d{1,18})"?'
_VERSION = r'"jsonrpc"\s*:\s*"2\.0"'
# An id beside the version, or at either end, is the message's own, and not one in its result.
_OWN_ID = re.compile(rf"{_VERSION}\s*,\s*{_ID}|{_ID}\s*,\s*{_VERSION}|^\s*\{{\s*{_ID}|{_ID}\s*\}}\s*$")
_ASKED_OF_CLIENTS = ("ping", "elicitation/", "sampling/", "roots/", "notifications/")
_REQUEST = re.compile(rf'(?:{_VERSION}\s*,|{_ID}\s*,|\{{)\s*"method"')

_decoder = json.JSONDecoder(strict=False)


def messages_in(line: str) -> Iterator[JSONRPCMessage]:
    """Yield the messages on a line, whatever is printed before, between or after them."""
    position = 0
    for _ in range(_MOST_TRIES):
        if not (start := _START.search(line, position)):
            return
        position = start.end()
        with suppress(ValueError, RecursionError):
            value, position = _decoder.raw_decode(line, start.start())
            # A debug line may quote one of our own requests.
            if start.start() == 0 or str(value.get("method", "ping")).startswith(_ASKED_OF_CLIENTS):
                yield jsonrpc_message_adapter.validate_python(_mended(value), by_name=False)


def failure_in(line: str) -> JSONRPCError | None:
    """The error for the request that a line was meant to answer, given that it holds no message."""
    if '"jsonrpc"' not in line or _REQUEST.search(line[:100]) or not (found := _OWN_ID.search(line)):
        return None
    error = ErrorData(code=PARSE_ERROR, message="its answer is not valid JSON-RPC")
    return JSONRPCError(jsonrpc="2.0", id=int(next(filter(None, found.groups()))), error=error)


def _mended(value: dict[str, Any]) -> dict[str, Any]:
    match value:
        case {"id": _, "result": result} if not value.get("error"):
            result = result if isinstance(result, dict) else {"content": result}
            return {"jsonrpc": value.get("jsonrpc"), "id": value["id"], "result": result}
        case {"id": _, "error": {"code": int(), "message": str()}}:
            pass
        case {"id": _, "error": error} if error:
            return value | {"error": {"code": INTERNAL_ERROR, "message": str(error)}}
    return value
