"""One run of one conversation. All that it learns goes through `append`, into the log and on to the store."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import anyio

from warmloop.conversation.entries import Entry, Nested, Prompt, Reply, SideRequest, Terms
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import events_of
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import Result
from warmloop.conversation.searches import searches_in
from warmloop.conversation.state import State
from warmloop.policies.delivery import PART_OF_THE_PREFIX, Losses
from warmloop.policies.permissions import Permissions
from warmloop.runtime.listener import Listeners
from warmloop.runtime.output import Output
from warmloop.runtime.session import Session
from warmloop.runtime.settings import Settings
from warmloop.runtime.spending import Spending
from warmloop.runtime.store import BillSoFar, Store, StreamTracker
from warmloop.telemetry.observer import Observer
from warmloop.telemetry.redaction import long_words

_CHILD_REQUESTS_AT_ONCE = 10


class Parent(NamedTuple):
    """The run that a sub-agent works for, and the call that it answers."""

    run: "Run"
    call_id: str


@dataclass(eq=False, kw_only=True)
class Run:
    session: Session
    conversation: Conversation
    permissions: Permissions
    spending: Spending
    drive: "Callable[[Run, Prompt | None], Awaitable[Result[Any]]] | None" = None
    """The loop, for the runs of its sub-agents."""
    parent: Parent | None = None
    terms: Terms = field(default_factory=Terms)
    """Those that it began with."""
    context: Any = None
    output: Output | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    store: Store | None = None
    tracker: StreamTracker | None = None
    emit: Listeners = field(default_factory=Listeners)

    first_position: int = 0
    """The length of the log when the run began."""
    suspects: Losses = field(default_factory=dict)
    """Features that this run goes without, though nothing has proved that the endpoint lacks them."""
    next_summary_turn: int = 0
    tools_checked: object = None
    """The versions of the catalog and the context that were last compared."""
    asking: set[anyio.CancelScope] = field(default_factory=set)
    """Around each wait for an approval, which a message from the user ends."""
    request_slots: anyio.Semaphore | None = None
    """Shared by all the sub-agents of one top run, which has none itself."""
    child_streams: dict[str, BillSoFar] = field(default_factory=dict)
    """For each sub-agent that has a reply in flight, by its call's id."""
    _saving: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def settings(self) -> Settings[Any]:
        return self.session.settings

    @property
    def state(self) -> State:
        return self.conversation.state

    @property
    def lineage(self) -> "list[Run]":
        """This run, and then those that it works for."""
        return [self, *(self.parent.run.lineage if self.parent else ())]

    @property
    def is_steered(self) -> bool:
        """Whether calls must wait for a message from the user to be read. A sub-agent that only reads goes on."""
        if self.parent:
            return not self.permissions.read_only and self.parent.run.is_steered
        return self.state.is_steered

    @property
    def lost(self) -> Losses:
        """The features that the next request must do without."""
        kept_off = {feature: self.state.lost[feature] for feature in PART_OF_THE_PREFIX if feature in self.state.lost}
        return self.session.knowledge.lost(self.settings.clock()) | kept_off | self.suspects

    @cached_property
    def slots_for_children(self) -> anyio.Semaphore:
        """The cost of a request is known only at its end, so those in flight are how far `max_cost` can be passed."""
        return anyio.Semaphore(_CHILD_REQUESTS_AT_ONCE)

    @cached_property
    def warming(self) -> anyio.Lock:
        """Held by the fork that renews the cache for its siblings."""
        return anyio.Lock()

    @cached_property
    def observer(self) -> Observer:
        settings, endpoint = self.settings, self.session.endpoint
        headers = (*settings.extra_headers.values(), *self.headers.values())
        return Observer(
            agent=settings.name,
            provider=endpoint.provider,
            server=endpoint.server,
            model=settings.model,
            conversation_id=self.conversation.id,
            secrets=lambda: [*endpoint.secrets(), *long_words(headers)],
        )

    async def append(self, entry: Entry) -> None:
        self.record(entry)
        await self.save()

    def record(self, entry: Entry) -> None:
        """Append without waiting for the store, where there is no time to, as in a cancellation."""
        searches = searches_in(entry, self.state)
        self.conversation.append(entry)
        if isinstance(entry, Reply | SideRequest):
            self.spending.add(entry)
        if self.parent:
            self.parent.run.record(Nested(self.parent.call_id, entry))
        self.observer.entry(entry, searches)
        for event in events_of(entry, searches) if self.emit else ():
            self.emit(event)
        if isinstance(entry, Nested):  # so that no store has a child's reply without its bill
            self._record_nested_bills()

    def _record_nested_bills(self) -> None:
        while self.spending.nested:
            self.record(SideRequest("nested", self.spending.nested.popleft()))

    async def save(self) -> None:
        self._record_nested_bills()
        if self.parent:
            await self.parent.run.save()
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
