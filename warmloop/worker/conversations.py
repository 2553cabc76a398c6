"""Reading conversations, runs and events. What belongs to another principal is not found."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import sqlalchemy as sa

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Prompt, Reply
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.worker import schema
from warmloop.worker.access import Principal, RefusalError
from warmloop.worker.database import Database
from warmloop.worker.schema import Now, Row, conversations, entries, events, runs
from warmloop.worker.shapes import ConversationDetail, ConversationPage, ConversationSummary, Message, Run

EVENT_PAGE = 200

RUN = sa.select(*(column for column in runs.c if column is not runs.c.input), conversations.c.name).join(
    conversations, conversations.c.id == runs.c.conversation
)
_OWNED = conversations.c.owner == sa.bindparam("owner")
CONVERSATION_BY_NAME = sa.select(conversations).where(_OWNED, conversations.c.name == sa.bindparam("name"))
_RUN_BY_ID = RUN.where(_OWNED, runs.c.id == sa.bindparam("run"))
_STATUS = sa.select(*runs.c["status", "last_event"]).where(runs.c.id == sa.bindparam("run"))
_HEAD = sa.select(conversations.c.head).where(conversations.c.id == sa.bindparam("id"))
_ENTRIES = sa.select(entries.c.entry).where(entries.c.conversation == sa.bindparam("id")).order_by(entries.c.position)
_EVENTS = (
    sa.select(*events.c["number", "name", "data"])
    .where(events.c.run == sa.bindparam("run"), events.c.number > sa.bindparam("after"))
    .order_by(events.c.number)
    .limit(EVENT_PAGE)
)


class Backlog(NamedTuple):
    queued: int
    running: int
    oldest_seconds: float


def stored_conversations(url: str) -> Iterator[Conversation]:
    """Every conversation in a worker's database, oldest first. Workers may be running."""
    with closing(Database(url)) as database:
        if database.file and not database.file.is_file():
            raise ConfigError(f"there is no database at {database.file}")
        with database.transaction() as connection:
            if not schema.exists(connection):
                raise ConfigError("no worker has used this database")
            ids = connection.scalars(sa.select(conversations.c.id).order_by(conversations.c.created_at)).all()
        for log_id in ids:
            with database.transaction() as connection:
                stored = stored_log(connection, log_id)
            if stored:
                yield Conversation.from_json(*stored)


def stored_log(connection: sa.Connection, log_id: str) -> tuple[str, Sequence[str]] | None:
    """A log as the arguments of `Conversation.from_json`. Parsing is too slow to do within a transaction."""
    lines = connection.scalars(_ENTRIES, {"id": log_id}).all()
    head = connection.scalar(_HEAD, {"id": log_id})
    return None if head is None else (head, lines)


def page(connection: sa.Connection, principal: Principal, after: str, limit: int) -> ConversationPage:
    name = conversations.c.name
    query = sa.select(name, conversations.c.created_at).where(_OWNED, name > after).order_by(name).limit(limit + 1)
    rows = connection.execute(query, {"owner": principal.owner}).all()
    listed = [ConversationSummary(id=row.name, created_at=row.created_at) for row in rows[:limit]]
    return ConversationPage(conversations=listed, next=listed[-1].id if len(rows) > limit else None)


def detail(database: Database, principal: Principal, name: str) -> ConversationDetail:
    with database.transaction() as connection:
        row = connection.execute(CONVERSATION_BY_NAME, {"owner": principal.owner, "name": name}).first()
        if not (row and (stored := stored_log(connection, row.id))):
            raise RefusalError(404, "there is no such conversation")
        own_runs = connection.execute(RUN.where(runs.c.conversation == row.id).order_by(runs.c.position)).all()
    log = Conversation.from_json(*stored)
    return ConversationDetail(
        id=name,
        created_at=row.created_at,
        log_id=log.id,
        usage=log.usage,
        cost=log.cost,
        runs=[describe(each._asdict()) for each in own_runs],
        messages=list(_messages(log)),
    )


def _messages(log: Conversation) -> Iterator[Message]:
    """What the two sides said. The system prompt and the application's background are not the client's to read."""
    for entry in log.entries:
        if isinstance(entry, Prompt):
            yield Message(role="user", content=list(entry.content))
        elif isinstance(entry, Reply):
            said: list[Json] = [block for block in entry.blocks if block["type"] == "text"]
            if said:
                yield Message(role="assistant", content=said)


def find_run(connection: sa.Connection, principal: Principal, run_id: str) -> Row:
    if run := connection.execute(_RUN_BY_ID, {"owner": principal.owner, "run": run_id}).first():
        return run
    raise RefusalError(404, "there is no such run")


def describe(run: Mapping[str, Any]) -> Run:
    shown = {"conversation_id": run["name"], "usage": json.loads(run["usage"])}
    return Run.model_validate({**json.loads(run["ending"]), **run, **shown})


def events_after(connection: sa.Connection, run_id: str, after: int) -> tuple[Sequence[Row], bool]:
    """The next events, and whether a stream ends with them."""
    found = connection.execute(_EVENTS, {"run": run_id, "after": after}).all()
    if not found:
        return found, connection.scalar(_STATUS, {"run": run_id}) is None
    if found[-1].name == "run_paused":
        run = connection.execute(_STATUS, {"run": run_id}).first()
        return found, run == ("approval_required", found[-1].number)
    return found, found[-1].name == "run_finished"


def backlog(connection: sa.Connection) -> Backlog:
    queued, running, now, oldest = connection.execute(
        sa.select(
            sa.select(sa.func.count()).where(runs.c.status == "queued").scalar_subquery(),
            sa.select(sa.func.count()).where(runs.c.status == "running").scalar_subquery(),
            Now(),
            sa.select(sa.func.min(runs.c.waiting_since)).scalar_subquery(),
        )
    ).one()
    return Backlog(queued, running, max(0.0, now - (oldest or now)))
