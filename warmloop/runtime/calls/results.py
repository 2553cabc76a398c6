"""Whatever a tool returns becomes content blocks. The log keeps them whole, and the model sees a bounded part."""

import re
from collections.abc import Iterable, Mapping
from itertools import islice

from pydantic_core import to_jsonable_python

from warmloop.conversation.blocks import sendable, text_block
from warmloop.conversation.encoding import BYTES_PER_TOKEN, Json, estimate_tokens, plain_copy, to_text
from warmloop.conversation.entries import Answer
from warmloop.tools.tool import Content, ToolError

_AROUND_A_MATCH = 200
_MATCHES = 40


def as_content(value: object) -> Content:
    if isinstance(value, Content):
        return Content(sendable(plain_copy(list(value.blocks))), value.is_error)
    if value is not None and not isinstance(value, str):
        value = to_text(to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="null", fallback=_type_only))
    return Content(sendable([text_block(value or "")]))


def _type_only(value: object) -> str:
    """The text of an object that isn't data, such as an exception or a client, may hold secrets."""
    return f"<{type(value).__name__}>"


def failure(message: str) -> Content:
    return Content((text_block(message),), is_error=True)


def answer(call_id: str, content: Content, limit: int) -> Answer:
    blocks = tuple(content.blocks)
    text = _text(blocks)
    if estimate_tokens(text) <= limit:
        return Answer(call_id, blocks, content.is_error)
    others = (block for block in blocks if not _text([block]))
    return Answer(call_id, blocks, content.is_error, (text_block(_page(call_id, text, 0, limit)), *others))


def _text(blocks: Iterable[Json]) -> str:
    texts = []
    for block in blocks:
        match block:
            case {"type": "text", "text": text} | {"type": "document", "source": {"type": "text", "data": text}}:
                texts.append(text)
    return "\n".join(texts)


def read_result(oversized: Mapping[str, Answer], arguments: Json, limit: int) -> str:
    call_id, offset = arguments["id"], int(arguments.get("offset", 0))
    if call_id not in oversized:
        known = ", ".join(list(oversized)[-5:]) or "none"
        raise ToolError(f"No result with that id was cut short. Those that were: {known}.")
    text = _text(oversized[call_id].content)
    if not 0 <= offset < len(text):
        raise ToolError(f"The offset must be from 0 to {len(text) - 1}.")
    if wanted := arguments.get("find"):
        return _head(_find(text, wanted, offset), limit)
    return _page(call_id, text, offset, limit)


def _head(text: str, limit: int) -> str:
    size = max(int(limit * BYTES_PER_TOKEN), 4)
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def _page(call_id: str, text: str, offset: int, limit: int) -> str:
    room_for_the_note = min(100, limit // 2)
    page = _head(text[offset : offset + limit * 3], limit - room_for_the_note)
    end = offset + len(page)
    if end == len(text):
        return f"{page}\n[The end of the result.]"
    return (
        f"{page}\n[Cut short at character {end} of {len(text)}. For more, use read_result with "
        f'id "{call_id}" and either offset {end} or text to find.]'
    )


def _find(text: str, wanted: str, offset: int) -> str:
    matches = list(islice(re.compile(re.escape(wanted), re.IGNORECASE).finditer(text, offset), _MATCHES + 1))
    lines = []
    for match in matches[:_MATCHES]:
        start = max(match.start() - _AROUND_A_MATCH, 0)
        lines.append(f"[At offset {start}] {text[start : match.end() + _AROUND_A_MATCH]}")
    if len(matches) > _MATCHES:
        lines.insert(0, f"[There are more matches from offset {matches[-1].start()}.]")
    return "\n".join(lines) or "That text is not in the result."
