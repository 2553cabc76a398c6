"""A result becomes blocks that the API is sure to take, since a refused one would fail every later turn."""

import base64
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.images import image_blocks
from warmloop.tools.pdfs import pdf_blocks
from warmloop.tools.pixels import PixelBudget
from warmloop.tools.tool import Content

MAX_IMAGES = 20

_SHORTEST_REPEAT = 200
# Shorter base64 may be a cursor or a signature, which the model has to copy.
_SHORTEST_BINARY = 4_000
_BASE64 = re.compile(r"(?:data:(?P<type>[^,;]*)[^,]*;base64,)?(?P<data>[A-Za-z0-9+/\r\n]++={0,2})\s*")


@dataclass(frozen=True)
class ServerResult(Content):
    sent: Json = field(default_factory=dict, repr=False)
    """As the server sent it, for a client of MCP, which can take more than the API can."""


def to_content(result: Json) -> ServerResult:
    """Convert the result of `tools/call`, as the server sent it."""
    items = result.get("content") or []
    items = items if isinstance(items, list) else [items]
    is_error = result.get("isError") is True
    room = 0 if is_error else MAX_IMAGES  # an error result may hold only text
    blocks, budget = [], PixelBudget()
    try:
        items = [*items, *_structured_items(result.get("structuredContent"), items)]
    except RecursionError:
        items = [*items, "[Its structured content is nested too deeply to show.]"]
    for item in items:
        for block in _blocks(item, budget, media=room > 0):
            room -= block["type"] != "text"
            if block["type"] != "text" or block["text"].strip():
                blocks.append(block)
    return ServerResult(blocks or [text_block("The tool failed." if is_error else "(no output)")], is_error, result)


def _structured_items(structured: object, items: list[Any]) -> list[Json]:
    """What `structuredContent` adds to the content: its JSON, and then the binary data that was in it."""
    if structured is None or _repeats(structured, items):
        return []
    shown = {text for text in _strings(items) if len(text) >= _SHORTEST_REPEAT}
    binaries: dict[str, Json] = {}

    def shorten(text: str) -> str:
        if text in shown or (text.startswith("data:") and text.rpartition(",")[2] in shown):
            return "[as above]"
        if match := _as_base64(text):
            resource = {"uri": f"#{len(binaries) + 1}", "blob": text, "mimeType": match["type"]}
            return f"[Resource {binaries.setdefault(text, resource)['uri']}, below]"
        return text

    text = to_text(_with_strings(structured, shorten))
    return [text_block(text), *({"type": "resource", "resource": each} for each in binaries.values())]


def _as_base64(text: str) -> re.Match[str] | None:
    match = _BASE64.fullmatch(text) if len(text) >= _SHORTEST_BINARY else None
    # Digits, hex, DNA and lists of words are in its alphabet too.
    is_mixed = match and all(re.search(kind, match["data"]) for kind in ("[A-Z]", "[a-z]", "[0-9]"))
    is_wrapped_evenly = match and len(set(map(len, match["data"].split()[:-1]))) <= 1
    return match if is_mixed and is_wrapped_evenly else None


def _strings(value: object) -> list[str]:
    found: list[str] = []
    _with_strings(value, found.append)
    return found


def _with_strings(value: object, change: Callable[[str], object]) -> object:
    match value:
        case str():
            return change(value)
        case list():
            return [_with_strings(each, change) for each in value]
        case dict():
            return {key: _with_strings(each, change) for key, each in value.items()}
    return value


def _blocks(item: Any, budget: PixelBudget, *, media: bool) -> list[Json]:
    match item:
        case {"type": "text", "text": str(text)} | str(text):
            return [text_block(text)]
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return [text_block(f"[Resource {resource.get('uri')}]\n{text}")]
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            return _binary(f"Resource {resource.get('uri')}", resource.get("mimeType"), data, budget, media=media)
        case {"type": "image" | "audio" as kind, "data": str(data)}:
            return _binary(kind.capitalize(), item.get("mimeType"), data, budget, media=media)
        case {"type": "resource_link", "uri": str(uri)}:
            details = (item.get(key) for key in ("name", "mimeType", "description"))
            return [text_block(f"[Resource link {', '.join(str(part) for part in (uri, *details) if part)}]")]
    return [
        text_block(to_text(_with_strings(item, lambda text: "[binary data not shown]" if _as_base64(text) else text)))
    ]


def _binary(label: str, media_type: object, encoded: str, budget: PixelBudget, *, media: bool) -> list[Json]:
    try:
        data = base64.b64decode(encoded.rpartition(",")[2])  # some servers send a data: URL
    except ValueError:
        return [text_block(f"[{label} not shown: its data is not base64]")]
    if media and (blocks := image_blocks(data, budget) or pdf_blocks(data)):
        return blocks
    if str(media_type).startswith("text/") or str(media_type).endswith(("json", "xml", "yaml")) or _is_text(data):
        return [text_block(f"[{label}]\n{data.decode(errors='replace')}")]
    return [text_block(f"[{label} not shown: {media_type or 'unknown type'}, {len(data):,} bytes]")]


def _is_text(data: bytes) -> bool:
    text = data.decode(errors="replace")
    return len(data) >= _SHORTEST_REPEAT and not re.search("[\0-\x08\ufffd]|^%PDF-", text)


def _repeats(structured: object, items: list[Any]) -> bool:
    """Whether the content already says this. SDKs wrap a value that is no object in one with a single key."""
    texts = [item["text"] for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
    values = [_parsed(text) for text in texts]
    forms = [*texts, *values, texts, values] if items else []
    readings = (
        [structured, *structured.values()] if isinstance(structured, dict) and len(structured) == 1 else [structured]
    )
    # A copy of the blocks has nulls for the fields that they leave out.
    copies = _without_nulls([items, *items]) if items else []
    return any(each in forms or _without_nulls(each) in copies for each in readings)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text
