"""Checks the content blocks of prompts and results before they enter the log, where a bad one would stay.

Only what is sure to be rejected is refused. A type, a source or a field that we don't know is left to the endpoint.
"""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from warmloop.conversation.blocks import sendable, text_block
from warmloop.conversation.encoding import Json
from warmloop.tools.images import fit_image
from warmloop.tools.pixels import ImageTooLargeError, PixelBudget
from warmloop.tools.schema.vocabulary import MAX_DEPTH, is_too_deep

_REQUIRED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "search_result": {"source": str, "title": str, "content": list},
    "container_upload": {"file_id": str},
    "browser_state": {"tabs": list},
}
_OPTIONAL: dict[str, dict[str, type]] = {
    "text": {"citations": list},
    "image": {"transformations": dict},
    "document": {"title": str, "context": str, "citations": dict},
    "search_result": {"citations": dict},
}
_SOURCES: dict[str, dict[str, type]] = {
    "base64": {"media_type": str, "data": str},
    "text": {"media_type": str, "data": str},
    "url": {"url": str},
    "file": {"file_id": str},
}
_WORDS: dict[type, str] = {str: "a string", dict: "an object", list: "a list"}

# How the types end that only the model or the runtime may write.
_RESERVED = ("tool_use", "tool_result", "thinking", "tool_reference", "tool_addition", "tool_removal", "tool_listing")
_MISPLACED = {
    "prompt": (*_RESERVED, "compaction", "fallback", "browser_state"),
    "result": (*_RESERVED, "compaction", "fallback", "container_upload"),
}
_strict_json = json.JSONEncoder(allow_nan=False, ensure_ascii=False).encode
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")


class BadBlockError(ValueError):
    """The API would reject a block. The message says why, and quotes none of its data."""


def each_block(given: Any) -> Iterator[Any]:
    """The blocks of a prompt or a `Content`, which may have been given one by itself."""
    is_one = isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable)
    return iter([given] if is_one else given)


def is_text(block: object) -> bool:
    """Whether a block is quick enough to check on the event loop."""
    return isinstance(block, str) or (isinstance(block, dict) and block.get("type") == "text")


@dataclass(slots=True)
class BlockChecker:
    """Checks the blocks of one prompt or one result."""

    place: Literal["prompt", "result"]
    may_scale: bool = True
    _budget: PixelBudget = field(default_factory=PixelBudget)

    def check(self, given: object) -> list[Json]:
        """A private copy that can be sent, with any note on it; nothing for blank text. It may block."""
        try:
            encoded = _strict_json(text_block(given) if isinstance(given, str) else given)
            block = json.loads(encoded.encode(errors="replace"))
        except (TypeError, ValueError, RecursionError) as error:
            raise BadBlockError(f"it is not plain JSON ({error})") from None
        if is_too_deep(block):
            raise BadBlockError(f"it is nested more than {MAX_DEPTH} levels deep")
        return self._block(block)

    def _block(self, block: Any, allowed: tuple[str, ...] = ()) -> list[Json]:
        if not isinstance(block, dict) or not isinstance(kind := block.get("type"), str):
            raise BadBlockError("it must be a string, or plain JSON with a type")
        if kind.endswith(_MISPLACED[self.place]) or (allowed and kind in _REQUIRED and kind not in allowed):
            raise BadBlockError(f"a block of the type {kind[:50]!r} can't stand there")
        _check_fields(block, _REQUIRED.get(kind, {}), kind)
        _check_fields(block, {k: v for k, v in _OPTIONAL.get(kind, {}).items() if block.get(k) is not None}, kind)
        notes = []
        if kind == "search_result":
            block["content"] = self._inner(block["content"], ("text",))
        elif kind in ("image", "document"):
            notes = self._source(block, block["source"])
        elif kind == "text":
            for citation in block.get("citations") or ():
                _check_fields(citation, {"type": str}, "text.citations")
        return [*sendable([block]), *notes]

    def _inner(self, blocks: list[Any], allowed: tuple[str, ...]) -> list[Json]:
        if checked := [each for block in blocks for each in self._block(block, allowed)]:
            return checked
        raise BadBlockError("its content is empty")

    def _source(self, block: Json, source: Json) -> list[Json]:
        """Check a source and mend it in place. Returns any note on what was done to it."""
        where = f"{block['type']}.source"
        _check_fields(source, {"type": str}, where)
        _check_fields(source, _SOURCES.get(source["type"], {}), where)
        match block["type"], source["type"]:
            case "image", "text" | "content":
                raise BadBlockError(f"an image can't have a source of the type {source['type']!r}")
            case "image", "base64":
                return self._image(block, source)
            case "document", "base64" if not _is_base64(source["data"]):
                if not (data := decoded(source["data"])).startswith(b"%PDF-"):
                    raise BadBlockError(f"{where}.data is not base64")
                source["data"] = base64.b64encode(data).decode()
            case "document", "content" if not isinstance(source.get("content"), str):
                _check_fields(source, {"content": list}, where)
                source["content"] = self._inner(source["content"], ("text", "image"))
        return []

    def _image(self, block: Json, source: Json) -> list[Json]:
        forbids_scaling = (block.get("transformations") or {}).get("oversized_image") == "error"
        try:
            fitted = fit_image(decoded(source["data"]), self._budget, may_scale=self.may_scale and not forbids_scaling)
        except ImageTooLargeError as error:
            raise BadBlockError(str(error)) from None
        if fitted:
            source.update(fitted.source)
        elif not _is_base64(source["data"]):
            raise BadBlockError("image.source.data is not base64")
        return [text_block(fitted.note)] if fitted and fitted.note and self.place == "result" else []


def _check_fields(value: Any, fields: Mapping[str, type], where: str) -> None:
    for name, kind in fields.items():
        if not isinstance(value, dict) or not isinstance(value.get(name), kind):
            raise BadBlockError(f"{where}.{name} must be {_WORDS[kind]}")


def _is_base64(text: str) -> bool:
    with suppress(ValueError):
        return bool(base64.b64decode(text, validate=True))
    return False


def decoded(text: str) -> bytes:
    """Read base64 as people write it: in a data: URL, in lines, URL-safe or unpadded. Empty if it is none."""
    with suppress(ValueError):
        return base64.b64decode(text.rpartition(",")[2].translate(_URL_SAFE) + "==")
    return b""


def flatten(blocks: Iterable[Json]) -> Iterator[str | Json]:
    """The text in checked blocks, however it is wrapped, and in their places the blocks that aren't text."""
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                yield text
            case {"type": "search_result", "title": title, "source": source, "content": list(inner)}:
                yield f"[{title}, from {source}]"
                yield from flatten(inner)
            case {
                "type": "document",
                "source": {"type": "text", "data": inner} | {"type": "content", "content": inner},
            }:
                yield from (f"[{block[key]}]" for key in ("title", "context") if key in block)
                yield from flatten(inner) if isinstance(inner, list) else [str(inner)]
            case _:
                yield block
