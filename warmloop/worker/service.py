"""A worker is an ASGI application, and runs conversations for as long as its `async with` block lasts."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, Self

import anyio
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.conversation.log import Conversation
from warmloop.conversation.typecheck import check_fields, check_types
from warmloop.runtime.agent import Agent
from warmloop.runtime.inputs.options import RunOptions
from warmloop.runtime.tasks import background_tasks
from warmloop.telemetry.logs import get_logger
from warmloop.tools.threads import in_thread
from warmloop.worker import ledger, origins
from warmloop.worker.access import BearerToken, HttpError, Principal, authenticated
from warmloop.worker.api import Backend, create_app
from warmloop.worker.approvals import Approvers, MayApprove
from warmloop.worker.attempt import Attempt, WorkerResources
from warmloop.worker.database import DEFAULT_URL, Database
from warmloop.worker.engine import Engine
from warmloop.worker.maintenance import Maintenance
from warmloop.worker.migration import migrate
from warmloop.worker.recent import RecentLogs
from warmloop.worker.runs import Runs
from warmloop.worker.shapes import NAME, Spending
from warmloop.worker.threads import ThreadPools, share_one_heap
from warmloop.worker.transactions import UnavailableError
from warmloop.worker.watch import Watch

log = get_logger(__name__)

_DEREGISTER_SECONDS = 2


def _principal_as_context(principal: Any) -> RunOptions[Any]:
    return {"context": principal}


@dataclass(eq=False)
class Worker(anyio.AsyncContextManagerMixin):
    """Serves an agent over HTTP, and keeps its runs in a database. It opens and closes the agent itself."""

    agent: Agent[Any]
    _: KW_ONLY
    database: str = field(default=DEFAULT_URL, repr=False)
    authenticate: Callable[[Request], Any] | None = None
    """Turns a request into a principal, which is JSON, or refuses it with `None` or any false value. It may be async.

    By default, requests need the worker's bearer token, and share the principal `None`.
    """
    run_options: Callable[[Any], RunOptions[Any] | Awaitable[RunOptions[Any]]] = _principal_as_context
    """Gives a principal's `context`, `only_tools`, limits and other options of a run, anew for each attempt."""
    may_approve: MayApprove | None = None
    """Given a caller, a run's owner and a waiting call, says whether the caller may see and decide it. It may be async.

    By default, only the owner may.
    """
    concurrency: int = 100
    max_queued: int = 10_000
    """For each principal."""
    max_body_bytes: int = 8 * 2**20
    drain_seconds: float = 20.0

    token_file: Path | None = field(default=None, init=False)
    """Where the token is, if the worker is running and generated it."""

    def __post_init__(self) -> None:
        self._check()
        self._app = create_app(self._lifespan)
        self._database: Database | None = None
        self._threads = ThreadPools()
        self._attempts: set[Attempt] = set()
        self._drained = anyio.Event()

    def _check(self) -> None:
        check_fields(self, Worker)
        for name in ("concurrency", "max_queued", "max_body_bytes"):
            if not 1 <= getattr(self, name) < math.inf:
                raise ConfigError(f"{name} must be at least 1 and finite, not {getattr(self, name)}")
        if not 0 <= self.drain_seconds <= 86_400:
            raise ConfigError(f"drain_seconds must be from 0 to 86400, not {self.drain_seconds}")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self:
            yield

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        self._check()  # a field may have been set since
        share_one_heap()
        database = Database(self.database)
        engine, watch = Engine(database), Watch(database)
        runs = Runs(engine, self.max_queued)
        recent = RecentLogs(database)
        maintenance, resources = (
            Maintenance(database, runs, recent),
            WorkerResources(self.agent, self.run_options, database, runs, watch, recent),
        )
        async with AsyncExitStack() as stack:
            stack.enter_context(database.opened())
            identify, approvers = self._identifier(database), Approvers(self.may_approve, database, runs)
            backend = Backend(identify, database, runs, approvers, watch, recent, self.max_body_bytes, self.agent)
            with database.transaction(writes=True) as connection:
                migrate(connection)
                maintenance.register(connection)
            self._database = database  # ahead of the first job, whose `run_options` may ask for usage
            stack.callback(setattr, self, "_database", None)
            await stack.enter_async_context(self.agent)
            stack.enter_context(self._threads.installed())
            stack.push_async_callback(_deregister, database, maintenance)
            tasks = await stack.enter_async_context(background_tasks())
            tasks.start_soon(maintenance.beat_forever)
            tasks.start_soon(watch.poll_forever)
            await stack.enter_async_context(
                engine.launched(lambda job: self._work(resources, backend, job), self.concurrency)
            )
            tasks.start_soon(maintenance.run_forever)
            self._app.state.backend, self._drained = backend, anyio.Event()
            try:
                yield self
            finally:
                await self.drain()
                self._app.state.backend = None

    async def import_conversation(self, principal: Any, id: str, messages: Iterable[object]) -> None:  # noqa: A002
        """Begin one of a principal's conversations with a Messages API history."""
        database = self._opened_database()
        if not re.fullmatch(NAME, id):
            raise ConversationError(f"a conversation's id must match {NAME}")
        past = await in_thread(Conversation.from_messages, messages)
        try:
            await origins.add(database, Principal.of(principal), id, past)
        except HttpError as error:
            raise ConversationError(error.detail) from None

    async def usage(self, principal: Any, *, since: datetime | None = None, until: datetime | None = None) -> Spending:
        """What a principal has spent, in deleted conversations too. The period is widened to whole quarter hours."""
        check_types(Worker.usage, since=since, until=until)
        return await self._opened_database().read(ledger.spending, Principal.of(principal), since, until)

    def _opened_database(self) -> Database:
        if self._database is None:
            raise ConfigError("the worker is not running; use it within `async with worker`")
        return self._database

    async def drain(self) -> None:
        """Take no more runs, give those under way `drain_seconds` to end, and queue the rest again for others.

        Messages are still accepted and kept. Leaving the `async with` block does this too.
        """
        backend: Backend | None = self._app.state.backend
        if backend is None:
            return
        with anyio.CancelScope(shield=True):
            if backend.is_draining:
                await self._drained.wait()
                return
            backend.is_draining = True
            log.info("Draining.", runs=len(self._attempts))
            async with background_tasks() as tasks:
                tasks.start_soon(self._hand_over_at_deadline)
                await backend.runs.engine.stop(self.drain_seconds)
            backend.watch.close()
            self._drained.set()

    async def _hand_over_at_deadline(self) -> None:
        await anyio.sleep(self.drain_seconds)
        for attempt in self._attempts:
            attempt.hand_over()

    async def _work(self, resources: WorkerResources, backend: Backend, job: str) -> None:
        attempt = Attempt(resources, job)
        if backend.is_draining:
            attempt.hand_over()
        self._attempts.add(attempt)
        try:
            with self._threads.one_for_this_task():
                await attempt.run()
        finally:
            self._attempts.remove(attempt)

    def _identifier(self, database: Database) -> Callable[[Request], Awaitable[Principal]]:
        if self.authenticate is not None:
            return partial(authenticated, self.authenticate)
        token = BearerToken(database.file)
        self.token_file = token.file
        return token


async def _deregister(database: Database, maintenance: Maintenance) -> None:
    with anyio.move_on_after(_DEREGISTER_SECONDS, shield=True), suppress(UnavailableError):
        await database.write_first(maintenance.leave)
