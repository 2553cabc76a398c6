"""One run of one conversation. All that it learns goes through `append`, into the log and on to the store."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Self

import anyio

from warmloop.conversation.entries import Entry, Preload, Prompt, Reply, SideRequest, StepDown, Summary
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import Compacted, Event, SideRequestFinished, SteppedDown, ToolsFound, TurnFinished
from warmloop.conversation.log import Conversation
from warmloop.conversation.searches import Search, searches_in
from warmloop.conversation.state import State
from warmloop.conversation.usage import Bill, CacheDiagnosis, Usage, add_known
from warmloop.policies.delivery import PART_OF_THE_PREFIX
from warmloop.policies.permissions import Permissions
from warmloop.runtime import tracing
from warmloop.runtime.output import Output
from warmloop.runtime.session import Session
from warmloop.runtime.settings import Settings
from warmloop.runtime.store import Store


@dataclass(eq=False, kw_only=True)
class Run:
    session: Session
    conversation: Conversation
    permissions: Permissions
    context: Any = None
    output: Output | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    store: Store | None = None
    listener: Callable[[Event], None] | None = None

    turns: int = 0
    usage: Usage = field(default_factory=Usage)
    cost: float | None = 0.0
    spent: float = 0.0
    """The cost, with an estimate for each request whose own is unknown, so that a limit always fires."""
    cache: list[CacheDiagnosis] = field(default_factory=list)
    next_summary_turn: int = 0
    tools_checked: object = None
    """The versions of the catalog and the context that were last compared."""

    suspects: Mapping[str, str] = field(default_factory=dict)
    _real: "Run | None" = None
    _trial_start: int = 0
    _saving: anyio.Lock = field(default_factory=anyio.Lock)

    @property
    def settings(self) -> Settings[Any]:
        return self.session.settings

    @property
    def state(self) -> State:
        return self.conversation.state

    @property
    def lost(self) -> dict[str, str]:
        """The evidence for each feature that the next request must do without."""
        kept_off = {feature: why for feature, why in self.state.lost.items() if feature in PART_OF_THE_PREFIX}
        return {**self.session.knowledge.lost(self.settings.clock()), **kept_off, **self.suspects}

    def emit(self, event: Event) -> None:
        tracing.observe_event(self, event)
        if self.listener:
            self.listener(event)

    async def append(self, entry: Entry) -> None:
        self.record(entry)
        await self.save()

    def record(self, entry: Entry) -> None:
        """Append without waiting for the store, where there is no time to, as in a cancellation."""
        if self._real and isinstance(entry, SideRequest):
            self._real.record(entry)  # it was paid for, whatever becomes of the trial
            return
        searches = searches_in(entry, self.state)
        if not self._real:
            tracing.observe_entry(self, entry, searches)
        self.conversation.append(entry)
        if isinstance(entry, Reply | SideRequest):
            self._count(entry.bill)
        if not self._real:
            self._announce(entry, searches)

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

    def trial(self, suspects: Mapping[str, str]) -> Self:
        """This run without some features, on a copy of the log that counts for nothing until it is adopted."""
        copy = self.conversation.copy()
        return replace(
            self, conversation=copy, store=None, suspects=suspects, _real=self, _trial_start=len(copy.entries)
        )

    def adopt(self, trial: "Run") -> None:
        if trial is not self:
            for entry in trial.conversation.entries[trial._trial_start :]:
                self.record(entry)

    def count_since_prompt(self) -> None:
        """Count towards the limits what earlier attempts at the last prompt have logged."""
        for entry in takewhile(lambda each: not isinstance(each, Prompt), reversed(self.conversation.entries)):
            if isinstance(entry, Reply | SideRequest):
                self.turns += isinstance(entry, Reply)
                self._spend(entry.bill)

    def _count(self, bill: Bill) -> None:
        self.usage += bill.usage
        self.cost = add_known(self.cost, bill.cost)
        self.cache.append(bill.cache)
        self._spend(bill)

    def _spend(self, bill: Bill) -> None:
        guess = Usage(bill.estimated_tokens, output_tokens=bill.usage.output_tokens or 0)
        self.spent += bill.cost if bill.cost is not None else self.session.model.cost(guess) or 0.0

    def _announce(self, entry: Entry, searches: Sequence[Search]) -> None:
        match entry:
            case Reply():
                if tools := tuple(found.tool for found in entry.found):
                    self.emit(ToolsFound("\n".join(search.query for search in searches), tools, tools))
                self.emit(TurnFinished(entry.stop_reason, entry.bill.usage, entry.bill.cost, entry.bill.cache))
                for block in entry.message["content"]:
                    if block["type"] == "compaction" and block.get("content"):
                        self.emit(Compacted(block["content"]))
            case SideRequest(kind, bill):
                self.emit(SideRequestFinished(kind, bill.usage, bill.cost, bill.cache))
            case Preload(found=found) if found:
                tools = tuple(each.tool for each in found)
                self.emit(ToolsFound(None, tools, tools))
            case Summary():
                self.emit(Compacted(entry.text))
            case StepDown():
                self.emit(SteppedDown(entry.feature, entry.evidence))
