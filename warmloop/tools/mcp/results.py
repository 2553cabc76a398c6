"""A result becomes blocks that the API is sure to take, since a refused one would fail every later turn."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.images import image_block
from warmloop.tools.tool import Content

MAX_IMAGES = 20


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
    blocks = []
    for item in items:
        block = _block(item, images=room > 0)
        room -= block["type"] == "image"
        if block["type"] == "image" or block["text"].strip():
            blocks.append(block)
    structured = result.get("structuredContent")
    if structured is not None and not _repeats(structured, items):
        blocks.append(_text(to_text(structured)))
    return ServerResult(blocks or [_text("The tool failed." if is_error else "(no output)")], is_error, result)


def _block(item: Any, *, images: bool) -> Json:
    match item:
        case {"type": "text", "text": str(text)} | str(text):
            return _text(text)
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return _text(f"[Resource {resource.get('uri')}]\n{text}")
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            return _binary(f"Resource {resource.get('uri')}", resource.get("mimeType"), data, images=images)
        case {"type": "image" | "audio" as kind, "data": str(data)}:
            return _binary(kind.capitalize(), item.get("mimeType"), data, images=images)
        case {"type": "resource_link", "uri": str(uri)}:
            details = (item.get(key) for key in ("name", "mimeType", "description"))
            return _text(f"[Resource link {', '.join(str(part) for part in (uri, *details) if part)}]")
    return _text(to_text(item))


def _binary(label: str, media_type: object, encoded: str, *, images: bool) -> Json:
    try:
        data = base64.b64decode(encoded.rpartition(",")[2])  # some servers send a data: URL
    except ValueError:
        return _text(f"[{label} not shown: its data is not base64]")
    if images and (image := image_block(data)):
        return image
    if str(media_type).startswith("text/") or str(media_type).endswith(("json", "xml", "yaml")):
        return _text(f"[{label}]\n{data.decode(errors='replace')}")
    return _text(f"[{label} not shown: {media_type or 'unknown type'}, {len(data):,} bytes]")


def _repeats(structured: object, items: list[Any]) -> bool:
    """Whether the content already says this. SDKs wrap a value that is no object in one with a single key."""
    texts = [item["text"] for item in items if isinstance(item, dict) and isinstance(item.get("text"), str)]
    values = [_parsed(text) for text in texts]
    forms = [*texts, *values, texts, values, items] if items else []
    if isinstance(structured, dict) and len(structured) == 1 and next(iter(structured.values())) in forms:
        return True
    return structured in forms


def _parsed(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
