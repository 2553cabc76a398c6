"""What every worker does besides its runs: it shows that it lives, takes over from the dead, and prunes.

Mistaking a live worker for dead costs only the steps that it has in flight, since its later writes are refused.
"""

import math
from collections.abc import Awaitable, Callable, Iterable

import anyio
import sqlalchemy as sa
from opentelemetry import metrics
from opentelemetry.metrics import Observation

from warmloop.telemetry.logs import get_logger
from warmloop.worker.conversations import Backlog, backlog
from warmloop.worker.database import Database
from warmloop.worker.recent import RecentLogs
from warmloop.worker.runs import Runs, expire_events
from warmloop.worker.schema import Now, workers
from warmloop.worker.transactions import UnavailableError

log = get_logger(__name__)

BEAT_SECONDS = 1.0
LAPSE_SECONDS = 8.0
_FULL_CHECK_SECONDS = 30.0
_PRUNE_SECONDS = 2.0

GAUGES = {
    "queued": ("warmloop.worker.queued_runs", "{run}", "Runs that wait for a worker or for their turn."),
    "running": ("warmloop.worker.running_runs", "{run}", "Runs under way on all workers."),
    "oldest_seconds": ("warmloop.worker.oldest_run_age", "s", "How long the oldest run has been due or under way."),
}


class Maintenance:
    _latest: Backlog | None = None
    """Kept on the class: a gauge can't be unregistered, so the first worker's must report for any later one."""

    def __init__(self, database: Database, runs: Runs, recent: RecentLogs) -> None:
        self._recent = recent
        self._database, self._runs, self._engine = database, runs, runs.engine
        self._own_row = workers.c.id == self._engine.worker_id
        self._takes_over_from: float = -math.inf
        self._next_full_check: float = -math.inf
        self._is_disconnected = False

    def register(self, connection: sa.Connection) -> None:
        if self._database.file:
            connection.execute(workers.delete())  # we hold the file, so the others are dead
        self._beat(connection)

    def leave(self, connection: sa.Connection) -> None:
        """Let the others take over at once whatever is left in this worker's name."""
        connection.execute(workers.update().where(self._own_row).values(seen_at=0))

    async def beat_forever(self) -> None:
        await _every(BEAT_SECONDS, self._keep_alive)

    async def run_forever(self) -> None:
        for field, (name, unit, description) in GAUGES.items():
            metrics.get_meter("warmloop").create_observable_gauge(name, [_observer(field)], unit, description)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_every, BEAT_SECONDS, self._take_over)
                tasks.start_soon(_every, _PRUNE_SECONDS, self.prune)
                tasks.start_soon(_every, _PRUNE_SECONDS, self._measure)
        finally:
            Maintenance._latest = None

    def _beat(self, connection: sa.Connection) -> None:
        if not connection.execute(workers.update().where(self._own_row).values(seen_at=Now())).rowcount:
            connection.execute(workers.insert().values(id=self._engine.worker_id, seen_at=Now()))

    async def _keep_alive(self) -> None:
        try:
            await self._database.write_first(self._beat)
        except UnavailableError as error:
            if not self._is_disconnected:
                log.warning("Runs are on hold: %s", error)
            self._is_disconnected = True
            return
        if self._is_disconnected:
            log.info("The database is back.")
            # After an outage every heartbeat is old, and the living need time to show it.
            self._takes_over_from, self._is_disconnected = anyio.current_time() + LAPSE_SECONDS, False

    async def _take_over(self) -> None:
        now = anyio.current_time()
        if self._is_disconnected or now < self._takes_over_from or not self._engine.is_taking_jobs:
            return
        # Look now and then even if no heartbeat has lapsed. A worker that was removed while frozen can take a job
        # and die before its next beat, which leaves no row to lapse.
        if now >= self._next_full_check or await self._database.read(_has_lapsed_worker):
            busy = await self._engine.busy_workers()
            self._next_full_check = -math.inf
            if dead := busy - await self._database.write(_remove_lapsed) - {self._engine.worker_id}:
                log.warning("Took over the runs of dead workers.", runs=await self._engine.take_over(dead))
            self._next_full_check = now + _FULL_CHECK_SECONDS

    async def prune(self) -> None:
        self._recent.trim()
        if ended := await self._engine.ended_jobs():
            await self._database.write(self._runs.requeue_stranded, ended)
            await self._engine.forget(ended)
        while await self._database.write(expire_events):
            pass

    async def _measure(self) -> None:
        Maintenance._latest = await self._database.read(backlog)


def _observer(field: str) -> Callable[[object], Iterable[Observation]]:
    return lambda _: [Observation(getattr(latest, field))] if (latest := Maintenance._latest) else []


_LAPSED = workers.c.seen_at < Now() - LAPSE_SECONDS


def _has_lapsed_worker(connection: sa.Connection) -> bool:
    return bool(connection.scalar(sa.select(sa.exists().where(_LAPSED))))


def _remove_lapsed(connection: sa.Connection) -> set[str]:
    """Returns the living."""
    connection.execute(workers.delete().where(_LAPSED))
    return set(connection.scalars(sa.select(workers.c.id)))


async def _every(seconds: float, task: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await task()
        except UnavailableError:
            pass  # the heartbeat reports it, once
        except Exception:
            log.exception("A task failed, and will be tried again.")
        await anyio.sleep(seconds)
