"""Finding a sub-agent's conversation within its parent's log."""

from collections.abc import Sequence

from warmloop.conversation.entries import Entry, Fork, Nested, Reply


def child_entries(entries: Sequence[Entry], call_id: str) -> list[Entry]:
    """The log of the sub-agent that a call went to. It is read from the end, where a call that is open stands."""
    own: list[Entry] = []
    for position in reversed(range(len(entries))):
        match entries[position]:
            case Nested() as nested if nested.call_id == call_id:
                own.append(nested.entry)
            case Reply() if own:
                return [*(entries[: position + 1] if isinstance(own[-1], Fork) else ()), *reversed(own)]
    return []


def through_last_reply(entries: Sequence[Entry]) -> Sequence[Entry]:
    """What a child that forks now shares with its parent."""
    return entries[: next(at for at in range(len(entries), 0, -1) if isinstance(entries[at - 1], Reply))]
