"""A response's content blocks, assembled from their start, delta and stop events.

Gateways reuse, omit and mistake indexes, so an index is only a hint: blocks are kept in a list, and a delta goes to
a block that can take it.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic_core import from_json

from warmloop.conversation.encoding import Json, estimate_tokens, to_text
from warmloop.conversation.events import ArgumentsDelta, Event, TextDelta, ThinkingDelta
from warmloop.runtime.api.call_input import InputError, read_input

# For each type of delta that comes in many pieces: its field, the block's field that it extends, and its event.
_STREAMED: dict[object, tuple[str, str, type[TextDelta | ThinkingDelta] | None]] = {
    "text_delta": ("text", "text", TextDelta),
    "thinking_delta": ("thinking", "thinking", ThinkingDelta),
    "input_json_delta": ("partial_json", "input", None),
}
_BLOCK_TYPES = {"text": "text", "thinking": "thinking", "input": "tool_use"}


@dataclass(slots=True, eq=False)
class Block:
    """One block, while it streams."""

    index: object
    data: Json
    streams: str | None
    """The field that its deltas extend: "text", "thinking" or "input"."""
    has_start: bool = True
    """False for one that came in `message_start`, or that is known only from its deltas."""
    is_open: bool = True
    is_cut_off: bool = False
    pieces: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, index: object, data: Json, *, has_start: bool = True) -> "Block":
        kind = data.get("type") or ("tool_use" if "name" in data else "thinking" if "thinking" in data else "text")
        own = "input" if kind.endswith("tool_use") else kind
        streams = own if own in _BLOCK_TYPES else next((name for name in _BLOCK_TYPES if name in data), None)
        return cls(index, data | {"type": kind}, streams, has_start)

    def finished(self) -> tuple[Json, str | None]:
        """The block, and what is wrong with its input if that isn't a JSON object."""
        if self.streams == "input":
            try:
                return self.data | {"input": read_input(self.data.get("input"), self.pieces)}, None
            except InputError as error:
                return self.data | {"input": {}}, str(error)
        return self.data | {self.streams: self._text()} if self.streams else self.data, None

    def estimated_tokens(self) -> int:
        """About how many output tokens the model has spent on it so far."""
        if self.streams == "input":
            written = "".join(self.pieces) or self.data.get("input") or ""
            with suppress(ValueError, TypeError):
                written = from_json(written, allow_partial="trailing-strings")
            return estimate_tokens(written)
        if self.streams is None:
            return estimate_tokens(self.data.get("content") or "") if self.data["type"] == "compaction" else 0
        # Thinking may be summarised or left out, but its signature holds all of it, in base64.
        return max(estimate_tokens(self._text()), estimate_tokens(self.data.get("signature") or "") * 3 // 4)

    def lacks_input(self) -> bool:
        return self.streams == "input" and not self.finished()[0]["input"]

    def is_continued_by(self, new: "Block") -> bool:
        """Whether a start event only repeats this block's, as gateways do that start a block for each chunk."""
        if new.streams != self.streams:
            return False
        if self.streams != "input":
            return bool(self.streams and self.is_open and new.index == self.index and not new.data.get(self.streams))
        name, call_id = new.data.get("name"), new.data.get("id")
        is_same_call = not name or (call_id and call_id == self.data.get("id") and self.data.get("name") in (name, ""))
        is_under_way = self.is_open or new.index == self.index or self.finished()[1]
        return bool(is_same_call and is_under_way and self.lacks_input())

    def _text(self) -> str:
        text = str(self.data.get(str(self.streams)) or "") + "".join(self.pieces)
        # A gateway that counts in UTF-16 can split a character between two deltas.
        return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Content:
    """The blocks of one message. Text, thinking and arguments go to `emit` as they arrive."""

    def __init__(self, emit: Callable[[Event], None] | None) -> None:
        self.blocks: list[Block] = []
        self._emit = emit
        self._routes: dict[object, Block] = {}

    def at(self, index: object) -> Block | None:
        """The latest block under an index."""
        for block in reversed(self.blocks):
            if block.index == index:
                return block
        return None

    def size(self) -> int:
        """A number that grows with every block and every piece."""
        return sum(1 + len(block.pieces) for block in self.blocks)

    def start(self, index: object, data: Json) -> None:
        self._routes.clear()
        new, old = Block.of(index, data), self.at(index)
        if old and old.is_open and not old.has_start and old.data["type"] == new.data["type"]:
            old.data, old.has_start = new.data, True
        elif self.blocks and (last := self.blocks[-1]).is_continued_by(new):
            last.data |= {key: value for key, value in data.items() if not last.data.get(key)}
            last.index, last.is_open = index, True
            return
        else:
            self.blocks.append(new)
        self._announce(new)

    def stop(self, index: object, *, is_cut_off: bool) -> None:
        self._routes.clear()
        if block := self._at_or_last(index):
            block.is_open, block.is_cut_off = False, is_cut_off or block.is_cut_off

    def extend(self, index: object, delta: Json) -> None:
        """Add a delta. This runs for every few characters of output, so it only collects the pieces."""
        if (streamed := _STREAMED.get(delta.get("type"))) is None:
            return self._extend_otherwise(index, delta)
        key, streams, event = streamed
        if piece := delta.get(key):
            block = self._routes.get(index)
            if block is None or block.streams != streams:
                block = self._routes[index] = self._block_for(index, streams)
            block.pieces.append(piece := piece if type(piece) is str else to_text(piece))
            if event and self._emit:
                self._emit(event(piece))
            elif self._emit and block.data["type"] == "tool_use" and block.data.get("name"):
                self._emit(ArgumentsDelta(str(block.data.get("id") or ""), str(block.data["name"]), piece))
        return None

    def in_order(self) -> list[Block]:
        """The blocks by index if each has its own, or else as they came, without any call that was sent twice."""
        indexes = {block.index for block in self.blocks if isinstance(block.index, int)}
        if len(indexes) == len(self.blocks):
            by_index = {block.index: block for block in self.blocks}
            return [by_index[index] for index in sorted(indexes)]
        keyed = {to_text([b.index, b.finished()]) if b.data.get("id") else b: b for b in self.blocks}
        return list(keyed.values())

    def _extend_otherwise(self, index: object, delta: Json) -> None:
        fields = {key: value for key, value in delta.items() if key != "type"}
        kind = delta.get("type") or next((kind for kind, (key, _, _) in _STREAMED.items() if key in delta), None)
        if kind in _STREAMED:
            self.extend(index, fields | {"type": kind})
        elif kind == "citations_delta" and (citation := fields.get("citation")):
            data = (self.at(index) or self._block_for(index, "text")).data
            data["citations"] = [*(data.get("citations") or ()), citation]
        elif kind in ("signature_delta", None) and (signature := fields.get("signature")):
            thinking = [block for block in (*self.blocks, self.at(index)) if block and block.streams == "thinking"]
            data = (thinking[-1] if thinking else self._block_for(index, "thinking")).data
            if data.get("signature") != signature:  # some gateways put it in the start block too
                data["signature"] = (data.get("signature") or "") + signature
        elif kind not in ("signature_delta", "citations_delta") and (block := self._at_or_last(index)):
            for key, value in fields.items():
                block.data[key] = (block.data.get(key) or "") + value if isinstance(value, str) else value

    def _at_or_last(self, index: object) -> Block | None:
        return self.at(index) or (self.blocks[-1] if self.blocks else None)

    def _block_for(self, index: object, streams: str) -> Block:
        """The block that a delta belongs to, which is a new one if its start never came."""
        own, last = self.at(index), self.blocks[-1] if self.blocks else None
        if own and own.streams == streams and (own.is_open or own is last or own.lacks_input()):
            return own
        if last and last.streams == streams and last.is_open:
            return last
        if own and own.streams == streams == "input":
            return own
        if own and own.streams == "text" and not (own.pieces or own.data.get("text")):
            self.blocks.remove(own)  # its start had the wrong type
        self._routes.clear()
        self.blocks.append(block := Block.of(index, {"type": _BLOCK_TYPES[streams]}, has_start=False))
        self._announce(block)
        return block

    def _announce(self, block: Block) -> None:
        """Emit any text that a start block holds. Thinking is announced even with none, since it may stay hidden."""
        if self._emit and block.data["type"] in ("thinking", "redacted_thinking"):
            self._emit(ThinkingDelta(block.data.get("thinking") or ""))
        elif self._emit and block.streams == "text" and block.data.get("text"):
            self._emit(TextDelta(block.data["text"]))
