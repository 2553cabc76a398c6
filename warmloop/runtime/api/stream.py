"""Rebuilds a response from its events, with every field kept, whether we know it or not."""

from collections import defaultdict
from collections.abc import Callable

from warmloop.conversation.encoding import Json, from_model
from warmloop.conversation.events import Event, TextDelta, ThinkingDelta

CUT_OFF = ("max_tokens", "model_context_window_exceeded", "server_timeout")


class StreamReader:
    def __init__(self, emit: Callable[[Event], None] | None = None) -> None:
        self.message: Json = {}
        self.is_complete = False
        self._emit = emit
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._broken: set[int] = set()

    @property
    def unfinished(self) -> tuple[int, ...]:
        """The indexes in the message's content of blocks that must not be acted on."""
        last = max(self._blocks, default=-1)
        cut = {last} if self.message.get("stop_reason") in CUT_OFF else set()
        return tuple(place for place, index in enumerate(sorted(self._blocks)) if index in self._broken | cut)

    def feed(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            self._extend(event["index"], event["delta"])
        elif kind == "content_block_start":
            self._blocks[event["index"]] = event["content_block"]
        elif kind == "content_block_stop" and event.get("incomplete"):
            self._broken.add(event["index"])
        elif kind == "message_start":
            self.message = event["message"]
            self._blocks = dict(enumerate(self.message.get("content") or ()))
        elif kind == "message_delta":
            self._update(event)
        elif kind == "message_stop" and self.message:
            self._finish()

    def _extend(self, index: int, delta: Json) -> None:
        """This runs for every few characters of output, so it only collects the pieces."""
        kind = delta["type"]
        if kind == "text_delta":
            self._pieces[index, "text"].append(delta["text"])
            if self._emit:
                self._emit(TextDelta(delta["text"]))
        elif kind == "input_json_delta":
            self._pieces[index, "input"].append(delta["partial_json"])
        elif kind == "thinking_delta":
            self._pieces[index, "thinking"].append(delta["thinking"])
            if self._emit and delta["thinking"]:
                self._emit(ThinkingDelta(delta["thinking"]))
        elif kind == "citations_delta":
            block = self._blocks[index]
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        else:
            for key, value in delta.items():
                if key != "type" and isinstance(value, str):
                    self._pieces[index, key].append(value)
                elif key != "type":
                    self._blocks[index][key] = value

    def _update(self, event: Json) -> None:
        # Counts may come at the start, here or in both. They are totals, so they are never added.
        counts = {key: value for key, value in (event.get("usage") or {}).items() if value is not None}
        usage = (self.message.get("usage") or {}) | counts
        beside = {key: value for key, value in event.items() if key not in ("type", "delta")}
        self.message |= {**event["delta"], **beside, "usage": usage}

    def _finish(self) -> None:
        for (index, key), pieces in self._pieces.items():
            block, text = self._blocks[index], "".join(pieces)
            if key != "input":
                block[key] = (block.get(key) or "") + text
            elif text.strip():
                block[key] = self._parse_input(index, text)
        self.message["content"] = [block for _, block in sorted(self._blocks.items())]
        ids = [block["id"] for block in self.message["content"] if block["type"] == "tool_use"]
        if len(set(ids)) < len(ids):
            raise ValueError("two calls have the same id")
        self.is_complete = True

    def _parse_input(self, index: int, text: str) -> Json:
        try:
            if isinstance(parsed := from_model(text), dict):
                return parsed
        except (ValueError, RecursionError):
            pass
        self._broken.add(index)
        return {}
