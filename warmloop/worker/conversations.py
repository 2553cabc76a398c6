"""Reading conversations, runs and events. What belongs to another principal is not found."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import sqlalchemy as sa

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.worker import schema
from warmloop.worker.access import HttpError, Principal
from warmloop.worker.database import Database
from warmloop.worker.pages import PagedQuery
from warmloop.worker.schema import Now, Row, conversations, entries, events, runs
from warmloop.worker.shapes import ConversationPage, ConversationSummary, NumberedEvent, Run
from warmloop.worker.statements import Statement

RUN = sa.select(*(column for column in runs.c if column is not runs.c.input), conversations.c.name).join(
    conversations, conversations.c.id == runs.c.conversation
)
_OWNED = conversations.c.owner == sa.bindparam("owner")
CONVERSATION_BY_NAME = sa.select(conversations).where(_OWNED, conversations.c.name == sa.bindparam("name"))
_RUN_BY_ID = Statement(RUN.where(_OWNED, runs.c.id == sa.bindparam("run")))
_STATUS = Statement(sa.select(*runs.c["status", "last_event"]).where(runs.c.id == sa.bindparam("run")))
_HEAD = Statement(sa.select(conversations.c.head).where(conversations.c.id == sa.bindparam("id")))
_ENTRIES = Statement(
    sa.select(entries.c.entry)
    .where(entries.c.conversation == sa.bindparam("id"), entries.c.position >= sa.bindparam("start"))
    .order_by(entries.c.position)
)
_EVENTS = PagedQuery(
    sa.select(events.c.name).where(events.c.run == sa.bindparam("run")), events.c.number, events.c.data
)


class EventPage(NamedTuple):
    events: list[NumberedEvent]
    is_last: bool
    """Whether a stream ends with it."""
    is_full: bool = False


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
            if not schema.version_in(connection):
                raise ConfigError("no worker has used this database")
            ids = connection.scalars(sa.select(conversations.c.id).order_by(conversations.c.created_at)).all()
        for log_id in ids:
            with database.transaction() as connection:
                stored = stored_log(connection, log_id)
            if stored:
                yield Conversation.from_json(*stored)


def stored_log(connection: sa.Connection, log_id: str, start: int = 0) -> tuple[str, list[str]] | None:
    """A log as the arguments of `Conversation.from_json`. Parsing is too slow to do within a transaction."""
    lines = _ENTRIES.scalars(connection, {"id": log_id, "start": start})
    head = _HEAD.scalar(connection, {"id": log_id})
    return None if head is None else (head, lines)


def page(connection: sa.Connection, principal: Principal, after: str, limit: int) -> ConversationPage:
    name = conversations.c.name
    query = sa.select(name, conversations.c.created_at).where(_OWNED, name > after).order_by(name).limit(limit + 1)
    rows = connection.execute(query, {"owner": principal.owner}).all()
    listed = [ConversationSummary(id=row.name, created_at=row.created_at) for row in rows[:limit]]
    return ConversationPage(conversations=listed, next=listed[-1].id if len(rows) > limit else None)


def find(connection: sa.Connection, principal: Principal, name: str) -> Row:
    if row := connection.execute(CONVERSATION_BY_NAME, {"owner": principal.owner, "name": name}).first():
        return row
    raise HttpError(404, "there is no such conversation")


def exists(connection: sa.Connection, log_id: str) -> bool:
    return _HEAD.scalar(connection, {"id": log_id}) is not None


def find_run(connection: sa.Connection, principal: Principal, run_id: str) -> Row:
    if run := _RUN_BY_ID.first(connection, {"owner": principal.owner, "run": run_id}):
        return run
    raise HttpError(404, "there is no such run")


def describe(run: Mapping[str, Any]) -> Run:
    shown = {"conversation_id": run["name"], "usage": json.loads(run["usage"])}
    return Run.model_validate({**json.loads(run["ending"]), **run, **shown})


def events_after(connection: sa.Connection, run_id: str, after: int) -> EventPage:
    page = _EVENTS.page(connection, {"run": run_id}, after)
    if not (found := [NumberedEvent(row.key, row.name, data) for row, data in page.rows]):
        return EventPage([], is_last=_STATUS.first(connection, {"run": run_id}) is None)
    last = found[-1]
    is_paused = last.name == "run_paused" and _STATUS.first(connection, {"run": run_id}) == (
        "approval_required",
        last.number,
    )
    return EventPage(found, is_paused or last.name == "run_finished", page.is_full)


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
