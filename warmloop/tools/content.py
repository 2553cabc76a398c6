"""Makes content that can be sent of a prompt, and of whatever a tool returns."""

import inspect
import math
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

from warmloop.conversation.blocks import sendable, text_block
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConversationError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.blocks import BadBlockError, BlockChecker, each_block, flatten, is_text
from warmloop.tools.tool import Content
from warmloop.tools.values import MAX_ITEMS, Encoder

log = get_logger(__name__)

T = TypeVar("T")

_THREADS = 4
_limiter = RunVar[anyio.CapacityLimiter]("media_limiter")  # one for each event loop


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

    def encode(self, value: Any) -> Any:
        """Turn data into `Data`. Call it in the tool's own thread, outside which a cursor may not work."""
        if value is None or isinstance(value, str | Content | Awaitable | AsyncIterable):
            return value
        encoder = Encoder(self._seconds)
        return self._data(encoder.encode(value), encoder)

    async def finish(self, value: Any) -> str | Content | None:
        """Await a value and read it to its end."""
        value = await value if inspect.isawaitable(value) else value
        if value is None or isinstance(value, str | Content):
            return value
        encoder = Encoder(self._seconds)
        text = await encoder.encode_async(value) if isinstance(value, AsyncIterable) else encoder.encode(value)
        return self._data(text, encoder)

    async def content(self, value: str | Content | None, *, is_error: bool = False) -> Content:
        """A finished value as checked blocks. `is_error` is for text and data, which can't say so themselves."""
        if not isinstance(value, Content):
            return Content(sendable([text_block(str.__str__(value or ""))]), is_error)
        if isinstance(value, Data):
            return Content(value.blocks, is_error)
        is_error = bool(value.is_error)
        try:
            blocks = list(islice(each_block(value.blocks), MAX_ITEMS + 1))
            if len(blocks) > MAX_ITEMS:
                blocks[-1] = self._note(f"neither it nor any later one was read, after the first {MAX_ITEMS:,}")
        except Exception as error:
            blocks = [self._note(f"reading the blocks raised {type(error).__name__}")]
        return Content(await _off_loop_for_media(partial(self._check, is_error), blocks), is_error)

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
    return await off_loop(partial(check, blocks))


async def off_loop(work: Callable[[], T]) -> T:
    """Work on media in a thread. Few run at once, since a large image takes hundreds of megabytes."""
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    with anyio.CancelScope(shield=True):  # a result that has come must reach the log
        done = await anyio.to_thread.run_sync(work, limiter=limiter)
    return done  # noqa: RET504
