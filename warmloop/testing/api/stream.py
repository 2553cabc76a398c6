"""A message as the events of a stream, and back."""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy

from pydantic_core import from_json

from warmloop.testing.api.wire import Json

CHUNK = 24
MAX_CHUNKS = 40
OPENING_USAGE = ("cache_creation", "service_tier", "speed", "inference_geo")
CLOSING_FIELDS = ("stop_reason", "stop_sequence", "stop_details", "container")


def to_events(message: Json, *, cut: bool = False) -> list[Json]:
    """With `cut`, the last block is a call whose JSON stops half way."""
    closing = {name: message[name] for name in CLOSING_FIELDS if name in message}
    edits = {name: message[name] for name in ("context_management",) if name in message}
    opening: Json = {name: value for name, value in message.items() if name not in edits}
    usage = {name: value for name, value in message["usage"].items() if name not in ("iterations", "server_tool_use")}
    if usage.get("output_tokens"):
        usage["output_tokens"] = 1
    opening |= {**dict.fromkeys(closing), "content": [], "usage": usage}
    events: list[Json] = [{"type": "message_start", "message": opening}, {"type": "ping"}]
    for index, block in enumerate(message["content"]):
        start, deltas = _split(block, cut and index == len(message["content"]) - 1)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    usage = {k: v for k, v in message["usage"].items() if k not in OPENING_USAGE}
    return [*events, {"type": "message_delta", "delta": closing, "usage": usage, **edits}, {"type": "message_stop"}]


def _split(block: Json, cut: bool) -> tuple[Json, list[Json]]:
    match block:
        case {"type": "text", "text": text}:
            return block | {"text": ""}, [{"type": "text_delta", "text": piece} for piece in _pieces(text)]
        case {"type": "thinking", "thinking": text, "signature": signature}:
            deltas = [{"type": "thinking_delta", "thinking": piece} for piece in _pieces(text)]
            deltas.append({"type": "signature_delta", "signature": signature})
            return block | {"thinking": "", "signature": ""}, deltas
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "input": arguments}:
            text = json.dumps(arguments, ensure_ascii=False) if arguments or cut else ""
            pieces = ["", *_pieces(text[: len(text) // 2] if cut else text)]
            return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": p} for p in pieces]
        case {"type": "compaction"}:
            fields: Json = {name: block[name] for name in ("content", "encrypted_content") if name in block}
            return block | dict.fromkeys(fields), [{"type": "compaction_delta", **fields}]
    return block, []


def _pieces(text: str) -> Iterator[str]:
    size = max(CHUNK, len(text) // MAX_CHUNKS + 1)
    return (text[start : start + size] for start in range(0, len(text), size))


def from_events(events: Iterable[Json]) -> Json:
    """The message that a recorded stream spells."""
    message: Json = {"content": [], "usage": {}}
    arguments = ""
    for event in deepcopy(events):
        match event:
            case {"type": "message_start"}:
                message |= event["message"]
            case {"type": "content_block_start"}:
                message["content"].append(event["content_block"])
                arguments = ""
            case {"delta": {"type": "input_json_delta", "partial_json": piece}}:
                arguments += piece
            case {"delta": {"type": "citations_delta", "citation": citation}}:
                block = message["content"][-1]
                block["citations"] = [*(block.get("citations") or ()), citation]
            case {"type": "content_block_delta", "delta": delta}:
                block = message["content"][-1]
                block |= {k: (block.get(k) or "") + v for k, v in delta.items() if k != "type" and v}
            case {"type": "content_block_stop"} if arguments:
                message["content"][-1]["input"] = from_json(arguments, allow_partial=True)
            case {"type": "message_delta"}:
                message |= event["delta"] | {"usage": message["usage"] | event.get("usage", {})}
    return message
