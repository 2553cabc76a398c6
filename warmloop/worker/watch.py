"""News of runs, whichever worker has them. One query serves all who wait in this process."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple

import anyio
import sqlalchemy as sa

from warmloop.worker.conversations import events_after
from warmloop.worker.database import Database, UnavailableError
from warmloop.worker.schema import Row, runs, steers

KEEP_ALIVE_SECONDS = 15.0
_POLL_SECONDS = 0.1
_IDS_PER_QUERY = 5000
_HAS_STEERS = sa.exists().where(steers.c.run == runs.c.id, steers.c.entry.is_not(None))


class Sighting(NamedTuple):
    job: str | None
    cancelling: bool
    last_event: int
    has_steers: bool


Watcher = Callable[[Sighting | None], None]
"""Called again and again with a run's recent state, or `None` once it has been deleted."""


class Watch:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._watchers: dict[str, set[Watcher]] = {}
        self._readers: dict[str, set[Watcher]] = {}
        self._is_closed = False

    def over(self, run_id: str, watcher: Watcher) -> AbstractContextManager[None]:
        """Call the watcher at each poll, for the length of the block."""
        return _listed(self._watchers, run_id, watcher)

    async def follow(self, run_id: str, after: int) -> AsyncIterator[str]:
        """A run's events after a number, as server-sent events. The stream outlasts a database outage."""
        async with aclosing(self.pages(run_id, after)) as pages:
            async for rows in pages:
                frames = (f"id: {row.key}\nevent: {row.name}\ndata: {data}\n\n" for row, data in rows)
                yield "".join(frames) or ": keep-alive\n\n"

    async def pages(self, run_id: str, after: int) -> AsyncGenerator[list[tuple[Row, str]], None]:
        """A run's events after a number, each with its data. An empty page says that it has been quiet for a while."""
        bell = anyio.Event()

        def check(run: Sighting | None) -> None:
            if run is None or run.last_event > after:
                bell.set()

        with self.over(run_id, check), _listed(self._readers, run_id, check):
            while True:
                bell, is_last = anyio.Event(), self._is_closed
                with suppress(UnavailableError):
                    page, is_over = await self.database.read(events_after, run_id, after)
                    is_last |= is_over
                    if page.rows:
                        after = page.rows[-1][0].key
                        yield page.rows
                    if page.is_full:
                        bell.set()
                if is_last:
                    return
                with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                    await bell.wait()
                if not bell.is_set():
                    yield []

    def ring(self, run_id: str) -> None:
        """Wake a run's streams for what this worker has just written, ahead of the next poll."""
        for reader in self._readers.get(run_id, ()):
            reader(None)

    def close(self) -> None:
        """End all streams, whose clients will go on at another worker."""
        self._is_closed = True
        for run_id in self._readers:
            self.ring(run_id)

    async def poll_forever(self) -> None:
        while True:
            await anyio.sleep(_POLL_SECONDS)
            # One who begins to watch during the query may know of a later state than it shows.
            waiting = iter([(run_id, set(watchers)) for run_id, watchers in self._watchers.items()])
            with suppress(UnavailableError):
                while batch := dict(islice(waiting, _IDS_PER_QUERY)):
                    seen = await self.database.read(_look, list(batch))
                    for run_id, watchers in batch.items():
                        for watcher in watchers.intersection(self._watchers.get(run_id, ())):
                            watcher(seen.get(run_id))


@contextmanager
def _listed(by_run: dict[str, set[Watcher]], run_id: str, member: Watcher) -> Iterator[None]:
    members = by_run.setdefault(run_id, set())
    members.add(member)
    try:
        yield
    finally:
        members.remove(member)
        if not members:
            del by_run[run_id]


def _look(connection: sa.Connection, run_ids: list[str]) -> dict[str, Sighting]:
    query = sa.select(*runs.c["id", "job", "cancelling", "last_event"], _HAS_STEERS).where(runs.c.id.in_(run_ids))
    return {run_id: Sighting(*state) for run_id, *state in connection.execute(query).all()}
