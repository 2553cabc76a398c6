"""Every change of a run's status, each within one transaction.

A conversation's oldest unfinished run has a job, unless it awaits approval, and no other run of it has one. That
keeps their order. A job is good for one attempt, and is added in the transaction that calls for it, so none is lost.
To keep this true, all that adds or ends a run first locks its conversation.
"""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warmloop.conversation.encoding import Json, digest
from warmloop.conversation.entries import Steer
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import ToolCall
from warmloop.conversation.usage import Usage
from warmloop.worker import conversations as reading
from warmloop.worker import fairness, journal, steering
from warmloop.worker.access import HttpError, Principal
from warmloop.worker.engine import Engine
from warmloop.worker.origins import log_id_for
from warmloop.worker.schema import Now, Row, conversations, entries, events, runs, steers
from warmloop.worker.shapes import UNFINISHED, NumberedEvent, RunStatus, as_json
from warmloop.worker.statements import Statement

MAX_UNFINISHED_PER_CONVERSATION = 100
MAX_STALLS = 6
MAX_CRASHES = 50
EVENT_LIFETIME_SECONDS = 24 * 3600

_UNFINISHED = sa.or_(*(runs.c.status == status for status in UNFINISHED))


@dataclass(frozen=True, slots=True)
class Ending:
    status: RunStatus
    text: str = ""
    pending: tuple[ToolCall, ...] = ()
    error: str | None = None
    output: Json | None = None
    for_client: tuple[str, ...] = ()
    """The ids of the pending calls that await a client's result, and no approval."""


@dataclass(frozen=True, slots=True)
class Submission:
    principal: Principal
    conversation_name: str
    content: str | list[Json]
    idempotency_key: str | None
    trace: Mapping[str, str]
    extras: Json = field(default_factory=dict)
    """The rest of the run's input, such as `background`."""


@dataclass(frozen=True, slots=True)
class Runs:
    engine: Engine
    max_queued: int

    def submit(self, connection: sa.Connection, message: Submission) -> str:
        request = digest([message.conversation_name, message.content, *message.extras.items()])
        key = message.idempotency_key and message.principal.scoped(message.idempotency_key)
        conversation = _open_conversation(connection, message.principal, message.conversation_name)
        if key and (earlier := run_with_key(connection, key)):
            if earlier.request_digest != request:
                raise HttpError(409, "this Idempotency-Key was used for another message")
            return str(earlier.id)

        owner = message.principal.owner
        queued, ahead, last = _COUNTS.values(connection, {"of": conversation, "owner": owner})
        if queued >= self.max_queued:
            raise HttpError(429, f"your queue is full, at {self.max_queued} runs")
        if ahead >= MAX_UNFINISHED_PER_CONVERSATION:
            raise HttpError(429, f"this conversation has {ahead} unfinished runs, which is the limit")
        priority = None if ahead else fairness.next_priority(connection, owner, has_begun=False)
        row = {
            "id": f"run_{time.time_ns() // 10**6:012x}{secrets.token_hex(10)}",  # so that they sort by age
            "owner": owner,
            "priority": priority,
            "conversation": conversation,
            "position": (last or 0) + 1,
            "principal": message.principal.json,
            "trace": as_json(message.trace),
            "idempotency_key": key,
            "request_digest": request,
            "input": as_json({"content": message.content, **message.extras}),
            "job": priority and self.engine.enqueue(connection, conversation, priority),
        }
        try:
            (_ADD_HELD if ahead else _ADD_FIRST).run(connection, row)
        except sa.exc.IntegrityError as error:
            raise HttpError(409, "this Idempotency-Key is being used for another message") from error
        return str(row["id"])

    def approve(
        self, connection: sa.Connection, owner: Principal, run_id: str, seen: str, approvals: Mapping[str, Json]
    ) -> None:
        """`seen` is the run's ending as it was when the right to decide its calls was checked."""
        run = _locked_for(connection, owner, run_id)
        if run.ending != seen:
            raise HttpError(409, "the run has gone on in the meantime")
        self._queue(connection, run, input=as_json({"approvals": approvals}), ending="{}", waiting_since=Now())

    def steer(self, connection: sa.Connection, principal: Principal, run_id: str, steer: Steer) -> None:
        run = _locked_for(connection, principal, run_id)
        if steering.is_repeat(connection, run.id, steer):
            return
        if run.cancelling or run.status not in UNFINISHED:
            raise HttpError(409, "the run has ended, so send this as a new message")
        steering.add(connection, run.id, steer)
        if run.status == "approval_required":
            self._queue(connection, run, ending="{}", waiting_since=Now())

    def cancel(self, connection: sa.Connection, principal: Principal, run_id: str) -> None:
        """A run under way is ended by its worker, so that the next one can't begin while it still acts."""
        run = _locked_for(connection, principal, run_id)
        if run.status == "running":
            _update(connection, run, cancelling=True)
        elif run.status in ("queued", "approval_required"):
            self._end(connection, run, Ending("cancelled"))

    def end(self, connection: sa.Connection, job: str, ending: Ending) -> list[NumberedEvent]:
        """Returns the event that says so, unless the run goes on or is no longer this job's."""
        if not (run := _locked_by_job(connection, job=job)):
            return []
        is_cancelled = run.cancelling and ending.status == "approval_required"
        return self._end(connection, run, Ending("cancelled") if is_cancelled else ending)

    def requeue(self, connection: sa.Connection, job: str, *, has_crashed: bool) -> None:
        """Give an interrupted run a new job, which shuts out whoever still holds this one."""
        if not (run := _locked_by_job(connection, job=job)):
            return
        crashes, stalls = run.crashes + has_crashed, run.stalls + has_crashed
        if run.cancelling:
            self._end(connection, run, Ending("cancelled"))
        elif stalls >= MAX_STALLS or crashes >= MAX_CRASHES:
            self._end(connection, run, Ending("failed", error=f"its worker died {crashes} times while running it"))
        else:
            self._queue(connection, run, fairness.INTERRUPTED, crashes=crashes, stalls=stalls)

    def requeue_stranded(self, connection: sa.Connection, ended_jobs: list[str]) -> None:
        """A job that has ended and still has its run met a fault of the worker's own, which counts as a crash."""
        for job in connection.scalars(sa.select(runs.c.job).where(runs.c.job.in_(ended_jobs))).all():
            self.requeue(connection, job, has_crashed=True)

    def _queue(self, connection: sa.Connection, run: Row, priority: int | None = None, **changes: object) -> None:
        priority = priority or fairness.next_priority(connection, run.owner, has_begun=run.attempts > 0)
        job = self.engine.enqueue(connection, run.conversation, priority)
        _update(connection, run, status="queued", job=job, priority=priority, **changes)

    def _end(self, connection: sa.Connection, run: Row, ending: Ending) -> list[NumberedEvent]:
        if run.has_steers:
            if ending.status not in ("failed", "cancelled") and not run.cancelling:
                self._queue(connection, run)  # they came as the attempt was ending
                return []
            steering.leave_to_next_run(connection, run)
        is_pause, number = ending.status == "approval_required", run.last_event + 1
        changes = {"status": ending.status, "ending": as_json(ending), "last_event": number, "job": None}
        (_PAUSE if is_pause else _FINISH).run(connection, {"run": run.id, **changes})
        data = reading.describe({**run._asdict(), **changes}).model_dump_json()
        last = [NumberedEvent(number, "run_paused" if is_pause else "run_finished", data)]
        journal.add_events(connection, run.id, last)
        following = _OLDEST_UNFINISHED.first(connection, {"of": run.conversation})
        if following and following.status == "queued" and following.job is None:
            self._queue(connection, following, waiting_since=Now())
        return last


def run_with_key(connection: sa.Connection, key: str) -> Row | None:
    return _BY_KEY.first(connection, {"key": key})


def unfinished_runs(connection: sa.Connection, conversation: str) -> Sequence[Row]:
    """Oldest first. `has_begun` says whether the log has a run's prompt, and `is_tagged` whether AG-UI sent it."""
    has_begun = sa.or_(runs.c.input.is_(None), ~runs.c.input.startswith('{"content":')).label("has_begun")
    is_tagged = runs.c.input.contains('"tags":{"ag_ui.', autoescape=True).label("is_tagged")
    columns = runs.c["id", "status", "last_event", "idempotency_key"]
    query = sa.select(*columns, has_begun, is_tagged).where(_OF_CONVERSATION, _UNFINISHED)
    return connection.execute(query.order_by(runs.c.position), {"of": conversation}).all()


def delete_conversation(connection: sa.Connection, principal: Principal, name: str) -> str:
    """Returns the id of its log. A run under way finds that it can write no more, and stops."""
    conversation = _LOCK_BY_NAME.scalar(connection, {"owner": principal.owner, "name": name})
    if conversation is None:
        raise HttpError(404, "there is no such conversation")
    own_runs = sa.select(runs.c.id).where(runs.c.conversation == conversation)
    connection.execute(own_runs.with_for_update()).all()  # waits for any append that has begun
    connection.execute(events.delete().where(events.c.run.in_(own_runs)))
    connection.execute(steers.delete().where(steers.c.run.in_(own_runs)))
    connection.execute(runs.delete().where(runs.c.conversation == conversation))
    connection.execute(entries.delete().where(entries.c.conversation == conversation))
    connection.execute(conversations.delete().where(conversations.c.id == conversation))
    return str(conversation)


def expire_events(connection: sa.Connection) -> int:
    """Delete all but the last event of a batch of old runs. Returns how many runs that was."""
    due = sa.select(runs.c.id).where(runs.c.events_expire_at < sa.select(Now()).scalar_subquery())
    expired = connection.scalars(due.limit(200).with_for_update(skip_locked=True)).all()
    if expired:
        connection.execute(events.delete().where(events.c.run.in_(expired), events.c.name != "run_finished"))
        connection.execute(runs.update().where(runs.c.id.in_(expired)).values(events_expire_at=None))
    return len(expired)


def _open_conversation(connection: sa.Connection, principal: Principal, name: str) -> str:
    """Lock a conversation, which is created if need be."""
    named = {"owner": principal.owner, "name": name}
    while (found := _LOCK_BY_NAME.scalar(connection, named)) is None:
        log_id = log_id_for(name)
        if _ADD_CONVERSATION.run(connection, {**named, "id": log_id, "head": Conversation(log_id).to_json()}):
            return log_id
    return str(found)


class _LockedRun:
    """Locks a run's conversation, and then reads the run, which may have changed during the wait."""

    def __init__(self, *which: sa.ColumnElement[bool]) -> None:
        query = reading.RUN.where(*which)
        self._lock = Statement(query.with_only_columns(conversations.c.id).with_for_update(of=conversations))
        self._read = Statement(query.add_columns(steering.HAS_STEERS).with_for_update(of=runs))

    def __call__(self, connection: sa.Connection, **parameters: str) -> Row | None:
        if connection.dialect.name == "postgresql":
            self._lock.run(connection, parameters)
        return self._read.first(connection, parameters)


_locked_by_job = _LockedRun(runs.c.job == sa.bindparam("job"))
_locked_by_id = _LockedRun(runs.c.id == sa.bindparam("run"), conversations.c.owner == sa.bindparam("owner"))


def _locked_for(connection: sa.Connection, principal: Principal, run_id: str) -> Row:
    if run := _locked_by_id(connection, run=run_id, owner=principal.owner):
        return run
    raise HttpError(404, "there is no such run")


def _update(connection: sa.Connection, run: Row, **changes: object) -> None:
    connection.execute(runs.update().where(runs.c.id == run.id).values(changes))


_OF_CONVERSATION = runs.c.conversation == sa.bindparam("of")
_BY_KEY = Statement(sa.select(runs.c.id, runs.c.request_digest).where(runs.c.idempotency_key == sa.bindparam("key")))
_COUNTS = Statement(
    sa.select(
        sa.select(sa.func.count())
        .where(runs.c.status == "queued", runs.c.owner == sa.bindparam("owner"))
        .scalar_subquery(),
        sa.select(sa.func.count()).where(_OF_CONVERSATION, _UNFINISHED).scalar_subquery(),
        sa.select(sa.func.max(runs.c.position)).where(_OF_CONVERSATION).scalar_subquery(),
    )
)
_OLDEST_UNFINISHED = Statement(
    sa.select(*runs.c["id", "conversation", "owner", "status", "job", "attempts"])
    .where(_OF_CONVERSATION, _UNFINISHED)
    .order_by(runs.c.position + 0)  # or the index by position is chosen, and all the ended runs are read
    .limit(1)
)
_NEW = runs.insert().values(status="queued", usage=as_json(Usage()), cost=0.0, created_at=Now())
_ADD_HELD, _ADD_FIRST = Statement(_NEW), Statement(_NEW.values(waiting_since=Now()))
_STOPPED = runs.update().where(runs.c.id == sa.bindparam("run")).values(waiting_since=None, priority=None)
_PAUSE, _FINISH = Statement(_STOPPED), Statement(_STOPPED.values(events_expire_at=Now() + EVENT_LIFETIME_SECONDS))
_LOCK_BY_NAME = Statement(reading.CONVERSATION_BY_NAME.with_for_update())
_ADD_CONVERSATION = Statement(
    sqlite.insert(conversations).values(created_at=Now()).on_conflict_do_nothing(),
    on_postgres=postgresql.insert(conversations).values(created_at=Now()).on_conflict_do_nothing(),
)
