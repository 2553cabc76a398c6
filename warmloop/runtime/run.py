"""One run of one conversation. All that it learns goes through `append`, into the log and on to the store."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import anyio

from warmloop.conversation.entries import Entry, Reply, SideRequest
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import Event, events_of
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import Status
from warmloop.conversation.searches import searches_in
from warmloop.conversation.state import State
from warmloop.conversation.usage import CacheDiagnosis, Total, Usage
from warmloop.policies.delivery import PART_OF_THE_PREFIX, Losses
from warmloop.policies.models import Model
from warmloop.policies.permissions import Permissions
from warmloop.runtime.output import Output
from warmloop.runtime.session import Session
from warmloop.runtime.settings import Settings
from warmloop.runtime.store import Store, StreamTracker
from warmloop.telemetry.observer import Observer
from warmloop.telemetry.redaction import long_words


@dataclass(slots=True)
class Spending:
    """What a run has used."""

    total: Total = field(default_factory=Total)
    cache: list[CacheDiagnosis] = field(default_factory=list)
    turns: int = 0
    dollars: float = 0.0
    """What counts towards `max_cost`: an estimate stands in for each unknown cost, so that the limit always fires."""

    def count(self, entry: Reply | SideRequest, model: Model) -> None:
        """Count a request towards the limits."""
        bill = entry.bill
        guess = Usage(bill.estimated_tokens, output_tokens=bill.usage.output_tokens or 0)
        self.dollars += bill.cost if bill.cost is not None else model.scaled(bill.price_factor).cost(guess) or 0.0
        self.turns += isinstance(entry, Reply)


@dataclass(eq=False, kw_only=True)
class Run:
    session: Session
    conversation: Conversation
    permissions: Permissions
    context: Any = None
    output: Output | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    store: Store | None = None
    tracker: StreamTracker | None = None
    listener: Callable[[Event], None] | None = None

    spending: Spending = field(default_factory=Spending)
    suspects: Losses = field(default_factory=dict)
    """Features that this run goes without, though nothing has proved that the endpoint lacks them."""
    next_summary_turn: int = 0
    tools_checked: object = None
    """The versions of the catalog and the context that were last compared."""
    _saving: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def settings(self) -> Settings[Any]:
        return self.session.settings

    @property
    def state(self) -> State:
        return self.conversation.state

    @property
    def lost(self) -> Losses:
        """The features that the next request must do without."""
        kept_off = {feature: self.state.lost[feature] for feature in PART_OF_THE_PREFIX if feature in self.state.lost}
        return self.session.knowledge.lost(self.settings.clock()) | kept_off | self.suspects

    @cached_property
    def observer(self) -> Observer:
        settings, endpoint = self.settings, self.session.endpoint
        headers = (*settings.extra_headers.values(), *self.headers.values())
        return Observer(
            agent=settings.name,
            provider=endpoint.provider,
            model=settings.model,
            conversation_id=self.conversation.id,
            secrets=lambda: [*endpoint.secrets(), *long_words(headers)],
        )

    def limit_reached(self, seconds: float = 0) -> Status | None:
        return self.settings.limits.reached(self.spending.turns, self.spending.dollars, seconds)

    def emit(self, event: Event) -> None:
        if self.listener:
            self.listener(event)

    async def append(self, entry: Entry) -> None:
        self.record(entry)
        await self.save()

    def record(self, entry: Entry) -> None:
        """Append without waiting for the store, where there is no time to, as in a cancellation."""
        searches = searches_in(entry, self.state)
        self.conversation.append(entry)
        if isinstance(entry, Reply | SideRequest):
            self.spending.total += entry.bill
            self.spending.cache.append(entry.bill.cache)
            self.spending.count(entry, self.session.model)
        self.observer.entry(entry, searches)
        for event in events_of(entry, searches) if self.listener else ():
            self.emit(event)

    async def save(self) -> None:
        if self.store is None or not self.conversation.entries:
            return
        with anyio.CancelScope(shield=True):
            async with self._saving:
                try:
                    await self.store.save(self.conversation)
                except WarmloopError:
                    raise
                except Exception as error:
                    raise WarmloopError(f"the conversation could not be saved: {error!r}") from error
