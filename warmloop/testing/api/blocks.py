"""Parsing, validating and measuring one message. The result is cached, since each message is sent many times.

Error paths here start inside the message; the caller knows its index.
"""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from warmloop.testing.api.media import Media, read_media
from warmloop.testing.api.wire import (
    ApiError,
    Json,
    check_fields,
    count_tokens,
    digest,
    extra_input,
    read_marker,
    unknown_tag,
)

BLOCK_TOKENS = 3
MAX_CALL_NAME = 200
THOUGHT = "Let me work out what to do next."
THINKING = ("thinking", "redacted_thinking")
CALL_ID = re.compile(r"[a-zA-Z0-9_-]+")
# The field of each type that holds a call's id, and the pattern that it must match.
CALL_IDS = {
    "tool_use": ("id", CALL_ID),
    "tool_result": ("tool_use_id", CALL_ID),
    "server_tool_use": ("id", re.compile(r"srvtoolu_[a-zA-Z0-9_]+")),
}
SCHEMA_LINE = re.compile(r'^\{"name": ?".*"input_schema":.*\}$', re.MULTILINE)

# Each type's required fields, and the names of its optional ones.
SHAPES: dict[str, tuple[dict[str, Any], str]] = {
    "text": ({"text": str}, "cache_control citations"),
    "image": ({"source": dict}, "cache_control transformations"),
    "document": ({"source": dict}, "cache_control citations context title"),
    "search_result": ({"content": list, "source": str, "title": str}, "cache_control citations"),
    "container_upload": ({"file_id": str}, "cache_control"),
    "thinking": ({"thinking": str, "signature": str}, ""),
    "redacted_thinking": ({"data": str}, ""),
    "tool_use": ({"id": str, "name": str, "input": dict}, "cache_control caller toolset_name"),
    "server_tool_use": ({"id": str, "name": str, "input": dict}, "cache_control caller"),
    "tool_result": ({"tool_use_id": str}, "cache_control content is_error status toolset_name"),
    "tool_reference": ({"tool_name": str}, "cache_control"),
    "tool_search_tool_result": ({"tool_use_id": str, "content": dict}, "cache_control"),
    "compaction": ({}, "cache_control content encrypted_content signature tool_changes"),
    "fallback": ({"from": dict, "to": dict}, "trigger"),
    "tool_addition": ({"tool": dict}, "cache_control"),
    "tool_removal": ({"tool": dict}, "cache_control"),
}
# The block types allowed in each container. An assistant message may also hold types that are newer than this table.
ALLOWED_TYPES = {
    "user": ("text", "image", "document", "search_result", "container_upload", "tool_result"),
    "tool_result": ("text", "image", "document", "search_result", "tool_reference"),
    "system": ("text", "tool_addition", "tool_removal"),
    "prefix": ("text",),
}


@dataclass(frozen=True, slots=True)
class Block:
    """A content block or a tool definition, with its size and digests."""

    role: str
    type: str
    data: Json
    tokens: int
    """Without its media and references, whose cost depends on the rest of the request."""
    exact: int
    """The digest for the cache: key order counts in schemas and in a call's input."""
    loose: int
    """The digest for thinking signatures: key order doesn't count."""
    markers: tuple[int, ...] = ()
    references: tuple[str, ...] = ()
    quoted: tuple[str, ...] = ()
    """The tools whose definitions it holds as text."""
    tool_tokens: int = 0
    media: tuple[Media, ...] = ()


@dataclass(frozen=True, slots=True)
class Message:
    """A validated message."""

    role: str
    blocks: tuple[Block, ...]
    data: Json
    extras: tuple[tuple[int, str, str], ...]
    """Unknown fields, as (block index, type, name): refused, unless the emulator itself sent them."""


def as_blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(block: Json) -> str:
    """The text of a text block or a tool result."""
    if block["type"] == "tool_result":
        return "\n".join(part["text"] for part in as_blocks(block.get("content")) if part["type"] == "text")
    return str(block["text"]) if block["type"] == "text" else ""


def thinking_text(block: Json) -> str:
    """The thinking that a block stands for, which is billed even where its text is left out."""
    return str(block["thinking"] or (THOUGHT if block.get("signature", "").startswith("sig_emu") else ""))


def after_fallback(content: list[Json]) -> int:
    """The index just past the last `fallback` block, where the answering model's output starts; 0 without one."""
    return max((index + 1 for index, block in enumerate(content) if block["type"] == "fallback"), default=0)


def resendable(content: list[Json]) -> list[Json]:
    """A reply without the thinking and calls of any model that declined part of the way through."""
    start = after_fallback(content)
    return [block for block in content[:start] if block["type"] not in (*THINKING, "tool_use")] + content[start:]


def fingerprints(role: str, data: Json) -> tuple[int, int]:
    """The exact and the loose digest of a block or a tool."""
    loose = digest(role, json.dumps(_bare(data), sort_keys=True))
    return digest(loose, data.get("input"), data.get("input_schema")), loose


def read_message(data: Any) -> Message:
    optional = {"clear_at": object, "output_config": dict}
    is_system = isinstance(data, dict) and data.get("role") == "system"
    check_fields(data, "", {"role": str, "content": str | list}, optional if is_system else {})
    role = data["role"]
    if role not in ("user", "assistant", "system"):
        raise ApiError("role: Input should be 'user', 'assistant' or 'system'")
    content = as_blocks(data["content"] or None)
    blocks = tuple(read_block(role, block, f"content.{index}") for index, block in enumerate(content))
    extras = tuple((index, b["type"], name) for index, b in enumerate(content) for name in _extras(b))
    return Message(role, blocks, data, extras)


def read_block(role: str, data: Any, path: str) -> Block:
    markers = _check_block(role, data, path)
    kind = data["type"]
    parts = _check_result(data, path) if kind == "tool_result" else []
    for index, part in enumerate(parts):
        markers = read_marker(part, f"{path}.content.{index}") + markers
    quoted = _quoted_definitions(text_of(data)) if role == "user" else []
    places = [(data, path), *((part, f"{path}.content.{index}") for index, part in enumerate(parts))]
    return Block(
        role,
        kind,
        data,
        BLOCK_TOKENS + _measure(data),
        *fingerprints(role, data),
        markers=markers,
        references=tuple(_references(data, parts, path)),
        quoted=tuple(name for name, _ in quoted),
        tool_tokens=sum(tokens for _, tokens in quoted),
        media=tuple(media for place in places for media in read_media(*place)),
    )


def _check_block(place: str, data: Any, path: str) -> tuple[int, ...]:
    check_fields(data, path, {"type": str}, None)
    kind = data["type"]
    if kind not in ALLOWED_TYPES.get(place, (kind,)) or (place, kind) == ("assistant", "tool_result"):
        raise ApiError(unknown_tag(path, kind))
    if kind in SHAPES:
        check_fields(data, f"{path}.{kind}", SHAPES[kind][0], None)
        if place != "assistant" and (extras := _extras(data)):
            raise ApiError(extra_input(f"{path}.{kind}.{extras[0]}"))
    if kind == "text" and not data["text"]:
        raise ApiError(f"{path}: text content blocks must be non-empty")
    if kind == "text" and place in ("user", "prefix") and data["text"].isspace():
        raise ApiError(f"{path}: text content blocks must contain non-whitespace text")
    if kind in CALL_IDS:
        _check_call(data, f"{path}.{kind}", *CALL_IDS[kind])
    return read_marker(data, path)


def _check_call(data: Json, path: str, id_field: str, pattern: re.Pattern[str]) -> None:
    if not pattern.fullmatch(data[id_field]):
        raise ApiError(f"{path}.{id_field}: String should match pattern '^{pattern.pattern}$'")
    if data.get("name") == "":
        raise ApiError(f"{path}.name: String should have at least 1 character")
    if len(data.get("name", "")) > MAX_CALL_NAME:
        raise ApiError(f"{path}.name: String should have at most {MAX_CALL_NAME} characters")
    if not isinstance(data.get("caller", {}), dict):
        raise ApiError(f"{path}.caller: Input should be a valid dictionary")


def _check_result(data: Json, path: str) -> list[Json]:
    content = data.get("content", "")
    if not isinstance(content, str | list):
        raise ApiError(f"{path}.tool_result.content: Input should be a valid list")
    parts = as_blocks(content or None)
    for index, part in enumerate(parts):
        _check_block("tool_result", part, f"{path}.tool_result.content.{index}")
    if data.get("is_error") and not parts:
        raise ApiError(f"{path}.tool_result: content cannot be empty if `is_error` is true")
    if len({part["type"] == "tool_reference" for part in parts}) == 2:
        raise ApiError(f"{path}: Tool definitions/code execution functions cannot be mixed with other content")
    return parts


def _extras(data: Json) -> list[str]:
    if data["type"] not in SHAPES:
        return []
    required, optional = SHAPES[data["type"]]
    return [name for name in data if name not in ("type", *required, *optional.split())]


def _references(data: Json, parts: list[Json], path: str) -> list[str]:
    if data["type"] == "tool_search_tool_result":
        parts = data["content"].get("tool_references", [])
        for index, part in enumerate(parts):
            _check_block("tool_result", part, f"{path}.content.tool_references.{index}")
    if data["type"] == "tool_addition" and data["tool"].get("type") == "tool_reference":
        return [str(data["tool"].get("name"))]
    return [part["tool_name"] for part in parts if part["type"] == "tool_reference"]


def _quoted_definitions(text: str) -> list[tuple[str, int]]:
    found = []
    for line in SCHEMA_LINE.findall(text):
        try:
            found.append((from_json(line)["name"], count_tokens(line)))
        except ValueError:
            continue  # A definition that was cut short has not been shown.
    return found


def _bare(data: Json) -> Json:
    """A block without cache markers, and with equivalent spellings normalised."""
    bare = {key: value for key, value in data.items() if key != "cache_control" and value is not None}
    if bare.get("type") == "tool_result":
        bare["content"] = [_bare(part) for part in as_blocks(bare.get("content") or None)]
        bare.setdefault("is_error", False)
    return bare


def _measure(data: Json) -> int:
    match data:
        case {"type": "text", "text": text}:
            return count_tokens(text)
        case {"type": "thinking"}:
            return count_tokens(thinking_text(data))
        case {"type": "image"} | {"type": "document", "source": {"type": "base64" | "url" | "file"}}:
            return 0  # Counted once the model is known.
        case {"type": "tool_use" | "server_tool_use"}:
            return count_tokens(data["name"]) + count_tokens(data["input"])
        case {"type": "tool_result"}:
            return sum(map(_measure, as_blocks(data.get("content"))))
        case {"type": "tool_reference" | "tool_search_tool_result"}:
            return 0  # Counted once the definitions are known.
        case {"type": "fallback"}:
            return 0  # Never rendered.
        case {"type": "compaction"}:
            return count_tokens(data.get("content") or "")
    return count_tokens(_bare(data))
