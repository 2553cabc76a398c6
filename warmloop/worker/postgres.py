"""Connections to Postgres that act the same whatever the server's defaults, and behind any pooler.

A transaction pooler gives each transaction another session, which other programs use too. So a pooled connection
keeps nothing in its session: no prepared statement, setting or lock.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Self

import psycopg
import sqlalchemy as sa
from psycopg.pq import TransactionStatus
from sqlalchemy.dialects import plugins

from warmloop.conversation.errors import ConfigError

_TIMEOUTS = {"connect_timeout": 3, "tcp_user_timeout": 10_000, "keepalives_idle": 10, "keepalives_interval": 3}
_IDLE_LIMIT = "idle_in_transaction_session_timeout = '5s'"  # or a frozen worker would keep its locks
_ISOLATION = "transaction_isolation = 'read committed'"  # after a wait for a row's lock, we must see what changed
_MIGRATION_LOCK = int.from_bytes(b"warmdbos")
_LOCK_POLL_SECONDS = 0.1


def connect(url: sa.URL) -> psycopg.Connection:
    connection = psycopg.connect(**_settings(url))
    # A pooler makes up the process id that it announces.
    if connection.execute("SELECT pg_backend_pid()").fetchone() == (connection.info.backend_pid,):
        connection.execute(f"SET {_IDLE_LIMIT}; SET default_{_ISOLATION}")
        connection.prepare_threshold = 5
    else:
        connection.cursor_factory = _PooledCursor
    connection.commit()
    return connection


def _settings(url: sa.URL) -> dict[str, Any]:
    _, given = url.get_dialect()().create_connect_args(url)
    return {**_TIMEOUTS, **given, "client_encoding": "utf8", "prepare_threshold": None}


class _PooledCursor(psycopg.Cursor[Any]):
    """Gives each transaction the settings that a direct connection has for its whole session."""

    def execute(self, *args: Any, **kwargs: Any) -> Self:
        if self.connection.info.transaction_status != TransactionStatus.IDLE:
            return super().execute(*args, **kwargs)
        with self.connection.transaction() if self.connection.autocommit else nullcontext():
            super().execute(f"SET LOCAL {_ISOLATION}; SET LOCAL {_IDLE_LIMIT}")
            return super().execute(*args, **kwargs)


def require_utf8(connection: sa.Connection) -> None:
    if (encoding := connection.exec_driver_sql("SHOW server_encoding").scalar()) != "UTF8":
        raise ConfigError(
            f"the database's encoding is {encoding}, which can't hold every message; "
            "make one with `createdb --encoding=UTF8 --template=template0`, and restore any dump of this one into it"
        )


@contextmanager
def migration_lock(pool: sa.Engine) -> Iterator[None]:
    """Let one worker at a time run the engine's migrations, whose own lock needs a session."""
    while True:
        # An index that is built concurrently waits for every open snapshot. So those who wait for this lock poll,
        # and its holder's last statement is one that takes no snapshot.
        with pool.begin() as connection:
            if connection.scalar(sa.select(sa.func.pg_try_advisory_xact_lock(_MIGRATION_LOCK))):
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
                yield
                return
        time.sleep(_LOCK_POLL_SECONDS)


def with_our_settings(url: sa.URL) -> sa.URL:
    """A URL for a library that makes its own SQLAlchemy engine, and takes no arguments for it."""
    plugins.register("warmloop", __name__, _Settings.__name__)
    return url.update_query_dict({"plugin": "warmloop"})


class _Settings(sa.engine.CreateEnginePlugin):
    def __init__(self, url: sa.URL, kwargs: dict[str, Any]) -> None:
        kwargs["connect_args"] = _settings(url.difference_update_query(["plugin"])) | {"cursor_factory": _LocalCursor}

    def update_url(self, url: sa.URL) -> sa.URL:
        return url


class _LocalCursor(psycopg.Cursor[Any]):
    """Keeps the library's one setting from outlasting its transaction."""

    def execute(self, query: Any, *args: Any, **kwargs: Any) -> Self:
        if isinstance(query, str) and query.startswith("SET idle_"):
            query = query.replace("SET", "SET LOCAL", 1)
        return super().execute(query, *args, **kwargs)
