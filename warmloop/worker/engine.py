"""The only module that knows DBOS. It queues jobs, starts each on one worker, and starts again those of dead ones.

A job is a workflow with no steps, arguments or result: its id says which run to go on with. So nothing is
replayed or unpickled, the engine holds no content, and its application version never has to change.
"""

import asyncio
import contextvars
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio.from_thread
import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, EnqueueOptions
from dbos import error as dbos_errors

from warmloop.conversation.errors import ConfigError
from warmloop.tools.threads import in_thread
from warmloop.worker import postgres
from warmloop.worker.database import Database
from warmloop.worker.transactions import UnavailableError

_NAME = "warmloop"
_VERSION = "1"
_POLL_SECONDS = 0.25
_PAUSE_PER_JOB, _LONGEST_PAUSE = 0.005, 0.05
_STOP_SECONDS = 5
_PRUNE_BATCH = 1000


class Engine:
    _launched = False

    def __init__(self, database: Database) -> None:
        self.worker_id = uuid.uuid4().hex
        self._database = database
        self._url = database.url.render_as_string(hide_password=False)
        self.is_taking_jobs = False
        self._tasks: set[asyncio.Task[Any]] = set()
        self._next_poll: asyncio.TimerHandle | None = None
        self._polled_at = 0.0
        self._expects_job = False
        """One was added here since the last began, so the engine may be about to start it."""
        # Unlike the engine proper, a client raises in an outage instead of waiting for its end.
        self._client = DBOSClient(
            system_database_engine=database.pool,
            serializer=DBOSPortableJSONSerializer(),
            application_name=_NAME,
            lazy=True,
            retry_connection_errors=False,
        )

    @asynccontextmanager
    async def launched(self, work: Callable[[str], Coroutine[Any, Any, None]], concurrency: int) -> AsyncIterator[None]:
        """Call `work` with the id of each job that this worker takes."""
        if Engine._launched:
            raise ConfigError("a process can run only one worker at a time")
        _route_logs()
        await in_thread(self._prepare, concurrency)
        loop, context = asyncio.get_running_loop(), contextvars.copy_context()

        @DBOS.workflow(name=_NAME, max_recovery_attempts=None)
        async def job() -> None:
            task = asyncio.current_task()
            assert task
            assert DBOS.workflow_id
            self._tasks.add(task)
            self._expects_job = False
            task.add_done_callback(partial(self._free_slot, loop))
            # Outside the workflow's context, where the engine would restrict what tools and hooks may do.
            attempt = context.copy().run(asyncio.run_coroutine_threadsafe, work(DBOS.workflow_id), loop)
            try:
                await asyncio.wrap_future(attempt)
            except asyncio.CancelledError:
                # A cancelled job stays in this worker's name until it dies, so one that a tool cancels must end.
                if task.cancelling() or not self.is_taking_jobs:
                    raise

        Engine._launched = True
        try:
            DBOS(config=self._config())
            with self._database.reaching():
                # Launched off our event loop, it makes one of its own, with threads that nothing else can take.
                await in_thread(DBOS.launch)
            self.is_taking_jobs = True
            yield
        finally:
            await self.stop(0)
            Engine._launched = False

    def _prepare(self, concurrency: int) -> None:
        with self._database.reaching():
            if self._database.file:
                DBOS.migrate(self._url)
            else:
                self._migrate_postgres()
            # Registered ahead of the launch, the queue is polled at once and not a second later.
            self._client.register_queue(_NAME, worker_concurrency=concurrency, polling_interval_sec=_POLL_SECONDS)

    def _migrate_postgres(self) -> None:
        with postgres.migration_lock(self._database.pool):
            try:
                anyio.from_thread.run(self._database.check)
            except UnavailableError as error:
                raise UnavailableError(f"{error}; a pooler must allow three connections to the server") from error
            DBOS.migrate(postgres.with_our_settings(self._database.url).render_as_string(hide_password=False))

    def _connect_when_back(self) -> Any:
        """Wait out an outage here. The engine's own retries back off to a minute, and would hold up an exit.

        These connections only note that a job began or ended. If a power cut loses that, the job is started again, and
        its run's row says what is left to do.
        """
        while True:
            try:
                return self._database.connect(is_synced=False)
            except UnavailableError:
                if not self.is_taking_jobs:
                    raise
            time.sleep(_POLL_SECONDS)

    def _config(self) -> DBOSConfig:
        pooling = {"creator": self._connect_when_back, "pool_pre_ping": True, "pool_size": 4, "max_overflow": 4}
        return {
            "name": _NAME,
            "application_version": _VERSION,
            "executor_id": self.worker_id,
            "system_database_url": self._url,
            "serializer": DBOSPortableJSONSerializer(),
            "db_engine_kwargs": pooling,
            "sys_db_idle_transaction_timeout_sec": 0,  # our connections come with their own
            "max_executor_threads": 32,
            "run_migrations": False,
            "use_listen_notify": False,
            "notification_listener_polling_interval_sec": _POLL_SECONDS,
            "log_level": "WARNING",
        }

    async def stop(self, seconds: float) -> None:
        """Take no more jobs, and wait this long for those under way. Any that are left stay in this worker's name."""
        self.is_taking_jobs = False
        timeout = round(seconds) + _STOP_SECONDS if self._tasks or self._expects_job else 0
        with anyio.CancelScope(shield=True):
            await in_thread(partial(DBOS.destroy, destroy_registry=True, workflow_completion_timeout_sec=timeout))

    def _free_slot(self, loop: asyncio.AbstractEventLoop, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        loop.call_soon_threadsafe(self.wake)

    def wake(self) -> None:
        """Poll the queue ahead of its interval. Other workers keep to theirs.

        A poll costs much the same however many jobs it finds, so a busy worker pauses between them.
        """
        if not self._next_poll:
            loop, pause = asyncio.get_running_loop(), min(_PAUSE_PER_JOB * len(self._tasks), _LONGEST_PAUSE)
            self._next_poll = loop.call_at(self._polled_at + pause, self._poll)

    def _poll(self) -> None:
        self._next_poll, self._polled_at = None, asyncio.get_running_loop().time()
        if self.is_taking_jobs:
            DBOS.wake_queue(_NAME)

    def enqueue(self, connection: sa.Connection, conversation: str, priority: int) -> str:
        """Add a job, if and when the transaction commits. Jobs start by priority, lowest first, and then by age."""
        job = f"{conversation}/{uuid.uuid4().hex}"
        options = EnqueueOptions(
            workflow_name=_NAME,
            queue_name=_NAME,
            workflow_id=job,
            app_version=_VERSION,
            priority=priority,
        )
        self._client.enqueue_in_transaction(connection, options)
        self._expects_job = True
        return job

    async def owns(self, job: str) -> bool:
        return bool(await self._jobs(workflow_ids=[job], status="PENDING", executor_id=self.worker_id))

    async def busy_workers(self) -> set[str]:
        return {job.executor_id for job in await self._jobs(status="PENDING")}

    async def take_over(self, workers: Iterable[str]) -> int:
        """Queue again the jobs of dead workers. Several workers may do this at once."""
        count = len(await self._database.call(lambda: DBOS.recover_workflows(list(workers))))
        self.wake()
        return count

    async def ended_jobs(self) -> list[str]:
        return [job.workflow_id for job in await self._jobs(status=["SUCCESS", "ERROR"], limit=_PRUNE_BATCH)]

    async def jobs_of(self, conversation: str) -> list[str]:
        return [job.workflow_id for job in await self._jobs(workflow_id_prefix=f"{conversation}/")]

    async def forget(self, jobs: list[str]) -> None:
        await self._database.call(lambda: self._client.delete_workflows(jobs))

    async def _jobs(self, **where: Any) -> list[Any]:
        return await self._database.call(
            lambda: self._client.list_workflows(name=_NAME, load_input=False, load_output=False, **where)
        )


def _route_logs() -> None:
    """The engine prints to stderr in a format of its own, unless its logger has a handler."""
    logger = logging.getLogger("dbos")
    if not logger.handlers:
        logger.addHandler(logging.NullHandler())
        logger.addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    # It looks for our database in the one called `postgres`, which a pooler needn't serve.
    if record.getMessage().startswith("Could not connect to postgres database to verify"):
        return False
    # A job that was deleted while it ran has nowhere to record its end, which is as it should be.
    return not (record.exc_info and isinstance(record.exc_info[1], dbos_errors.DBOSNonExistentWorkflowError))
