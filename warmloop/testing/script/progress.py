"""Each conversation's position in the script.

The position is read from the history in the request, so a reply counts only once the client sends it back. That
keeps retries, cancellations and reloaded conversations right. A history is identified by a chain of keys, one
for each call id and reply text in it, since those survive its being rendered again.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from zlib import crc32

from warmloop.testing.api.blocks import Block, text_of
from warmloop.testing.api.comparison import Snapshot
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import Json, digest
from warmloop.testing.script.steps import Step

ISSUED_ID = re.compile(r"emu([0-9a-f]{16})")


@dataclass(frozen=True, order=True)
class Position:
    """A position in a script."""

    script_version: int = 0
    """How many scripts the emulator has been given."""
    step: int = 0
    searches: int = 0
    unfinished: Step | None = field(default=None, compare=False)
    """A step that is still searching for its tools."""


@dataclass
class ConversationState:
    """What the emulator remembers of one conversation."""

    name: str
    furthest: Position = field(default_factory=Position)
    played_once: set[tuple[int, int]] = field(default_factory=set)
    """The (script_version, step) of each failure played. The client keeps no trace of those."""
    attempts: Counter[tuple[int, bool]] = field(default_factory=Counter)
    """The requests at each history key, with those for a summary counted apart."""
    last: Snapshot | None = None


@dataclass(frozen=True)
class Checkpoint:
    """A history's key, with its conversation and its position in the script."""

    conversation: ConversationState
    position: Position
    key: int
    source: Snapshot | None = None
    """The request whose reply led here."""


class Progress:
    """The checkpoints that earlier requests and replies have left, by history key."""

    def __init__(self) -> None:
        self._checkpoints: dict[int, Checkpoint] = {}
        self._conversations: dict[str, ConversationState] = {}
        self._summaries: dict[str, ConversationState] = {}

    def checkpoint(self, prompt: Prompt, session: str | None) -> Checkpoint:
        """The checkpoint for a request: that of the longest known start of its history."""
        opening: list[Block] = []
        for block in prompt.history:
            if opening and block.role == "assistant":
                break
            opening.append(block)
        said = (block.data for block in prompt.history if block.role == "assistant")
        keys = _history_keys(digest(session, [block.loose for block in opening]), said)
        known = (self._checkpoints[key] for key in reversed(keys) if key in self._checkpoints)
        checkpoint = next(known, None)
        # With no session header, an opening that an earlier conversation has left behind starts a new one.
        reopened = (
            checkpoint
            and not session
            and not checkpoint.source
            and checkpoint.conversation.furthest > checkpoint.position
        )
        if checkpoint is None or reopened:
            conversation = self._conversation(session, opening)
            checkpoint = Checkpoint(conversation, conversation.furthest, 0, conversation.last)
        elif session and checkpoint.conversation.name != session:  # A copy of a conversation, under a new id.
            checkpoint = replace(checkpoint, conversation=self._conversation(session, opening))
        checkpoint = self._checkpoints[keys[-1]] = replace(checkpoint, key=keys[-1])
        checkpoint.conversation.furthest = max(checkpoint.conversation.furthest, checkpoint.position)
        return checkpoint

    def accept(self, checkpoint: Checkpoint, snapshot: Snapshot) -> None:
        """Make this the request that the next one, a retry included, has to extend."""
        checkpoint.conversation.last = snapshot
        if checkpoint.source:  # Without one, the same opening may be another conversation's.
            self._checkpoints[checkpoint.key] = replace(checkpoint, source=snapshot)

    def expect(self, checkpoint: Checkpoint, reply: list[Json], position: Position, source: Snapshot) -> bool:
        """Record the position that follows a reply. False if the reply has no id or text to recognise it by."""
        key = _history_keys(checkpoint.key, reply)[-1]
        if key != checkpoint.key:
            self._checkpoints[key] = Checkpoint(checkpoint.conversation, position, key, source)
        return key != checkpoint.key

    def summarised(self, conversation: ConversationState, summary: str) -> None:
        """Record a summary's text, by which a compacted conversation is recognised."""
        if summary:
            self._summaries[summary] = conversation

    def _conversation(self, session: str | None, opening: list[Block]) -> ConversationState:
        if session is None:
            text = "".join(b.data.get("content") or "" if b.type == "compaction" else text_of(b.data) for b in opening)
            for summary in reversed(self._summaries):
                if summary in text:
                    return self._summaries[summary]
        name = session or f"conversation {len(self._conversations) + 1}"
        return self._conversations.setdefault(name, ConversationState(name))


def _history_keys(key: int, said: Iterable[Json]) -> list[int]:
    """`key`, and then a key for each block that identifies the history up to it."""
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
