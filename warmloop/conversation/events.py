"""What a streaming caller sees of a run. `RunFinished` comes last, unless a fault is raised."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import (
    Clearing,
    Entry,
    Preload,
    Prompt,
    Reply,
    SideRequest,
    StepDown,
    Summary,
    Withdrawal,
)
from warmloop.conversation.result import Result, ToolCall
from warmloop.conversation.searches import Search
from warmloop.conversation.usage import CacheDiagnosis, Usage


@dataclass(frozen=True, slots=True)
class TextDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ThinkingDelta:
    text: str


@dataclass(frozen=True, slots=True)
class ArgumentsDelta:
    """A piece of a call's arguments, as the JSON that the model is writing. Nothing has checked it yet."""

    call_id: str
    tool: str
    text: str


@dataclass(frozen=True, slots=True)
class Retrying:
    """The request will be sent again. Discard the deltas since the last `TurnFinished`."""

    cause: str
    delay: float


@dataclass(frozen=True, slots=True)
class TurnFinished:
    stop_reason: str | None
    usage: Usage
    cost: float | None
    cache: CacheDiagnosis


@dataclass(frozen=True, slots=True)
class SideRequestFinished:
    """A request was paid for whose reply is no part of the conversation."""

    kind: str
    """`probe`, `refresh`, `summary`, `discarded` for a reply that broke off, or `nested` for a run inside a call."""
    usage: Usage
    cost: float | None
    cache: CacheDiagnosis


@dataclass(frozen=True, slots=True)
class ToolsFound:
    query: str | None
    """`None` where the runtime loaded the tools unasked, as it does after a compaction."""
    tools: tuple[str, ...]
    loaded: tuple[str, ...]
    """Those of `tools` whose schemas were not in the context before."""
    scores: tuple[float, ...] = ()
    """Of `tools`, for a local search. They compare only within one line of a query."""


@dataclass(frozen=True, slots=True)
class CallStarted:
    call: ToolCall


@dataclass(frozen=True, slots=True)
class CallProgress:
    """A running tool has said how far it is. The model doesn't see this, and the log doesn't keep it."""

    call_id: str
    tool: str
    message: str
    done: float | None = None
    total: float | None = None


@dataclass(frozen=True, slots=True)
class CallFinished:
    """A call has its answer. One that was refused has this event, but no `CallStarted`."""

    call: ToolCall
    content: tuple[Json, ...]
    is_error: bool
    exception: Exception | None = None
    """What the tool or a hook raised. The model sees only its type, unless it is a `ToolError`."""


@dataclass(frozen=True, slots=True)
class Steered:
    """A message that the user sent during the run takes its place in the conversation here."""

    text: str


@dataclass(frozen=True, slots=True)
class SteppedDown:
    feature: str
    evidence: str


@dataclass(frozen=True, slots=True)
class Compacted:
    summary: str


@dataclass(frozen=True, slots=True)
class Cleared:
    """Old results have given way to stubs, from which the model can read them again."""

    results: tuple[str, ...]
    """The ids of their calls."""
    tools: tuple[str, ...]
    """Those that were found but never used, whose schemas went too."""


@dataclass(frozen=True, slots=True)
class Withdrawn:
    """Something has left the context, so that the conversation can go on. The log keeps it."""

    reason: str
    """`rejected` by the endpoint, `declined` by the API, or `over_limit` for old attachments."""
    evidence: str


@dataclass(frozen=True, slots=True)
class ChildEvent:
    """An event of the sub-agent that a call went to. Its bills come again as `SideRequestFinished`, so count those."""

    call_id: str
    tool: str
    event: "Event"


@dataclass(frozen=True, slots=True)
class RunFinished:
    result: Result[Any]


Event: TypeAlias = (
    TextDelta
    | ThinkingDelta
    | ArgumentsDelta
    | Retrying
    | TurnFinished
    | SideRequestFinished
    | ToolsFound
    | CallStarted
    | CallProgress
    | CallFinished
    | Steered
    | SteppedDown
    | Compacted
    | Cleared
    | Withdrawn
    | ChildEvent
    | RunFinished
)


def events_of(entry: Entry, searches: Iterable[Search]) -> Iterator[Event]:
    """The events that announce an entry, given the searches that it ends."""
    match entry:
        case Reply():
            if tools := tuple(found.tool for found in entry.found):
                yield ToolsFound("\n".join(search.query for search in searches), tools, tools)
            yield TurnFinished(entry.stop_reason, entry.bill.usage, entry.bill.cost, entry.bill.cache)
            yield from (Compacted(block["content"]) for block in entry.blocks if block["type"] == "compaction")
        case SideRequest(kind, bill):
            yield SideRequestFinished(kind, bill.usage, bill.cost, bill.cache)
        case Preload(found=found) if found:
            tools = tuple(each.tool for each in found)
            yield ToolsFound(None, tools, tools)
        case Prompt(steers=True):
            yield Steered(text_of(entry.content))
        case Summary():
            yield Compacted(entry.text)
        case Clearing():
            yield Cleared(entry.results, entry.tools)
        case StepDown():
            yield SteppedDown(entry.feature, entry.evidence)
        case Withdrawal() if entry.reason != "replaced":
            yield Withdrawn(entry.reason, entry.evidence)
