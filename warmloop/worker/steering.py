"""Messages for a run under way. Each waits in a table, which it leaves in the transaction that logs it."""

from collections.abc import Sequence

import sqlalchemy as sa

from warmloop.conversation.encoding import digest
from warmloop.conversation.entries import Steer
from warmloop.conversation.log import entry_from_json, entry_to_json
from warmloop.worker.access import HttpError
from warmloop.worker.schema import Row, entries, runs, steers
from warmloop.worker.statements import Statement

MAX_WAITING = 100

_OF_RUN = steers.c.run == sa.bindparam("of_run")
_IS_WAITING = steers.c.entry.is_not(None)
_WAITING = Statement(sa.select(steers.c.entry).where(_OF_RUN, _IS_WAITING).order_by(steers.c.number))
HAS_STEERS = sa.exists().where(steers.c.run == runs.c.id, _IS_WAITING).label("has_steers")
"""A column for a query of runs."""


def waiting(connection: sa.Connection, run_id: str) -> list[Steer]:
    read = map(entry_from_json, _WAITING.scalars(connection, {"of_run": run_id}))
    return [entry for entry in read if isinstance(entry, Steer)]


def is_repeat(connection: sa.Connection, run_id: str, steer: Steer) -> bool:
    query = sa.select(steers.c.request_digest).where(_OF_RUN, steers.c.key == steer.key)
    if (earlier := connection.scalar(query, {"of_run": run_id})) not in (None, digest(steer.content)):
        raise HttpError(409, "this Idempotency-Key was used for another message")
    return earlier is not None


def add(connection: sa.Connection, run_id: str, steer: Steer) -> None:
    counts = sa.select(sa.func.count(), sa.func.count(steers.c.entry)).where(_OF_RUN)
    number, unlogged = connection.execute(counts, {"of_run": run_id}).one()
    if unlogged >= MAX_WAITING:
        raise HttpError(429, f"this run has {unlogged} messages waiting, which is the limit")
    row = {"run": run_id, "key": steer.key, "number": number, "request_digest": digest(steer.content)}
    connection.execute(steers.insert(), row | {"entry": entry_to_json(steer)})


def mark_logged(connection: sa.Connection, run_id: str, keys: Sequence[str]) -> None:
    connection.execute(steers.update().where(steers.c.run == run_id, steers.c.key.in_(keys)).values(entry=None))


def leave_to_next_run(connection: sa.Connection, run: Row) -> None:
    """Log the messages of a run that is ending without them. If its own message was never logged, they go with it."""
    unread = waiting(connection, run.id)
    unlogged = connection.scalar(sa.select(runs.c.input).where(runs.c.id == run.id)) or ""
    if not unlogged.startswith('{"content":'):
        last = sa.select(sa.func.max(entries.c.position)).where(entries.c.conversation == run.conversation)
        lines = enumerate(map(entry_to_json, unread), (connection.scalar(last) or 0) + 1)
        rows = [{"conversation": run.conversation, "position": n, "entry": line} for n, line in lines]
        connection.execute(entries.insert(), rows)
    mark_logged(connection, run.id, [steer.key for steer in unread])
