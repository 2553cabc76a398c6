"""What each principal has spent, by the quarter of an hour in which each request began.

A request is counted in the transaction that logs its bill. The totals name no conversation, so deleting one takes
nothing from them, and a fork or an import, which only copies bills, adds nothing.
"""

import json
import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import fields
from datetime import datetime

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.usage import Bill, Usage
from warmloop.worker.access import Principal
from warmloop.worker.schema import ledger, runs
from warmloop.worker.shapes import Spending
from warmloop.worker.statements import Statement

_PERIOD_SECONDS = 15 * 60  # so that a day begins with a period, in every time zone
_SHARDS = 4
_COUNTS = [field.name for field in fields(Usage)]
_SUMS = [*_COUNTS, "cost", "unpriced_requests"]


def _adding(insert: postgresql.Insert | sqlite.Insert) -> sa.Insert:
    sums = {name: ledger.c[name] + insert.excluded[name] for name in _SUMS}
    return insert.on_conflict_do_update(index_elements=ledger.primary_key.columns, set_=sums)


_ADD = Statement(_adding(sqlite.insert(ledger)), on_postgres=_adding(postgresql.insert(ledger)))
_TOTAL = sa.select(*(sa.func.coalesce(sa.func.sum(ledger.c[name]), 0) for name in _SUMS)).where(
    ledger.c.owner == sa.bindparam("owner"),
    ledger.c.period >= sa.bindparam("since"),
    ledger.c.period < sa.bindparam("until"),
)


def record(connection: sa.Connection, owner: str, run_id: str, bills: Iterable[Bill], replaced: Bill | None) -> None:
    """Add some bills, less the provisional one whose place they take."""
    periods = defaultdict[int, Counter[str]](Counter)
    for bill in bills:
        periods[_period(bill.at)].update(_amounts(bill.usage, bill.cost))
    if replaced:
        periods[_period(replaced.at)].subtract(_amounts(replaced.usage, replaced.cost))
    _add(connection, owner, zlib.crc32(run_id.encode()) % _SHARDS, periods)


def record_earlier_runs(connection: sa.Connection) -> None:
    """Count the runs of a database that had no ledger, each at the time when it was accepted."""
    owners = defaultdict[str, dict[int, Counter[str]]](lambda: defaultdict(Counter))
    for run in connection.execute(sa.select(*runs.c["owner", "created_at", "usage", "cost"])):
        owners[run.owner][_period(run.created_at)].update(_amounts(Usage(**json.loads(run.usage)), run.cost))
    for owner, periods in owners.items():
        _add(connection, owner, 0, periods)


def spending(
    connection: sa.Connection, principal: Principal, since: datetime | None, until: datetime | None
) -> Spending:
    if any(moment and moment.utcoffset() is None for moment in (since, until)):
        raise ConfigError("`since` and `until` need a time zone")
    if since and until and until < since:
        raise ConfigError("`until` is before `since`")
    # Both ends move outwards, so that nothing in the span is left out.
    first = _period(since.timestamp()) if since else 0
    end = math.ceil(until.timestamp() / _PERIOD_SECONDS) if until else 2**31 - 1
    *counts, cost, unpriced = connection.execute(_TOTAL, {"owner": principal.owner, "since": first, "until": end}).one()
    return Spending(usage=Usage(*map(int, counts)), cost=round(cost, 10), unpriced_requests=int(unpriced))


def _period(at: float) -> int:
    return int(at // _PERIOD_SECONDS)


def _amounts(usage: Usage, cost: float | None) -> dict[str, float]:
    counts = {name: getattr(usage, name) or 0 for name in _COUNTS}
    return counts | {"cost": cost or 0.0, "unpriced_requests": int(cost is None)}


def _add(connection: sa.Connection, owner: str, shard: int, periods: Mapping[int, Counter[str]]) -> None:
    # In order, or two transactions could each wait for a row that the other has.
    _ADD.run(
        connection, *({"owner": owner, "period": each, "shard": shard, **periods[each]} for each in sorted(periods))
    )
