"""Where a fork leaves its parent's log, and how it closes what was open there."""

from collections.abc import Iterable, Iterator, Sequence

from warmloop.conversation.blocks import text_block
from warmloop.conversation.entries import Answer, Entry, Note, Withdrawal
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.history import messages_in
from warmloop.conversation.open_calls import Call

_ELSEWHERE = "This call is left to another branch of the conversation, and may have run. Check before you repeat it."


def shared_length(entries: Sequence[Entry], before: int | None) -> int:
    """How many entries come before a prompt, which is given by its index among the prompts."""
    if before is None:
        return len(entries)
    starts = [message.position for message in messages_in(entries) if message.prompt]
    if not -len(starts) <= before < len(starts):
        raise ConversationError(f"there is no prompt at index {before}: the conversation has {len(starts)}")
    length = starts[before]
    while length and _makes_way(entries[length - 1]):
        length -= 1
    return length


def _makes_way(entry: Entry) -> bool:
    """Whether an entry was logged for the sake of the next prompt. The fork's own prompt will get its own."""
    return isinstance(entry, Withdrawal) or (isinstance(entry, Note) and not entry.is_imported)


def closing_answers(pending: Iterable[Call], later: Iterable[Entry]) -> Iterator[Answer]:
    """An answer for each open call, so that only the parent can run it. The parent's own is used if it has one."""
    known = {entry.call_id: entry for entry in later if isinstance(entry, Answer)}
    return (known.get(call.id) or Answer(call.id, (text_block(_ELSEWHERE),), is_error=True) for call in pending)
