"""Makes content that can be sent of a prompt, and of whatever a tool returns."""

import math
import time
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import UnionType
from typing import Any

from warmloop.conversation.blocks import sendable, text_block
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConversationError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.blocks import BadBlockError, BlockChecker, each_block, flatten, is_text
from warmloop.tools.threads import in_own_thread
from warmloop.tools.tool import Content, ToolError
from warmloop.tools.values import MAX_ITEMS, Encoder

log = get_logger(__name__)


async def prompt_content(given: str | Sequence[Json]) -> tuple[Json, ...]:
    """The blocks of a prompt. Raises `ConversationError` for one that the API would reject."""

    def check(blocks: list[Any]) -> tuple[Json, ...]:
        checker, checked = BlockChecker("prompt"), []
        for index, block in enumerate(blocks):
            try:
                checked += checker.check(block)
            except BadBlockError as error:
                raise ConversationError(f"block {index} of the prompt can't be sent: {error}") from None
        return tuple(checked)

    if content := await _off_loop_for_media(check, list(each_block(given))):
        return content
    raise ConversationError("the prompt is empty")


class Data(Content):
    """A value as JSON text, which a script gets parsed."""


class ResultReader:
    """Reads what a call returned. The tool has acted by then, so no flaw in its value makes the call a failure."""

    def __init__(self, tool_id: str, seconds: float = math.inf, *, may_scale: bool = True) -> None:
        """It reads iterables for at most `seconds`."""
        self._tool_id = tool_id
        self._seconds = seconds
        self._checker = BlockChecker("result", may_scale)
        self.so_far: Callable[[], Content] | None = None
        """Once the tool has returned, this gives what has been read of its value, for a call whose time is up."""

    def encode(self, value: Any) -> Any:
        """Read a value to its end, unless it is async. Call it in the tool's own thread, which a cursor may need."""
        return value if _is(value, Awaitable | AsyncIterable) else self._read(value)

    def _read(self, value: Any) -> Any:
        if value is None or _is(value, str):
            return value
        if _is(value, Content):
            return value if isinstance(value.blocks, list | tuple) else self._read_blocks(value)
        encoder = self._encoder()
        return self._data(encoder.encode(value), encoder)

    async def finish(self, value: Any) -> Any:
        """Await a value and read it to its end."""
        value = await value if _is(value, Awaitable) else value
        if _is(value, AsyncIterable):
            encoder = self._encoder()
            return self._data(await encoder.encode_async(value), encoder)
        return self._read(value)

    async def content(self, value: str | Content | None, *, is_error: bool = False) -> Content:
        """A finished value as checked blocks. `is_error` is for text and data, which can't say so themselves."""
        if not isinstance(value, Content):
            return Content(sendable([text_block(str.__str__(value or ""))]), is_error)
        if isinstance(value, Data):
            return Content(value.blocks, is_error)
        is_error = bool(value.is_error)
        blocks = list(value.blocks[: MAX_ITEMS + 1])
        if len(blocks) > MAX_ITEMS:
            blocks[-1] = self._note(f"neither it nor any later one was read, after the first {MAX_ITEMS:,}")
        return Content(await _off_loop_for_media(partial(self._check, is_error), blocks), is_error)

    def _encoder(self) -> Encoder:
        encoder = Encoder(self._seconds)
        self.so_far = lambda: self._data(encoder.stop(), encoder)
        return encoder

    def _read_blocks(self, content: Content) -> Content:
        blocks: list[Any] = []
        deadline = time.monotonic() + self._seconds

        def cut_short(why: str) -> Content:
            return Content([*blocks, self._note(why)], content.is_error)

        self.so_far = partial(cut_short, "neither it nor any later one came in time")
        try:
            for block in islice(each_block(content.blocks), MAX_ITEMS + 1):
                blocks.append(block)
                if time.monotonic() > deadline:
                    return cut_short("there was no time to look for more")
        except ToolError:
            raise
        except (Exception, SystemExit) as error:
            return cut_short(f"reading it raised {type(error).__name__}")
        return Content(blocks, content.is_error)

    def _data(self, text: str, encoder: Encoder) -> Data:
        if encoder.omissions:
            markers = ", ".join(islice(encoder.omissions, 5))
            log.warning(
                "Part of what %r returned can't be shown. In its place the model gets %s.", self._tool_id, markers
            )
        return Data((text_block(text),))

    def _check(self, is_error: bool, blocks: list[Any]) -> tuple[Json, ...]:
        checked: list[Json] = []
        for block in blocks:
            try:
                checked += self._checker.check(block)
            except BadBlockError as error:
                checked.append(self._note(str(error)))
        if not is_error:
            return tuple(checked)
        texts = (
            text_block(part) if isinstance(part, str) else self._note("an error can hold only text")
            for part in flatten(checked)
        )
        return sendable(texts) or (text_block("The tool failed."),)

    def _note(self, why: str) -> Json:
        log.warning("Left a block out of what %r returned: %s.", self._tool_id, why)
        return text_block(f"[A block of this result is not shown: {why}.]")


async def _off_loop_for_media(check: Callable[[list[Any]], tuple[Json, ...]], blocks: list[Any]) -> tuple[Json, ...]:
    if all(map(is_text, blocks)):
        return check(blocks)
    return await in_own_thread(check, blocks)


def _is(value: object, kinds: type | UnionType) -> bool:
    """Like `isinstance`, which a lazy proxy can make raise."""
    with suppress(Exception):
        return isinstance(value, kinds)
    return False
