"""Where a conversation is kept as it grows. A run goes no further until its store has the latest entry."""

import json
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol, Self, TypeAlias, runtime_checkable

import anyio.to_thread

from warmloop.conversation.entries import Entry
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.log import VERSION, Conversation
from warmloop.conversation.typecheck import check_types
from warmloop.conversation.usage import Bill
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_ENTRY_START = b'{"type":'


class Store(Protocol):
    async def save(self, conversation: Conversation) -> None:
        """Make durable whatever entries the store doesn't have yet. Calls for one run never overlap."""


BillSoFar: TypeAlias = Callable[[], Bill | None]


@runtime_checkable
class StreamTracker(Protocol):
    """A store that keeps the cost of a reply in flight, so that a crash doesn't lose it."""

    def track_stream(self, bill_so_far: BillSoFar | None) -> None:
        """Called as a response begins, and with `None` at its end, which an entry with its real bill follows."""


@dataclass(frozen=True, slots=True)
class _Saved:
    id: str
    entries: int
    last: Sequence[Entry]

    @classmethod
    def of(cls, conversation: Conversation) -> Self:
        return cls(conversation.id, len(conversation.entries), conversation.entries[-1:])

    def leads_to(self, conversation: Conversation) -> bool:
        """A copy keeps the id, so that alone would let two futures be spliced together."""
        return conversation.id == self.id and conversation.entries[self.entries - 1 : self.entries] == self.last


class FileStore:
    """One conversation in one file, which only its owner can read.

    The file is what `Conversation.to_json` gives, and then one line for each later entry. It appears whole and is
    then only appended to, so a crash can cost no more than a last line that was never acknowledged.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        check_types(FileStore.__init__, path=path)
        self.path = Path(path)
        self._saved: _Saved | None = None
        self._size = 0
        self._whole_size = 0
        """Without a last line that a crash has torn."""
        self._is_outdated = False
        """Whether the file is in an older version of the format, which the next write migrates."""
        self._writing = threading.Lock()

    def load(self) -> Conversation:
        """Read the conversation, or begin one if there is no file."""
        try:
            stored = self.path.read_bytes()
        except FileNotFoundError:
            stored = b""
        except OSError as error:
            raise ConversationError(f"{self.path} can't be read: {error.strerror}") from error
        whole = _without_torn_line(stored)
        try:
            conversation, version = _parse(whole) if stored.strip() else (None, VERSION)
        except (ValueError, RecursionError) as error:
            raise ConversationError(f"{self.path} can't be read as a conversation: {error}") from error
        if torn := len(stored[len(whole) :].strip()):
            # A copy that was cut short looks the same as a crash, and then its owner should know.
            log.warning("%s ends in an unfinished line, whose %d bytes are left out.", self.path, torn)
        self._size, self._whole_size = len(stored), len(whole)
        self._saved, self._is_outdated = _Saved.of(conversation) if conversation else None, version < VERSION
        return conversation or Conversation()

    async def save(self, conversation: Conversation) -> None:
        saved = self._saved
        if saved and not saved.leads_to(conversation):
            raise ConversationError(f"{self.path} holds another conversation, or another course of this one")
        start = saved.entries if saved and not self._is_outdated else 0
        if (lines := conversation.entries_to_json(start)) or not saved:
            await anyio.to_thread.run_sync(self._write, start, lines, _Saved.of(conversation))

    async def replace(self, conversation: Conversation) -> None:
        """Put another conversation, such as a fork, in the place of the one that was loaded or saved."""
        saved, self._saved = self._saved, None
        try:
            await self.save(conversation)
        finally:
            self._saved = self._saved or saved

    def _write(self, start: int, lines: list[str], goal: _Saved) -> None:
        with self._writing:  # the thread of a save that was cancelled may still be at work
            saved = self._saved
            if saved and saved.entries >= goal.entries:
                return
            if (self.path.stat().st_size if self.path.exists() else 0) != self._size:
                raise ConversationError(f"{self.path} is not as this store last saw it; load it first")
            if saved and not self._is_outdated:
                size = self._append("\n".join(["", *lines[saved.entries - start :]]).encode())
            else:
                size = self._create("\n".join([Conversation(goal.id).to_json(), *lines]).encode())
            self._saved, self._size, self._whole_size, self._is_outdated = goal, size, size, False

    def _create(self, data: bytes) -> int:
        target = self.path.resolve()
        descriptor, draft = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
        try:
            with os.fdopen(descriptor, "wb") as file:
                _write_through(file, data)
            Path(draft).replace(target)
            _sync_folder(target.parent)
        finally:
            Path(draft).unlink(missing_ok=True)
        return len(data)

    def _append(self, data: bytes) -> int:
        try:
            with self.path.open("ab") as file:
                file.truncate(self._whole_size)
                _write_through(file, data)
        except OSError:
            self._size = self.path.stat().st_size  # what a full disk took is cut off by the next try
            raise
        return self._whole_size + len(data)


def _write_through(file: BinaryIO, data: bytes) -> None:
    file.write(data)
    file.flush()
    os.fsync(file.fileno())


def _sync_folder(folder: Path) -> None:
    """A new name survives a power cut only once its folder is synced. Some systems have no way to ask for that."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _parse(stored: bytes) -> tuple[Conversation, int]:
    text = stored.decode("utf-8-sig").lstrip()
    document, end = json.JSONDecoder().raw_decode(text)
    lines = (line for line in text[end:].split("\n") if line.strip())
    return Conversation.from_json(text[:end], lines), document["version"]


def _without_torn_line(stored: bytes) -> bytes:
    # After a power cut, zeros stand where the last write never reached the disk. JSON has none of its own.
    if (zeros := stored.find(b"\0", 0 if stored.endswith(b"\0") else stored.rfind(b"\n") + 1)) >= 0:
        stored = stored[:zeros]
    whole, newline, last = stored.rpartition(b"\n")
    if newline and _ENTRY_START.startswith(last[: len(_ENTRY_START)]):
        try:
            json.loads(last)
        except (ValueError, RecursionError):
            return whole
    return stored
