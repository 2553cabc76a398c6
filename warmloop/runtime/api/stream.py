"""Rebuilds a response from its events, with every field kept, whether we know it or not.

It takes any stream that has only one reading. One that may have broken off is never complete.
"""

from collections.abc import Callable

from warmloop.conversation.encoding import Json
from warmloop.conversation.events import Event, Retrying
from warmloop.runtime.api.content import Block, Content

CUT_OFF = ("max_tokens", "model_context_window_exceeded", "server_timeout")

# Gateways that translate from other APIs let these through.
_FOREIGN_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_INPUT_COUNTS = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")


class StreamReader:
    """Takes a response's events through `feed`. The results are ready after `close`."""

    def __init__(self, emit: Callable[[Event], None] | None = None) -> None:
        self.message: Json = {}
        """If the stream broke off, this has no content, and its output tokens are an estimate."""
        self.is_complete = False
        self.unfinished: tuple[int, ...] = ()
        """The indexes in the message's content of blocks that must not be acted on."""
        self.input_errors: dict[int, str] = {}
        """By index in the message's content, what was wrong with each call whose input isn't a JSON object."""
        self.has_stopped = False
        """Whether `message_stop` has come, with no block since."""
        self._emit = emit
        self._content = Content(emit)
        self._size_at_end: int | None = None
        self._may_restart = self._has_output_count = False

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._content.extend(event.get("index"), event.get("delta") or {})
        elif kind == "content_block_start" and event.get("content_block"):
            self._start_block(event.get("index"), event["content_block"])
        elif kind == "content_block_stop":
            self._content.stop(event.get("index"), is_cut_off=bool(event.get("incomplete")))
        elif kind == "message_start":
            self._start(event.get("message") or {})
        elif kind == "message_delta":
            self._update(event)
        elif kind == "message_stop":
            self.has_stopped, self._size_at_end = True, self._content.size()
        elif kind == "message":
            self._take_whole(event)

    def close(self, *, has_failed: bool = False) -> None:
        """Assemble the message. With `has_failed`, the endpoint has said that it isn't whole."""
        blocks = self._content.in_order()
        if not has_failed and self._has_ended():
            self._assemble(blocks)
        if not self.is_complete and (self.message or blocks):
            self.message["content"] = []
        usage = self.message.get("usage") or {}
        # `message_start` counts a token or so, and the real count comes at the end.
        if blocks and not self._has_output_count and (usage.get("output_tokens") == 1 or not self.is_complete):
            self.message["usage"] = _with_estimated_output(usage, blocks)

    def so_far(self) -> Json:
        """The message as it would be billed if the stream broke off now. It is empty until the message has begun."""
        usage = self.message.get("usage") or {}
        if self._content.blocks and not self._has_output_count:
            usage = _with_estimated_output(usage, self._content.blocks)
        return self.message and self.message | {"content": [], "usage": usage}

    def text(self) -> str:
        """The text that has come so far, unless it is blank."""
        text = "".join(block.finished()[0]["text"] for block in self._content.in_order() if block.streams == "text")
        return text if text.strip() else ""

    def _start(self, message: Json) -> None:
        """A second `message_start` is a harmless repeat, unless the blocks then start again too."""
        self._may_restart = bool(self._content.blocks)
        self._merge(message)
        if not self._content.blocks:
            content = enumerate(message.get("content") or ())
            self._content.blocks += (Block.of(index, data, has_start=False) for index, data in content)

    def _start_block(self, index: object, data: Json) -> None:
        if self._may_restart and self._content.at(index):
            self._content, self._size_at_end = Content(self._emit), None
            self.message["stop_reason"], self._has_output_count = None, False
            if self._emit:
                self._emit(Retrying("the endpoint started its reply again", 0.0))
        self._may_restart = self.has_stopped = False
        self._content.start(index, data)

    def _update(self, event: Json) -> None:
        delta = event.get("delta") or {}
        self._merge(delta)
        self._merge({key: value for key, value in event.items() if key not in ("type", "delta")})
        if delta.get("stop_reason") or event.get("stop_reason"):
            self._size_at_end = self._content.size()
            self._has_output_count = bool((event.get("usage") or {}).get("output_tokens"))

    def _merge(self, fields: Json) -> None:
        """Take in fields of the message. Counts are totals, so they are never added; a blank replaces nothing."""
        known = self.message.get("usage") or {}
        counts = {key: value for key, value in (fields.get("usage") or {}).items() if value is not None}
        if counts and not any(map(counts.get, _INPUT_COUNTS)):  # no request is empty, so these zeros are placeholders
            counts |= {key: known[key] for key in _INPUT_COUNTS if key in known}
        self.message |= {key: value for key, value in fields.items() if value or key not in self.message}
        self.message["usage"] = known | counts

    def _take_whole(self, message: Json) -> None:
        """Some gateways ignore `stream`, and send the message in one piece."""
        if not all(block.get("type") for block in message["content"]):
            raise ValueError("a block has no type, so this may be another API's message")
        self._merge(message)
        for index, block in enumerate(message["content"]):
            self._content.start(index, block)
            self._content.stop(index, is_cut_off=False)
        self._size_at_end, self._has_output_count = self._content.size(), True

    def _has_ended(self) -> bool:
        """Whether a stop reason or `message_stop` has come, and any content that came later is whole too."""
        blocks = self._content.blocks
        if self._size_at_end is None or not (self.message or blocks) or self.message.get("stop_reason") == "error":
            return False
        return self._size_at_end == self._content.size() or not any(block.is_open for block in blocks)

    def _assemble(self, blocks: list[Block]) -> None:
        finished = [block.finished() for block in blocks]
        content = [data for data, _ in finished]
        errors = {index: error for index, (_, error) in enumerate(finished) if error}
        given, last = self.message.get("stop_reason"), len(blocks) - 1
        lacks_start = any(b.streams == "input" and not (b.has_start or b.data.get("name")) for b in blocks)
        if lacks_start or (last in errors and not given):
            return  # a call's start was lost, or a gateway closed a broken stream as if it were whole
        calls = [block for block in content if block["type"] == "tool_use"]
        stop_reason = _FOREIGN_STOP_REASONS.get(given, given) if given else "tool_use" if calls else "end_turn"
        cut_off = {last} if stop_reason in CUT_OFF else set()
        self.unfinished = tuple(i for i, block in enumerate(blocks) if block.is_cut_off or i in errors or i in cut_off)
        self.message |= {"content": content, "stop_reason": stop_reason}
        self.input_errors, self.is_complete = errors, True


def _with_estimated_output(usage: Json, blocks: list[Block]) -> Json:
    reported = usage["output_tokens"] if type(usage.get("output_tokens")) is int else 0
    return usage | {"output_tokens": max(reported, sum(block.estimated_tokens() for block in blocks))}
