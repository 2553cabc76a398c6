"""One attempt at one run: the library's own loop, with the database as its store.

An attempt ends by ending its run or by queueing it again, unless the run is no longer its own. It waits out a
database outage with all that it has not yet stored, so an outage repeats no work.
"""

import asyncio
import inspect
import json
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import anyio
import sqlalchemy as sa
import structlog
from anyio.abc import TaskStatus
from opentelemetry import context as otel_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmloop.conversation.entries import Interruption, SideRequest, Steer
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import Event, RunFinished
from warmloop.conversation.log import Conversation
from warmloop.runtime.agent import Agent, RunOptions, run_durably, with_input
from warmloop.runtime.inputs.steering import Inbox
from warmloop.runtime.output import JsonSchema
from warmloop.runtime.store import BillSoFar
from warmloop.runtime.tasks import background_tasks
from warmloop.telemetry.logs import get_logger
from warmloop.tools.threads import in_thread
from warmloop.worker import journal, steering
from warmloop.worker.conversations import stored_log
from warmloop.worker.database import Database, UnavailableError
from warmloop.worker.journal import Progress, SupersededError
from warmloop.worker.runs import Ending, Runs
from warmloop.worker.schema import Row
from warmloop.worker.shapes import StoredEvent, stored_event
from warmloop.worker.watch import Sighting, Watch

log = get_logger(__name__)
T = TypeVar("T")

_EVENT_BATCH_SECONDS = 0.03
_BILL_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_STALLS_BEFORE_QUARANTINE = 2


@dataclass(frozen=True, eq=False)
class Workshop:
    """What the attempts of one worker share."""

    agent: Agent[Any]
    run_options: Callable[[Any], RunOptions[Any] | Awaitable[RunOptions[Any]]]
    database: Database
    runs: Runs
    watch: Watch
    quarantine: anyio.Lock = field(default_factory=anyio.Lock)
    """Runs that were under way at several crashes go one at a time, so that only the one to blame is failed."""


class Attempt:
    _progress: Progress
    _conversation: Conversation
    _inbox: Inbox
    _started: float
    """When the run would have begun, had its attempts followed one another with no wait between."""

    def __init__(self, shop: Workshop, job: str) -> None:
        self._shop, self._database, self._job = shop, shop.database, job
        self._scope = anyio.CancelScope()
        self._stopped_by: Literal["client", "shutdown", "successor"] | None = None
        self._is_leaving = False
        self._events: list[StoredEvent] = []
        self._has_events = anyio.Event()
        self._bill_so_far: BillSoFar | None = None
        self._next_bill_at = 0.0
        self._has_steers = anyio.Event()
        self._writing = anyio.Lock(fast_acquire=True)
        self._has_advanced = anyio.Event()
        """A tool has succeeded since the run's last crash, which ends its quarantine."""

    def hand_over(self) -> None:
        """Interrupt the run, and queue it again for another worker."""
        self._is_leaving = True
        self._stop("shutdown")

    def _stop(self, cause: Literal["client", "shutdown", "successor"]) -> None:
        self._stopped_by = self._stopped_by or cause
        self._scope.cancel()

    async def make(self) -> None:
        runs, ending = self._shop.runs, None
        with suppress(SupersededError, UnavailableError), self._scope:
            ending = await self._claim_and_run()
        try:
            if ending or self._stopped_by == "client":
                await self._write(runs.end, self._job, ending or Ending("cancelled"))
                self._shop.watch.ring(self._progress.run)
            elif self._stopped_by == "shutdown":
                await self._write(runs.requeue, self._job, has_crashed=False)
        except UnavailableError:
            # A cancelled job stays in this worker's name, and is taken over like any other of a dead worker.
            raise asyncio.CancelledError from None

    async def _claim_and_run(self) -> Ending | None:
        run, progress = await self._write(journal.claim, self._job, _STALLS_BEFORE_QUARANTINE)
        async with AsyncExitStack() as stack:
            if run and run.status == "queued" and not progress:
                await (await stack.enter_async_context(background_tasks())).start(self._hold_quarantine)
                run, progress = await self._write(journal.claim, self._job, math.inf)
            if run and progress:
                return await self._run(run, progress)
        # The run is under way already. If the job is still ours, its last attempt died. If not, this worker was
        # frozen, and another has taken the run over.
        if run is not None and await self._persist(lambda: self._shop.runs.engine.owns(self._job)):
            await self._write(self._shop.runs.requeue, self._job, has_crashed=True)
        return None

    async def _hold_quarantine(self, task_status: TaskStatus[None]) -> None:
        async with self._shop.quarantine:
            task_status.started()
            await self._has_advanced.wait()

    async def _run(self, run: Row, progress: Progress) -> Ending:
        self._progress = progress
        self._shop.watch.ring(run.id)
        token = otel_context.attach(TraceContextTextMapPropagator().extract(json.loads(run.trace)))
        structlog.contextvars.bind_contextvars(conversation_id=run.conversation, run_id=run.id)
        try:
            with self._shop.watch.over(run.id, self._notice):
                ending = await self._converse(run)
        except (SupersededError, UnavailableError):
            raise
        except Exception as error:
            # Only our own errors are written to be shown. The text of any other may hold secrets.
            log.error("The run failed with %s.", type(error).__name__)
            ending = Ending("failed", error=str(error) if isinstance(error, WarmloopError) else type(error).__name__)
        finally:
            otel_context.detach(token)
        log.info("The run stopped.", status=ending.status, attempt=run.attempts + 1)
        return ending

    async def _converse(self, run: Row) -> Ending:
        stored, steers = await self._persist(lambda: self._database.read(_log_and_steers, run))
        if not stored:
            raise SupersededError("the conversation has been deleted")
        self._conversation = await in_thread(Conversation.from_json, *stored)
        given = json.loads(run.input or "{}")
        await self._bring_up_to_date(run, stored[0], has_prompt="content" in given)
        del stored  # or the log would be held twice for the whole run
        options = await self._persist(lambda: self._options_for(run))  # the hook may ask for the principal's usage
        options = {**with_input(options, given), "store": self, "on_event": self._hear}
        options["resumed_after"], self._started = run.seconds, anyio.current_time() - run.seconds
        output = await in_thread(JsonSchema, given["output_schema"]) if "output_schema" in given else None
        self._inbox = Inbox(steers)
        async with background_tasks() as tasks:
            tasks.start_soon(self._publish_events)
            tasks.start_soon(self._pass_steers)
            result = await run_durably(
                self._shop.agent, given.get("content"), self._conversation, options, output, self._inbox
            )
        for_client = tuple(each.call.id for each in self._conversation.waiting() if each.is_clients)
        return Ending(result.status, result.text, result.pending, output=result.output, for_client=for_client)

    async def _options_for(self, run: Row) -> RunOptions[Any]:
        chosen = self._shop.run_options(json.loads(run.principal))
        return await chosen if inspect.isawaitable(chosen) else chosen

    async def _pass_steers(self) -> None:
        """One that the run is too far along to take stays in its table, and queues the run again."""
        while True:
            await self._has_steers.wait()
            self._has_steers = anyio.Event()
            for steer in await self._persist(lambda: self._database.read(steering.waiting, self._progress.run)):
                await self._inbox.put(steer)

    async def _bring_up_to_date(self, run: Row, head: str, *, has_prompt: bool) -> None:
        """Name the format that is about to be written, and log a cancellation that no attempt was there to see."""
        conversation, state = self._conversation, self._conversation.state
        if head != (current := Conversation(conversation.id).to_json()):
            await self._write(journal.set_head, run.conversation, current)
        is_unfinished = has_prompt and (state.needs_reply or state.pending) and not state.interruption
        if is_unfinished and await self._persist(lambda: self._database.read(journal.follows_cancelled_run, run)):
            conversation.append(Interruption("cancelled"))

    def _hear(self, event: Event) -> None:
        if not isinstance(event, RunFinished):
            self._events.append(stored_event(event))
            self._has_events.set()

    def track_stream(self, bill_so_far: BillSoFar | None) -> None:
        self._bill_so_far, self._next_bill_at = bill_so_far, 0.0
        if bill_so_far:
            self._has_events.set()

    def _provisional(self) -> SideRequest | None:
        """The bill for the reply that is streaming, if it is time to store that again."""
        now = anyio.current_time()
        if not (self._bill_so_far and now >= self._next_bill_at and (bill := self._bill_so_far())):
            return None
        self._next_bill_at = now + _BILL_SECONDS
        entry = SideRequest("discarded", bill)
        return None if entry == self._progress.provisional else entry

    async def _publish_events(self) -> None:
        """Events travel with the next entry. Those that would wait long for one, like deltas, go in batches."""
        while True:
            with anyio.move_on_after(_BILL_SECONDS if self._bill_so_far else None):  # a call's input has no deltas
                await self._has_events.wait()
            await anyio.sleep(_EVENT_BATCH_SECONDS)
            self._has_events = anyio.Event()
            await self.save(self._conversation)

    async def save(self, conversation: Conversation) -> None:
        with anyio.CancelScope(shield=True):
            async with self._writing:
                before, events = self._progress, self._events[:]
                entries = conversation.entries[before.log_length :]
                provisional = self._provisional()
                if entries or events or provisional:
                    lines = conversation.entries_to_json(before.log_length)
                    seconds = anyio.current_time() - self._started
                    self._progress = await self._write(
                        journal.append, before, entries, lines, events, seconds, provisional
                    )
                    del self._events[: len(events)]
                    for steer in self._progress.steers:
                        self._inbox.add(steer)
                    self._shop.watch.ring(before.run)
                    if not self._progress.stalls:
                        self._has_advanced.set()

    def _notice(self, run: Sighting | None) -> None:
        if run is None or run.job != self._job:
            self._stop("successor")
        elif run.cancelling:
            self._stop("client")
        elif run.has_steers:
            self._has_steers.set()

    async def _write(self, change: Callable[..., T], *args: object, **kwargs: object) -> T:
        return await self._persist(lambda: self._database.write(change, *args, **kwargs))

    async def _persist(self, action: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await action()
            except UnavailableError:
                if self._is_leaving:
                    raise
            await anyio.sleep(_RETRY_SECONDS)


def _log_and_steers(connection: sa.Connection, run: Row) -> tuple[tuple[str, Sequence[str]] | None, list[Steer]]:
    return stored_log(connection, run.conversation), steering.waiting(connection, run.id)
