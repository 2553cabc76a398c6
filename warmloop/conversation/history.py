"""A log as the messages that its user would recognise: all of them, and nothing that only the runtime needs."""

from collections.abc import Iterable
from typing import NamedTuple

from warmloop.conversation.blocks import THINKING, is_server_search, text_block
from warmloop.conversation.calls import as_meant, is_internal
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import (
    Answer,
    Entry,
    Fork,
    Note,
    Prefix,
    Preload,
    Prompt,
    Reply,
    SideRequest,
    Steer,
    Withdrawal,
)


class Message(NamedTuple):
    position: int
    """In the log, of the entry that began it."""
    role: str
    content: list[Json]
    prompt: Prompt | None = None

    def plain(self) -> Json:
        return {"role": self.role, "content": self.content}


class History:
    """Takes a log one entry at a time, and gives each message as soon as it is whole."""

    def __init__(self) -> None:
        self._position = -1
        self._ids: dict[str, str] = {}
        """Of tools, by their names on the wire."""
        self._reply: Message | None = None
        self._results: dict[str, Json | None] = {}
        self._held: list[Message] = []
        """Input that came while calls were open, and so follows their results."""
        self._is_replaced = False
        self._stopped = ""
        self._steers: list[Message] = []

    def add(self, entry: Entry) -> list[Message]:
        self._position += 1
        if isinstance(entry, Reply | Answer | Preload):
            self._ids |= {each.name: each.tool for each in entry.found}
        match entry:
            case Prefix():
                self._ids |= entry.pinned
            case Withdrawal(reason="replaced"):
                self._is_replaced, self._stopped = True, ""
            case SideRequest() if entry.text:
                self._stopped = entry.text
            case Fork(keeps_steers=False):
                self._steers = []
            case Steer():
                self._steers.append(Message(self._position, "user", list(entry.content), Prompt(entry.content)))
            case Prompt():
                return self._add_prompt(entry)
            case Note(is_imported=True):
                return self._add_input(Message(self._position, "system", [text_block(entry.text)]))
            case Reply():
                self._add_reply(entry)
            case Answer() if entry.call_id in self._results:
                result = {"type": "tool_result", "tool_use_id": entry.call_id, "content": list(entry.content)}
                self._results[entry.call_id] = result | ({"is_error": True} if entry.is_error else {})
                return self._flush() if all(self._results.values()) else []
        return []

    def end(self) -> list[Message]:
        self._keep_stopped()
        return self._flush() + self._steers

    def _add_prompt(self, prompt: Prompt) -> list[Message]:
        is_repeat, self._is_replaced = prompt.repeats or self._is_replaced, False
        if is_repeat:
            return []
        self._keep_stopped()
        if prompt.steers and self._steers:
            return self._add_input(self._steers.pop(0)._replace(position=self._position))
        return self._add_input(Message(self._position, "user", list(prompt.content), prompt))

    def _keep_stopped(self) -> None:
        self._say([text_block(self._stopped)] if self._stopped else [])
        self._stopped = ""

    def _add_input(self, message: Message) -> list[Message]:
        self._held.append(message)
        return [] if self._results else self._flush()

    def _add_reply(self, reply: Reply) -> None:
        self._stopped = ""
        blocks = [block for block in reply.blocks if block["type"] not in THINKING]
        self._say(blocks if reply.is_imported else list(filter(None, map(self._as_meant, blocks))))

    def _say(self, blocks: list[Json]) -> None:
        """Replies that only a search came between are one message."""
        if blocks:
            self._reply = self._reply or Message(self._position, "assistant", [])
            self._reply.content.extend(blocks)
            self._results = {block["id"]: None for block in blocks if block["type"] == "tool_use"}

    def _as_meant(self, block: Json) -> Json | None:
        if block["type"] != "tool_use":
            return None if is_server_search(block) or block["type"] in ("compaction", "fallback") else block
        name, arguments = as_meant(block)
        return None if is_internal(name) else block | {"name": self._ids.get(name, name), "input": arguments}

    def _flush(self) -> list[Message]:
        whole = [self._reply] if self._reply else []
        if results := list(filter(None, self._results.values())):
            whole.append(Message(self._position, "user", results))
        whole, self._reply, self._results, self._held = [*whole, *self._held], None, {}, []
        return whole


def messages_in(entries: Iterable[Entry]) -> list[Message]:
    history = History()
    return [message for entry in entries for message in history.add(entry)] + history.end()
