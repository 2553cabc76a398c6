"""The state and events of runs, whichever worker has them. One query serves all who wait in this process.

What this worker has just stored goes straight to its own streams. They read the database for anything else.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager, suppress
from itertools import islice
from typing import NamedTuple, TypeVar

import anyio
import sqlalchemy as sa

from warmloop.worker.conversations import EventPage, events_after
from warmloop.worker.database import Database
from warmloop.worker.pages import PAGE_CHARACTERS
from warmloop.worker.schema import runs
from warmloop.worker.shapes import NumberedEvent
from warmloop.worker.steering import HAS_STEERS
from warmloop.worker.transactions import UnavailableError

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 15.0
_POLL_SECONDS = 0.1
_IDS_PER_QUERY = 5000
_STATES = sa.select(*runs.c["id", "job", "cancelling", "last_event"], HAS_STEERS).where(
    runs.c.id.in_(sa.bindparam("ids", expanding=True))
)


class RunState(NamedTuple):
    job: str | None
    cancelling: bool
    last_event: int
    has_steers: bool


Watcher = Callable[[RunState | None], None]
"""Called again and again with a run's recent state, or `None` once it has been deleted."""


class _Stream:
    """One reader's place in a run's events."""

    def __init__(self, after: int, stored: int | None) -> None:
        self.after = after
        self.buffered: list[NumberedEvent] = []
        """The events straight after `after`, up to the size of a page."""
        self.must_read = stored is None
        self.changed = anyio.Event()
        self._stored = stored or after
        """The number of the last event that is known to be in the database."""

    @property
    def is_behind(self) -> bool:
        return self.must_read or self._stored > self.after

    def offer(self, events: Sequence[NumberedEvent]) -> None:
        is_next = events[0].number == self.after + len(self.buffered) + 1
        # Whether a pause ends the stream depends on whether the run is still paused.
        if is_next and events[-1].name != "run_paused":
            held = [*self.buffered, *events]
            if sum(len(each.data) for each in held) <= PAGE_CHARACTERS:
                self.buffered = held
        self._note(events[-1].number)

    def check(self, run: RunState | None) -> None:
        if run is None:
            self.read_again()
        elif run.last_event > self.after:
            self._note(run.last_event)

    def read_again(self) -> None:
        self.must_read = True
        self.changed.set()

    def _note(self, stored: int) -> None:
        self._stored = max(self._stored, stored)
        self.changed.set()


class Watch:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._watchers: dict[str, set[Watcher]] = {}
        self._streams: dict[str, set[_Stream]] = {}
        self._is_closed = False

    def over(self, run_id: str, watcher: Watcher) -> AbstractContextManager[None]:
        """Call the watcher at each poll, for the length of the block."""
        return _listed(self._watchers, run_id, watcher)

    async def follow(self, run_id: str, after: int, stored: int) -> AsyncIterator[str]:
        """A run's events after a number, as server-sent events. The stream outlasts a database outage."""
        async with aclosing(self.pages(run_id, after, stored)) as pages:
            async for page in pages:
                frames = (f"id: {number}\nevent: {name}\ndata: {data}\n\n" for number, name, data in page)
                yield "".join(frames) or ": keep-alive\n\n"

    async def pages(
        self, run_id: str, after: int, stored: int | None = None
    ) -> AsyncGenerator[list[NumberedEvent], None]:
        """A run's events after a number. An empty page says that it has been quiet for a while.

        `stored` is the number of its last event, if that has just been read.
        """
        stream = _Stream(after, stored)
        with self.over(run_id, stream.check), _listed(self._streams, run_id, stream):
            while True:
                stream.changed, is_closed = anyio.Event(), self._is_closed
                page = await self._next_page(run_id, stream)
                if page.events:
                    stream.after = page.events[-1].number
                    stream.buffered = [each for each in stream.buffered if each.number > stream.after]
                    yield page.events
                if page.is_last or is_closed:
                    return
                if page.is_full or (page.events and stream.is_behind):
                    continue
                with anyio.move_on_after(KEEP_ALIVE_SECONDS):
                    await stream.changed.wait()
                if not stream.changed.is_set():
                    yield []

    async def _next_page(self, run_id: str, stream: _Stream) -> EventPage:
        if stream.buffered and not stream.must_read:
            return EventPage(stream.buffered, is_last=stream.buffered[-1].name == "run_finished")
        if stream.is_behind:
            stream.must_read = False
            try:
                page = await self._database.read(events_after, run_id, stream.after)
            except UnavailableError:
                stream.must_read = True  # the first poll that is answered wakes it, if there is anything to read
            else:
                stream.must_read |= page.is_full
                return page
        return EventPage([], is_last=False)

    def publish(self, run_id: str, events: Sequence[NumberedEvent]) -> None:
        """Give a run's streams the events that this worker has just stored."""
        for stream in self._streams.get(run_id, ()) if events else ():
            stream.offer(events)

    def close(self) -> None:
        """End all streams, whose clients will go on at another worker."""
        self._is_closed = True
        for streams in self._streams.values():
            for stream in streams:
                stream.read_again()

    async def poll_forever(self) -> None:
        while True:
            await anyio.sleep(_POLL_SECONDS)
            # One who begins to watch during the query may know of a later state than it shows.
            waiting = iter([(run_id, set(watchers)) for run_id, watchers in self._watchers.items()])
            with suppress(UnavailableError):
                while batch := dict(islice(waiting, _IDS_PER_QUERY)):
                    states = await self._database.read(_states, list(batch))
                    for run_id, watchers in batch.items():
                        for watcher in watchers.intersection(self._watchers.get(run_id, ())):
                            watcher(states.get(run_id))


@contextmanager
def _listed(by_run: dict[str, set[T]], run_id: str, member: T) -> Iterator[None]:
    members = by_run.setdefault(run_id, set())
    members.add(member)
    try:
        yield
    finally:
        members.remove(member)
        if not members:
            del by_run[run_id]


def _states(connection: sa.Connection, run_ids: list[str]) -> dict[str, RunState]:
    return {run_id: RunState(*state) for run_id, *state in connection.execute(_STATES, {"ids": run_ids}).all()}
