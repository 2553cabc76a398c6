"""What a run has used. A run that starts inside another's call counts in that one's cost, and under its limit."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from warmloop.conversation.entries import Reply, SideRequest
from warmloop.conversation.result import Status
from warmloop.conversation.usage import Bill, CacheDiagnosis, Total, Usage
from warmloop.runtime.session import Session

_enclosing: "ContextVar[Spending | None]" = ContextVar("warmloop_enclosing_run", default=None)


class OverBudgetError(Exception):
    """A request was not sent, since `max_cost` was reached in the middle of a step."""


class Spending:
    def __init__(self, session: Session) -> None:
        self.total = Total()
        self.cache: list[CacheDiagnosis] = []
        self.turns = 0
        self.nested: deque[Bill] = deque()
        """The bills of runs inside this one that its log doesn't have yet. They may come from other threads."""
        self._has_ended = False
        self.session, self._outer = session, _enclosing.get()
        self._dollars = 0.0
        """What counts towards `max_cost`."""

    @contextmanager
    def enclosing(self) -> Iterator[None]:
        token = _enclosing.set(self)
        try:
            yield
        finally:
            _enclosing.reset(token)

    def end(self) -> None:
        self._has_ended = True

    def add(self, entry: Reply | SideRequest) -> None:
        """Count a request that this run has logged."""
        self.total += entry.bill
        self.cache.append(entry.bill.cache)
        if not (isinstance(entry, SideRequest) and entry.kind == "nested"):  # that one was counted as it was made
            self.carry_over(entry)
            for outer in self._outer_runs():
                outer._charge(entry.bill)
                outer.nested.append(entry.bill)

    def carry_over(self, entry: Reply | SideRequest) -> None:
        """Count a request towards this run's limits alone."""
        self.turns += isinstance(entry, Reply)
        self._charge(entry.bill)

    def limit_reached(self, seconds: float = 0) -> Status | None:
        own = self.session.settings.limits.reached(self.turns, self._dollars, seconds)
        return own or ("max_cost" if self.is_over_budget() else None)

    def require_budget(self) -> None:
        """Every paid request passes here first."""
        if self.is_over_budget():
            raise OverBudgetError

    def is_over_budget(self) -> bool:
        return any(each.session.settings.limits.reached(0, each._dollars, 0) for each in (self, *self._outer_runs()))

    def _charge(self, bill: Bill) -> None:
        """An estimate stands in for a cost that is unknown, so that the limit always fires."""
        if (cost := bill.cost) is None:
            guess = Usage(bill.estimated_tokens, output_tokens=bill.usage.output_tokens or 0)
            cost = self.session.model.scaled(bill.price_factor).cost(guess) or 0.0
        self._dollars += cost

    def _outer_runs(self) -> Iterator["Spending"]:
        """A task that a tool started may outlive the run that called it."""
        if self._outer:
            yield from () if self._outer._has_ended else [self._outer]
            yield from self._outer._outer_runs()
