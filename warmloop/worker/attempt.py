"""One attempt at one run: the library's own loop, with the database as its store.

An attempt ends by ending its run or by queueing it again, unless the run is no longer its own. It waits out a
database outage with all that it has not yet stored, so an outage repeats no work.
"""

import asyncio
import json
import math
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import anyio
import structlog
from anyio.abc import TaskStatus
from opentelemetry import context as otel_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from warmloop.conversation.entries import Interruption, Prefix, Prompt, SideRequest
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import Event, RunFinished
from warmloop.conversation.log import Conversation
from warmloop.runtime.agent import Agent, run_durably
from warmloop.runtime.inputs.options import RunOptions, with_input
from warmloop.runtime.inputs.steering import Inbox
from warmloop.runtime.output import JsonSchema
from warmloop.runtime.store import BillSoFar
from warmloop.runtime.tasks import background_tasks
from warmloop.telemetry.logs import get_logger
from warmloop.tools.callbacks import awaited
from warmloop.tools.threads import in_thread
from warmloop.worker import journal, steering
from warmloop.worker.database import Database
from warmloop.worker.journal import Progress, SupersededError
from warmloop.worker.recent import LoadedLog, RecentLogs
from warmloop.worker.runs import Ending, Runs
from warmloop.worker.schema import Row
from warmloop.worker.shapes import NumberedEvent, StoredEvent, stored_event
from warmloop.worker.transactions import UnavailableError
from warmloop.worker.watch import RunState, Watch

log = get_logger(__name__)
T = TypeVar("T")

_EVENT_BATCH_SECONDS = 0.03
_BILL_SECONDS = 1.0
_RETRY_SECONDS = 0.5
_STALLS_BEFORE_QUARANTINE = 2


@dataclass(frozen=True, eq=False)
class WorkerResources:
    """What the attempts of one worker share."""

    agent: Agent[Any]
    run_options: Callable[[Any], RunOptions[Any] | Awaitable[RunOptions[Any]]]
    database: Database
    runs: Runs
    watch: Watch
    recent: RecentLogs
    quarantine: anyio.Lock = field(default_factory=anyio.Lock)
    """Runs that were under way at several crashes go one at a time, so that only the one to blame is failed."""


class Attempt:
    _progress: Progress
    _conversation: Conversation
    _characters: int
    """Of the stored log."""
    _inbox: Inbox
    _started: float
    """When the run would have begun, had its attempts followed one another with no wait between."""

    def __init__(self, resources: WorkerResources, job: str) -> None:
        self._resources, self._database, self._job = resources, resources.database, job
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

    async def run(self) -> None:
        runs, ending = self._resources.runs, None
        with suppress(SupersededError, UnavailableError), self._scope:
            ending = await self._claim_and_run()
        try:
            if ending or self._stopped_by == "client":
                last = await self._write(runs.end, self._job, ending or Ending("cancelled"))
                self._resources.watch.publish(self._progress.run, last)
            elif self._stopped_by == "shutdown":
                await self._write(runs.requeue, self._job, has_crashed=False)
        except UnavailableError:
            # A cancelled job stays in this worker's name, and is taken over like any other of a dead worker.
            raise asyncio.CancelledError from None

    async def _claim_and_run(self) -> Ending | None:
        run, progress, events = await self._write(journal.claim, self._job, _STALLS_BEFORE_QUARANTINE)
        async with AsyncExitStack() as stack:
            if run and run.status == "queued" and not progress:
                await (await stack.enter_async_context(background_tasks())).start(self._hold_quarantine)
                run, progress, events = await self._write(journal.claim, self._job, math.inf)
            if run and progress:
                self._resources.watch.publish(run.id, events)
                return await self._run_traced(run, progress)
        # The run is under way already. If the job is still ours, its last attempt died. If not, this worker was
        # frozen, and another has taken the run over.
        if run is not None and await self._persist(lambda: self._resources.runs.engine.owns(self._job)):
            await self._write(self._resources.runs.requeue, self._job, has_crashed=True)
        return None

    async def _hold_quarantine(self, task_status: TaskStatus[None]) -> None:
        async with self._resources.quarantine:
            task_status.started()
            await self._has_advanced.wait()

    async def _run_traced(self, run: Row, progress: Progress) -> Ending:
        self._progress = progress
        token = otel_context.attach(TraceContextTextMapPropagator().extract(json.loads(run.trace)))
        structlog.contextvars.bind_contextvars(conversation_id=run.conversation, run_id=run.id)
        try:
            with self._resources.watch.over(run.id, self._check_state):
                ending = await self._run_agent(run)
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

    async def _run_agent(self, run: Row) -> Ending:
        self._conversation, self._characters = await self._load(run)
        given = json.loads(run.input or "{}")
        await self._bring_up_to_date(run, has_prompt="content" in given)
        options = await self._persist(lambda: self._options_for(run))  # the hook may ask for the principal's usage
        options = {**with_input(options, given), "store": self, "on_event": self._queue_event}
        options["resumed_after"], self._started = run.seconds, anyio.current_time() - run.seconds
        output = await in_thread(JsonSchema, given["output_schema"]) if "output_schema" in given else None
        self._inbox = Inbox(self._progress.steers)
        async with background_tasks() as tasks:
            tasks.start_soon(self._publish_events)
            tasks.start_soon(self._pass_steers)
            try:
                result = await run_durably(
                    self._resources.agent, given.get("content"), self._conversation, options, output, self._inbox
                )
            finally:
                if not self._conversation.state.options:  # `save` may have held entries back
                    await self._store()
        self._resources.recent.keep(self._conversation, self._characters)
        for_client = tuple(each.call.id for each in self._conversation.waiting() if each.is_clients)
        return Ending(result.status, result.text, result.pending, output=result.output, for_client=for_client)

    async def _load(self, run: Row) -> LoadedLog:
        if self._progress.log_length:
            return await self._persist(lambda: self._resources.recent.load(run.conversation))
        return LoadedLog(Conversation(run.conversation), 0)

    async def _options_for(self, run: Row) -> RunOptions[Any]:
        options: RunOptions[Any] = await awaited(self._resources.run_options(json.loads(run.principal)))
        return options

    async def _pass_steers(self) -> None:
        """One that the run is too far along to take stays in its table, and queues the run again."""
        while True:
            await self._has_steers.wait()
            self._has_steers = anyio.Event()
            for steer in await self._persist(lambda: self._database.read(steering.waiting, self._progress.run)):
                await self._inbox.put(steer)

    async def _bring_up_to_date(self, run: Row, *, has_prompt: bool) -> None:
        """Name the format that is about to be written, and log a cancellation that no attempt was there to see."""
        conversation, state = self._conversation, self._conversation.state
        if run.head != (current := Conversation(conversation.id).to_json()):
            await self._write(journal.set_head, run.conversation, current)
        is_unfinished = has_prompt and (state.needs_reply or state.pending) and not state.interruption
        if is_unfinished and await self._persist(lambda: self._database.read(journal.follows_cancelled_run, run)):
            conversation.append(Interruption("cancelled"))

    def _queue_event(self, event: Event) -> None:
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
            await self._store()

    async def save(self, conversation: Conversation) -> None:
        """A first prompt and its prefix go with the options, without which no request is sent.

        Until then the run's row has the prompt, so a crash loses nothing.
        """
        unsaved = conversation.entries[self._progress.log_length :]
        if conversation.state.options or not all(isinstance(entry, Prompt | Prefix) for entry in unsaved):
            await self._store()

    async def _store(self) -> None:
        conversation = self._conversation
        if len(conversation.entries) == self._progress.log_length and not (self._events or self._bill_so_far):
            return
        with anyio.CancelScope(shield=True):
            async with self._writing:
                before, provisional = self._progress, self._provisional()
                entries, lines = (
                    conversation.entries[before.log_length :],
                    conversation.entries_to_json(before.log_length),
                )
                events = [NumberedEvent(n, *each) for n, each in enumerate(self._events, before.last_event + 1)]
                if not (entries or events or provisional):
                    return
                seconds = anyio.current_time() - self._started
                self._progress = await self._write(journal.append, before, entries, lines, events, seconds, provisional)
                self._characters += sum(map(len, lines))
                del self._events[: len(events)]
                for steer in self._progress.steers:
                    self._inbox.add(steer)
                self._resources.watch.publish(before.run, events)
                if not self._progress.stalls:
                    self._has_advanced.set()

    def _check_state(self, run: RunState | None) -> None:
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
