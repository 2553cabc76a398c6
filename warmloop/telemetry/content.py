"""The only way by which text from users, tools and models reaches a span: on opt-in, bounded, and without keys."""

import os
import re
from collections.abc import Callable, Iterable

from opentelemetry.trace import Span

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import Note, Prompt, Summary
from warmloop.conversation.state import Item, Round
from warmloop.telemetry.legible import message_of
from warmloop.telemetry.redaction import Redactor

SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_ON = ("true", "span_only", "span_and_event")
_LONGEST = 32_000
_ANTHROPIC_KEY = re.compile(r"sk-ant-[\w-]+")
_MASK = "[hidden]"


class Capture:
    """Puts content on spans where the switch asks for that. `secrets` is called only then."""

    def __init__(self, secrets: Callable[[], Iterable[str]]) -> None:
        self._secrets = secrets

    def __call__(self, span: Span, values: Callable[[], Json]) -> None:
        if span.is_recording() and os.environ.get(SWITCH, "").strip().lower() in _ON:
            redactor = Redactor(self._secrets())
            span.set_attributes({name: _recordable(value, redactor) for name, value in values().items() if value})

    def error(self, span: Span, error: BaseException | None) -> None:
        self(span, lambda: {"exception.message": error and message_of(error)})


def _recordable(value: object, redactor: Redactor) -> str:
    text = value.encode(errors="replace").decode() if isinstance(value, str) else to_bytes(value).decode()
    return _ANTHROPIC_KEY.sub(_MASK, redactor.hide(text, _MASK))[:_LONGEST]


def messages(items: Iterable[Item]) -> list[Json]:
    """The input among some items of a context, in the conventions' form."""
    found = []
    for _, entry in items:
        match entry:
            case Prompt():
                found.append(message("user", entry.content))
            case Note() | Summary():
                found.append(message("user", [text_block(entry.text)]))
            case Round():
                results = (
                    {"type": "tool_result", "tool_use_id": each.call_id, "content": list(each.shown or each.content)}
                    for each in entry.answers
                )
                found.append(message("tool", results))
    return found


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
