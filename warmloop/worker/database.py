"""Transactions on SQLite or Postgres, run off the event loop. None keeps its caller waiting for long."""

import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

import anyio
import anyio.to_thread
import psycopg
import sqlalchemy as sa

from warmloop.conversation.errors import ConfigError
from warmloop.worker import postgres
from warmloop.worker.statements import Statement
from warmloop.worker.transactions import TransactionQueue, UnavailableError, Work

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_URL = "sqlite:///warmloop.db"
_CONNECTIONS = 6
_TIMEOUT_SECONDS = 10
_ERASE_SECONDS = 0.5
_WRITES_PER_COMMIT = 32
_BEGIN_WRITING = Statement(sa.text("BEGIN IMMEDIATE"))


class Database:
    """Nothing is opened or created until it is used."""

    def __init__(self, url: str) -> None:
        self.url = _parse(url)
        self.file = Path(self.url.database or "") if self.url.drivername == "sqlite" else None
        self.pool = sa.create_engine(
            self.url,
            creator=lambda: self.connect(),
            pool_size=_CONNECTIONS + 4,
            max_overflow=0,
            pool_timeout=_TIMEOUT_SECONDS,
            hide_parameters=True,  # or errors would quote prompts
        )
        self._callers = anyio.CapacityLimiter(2)
        self._readers = TransactionQueue(_CONNECTIONS, self._transact)
        write = partial(self._transact, writes=True)
        self._heartbeats = TransactionQueue(1, write)
        # SQLite has one writer at a time, and those that meet its lock sleep instead of queueing. Its commits are dear,
        # so writes that wait share one. On Postgres that would make a run wait for the locks of others.
        self._writers = TransactionQueue(1, write, _WRITES_PER_COMMIT) if self.file else self._readers

    def connect(self, *, is_synced: bool = True) -> Any:
        """The driver's own. On SQLite, a commit that isn't synced reaches the disk with the next that is."""
        try:
            return (
                _connect_sqlite(self.file, "FULL" if is_synced else "NORMAL")
                if self.file
                else postgres.connect(self.url)
            )
        except (sqlite3.Error, psycopg.Error) as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: BaseException | None) -> UnavailableError:
        cause = str(error).partition("\n")[0]
        return UnavailableError(f"the database {self.file or self.url.set(query={})} can't be used: {cause}")

    @contextmanager
    def opened(self) -> Iterator[None]:
        """A SQLite file is made private, and is this process's alone for as long as the block lasts."""
        try:
            if self.file is None:
                with self.transaction() as connection:
                    postgres.require_utf8(connection)
                yield
                return
            with closing(_lock(self.file)):
                with self.transaction() as connection:
                    connection.exec_driver_sql("PRAGMA journal_mode = WAL")
                yield
        finally:
            self.close()

    def erase_deleted(self) -> None:
        """Empty SQLite's write-ahead log of rows that were deleted, unless a long read, such as a backup, needs it."""
        if self.file:
            with suppress(sqlite3.Error), closing(sqlite3.connect(self.file, timeout=_ERASE_SECONDS)) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        for queue in {self._readers, self._heartbeats, self._writers}:
            queue.close()
        self.pool.dispose()

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Iterator[sa.Connection]:
        with self.reaching(), self.pool.begin() as connection:
            if writes and self.file:
                _BEGIN_WRITING.run(connection, {})
            yield connection

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Tell a fault of the database from a fault of a statement."""
        try:
            yield
        except sa.exc.TimeoutError as error:
            raise UnavailableError("the database has no connection free") from error
        except sa.exc.DBAPIError as error:
            is_outage = isinstance(error, sa.exc.OperationalError | sa.exc.InterfaceError | sa.exc.InternalError)
            is_denied = isinstance(error.orig, psycopg.errors.InsufficientPrivilege)
            if is_outage or is_denied or error.connection_invalidated or type(error) is sa.exc.DatabaseError:
                raise self._unavailable(error.orig) from error
            raise

    async def check(self) -> None:
        """Raise `UnavailableError` unless the database answers."""
        await self.read(lambda connection: connection.exec_driver_sql("SELECT 1").scalar())

    async def read(self, query: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        return await self._readers.run(lambda connection: query(connection, *args, **kwargs), _TIMEOUT_SECONDS)

    async def write(self, change: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A change must affect only the database: it may be rolled back and made again."""
        return await self._writers.run(lambda connection: change(connection, *args, **kwargs), _TIMEOUT_SECONDS)

    async def write_first(self, change: Callable[[sa.Connection], T]) -> T:
        """Write without queueing behind this worker's other transactions."""
        return await self._heartbeats.run(change, _TIMEOUT_SECONDS)

    async def call(self, function: Callable[[], T]) -> T:
        """Run a function that makes its own transactions."""
        with anyio.move_on_after(_TIMEOUT_SECONDS), self.reaching():
            return await anyio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=self._callers)
        raise UnavailableError.after(_TIMEOUT_SECONDS)

    def _transact(self, works: Sequence[Work], *, writes: bool = False) -> list[Any]:
        with self.transaction(writes=writes) as connection:
            return [work(connection) for work in works]


def _parse(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    match url.get_backend_name():
        case "postgres" | "postgresql" if "@" in f"{url.host}{url.database}":
            # The rest of the password would be taken for the host, and be named in errors.
            raise ConfigError("the database URL has a second @; in a password, write it as %40")
        case "postgres" | "postgresql" if url.database:
            return url.set(drivername="postgresql+psycopg")
        case "sqlite" if url.database and url.database != ":memory:":
            return sa.URL.create("sqlite", database=str(Path(url.database).expanduser().resolve()))
    raise ConfigError("a database URL is sqlite:///FILE or postgresql://USER:PASSWORD@HOST/NAME")


def _connect_sqlite(file: Path, synchronous: str) -> sqlite3.Connection:
    # Each length of an IN list is a statement of its own, so the default cache would go on filling for hours.
    connection = sqlite3.connect(file, timeout=_TIMEOUT_SECONDS, check_same_thread=False, cached_statements=48)
    # A connection drops its cached pages whenever another writes, so 256 KiB of them serve as well as the default 2 MB.
    connection.executescript(f"PRAGMA synchronous = {synchronous}; PRAGMA secure_delete = ON; PRAGMA cache_size = -256")
    return connection


def _lock(file: Path) -> sqlite3.Connection:
    """Take a lock that ends with the process, however that ends. SQLite's own works on every system."""
    lock_file = Path(f"{file}.lock")
    try:
        for each in (file, lock_file):
            each.touch(0o600)
            each.chmod(0o600)
    except OSError as error:
        raise ConfigError(f"the database {file} can't be written: {error.strerror}") from error
    lock = sqlite3.connect(lock_file, timeout=0)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        lock.close()
        raise ConfigError(f"another worker is using {file}; only Postgres serves several workers") from error
    return lock
