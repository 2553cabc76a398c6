"""The log keeps a result whole. The model sees a bounded part, and reads the rest by pages or by searching it."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice

from warmloop.conversation.archive import Record
from warmloop.conversation.blocks import block_tokens, is_media, text_block
from warmloop.conversation.encoding import BYTES_PER_TOKEN, Json, estimate_tokens, to_text
from warmloop.conversation.entries import Answer
from warmloop.telemetry.logs import get_logger
from warmloop.tools.blocks import decoded, flatten
from warmloop.tools.images import image_tokens
from warmloop.tools.pdfs import PdfTextReader, pdf_tokens
from warmloop.tools.threads import in_own_thread
from warmloop.tools.tool import Content, ToolError

log = get_logger(__name__)

_AROUND_A_MATCH = 200
_MATCHES = 40
_LINE_TOKENS = 12
_MEDIA_FIELDS = ("type", "source", "citations", "transformations")
_CANCELLED = "[The user cancelled this request.]"


@dataclass(frozen=True)
class Excerpts(Content):
    """Parts of the history, which are not to be cut again."""

    sources: tuple[str, ...] = ()


def failure(message: str) -> Content:
    return Content((text_block(message),), is_error=True)


async def with_text_of_long_pdfs(content: Content, limit: int) -> Content:
    """Follow each PDF that is over the limit with its text, which can be read by pages.

    Each is measured here, in a thread, so that `answer` need not open it on the event loop.
    """

    def add_texts() -> Content:
        blocks, reader = [], PdfTextReader()
        for block in content.blocks:
            blocks.append(block)
            if _is_pdf(block) and _tokens(_split(block)[0]) > limit:
                log.warning("A PDF in a result is over max_result_tokens, so the model gets only its text.")
                text = reader.text(decoded(block["source"]["data"]))
                blocks.append(
                    {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}}
                )
        return replace(content, blocks=tuple(blocks))

    return await in_own_thread(add_texts) if any(map(_is_pdf, content.blocks)) else content


def answer(call_id: str, content: Content, limit: int) -> Answer:
    blocks = tuple(content.blocks)
    if isinstance(content, Excerpts):
        return Answer(call_id, blocks, sources=content.sources)
    if sum(map(_tokens, blocks)) <= limit:
        return Answer(call_id, blocks, content.is_error)
    pages = _Pages(call_id, blocks, int(limit))
    return Answer(call_id, blocks, content.is_error, pages.first())


def read_result(records: Mapping[str, Record], arguments: Json, limit: int) -> Content:
    key, offset = arguments["id"], int(arguments.get("offset", 0))
    if (record := records.get(key)) is None:
        known = ", ".join([name for name, each in records.items() if each.shown][-5:]) or "none"
        raise ToolError(f"Nothing has that id. Results that were cut short: {known}.")
    pages = _Pages(key, _readable(record), int(limit))
    if not pages.text:
        raise ToolError("There is nothing to read under that id.")
    if not 0 <= offset < len(pages.text):
        raise ToolError(f"The offset must be from 0 to {len(pages.text) - 1}.")
    if wanted := arguments.get("find"):
        blocks: Sequence[Json] = (text_block(head(_find(pages.text, wanted, offset), limit)),)
    else:
        blocks = pages.at(offset, record.shown if offset else ())  # from the start, the first page may be gone
    return Excerpts([text_block(_CANCELLED), *blocks] if record.is_cancelled else blocks, sources=(key,))


def text_of_record(record: Record, limit: int) -> str:
    """The text in which `read_result` counts its offsets."""
    return _Pages("", _readable(record), int(limit)).text


def _readable(record: Record) -> Iterator[Json]:
    """A record's blocks, with text for those that no result may hold, such as calls."""
    for block in record.blocks:
        is_legal = record.kind == "result" or block["type"] in ("text", "image", "document", "search_result")
        yield block if is_legal else text_block("\n".join(_fields(block, "")))


def _fields(value: object, name: str) -> Iterator[str]:
    """Lines of `name: value`. As JSON, an escaped newline would join the word after it."""
    match value:
        case {"type": "base64"}:
            return
        case dict():
            for key, each in value.items():
                yield from () if key == "caller" or key.startswith("encrypted_") else _fields(each, key)
        case list():
            for each in value:
                yield from _fields(each, name)
        case _:
            yield f"{name}: {value}"


def _is_pdf(block: Json) -> bool:
    return bool(block["type"] == "document" and block.get("source", {}).get("type") == "base64")


def _split(media: Json) -> tuple[Json, Json]:
    """An image or a PDF by itself, and the fields that say something about it, such as `context`."""
    words = {key: value for key, value in media.items() if key not in _MEDIA_FIELDS}
    return {key: value for key, value in media.items() if key not in words}, words


def _tokens(block: Json) -> int:
    """A closer estimate than `block_tokens`, since here it decides what the model sees."""
    if is_media(block) and (parts := _split(block))[1]:
        return _tokens(parts[0]) + estimate_tokens(parts[1])
    match block:
        case {"type": "text", "text": text} if len(block) == 2:
            return estimate_tokens(text) or 1
        case {"type": "image", "source": {"data": str(data)}}:
            return image_tokens(decoded(data)) or block_tokens(block)
        case {"type": "document", "source": {"type": "base64", "data": str(data)}}:
            return pdf_tokens(decoded(data)) or block_tokens(block)
        case {"type": "document", "source": {"type": "content", "content": list(inner)}}:
            return estimate_tokens({**block, "source": None}) + sum(map(_tokens, inner))
    return block_tokens(block)


@dataclass(frozen=True, slots=True)
class _Attachment:
    """A block that isn't text. A line of the text stands for it, at `offset`."""

    block: Json
    offset: int
    tokens: int


class _Pages:
    """A result as one text, so that an offset can reach any part of it."""

    def __init__(self, call_id: str, blocks: Iterable[Json], limit: int) -> None:
        self._call_id, self._limit = call_id, limit
        self._room = limit - min(100, limit // 2)  # the rest is for the note at the end
        self._attachments: list[_Attachment] = []
        lines, offset = [], 0
        for part in flatten(blocks):
            lines.append(line := part if isinstance(part, str) else self._line_for(part, offset))
            offset += len(line) + 1
        self.text = "\n".join(lines)

    def _line_for(self, block: Json, offset: int) -> str:
        tokens = _tokens(block)
        if tokens > self._limit and is_media(block) and (parts := _split(block))[1]:
            return f"{self._line_for(parts[0], offset)} {to_text(parts[1])}"
        # An image can't be split, and the API bounds its cost.
        if tokens <= self._limit or block["type"] == "image":
            self._attachments.append(_Attachment(block, offset, tokens))
            return f"[Attached {block['type']} {len(self._attachments)}]"
        return "[A PDF that is too long to show.]" if _is_pdf(block) else to_text(block)

    def first(self) -> tuple[Json, ...]:
        """The head of the text. Attachments don't wait behind it, as a screenshot would behind a long log."""
        for_text = min(estimate_tokens(self.text), self._room // 2)
        totals = accumulate(each.tokens for each in self._attachments)
        count = sum(total <= self._room - for_text for total in totals)
        if not count and self._attachments and self._attachments[0].block["type"] == "image":
            count = 1
        room = max(self._room - sum(each.tokens for each in self._attachments[:count]), for_text)
        return self._page(0, room, [each.block for each in self._attachments[:count]], self._attachments[count:])

    def at(self, offset: int, shown: Sequence[Json]) -> tuple[Json, ...]:
        """The page from an offset, without the attachments that came with the first."""
        ahead = [each for each in self._attachments if each.offset >= offset and each.block not in shown]
        return self._page(offset, self._room, [], ahead)

    def _page(self, offset: int, room: int, attached: list[Json], ahead: list[_Attachment]) -> tuple[Json, ...]:
        text = self.text[offset : offset + self._limit * 3]
        for each in ahead:
            before = text[: each.offset - offset]
            if before and estimate_tokens(before) + _LINE_TOKENS + each.tokens > room:
                text = before
                break
            attached.append(each.block)
            room = max(room - each.tokens, _LINE_TOKENS)
        page = head(text, room)
        end = offset + len(page)
        note = (
            f"Cut short at character {end} of {len(self.text)}. For more, use read_result with "
            f'id "{self._call_id}" and either offset {end} or text to find.'
        )
        return (text_block(f"{page}\n[{note if end < len(self.text) else 'The end of the result.'}]"), *attached)


def head(text: str, limit: int) -> str:
    size = max(int(limit * BYTES_PER_TOKEN), 4)
    return text[:size].encode(errors="replace")[:size].decode(errors="ignore")


def _find(text: str, wanted: str, offset: int) -> str:
    matches = list(islice(re.compile(re.escape(wanted), re.IGNORECASE).finditer(text, offset), _MATCHES + 1))
    lines = []
    for match in matches[:_MATCHES]:
        start = max(match.start() - _AROUND_A_MATCH, 0)
        lines.append(f"[At offset {start}] {text[start : match.end() + _AROUND_A_MATCH]}")
    if len(matches) > _MATCHES:
        lines.insert(0, f"[There are more matches from offset {matches[-1].start()}.]")
    return "\n".join(lines) or "That text is not in the result."
