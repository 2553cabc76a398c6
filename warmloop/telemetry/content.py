"""The only way by which text from users, tools and models reaches a span: on opt-in, bounded, and without keys."""

import os
import re
from collections.abc import Callable, Iterable
from itertools import islice

from opentelemetry.trace import Span

from warmloop.conversation.blocks import text_block
from warmloop.conversation.context import Item, Round
from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import Note, Prompt, Summary
from warmloop.telemetry.legible import message_of
from warmloop.telemetry.redaction import Redactor

SWITCH = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

_ON = ("true", "span_only", "span_and_event")
_LONGEST = 32_000
_CHARACTERS_PER_MEMBER = 8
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
    """A value as the text of an attribute. Structure is cut from the inside, so that it stays valid JSON."""
    hidden = _map_strings(value, lambda text: _ANTHROPIC_KEY.sub(_MASK, redactor.hide(text, _MASK)))
    if isinstance(hidden, str):
        return hidden[:_LONGEST].encode(errors="replace").decode()
    text, room = to_bytes(hidden).decode(), _LONGEST
    while len(text) > _LONGEST:
        room = room * 3 // 4
        text = to_bytes(_shortened(hidden, room)).decode()
    return text


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    match value:
        case str():
            return change(value)
        case dict():
            return {change(str(key)): _map_strings(each, change) for key, each in value.items()}
        case list() | tuple():
            return [_map_strings(each, change) for each in value]
    return value


def _shortened(value: object, room: int) -> object:
    """The value with no string longer than `room`, and with few enough members in each list and object."""
    most = room // _CHARACTERS_PER_MEMBER
    match value:
        case str() if len(value) > room:
            return value[:room] + "…"
        case dict():
            return {key[:room]: _shortened(each, room) for key, each in islice(value.items(), most)}
        case list():
            return [_shortened(each, room) for each in value[:most]]
    return value


def messages(items: Iterable[Item]) -> list[Json]:
    """The input among some items of a context, in the conventions' form."""
    found = []
    for _, entry in items:
        match entry:
            case Prompt():
                found.append(message("user", entry.content))
            case Summary():
                found.append(message("user", map(text_block, filter(None, [*entry.quotes, entry.text, entry.note]))))
            case Note():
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
