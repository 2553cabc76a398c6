"""The worker's tables. Any change to them raises `VERSION`, and adds a stored sample to the tests.

JSON is kept as text, since key order is part of the cached bytes. Times are the database's, in seconds.
"""

from dataclasses import fields
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.usage import Usage

VERSION = 2
"""Version 2 adds the tables `steers` and `ledger`, and a run's `owner` and `priority`."""

Row: TypeAlias = sa.Row[*tuple[Any, ...]]

metadata = sa.MetaData()


def _table(name: str, *parts: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(f"warmloop_{name}", metadata, *parts)


version = _table("version", sa.Column("version", sa.Integer, primary_key=True, autoincrement=False))

conversations = _table(
    "conversations",
    sa.Column("id", sa.Text, primary_key=True),  # the log's, which no other conversation has or will have
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),  # the id that its owner chose
    sa.Column("head", sa.Text, nullable=False),  # the log without its entries, which names its format
    sa.Column("created_at", sa.Double, nullable=False),
    sa.UniqueConstraint("owner", "name"),
)

entries = _table(
    "entries",
    sa.Column("conversation", sa.Text, primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("entry", sa.Text, nullable=False),
)

runs = _table(
    "runs",
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("conversation", sa.Text, nullable=False),
    sa.Column("position", sa.Integer, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("principal", sa.Text, nullable=False),
    sa.Column("owner", sa.Text, nullable=False, server_default=""),  # the principal's digest
    sa.Column("priority", sa.Integer),  # of its job, until that begins
    sa.Column("trace", sa.Text, nullable=False),
    sa.Column("idempotency_key", sa.Text, unique=True),
    sa.Column("request_digest", sa.Text, nullable=False),
    sa.Column("job", sa.Text, unique=True),  # the only job that may write to this run
    sa.Column("cancelling", sa.Boolean, nullable=False, default=False),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("crashes", sa.Integer, nullable=False, default=0),
    sa.Column("stalls", sa.Integer, nullable=False, default=0),  # crashes since a tool last succeeded
    sa.Column("log_length", sa.Integer, nullable=False, default=0),
    sa.Column("last_event", sa.Integer, nullable=False, default=0),
    sa.Column("usage", sa.Text, nullable=False),
    sa.Column("cost", sa.Double),
    sa.Column("seconds", sa.Double, nullable=False, default=0.0),  # of all attempts, each up to its last write
    sa.Column("ending", sa.Text, nullable=False, default="{}"),
    sa.Column("created_at", sa.Double, nullable=False),
    sa.Column("waiting_since", sa.Double),  # unset while it awaits approval or an earlier run, and once it has ended
    sa.Column("events_expire_at", sa.Double),
    sa.Column("input", sa.Text),  # the prompt or the approvals, until the log has them
    sa.UniqueConstraint("conversation", "position"),
    sa.Index("warmloop_runs_by_status", "status", "conversation"),
    sa.Index("warmloop_runs_by_wait", "waiting_since"),
    sa.Index("warmloop_runs_by_expiry", "events_expire_at"),
    sa.Index("warmloop_runs_by_owner", "status", "owner", "priority"),
)

# A literal, or a prepared statement could not use the partial index.
IS_PAUSED = runs.c.status == sa.literal_column("'approval_required'")
_HAS_PRIORITY = runs.c.priority.is_not(None)
sa.Index("warmloop_paused_runs", runs.c.id, sqlite_where=IS_PAUSED, postgresql_where=IS_PAUSED)
sa.Index("warmloop_runs_by_priority", runs.c.priority, sqlite_where=_HAS_PRIORITY, postgresql_where=_HAS_PRIORITY)

events = _table(
    "events",
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("data", sa.Text, nullable=False),
)

steers = _table(
    "steers",
    sa.Column("run", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, nullable=False),
    sa.Column("request_digest", sa.Text, nullable=False),
    sa.Column("entry", sa.Text),  # until the log has it
)

ledger = _table(
    "ledger",
    sa.Column("owner", sa.Text, primary_key=True),
    sa.Column("period", sa.Integer, primary_key=True),
    sa.Column("shard", sa.Integer, primary_key=True),  # so that one principal's runs don't all wait for one row
    *(sa.Column(field.name, sa.BigInteger, nullable=False) for field in fields(Usage)),
    sa.Column("cost", sa.Double, nullable=False),
    sa.Column("unpriced_requests", sa.Integer, nullable=False),
)

workers = _table(
    "workers",
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("seen_at", sa.Double, nullable=False),
)


class Now(FunctionElement[float]):
    """The database's clock, which is the only one that all workers share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _postgres_now(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


@compiles(Now, "sqlite")
def _sqlite_now(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


def version_in(connection: sa.Connection) -> int | None:
    """The version of the tables, if they are there. A later one is refused."""
    if not sa.inspect(connection).has_table(version.name):
        return None
    if (found := connection.scalar(sa.select(version.c.version))) not in range(1, VERSION + 1):
        raise ConfigError(f"the database has schema version {found}, and this warmloop reads up to {VERSION}")
    return int(found)
