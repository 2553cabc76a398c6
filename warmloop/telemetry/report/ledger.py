"""One pass over a log, which yields what every report needs: its requests, its searches and what happened between."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import (
    Answer,
    ApprovalRequest,
    Clearing,
    Entry,
    Prefix,
    Preload,
    Reply,
    SideRequest,
    Start,
    StepDown,
    Summary,
)
from warmloop.conversation.log import Conversation
from warmloop.conversation.searches import Search, searches_in
from warmloop.conversation.state import State
from warmloop.conversation.usage import Bill, CacheDiagnosis, add_known
from warmloop.policies.models import Model, Prices, model_named


@dataclass(frozen=True, slots=True)
class Request:
    number: int
    entry: Reply | SideRequest
    prefix: Prefix | None
    schema_tokens: int
    """Of the application's tools that were in its context, pinned or found."""

    @property
    def bill(self) -> Bill:
        return self.entry.bill

    @property
    def kind(self) -> str:
        return "turn" if isinstance(self.entry, Reply) else self.entry.kind


@dataclass(frozen=True, slots=True)
class TimelineEvent:
    """Something that happened between requests, or to one."""

    request: int
    """The number of the first request that it affects."""
    kind: Literal["discovery", "clearing", "compaction", "miss", "step down"]
    text: str
    lost: float | None = 0.0


@dataclass(slots=True)
class Ledger:
    requests: list[Request] = field(default_factory=list)
    timeline: list[TimelineEvent] = field(default_factory=list)
    searches: list[tuple[int, Search]] = field(default_factory=list)
    """Each with its position in the log."""
    preloads: list[tuple[int, int, Preload]] = field(default_factory=list)
    """Those of a profile, each after its position in the log and the number of its request."""
    called: dict[str, int] = field(default_factory=dict)
    """By tool id, the position of the latest call, whether or not it was let run."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The tokens of each schema that was shown, by tool id."""

    def was_used(self, position: int, preload: Preload) -> dict[str, bool]:
        return {each.tool: self.called.get(each.tool, -1) > position for each in preload.found}

    def led_to_a_call(self, position: int, search: Search) -> bool:
        return any(self.called.get(tool, -1) > position for tool in search.tools)


@dataclass(slots=True)
class Misses:
    """The requests that fell short of a hit for one cause."""

    cause: str
    example: str
    requests: int = 0
    tokens: int = 0
    lost: float | None = 0.0


def misses_by_cause(diagnoses: Iterable[CacheDiagnosis]) -> list[Misses]:
    """Dearest first."""
    causes: dict[str, Misses] = {}
    for each in diagnoses:
        if each.cause:
            row = causes.setdefault(each.cause, Misses(each.cause, each.detail))
            row.requests += 1
            row.tokens += each.missed_tokens
            row.lost = add_known(row.lost, each.lost)
    return sorted(causes.values(), key=lambda row: (row.lost or 0, row.tokens), reverse=True)


def read_ledger(conversation: Conversation) -> Ledger:
    ledger, state = Ledger(), State()
    for position, entry in enumerate(conversation.entries):
        if position >= conversation.state.inherited:  # a parent's requests are in the parent's report
            _add_entry(ledger, position, entry, state)
        state.apply(position, entry)
        if isinstance(entry, Prefix | Reply | Answer | Preload):
            shown = state.tools.loaded.values() if isinstance(entry, Prefix) else entry.found
            ledger.sizes |= {each.tool: estimate_tokens(each.definition) for each in shown}
    for position, request, preload in ledger.preloads:
        uses = ledger.was_used(position, preload).items()
        tools = ", ".join(f"{tool} ({'used' if is_used else 'not used'})" for tool, is_used in uses)
        ledger.timeline.append(TimelineEvent(request, "discovery", f"The profile loaded {tools}."))
    ledger.timeline = sorted((_past_probes(ledger, each) for each in ledger.timeline), key=lambda each: each.request)
    return ledger


def _add_entry(ledger: Ledger, position: int, entry: Entry, state: State) -> None:
    if isinstance(entry, Reply | SideRequest):
        _add_request(ledger, entry, state)
    upcoming = len(ledger.requests) + 1
    for search in searches_in(entry, state):
        ledger.searches.append((position, search))
        ledger.timeline.append(TimelineEvent(upcoming - search.is_server, "discovery", _describe(search)))
    ledger.timeline += _timeline_events(entry, upcoming)
    if isinstance(entry, Preload) and entry.is_predicted:
        ledger.preloads.append((position, upcoming, entry))
    if isinstance(entry, Start | ApprovalRequest):
        ledger.called[entry.tool] = position


def _past_probes(ledger: Ledger, event: TimelineEvent) -> TimelineEvent:
    """Move an event to the next request that is no probe, or to the last request if none follows."""
    number, requests = event.request, ledger.requests
    while number < len(requests) and requests[number - 1].kind == "probe":
        number += 1
    return replace(event, request=min(number, len(requests)))


def _add_request(ledger: Ledger, entry: Reply | SideRequest, state: State) -> None:
    number, cache = len(ledger.requests) + 1, entry.bill.cache
    schemas = sum(ledger.sizes.get(each.tool, 0) for each in state.tools.loaded.values())
    ledger.requests.append(Request(number, entry, state.prefix, schemas))
    if cache.is_miss:
        text = f"{cache.detail} {cache.missed_tokens:,} tokens were paid for again."
        ledger.timeline.append(TimelineEvent(number, "miss", text, cache.lost))


def _timeline_events(entry: Entry, upcoming: int) -> list[TimelineEvent]:
    match entry:
        case Summary():
            text = f"A summary of about {estimate_tokens(entry.text):,} tokens replaced the older history."
            return [TimelineEvent(upcoming, "compaction", text)]
        case Clearing():
            text = f"Cleared from the context. Old results: {len(entry.results)}. Unused schemas: {len(entry.tools)}."
            return [TimelineEvent(upcoming, "clearing", text)]
        case Reply() if entry.is_compaction:
            return [TimelineEvent(upcoming - 1, "compaction", "The API replaced the history with a summary.")]
        case Preload(is_predicted=False) if entry.found:
            tools = ", ".join(each.tool for each in entry.found)
            return [TimelineEvent(upcoming, "discovery", f"Loaded without a search by the model: {tools}.")]
        case StepDown():
            return [TimelineEvent(upcoming, "step down", f"Went on without {entry.feature}: {entry.evidence}")]
    return []


def _describe(search: Search) -> str:
    query = f"“{search.query[:200]}”"
    if not search.tools:
        return f"{query} found nothing."
    if not search.loaded:
        return f"{query} found only tools that were loaded already."
    tokens = sum(estimate_tokens(each.definition) for each in search.loaded)
    return f"{query} loaded {', '.join(each.tool for each in search.loaded)} (about {tokens:,} tokens)."


def priced_as(bill: Bill) -> Model:
    return model_named(bill.model, Prices(*bill.own_prices) if bill.own_prices else None).scaled(bill.price_factor)
