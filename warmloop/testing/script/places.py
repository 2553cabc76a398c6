"""Where each conversation stands in the script.

A place is read from the history in the request, so a reply counts only once the client sends it back. That
is what keeps retries, cancellations and reloaded conversations right. A history's *trail* has one key
for each call id and reply text in it, since those survive a history being rendered again.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from zlib import crc32

from warmloop.testing.api.blocks import Block, text_of
from warmloop.testing.api.health import Outline
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import Json, digest
from warmloop.testing.script.steps import Step

ISSUED_ID = re.compile(r"emu([0-9a-f]{16})")


@dataclass(frozen=True, order=True)
class Place:
    edition: int = 0
    """Counts the scripts that the emulator has been given."""
    step: int = 0
    searches: int = 0
    unfinished: Step | None = field(default=None, compare=False)
    """A step that is still searching for its tools."""


@dataclass
class Thread:
    """One conversation."""

    name: str
    furthest: Place = field(default_factory=Place)
    spent: set[tuple[int, int]] = field(default_factory=set)
    """The (edition, step) of each failure played. The client keeps no trace of those."""
    attempts: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """The requests at each point of the trail, with those for a summary counted apart."""
    last: Outline | None = None


@dataclass(frozen=True)
class Visit:
    """Where one request stands: in which conversation, at which place, and at which key of the trail."""

    thread: Thread
    place: Place
    key: int
    source: Outline | None = None
    """The request whose reply led here."""


class Places:
    """Finds the place of each request from the last key of its trail that an earlier reply or request left."""

    def __init__(self) -> None:
        self._visits: dict[int, Visit] = {}
        self._threads: dict[str, Thread] = {}
        self._summaries: dict[str, Thread] = {}

    def visit(self, prompt: Prompt, session: str | None) -> Visit:
        opening: list[Block] = []
        for block in prompt.history:
            if opening and block.role == "assistant":
                break
            opening.append(block)
        said = (block.data for block in prompt.history if block.role == "assistant")
        keys = _trail(digest(session, [block.loose for block in opening]), said)
        known = (self._visits[key] for key in reversed(keys) if key in self._visits)
        visit = next(known, None)
        # With no session header, an opening that an earlier conversation has left behind starts a new one.
        reopened = visit and not session and not visit.source and visit.thread.furthest > visit.place
        if visit is None or reopened:
            thread = self._thread(session, opening)
            visit = Visit(thread, thread.furthest, 0, thread.last)
        elif session and visit.thread.name != session:  # A copy of a conversation, under a new id.
            visit = replace(visit, thread=self._thread(session, opening))
        visit = self._visits[keys[-1]] = replace(visit, key=keys[-1])
        visit.thread.furthest = max(visit.thread.furthest, visit.place)
        return visit

    def accept(self, visit: Visit, outline: Outline) -> None:
        """Make this the request that the next one, a retry included, has to extend."""
        visit.thread.last = outline
        if visit.source:  # Without one, the same opening may be another conversation's.
            self._visits[visit.key] = replace(visit, source=outline)

    def expect(self, visit: Visit, reply: list[Json], place: Place, source: Outline) -> bool:
        """Note the place that follows a reply. False if the reply would leave no trace to know it by."""
        key = _trail(visit.key, reply)[-1]
        if key != visit.key:
            self._visits[key] = Visit(visit.thread, place, key, source)
        return key != visit.key

    def summarised(self, thread: Thread, summary: str) -> None:
        if summary:
            self._summaries[summary] = thread

    def _thread(self, session: str | None, opening: list[Block]) -> Thread:
        if session is None:
            text = "".join(b.data.get("content") or "" if b.type == "compaction" else text_of(b.data) for b in opening)
            for summary in reversed(self._summaries):
                if summary in text:
                    return self._summaries[summary]
        name = session or f"conversation {len(self._threads) + 1}"
        return self._threads.setdefault(name, Thread(name))


def _trail(key: int, said: Iterable[Json]) -> list[int]:
    keys = [key]
    for block in said:
        if block["type"] in ("tool_use", "server_tool_use"):
            issued = ISSUED_ID.search(block["id"])
            keys.append(int(issued[1], 16) if issued else hash((keys[-1], crc32(block["id"].encode()))))
        elif block["type"] == "text" and block["text"]:
            keys.append(hash((keys[-1], crc32(block["text"].encode()))))
        elif block["type"] == "compaction" and block.get("content"):
            keys.append(digest(block["content"]))  # The client may drop all that came before it.
    return keys
