"""The only way by which text from users, tools and models reaches a span: on opt-in, bounded, and without keys."""

import os
import re
from collections.abc import Iterable

from warmloop.conversation.encoding import Json, to_bytes, to_text

SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_LONGEST = 32_000
_SHORTEST_KEY = 8
_ANTHROPIC_KEY = re.compile(r"sk-ant-[\w-]+")


def is_wanted() -> bool:
    return os.environ.get(SWITCH, "").strip().lower() in ("true", "span_only", "span_and_event")


def recordable(value: object, keys: Iterable[str]) -> str:
    """A value as the text of an attribute."""
    text = value.encode(errors="replace").decode() if isinstance(value, str) else to_bytes(value).decode()
    for key in keys:
        # In `Bearer TOKEN`, it is the token alone that a server would quote.
        for word in key.split():
            if len(word) >= _SHORTEST_KEY:
                text = text.replace(word, "[hidden]").replace(to_text(word)[1:-1], "[hidden]")
    return _ANTHROPIC_KEY.sub("[hidden]", text)[:_LONGEST]


def message(role: str, blocks: Iterable[Json]) -> Json:
    """A message in the conventions' form."""
    return {"role": role, "parts": list(map(_part, blocks))}


def _part(block: Json) -> Json:
    match block:
        case {"type": "text", "text": text}:
            return {"type": "text", "content": text}
        case {"type": "thinking", "thinking": text}:
            return {"type": "reasoning", "content": text}
        case {"type": "compaction", "content": text}:
            return {"type": "compaction", "content": text}
        case {"type": "tool_use" | "server_tool_use" | "mcp_tool_use", "id": call_id, "name": name, "input": given}:
            return {"type": "tool_call", "id": call_id, "name": name, "arguments": given}
        case {"type": "tool_result", "tool_use_id": call_id, "content": list(blocks)}:
            return {"type": "tool_call_response", "id": call_id, "response": list(map(_part, blocks))}
    return {"type": block.get("type")}
