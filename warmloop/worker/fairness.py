"""The priority of a run's job, chosen so that principals take turns. The engine starts the lowest first.

This is fair queueing by rounds. A principal's waiting jobs have successive rounds, counted from the one after that
being served, so a newcomer's job falls among the first of another's backlog. Runs that go on after a pause are counted
apart from new ones, or they would wait behind their own principal's backlog.
"""

import sqlalchemy as sa

from warmloop.worker.schema import runs
from warmloop.worker.statements import Statement

INTERRUPTED = 1
"""There are never more of these than there were slots, so they can go before all others."""
_NEWCOMER = 2
_FIRST_ROUND = 3
_LAST_ROUND = 2**31 - 1  # the engine's limit; rounds begin anew whenever the queue empties


def _is_running(owner: sa.ColumnElement[str]) -> sa.Exists:
    other = runs.alias()
    return sa.exists().where(other.c.status == "running", other.c.owner == owner)


_OWNER = sa.bindparam("owner", type_=sa.Text)
_IS_SAME_KIND = (runs.c.attempts > 0) == sa.bindparam("has_begun", type_=sa.Boolean)
_OWN = sa.select(runs.c.priority).where(runs.c.status == "queued", runs.c.owner == _OWNER, runs.c.priority > 0)
_WAITING = runs.alias()
_CURRENT = sa.select(sa.func.min(_WAITING.c.priority)).where(_WAITING.c.priority >= _FIRST_ROUND).scalar_subquery()
_QUEUE = Statement(
    sa.select(
        _CURRENT,
        sa.exists().where(runs.c.priority == _CURRENT, ~_is_running(runs.c.owner).correlate(runs)),
        _OWN.where(_IS_SAME_KIND).order_by(runs.c.priority.desc()).limit(1).scalar_subquery(),
        _is_running(_OWNER),
    )
)


def next_priority(connection: sa.Connection, owner: str, *, has_begun: bool) -> int:
    """Workers that ask at once may get the same answer, and then the earlier job goes first."""
    found = _QUEUE.values(connection, {"owner": owner, "has_begun": has_begun})
    current_round, is_one_without_slot, own_last, is_running = found
    # Passing only principals who have a slot already means that no stream of newcomers can starve a backlog.
    if current_round and not (is_one_without_slot or own_last or is_running):
        return _NEWCOMER
    # A round that could still be joined would never end while others queue one job after another.
    return min(max(_FIRST_ROUND, (current_round or 0) + 1, (own_last or 0) + 1), _LAST_ROUND)
