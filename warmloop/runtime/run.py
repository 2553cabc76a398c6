"""One run of one conversation. All that it learns goes through `append`, into the log and on to the store."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import anyio

from warmloop.conversation.entries import Entry, Reply, SideRequest, Terms
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import events_of
from warmloop.conversation.log import Conversation
from warmloop.conversation.searches import searches_in
from warmloop.conversation.state import State
from warmloop.policies.delivery import PART_OF_THE_PREFIX, Losses
from warmloop.policies.permissions import Permissions
from warmloop.runtime.listener import Listeners
from warmloop.runtime.output import Output
from warmloop.runtime.session import Session
from warmloop.runtime.settings import Settings
from warmloop.runtime.spending import Spending
from warmloop.runtime.store import Store, StreamTracker
from warmloop.telemetry.observer import Observer
from warmloop.telemetry.redaction import long_words


@dataclass(eq=False, kw_only=True)
class Run:
    session: Session
    conversation: Conversation
    permissions: Permissions
    spending: Spending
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
        self.observer.entry(entry, searches)
        for event in events_of(entry, searches) if self.emit else ():
            self.emit(event)

    async def save(self) -> None:
        while self.spending.nested:
            self.record(SideRequest("nested", self.spending.nested.popleft()))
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
