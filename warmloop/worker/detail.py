"""A conversation as JSON for its owner, written a page at a time: a conversation can be of any size."""

from collections.abc import AsyncIterator, Callable

import sqlalchemy as sa

from warmloop.conversation.encoding import to_bytes
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.history import History, Message
from warmloop.conversation.log import entry_from_json
from warmloop.conversation.usage import Total
from warmloop.worker import conversations
from warmloop.worker.database import Database
from warmloop.worker.pages import PAGE_CHARACTERS, PagedQuery
from warmloop.worker.schema import Row, entries, runs
from warmloop.worker.shapes import ConversationSummary, as_json

_RUNS = PagedQuery(
    sa.select(*(column for column in runs.c if column.name not in ("input", "ending"))).where(
        runs.c.conversation == sa.bindparam("id")
    ),
    runs.c.position,
    runs.c.ending,
)
_LOG = PagedQuery(sa.select().where(entries.c.conversation == sa.bindparam("id")), entries.c.position, entries.c.entry)


async def stream(database: Database, conversation: Row) -> AsyncIterator[bytes]:
    """The pieces of a `ConversationDetail`. A fault breaks the response off, so a part never passes for the whole."""
    total = Total()

    def run(row: Row, ending: str) -> bytes:
        nonlocal total
        described = conversations.describe({**row._asdict(), "name": conversation.name, "ending": ending})
        total += described
        return described.model_dump_json().encode()

    summary = ConversationSummary(id=conversation.name, created_at=conversation.created_at).model_dump_json()
    yield f'{summary.removesuffix("}")},"log_id":{as_json(conversation.id)},"runs":['.encode()
    # Runs go first, so that the messages include those of every run that is shown as ended.
    async for piece in _items(database, _RUNS, conversation.id, run):
        yield piece
    yield f'],"usage":{as_json(total.usage)},"cost":{as_json(total.cost)},"messages":['.encode()
    history = History()
    async for piece in _items(
        database, _LOG, conversation.id, lambda _, line: _joined(history.add(entry_from_json(line))), history.end
    ):
        yield piece
    yield b"]}"


def _joined(messages: list[Message]) -> bytes:
    return b",".join(to_bytes(message.plain()) for message in messages)


async def _items(
    database: Database,
    query: PagedQuery,
    log_id: str,
    encode: Callable[[Row, str], bytes],
    rest: Callable[[], list[Message]] = list,
) -> AsyncIterator[bytes]:
    """The inside of a JSON array. A row that is encoded as nothing is left out, and `rest` follows the last."""

    def read(connection: sa.Connection, after: int) -> tuple[bytes, int | None]:
        page = query.page(connection, {"id": log_id}, after)
        if not conversations.exists(connection, log_id):
            raise ConversationError("the conversation was deleted while it was being sent")
        encoded = [*(encode(*each) for each in page.rows), b"" if page.is_full else _joined(rest())]
        return b",".join(filter(None, encoded)), page.rows[-1][0].key if page.is_full else None

    after: int | None = -1
    separator = b""
    while after is not None:
        items, after = await database.read(read, after)
        for start in range(0, len(items), PAGE_CHARACTERS):  # the server copies what it can't send yet
            yield (b"" if start else separator) + items[start : start + PAGE_CHARACTERS]
        separator = b"," if items else separator
