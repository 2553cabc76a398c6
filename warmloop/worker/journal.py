"""An attempt's writes: log entries, events and usage, in one transaction for each batch.

Each batch names its job and the sequence numbers that it expects, so a worker that has been replaced can add
nothing, and a batch whose answer was lost can be sent again. A run's prompt or approvals leave its row in the
transaction that puts them in the log, so they are applied exactly once.

While a reply streams, the stored log ends in a provisional entry: the bill for that request, should it get no
further. The next entries replace it. After a crash it simply stays, and so counts in the run's cost and limits.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import sqlalchemy as sa

from warmloop.conversation.entries import Answer, Decision, Entry, Prompt, Reply, SideRequest, Steer, innermost
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.log import entry_to_json
from warmloop.conversation.usage import Bill, Total, Usage
from warmloop.worker import ledger, steering
from warmloop.worker.schema import Row, conversations, entries, events, runs
from warmloop.worker.shapes import NumberedEvent, as_json
from warmloop.worker.statements import Statement

_OF_JOB = runs.c.job == sa.bindparam("of_job")
_LOG_LENGTH = sa.select(sa.func.coalesce(sa.func.max(entries.c.position) + 1, 0)).where(
    entries.c.conversation == sa.bindparam("of")
)
_HEAD = sa.select(conversations.c.head).where(conversations.c.id == runs.c.conversation).scalar_subquery()
_FIND = Statement(sa.select(runs, _HEAD.label("head")).where(_OF_JOB).with_for_update())
_BEGIN = Statement(
    runs.update()
    .where(_OF_JOB)
    .values(status="running", priority=None, log_length=_LOG_LENGTH.scalar_subquery())
    .returning(runs.c.log_length)
)
_ADVANCE = Statement(
    runs.update().where(
        _OF_JOB,
        runs.c.log_length == sa.bindparam("had_log"),
        runs.c.last_event == sa.bindparam("had_event"),
        runs.c.seconds == sa.bindparam("had_seconds"),
    )
)
_DROP_PROVISIONAL = Statement(
    entries.delete().where(entries.c.conversation == sa.bindparam("of"), entries.c.position == sa.bindparam("at"))
)
_ADD_ENTRIES, _ADD_EVENTS = Statement(entries.insert()), Statement(events.insert())


class SupersededError(WarmloopError):
    """The run has gone to another worker, or its conversation has been deleted."""


@dataclass(frozen=True, slots=True)
class Progress:
    """What the database holds of a run."""

    run: str
    owner: str
    conversation: str
    job: str
    log_length: int
    last_event: int
    usage: Usage
    cost: float | None
    stalls: int
    """Crashes since a tool last succeeded."""
    seconds: float
    """Of the run's time. Only this tells apart two writes that hold nothing but a provisional bill."""
    provisional: SideRequest | None = None
    """Stored after the log's end. The other fields leave it out."""
    steers: Sequence[Steer] = ()
    """Those that were waiting at the last write, if a call may start next. It must not wait for a poll to see them."""

    def after(self, new_entries: Sequence[Entry], event_count: int, provisional: SideRequest | None) -> Self:
        total = Total.of([self, *_bills(new_entries)])
        has_advanced = any(isinstance(entry, Answer) and not entry.is_error for entry in map(innermost, new_entries))
        return replace(
            self,
            log_length=self.log_length + len(new_entries),
            last_event=self.last_event + event_count,
            usage=total.usage,
            cost=total.cost,
            stalls=0 if has_advanced else self.stalls,
            steers=(),
            provisional=provisional or (None if new_entries else self.provisional),
        )


class Claim(NamedTuple):
    run: Row | None
    """Its row from before, with the `head` of its log, which names the format."""
    progress: Progress | None = None
    """`None` if the run isn't queued, or has stalled too often."""
    events: Sequence[NumberedEvent] = ()


def claim(connection: sa.Connection, job: str, max_stalls: float) -> Claim:
    """Begin an attempt."""
    run = _FIND.first(connection, {"of_job": job})
    if run is None or run.status != "queued" or run.stalls > max_stalls:
        return Claim(run)
    number, attempt = run.last_event + 1, run.attempts + 1
    length = _BEGIN.scalar(
        connection, {"of_job": job, "of": run.conversation, "attempts": attempt, "last_event": number}
    )
    started = [NumberedEvent(number, "run_started", as_json({"attempt": attempt}))]
    add_events(connection, run.id, started)
    usage, steers = Usage(**json.loads(run.usage)), steering.waiting(connection, run.id)
    progress = Progress(
        run.id, run.owner, run.conversation, job, length, number, usage, run.cost, run.stalls, run.seconds, None, steers
    )
    return Claim(run, progress, started)


def add_events(connection: sa.Connection, run_id: str, new_events: Sequence[NumberedEvent]) -> None:
    _ADD_EVENTS.run(connection, *({"run": run_id, **each._asdict()} for each in new_events))


def set_head(connection: sa.Connection, conversation: str, head: str) -> None:
    connection.execute(conversations.update().where(conversations.c.id == conversation).values(head=head))


def follows_cancelled_run(connection: sa.Connection, run: Row) -> bool:
    """Whether the conversation's last run to have begun before this one was cancelled."""
    earlier = runs.c.conversation == run.conversation, runs.c.position < run.position, runs.c.attempts > 0
    latest = sa.select(runs.c.status).where(*earlier).order_by(runs.c.position.desc()).limit(1)
    return bool(connection.scalar(latest) == "cancelled")


def append(
    connection: sa.Connection,
    before: Progress,
    new_entries: Sequence[Entry],
    lines: Sequence[str],
    new_events: Sequence[NumberedEvent],
    seconds: float,
    provisional: SideRequest | None,
) -> Progress:
    after = replace(before.after(new_entries, len(new_events), provisional), seconds=seconds)
    total = Total.of([after, after.provisional.bill]) if after.provisional else after
    expected = {"of_job": before.job, "had_log": before.log_length, "had_event": before.last_event}
    changes: dict[str, object] = {"log_length": after.log_length, "last_event": after.last_event}
    changes |= {"usage": as_json(total.usage), "cost": total.cost, "seconds": seconds, "stalls": after.stalls}
    if any(isinstance(entry, Prompt | Decision) for entry in map(innermost, new_entries)):
        changes["input"] = None

    if not _ADVANCE.run(connection, expected | {"had_seconds": before.seconds} | changes):
        run = _FIND.first(connection, {"of_job": before.job})
        if run and (run.log_length, run.last_event, run.seconds) == (after.log_length, after.last_event, seconds):
            return after
        raise SupersededError("this worker no longer has the run")
    replaced = before.provisional if provisional or lines else None
    if provisional or replaced:
        _DROP_PROVISIONAL.run(connection, {"of": before.conversation, "at": before.log_length})
    if lines := [*lines, entry_to_json(provisional)] if provisional else lines:
        placed = enumerate(lines, before.log_length)
        rows = [{"conversation": before.conversation, "position": n, "entry": line} for n, line in placed]
        _ADD_ENTRIES.run(connection, *rows)
    if keys := [entry.key for entry in new_entries if isinstance(entry, Steer)]:
        steering.mark_logged(connection, before.run, keys)
    add_events(connection, before.run, new_events)
    if any(map(_leads_to_call, map(innermost, new_entries))):
        after = replace(after, steers=steering.waiting(connection, before.run))
    # Last, since the principal's other runs wait for its row.
    if (bills := _bills([*new_entries, provisional] if provisional else new_entries)) or replaced:
        ledger.record(connection, before.owner, before.run, bills, replaced.bill if replaced else None)
    return after


def _bills(new_entries: Sequence[Entry]) -> list[Bill]:
    return [entry.bill for entry in new_entries if isinstance(entry, Reply | SideRequest)]


def _leads_to_call(entry: Entry) -> bool:
    return isinstance(entry, Answer | Decision) or (isinstance(entry, Reply) and entry.stop_reason == "tool_use")
