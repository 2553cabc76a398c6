"""Where a conversation is kept as it grows. A run goes no further until its store has the latest entry."""

import json
import os
from pathlib import Path
from typing import Protocol

import anyio.to_thread

from warmloop.conversation.errors import ConversationError
from warmloop.conversation.log import Conversation


class Store(Protocol):
    async def save(self, conversation: Conversation) -> None:
        """Make durable whatever entries the store doesn't have yet. Calls for one run never overlap."""


class FileStore:
    """One conversation in one file, which only its owner can read.

    The file is what `Conversation.to_json` gives, and then one line for each later entry. It is only ever
    appended to, so a crash can cost no more than a last line that was never acknowledged.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._id: str | None = None
        self._entries = 0
        self._size = 0
        self._whole_size = 0

    def load(self) -> Conversation:
        """Read the conversation, or begin one if there is no file."""
        try:
            stored = self.path.read_bytes()
        except FileNotFoundError:
            stored = b""
        except OSError as error:
            raise ConversationError(f"{self.path} can't be read: {error.strerror}") from error
        self._size = self._whole_size = len(stored)
        if not stored.strip():
            self._id = None
            return Conversation()
        try:
            conversation = self._parse(stored)
        except ValueError as error:
            raise ConversationError(f"{self.path} is damaged: {error}") from error
        self._id, self._entries = conversation.id, len(conversation.entries)
        return conversation

    def _parse(self, stored: bytes) -> Conversation:
        whole, newline, last = stored.rpartition(b"\n")
        if newline and last.startswith(b'{"type":') and not _is_json(last):
            stored, self._whole_size = whole, len(whole)
        text = stored.decode("utf-8-sig").lstrip()
        _, end = json.JSONDecoder().raw_decode(text)
        return Conversation.from_json(text[:end], (line for line in text[end:].split("\n") if line.strip()))

    async def save(self, conversation: Conversation) -> None:
        if self._id not in (None, conversation.id):
            raise ConversationError(f"{self.path} holds another conversation")
        lines = conversation.entries_to_json(self._entries) if self._id else [conversation.to_json()]
        if lines:
            await anyio.to_thread.run_sync(self._append, lines, conversation.id, len(conversation.entries))

    def _append(self, lines: list[str], conversation_id: str, entries: int) -> None:
        with open(self.path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            if file.tell() != self._size:
                raise ConversationError(f"{self.path} has been written to since it was loaded; load it again")
            file.truncate(self._whole_size)
            data = ("\n" * bool(self._whole_size) + "\n".join(lines)).encode()
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        self._size = self._whole_size = self._whole_size + len(data)
        self._id, self._entries = conversation_id, entries


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
