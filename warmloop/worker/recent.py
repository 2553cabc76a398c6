"""The logs of the conversations that this worker ran last, so that a run's cost doesn't grow with its log."""

from collections import OrderedDict
from typing import NamedTuple

import anyio
import sqlalchemy as sa

from warmloop.conversation.log import Conversation, entry_from_json, entry_to_json
from warmloop.tools.threads import in_thread
from warmloop.worker.conversations import stored_log
from warmloop.worker.database import Database
from warmloop.worker.journal import SupersededError

MAX_CHARACTERS = 16 * 2**20
LIFETIME_SECONDS = 600
_MIN_ENTRIES = 20  # a shorter log is read in no time


class LoadedLog(NamedTuple):
    conversation: Conversation
    characters: int


class RecentLogs:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: OrderedDict[str, tuple[Conversation, int, float]] = OrderedDict()
        self._characters = 0

    async def load(self, log_id: str) -> LoadedLog:
        """Read what other workers have added since, or else the whole log. It is the caller's until it is kept."""
        known, characters = self.take(log_id)
        # The last entry is read again, since a failover can lose commits, and others may have taken their place.
        if known:
            _, lines = await self._database.read(_stored, log_id, len(known.entries) - 1)
            if lines[:1] == [entry_to_json(known.entries[-1])]:
                if added := lines[1:]:
                    await in_thread(_extend, known, added)
                return LoadedLog(known, characters + sum(map(len, added)))
        head, lines = await self._database.read(_stored, log_id, 0)
        return LoadedLog(await in_thread(Conversation.from_json, head, lines), sum(map(len, lines)))

    def keep(self, conversation: Conversation, characters: int) -> None:
        """All its entries must have been stored."""
        self.take(conversation.id)
        if len(conversation.entries) >= _MIN_ENTRIES and characters <= MAX_CHARACTERS:
            self._kept[conversation.id] = conversation, characters, anyio.current_time() + LIFETIME_SECONDS
            self._characters += characters
            self.trim()

    def take(self, log_id: str) -> tuple[Conversation | None, int]:
        conversation, characters, _ = self._kept.pop(log_id, (None, 0, 0.0))
        self._characters -= characters
        return conversation, characters

    def trim(self) -> None:
        while self._kept:
            log_id, (_, _, expiry) = next(iter(self._kept.items()))
            if self._characters <= MAX_CHARACTERS and anyio.current_time() < expiry:
                return
            self.take(log_id)


def _extend(conversation: Conversation, lines: list[str]) -> None:
    for line in lines:
        conversation.append(entry_from_json(line))


def _stored(connection: sa.Connection, log_id: str, start: int) -> tuple[str, list[str]]:
    if stored := stored_log(connection, log_id, start):
        return stored
    raise SupersededError("the conversation has been deleted")
