"""Everything that a log can hold. These classes and their fields are the stored format."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from warmloop.conversation.blocks import THINKING, before_fallback, is_blank, text_of
from warmloop.conversation.encoding import Json
from warmloop.conversation.usage import Bill

Delivery: TypeAlias = Literal["server_bm25", "server_regex", "reference", "dispatch", "eager"]
Ttl: TypeAlias = Literal["5m", "1h"]
RewriteReason: TypeAlias = Literal["model", "system", "tools", "settings", "delivery", "step_down"]


def defers(delivery: Delivery) -> bool:
    """Whether the API expands references, as opposed to our sending schemas as text."""
    return delivery not in ("eager", "dispatch")


@dataclass(frozen=True, slots=True)
class Discovery:
    """A tool as it was shown to the model, frozen whatever its server does later."""

    tool: str
    """The tool's id."""
    definition: Json

    @property
    def name(self) -> str:
        """The name on the wire."""
        return str(self.definition["name"])


@dataclass(frozen=True, slots=True)
class Prefix:
    """The cached start of every request. Any but the first is a rewrite, and has a `reason`."""

    model: str
    system: str
    directory: str
    delivery: Delivery
    tools: tuple[Json, ...]
    """The definitions that every request begins with, the runtime's own among them."""
    pinned: dict[str, str]
    """The id of each of the application's tools in `tools`, by its name on the wire."""
    settings: Json
    """Body fields that the cache or thinking signatures depend on."""
    wanted: Delivery
    """The delivery before any step down."""
    tools_digest: str
    """Of the tools that the application fixed, to tell its changes from those of MCP servers."""
    reason: RewriteReason | None = None

    def holds(self, name: str) -> bool:
        return any(tool.get("name") == name for tool in self.tools)


@dataclass(frozen=True, slots=True)
class Options:
    """What requests carry from here on that is no part of the prompt."""

    ttl: Ttl | None
    """Of every cache marker; `None` where the endpoint takes no markers."""
    fields: Json


@dataclass(frozen=True, slots=True)
class Terms:
    """What a run may do and what it owes, wherever it is resumed."""

    only_tools: tuple[str, ...] | None = None
    output: str | None = None
    """The name of the type that its answer must have."""
    output_schema: Json | None = None
    """The schema, where the answer was asked for by one and not by a type."""
    max_turns: int | None = None
    max_cost: float | None = None
    max_seconds: float | None = None
    model: str | None = None
    effort: str | None = None
    metadata: Json | None = None
    """This and the five before it take the place of the agent's settings."""
    overloaded: str | None = None
    """The model that the agent's fallback stands in for."""
    client_tools: tuple[Json, ...] = ()
    """The definitions of tools that the caller runs."""

    def is_clients(self, tool: str) -> bool:
        return any(each.get("name") == tool for each in self.client_tools)


@dataclass(frozen=True, slots=True)
class Prompt:
    content: tuple[Json, ...]
    background: str = ""
    """The application's text for this run, such as the date, shown before the user's."""
    terms: Terms = Terms()
    repeats: bool = False
    """Whether this is the last prompt sent again before its run had ended. It enters the context only once."""
    steers: bool = False
    """Whether this is the oldest waiting `Steer`, now given to the model. The run goes on under its terms."""
    is_in_result: bool = False
    """Whether the model has had it as a result, as a fork does. It enters the context only after a summary."""
    tags: dict[str, str] = field(default_factory=dict)
    """The application's own, such as its id for the message. The model never sees them."""


@dataclass(frozen=True, slots=True)
class Steer:
    """A message that the user sent during a run. It waits until a `Prompt` can take it into the context."""

    content: tuple[Json, ...]
    key: str = ""
    """The same each time that it is sent, so that it is logged once."""


@dataclass(frozen=True, slots=True)
class Resume:
    """The last prompt's run goes on, under these terms."""

    terms: Terms


@dataclass(frozen=True, slots=True)
class Note:
    """Text from the runtime to the model."""

    text: str
    is_imported: bool = False
    """Whether it was a system message in an imported history."""


@dataclass(frozen=True)
class Reply:
    message: Json
    """The API's response, exactly as received."""
    bill: Bill
    unfinished: tuple[int, ...] = ()
    """The indexes of blocks that were cut off, or whose input was not a JSON object."""
    found: tuple[Discovery, ...] = ()
    """What the API's own search loaded."""
    mended: tuple[tuple[int, Json | None], ...] = ()
    """By index, what is acted on and sent back in the place of a block. `None` makes it void."""
    input_errors: tuple[tuple[int, str], ...] = ()
    """By index, what was wrong with the input of each call that was not a JSON object."""
    is_imported: bool = False
    """Whether it came with an imported history, and so from no request of ours."""

    @property
    def stop_reason(self) -> str | None:
        return self.message.get("stop_reason")

    @property
    def content(self) -> list[Json | None]:
        content: list[Json | None] = self.message["content"]
        mended = dict(self.mended)
        return [mended.get(index, block) for index, block in enumerate(content)] if mended else content

    @property
    def explanation(self) -> str:
        """Why the API declined, if it says."""
        match self.message.get("stop_details"):
            case {"explanation": str(explanation)}:
                return explanation
        return ""

    @property
    def container_id(self) -> str | None:
        match self.message.get("container"):
            case {"id": str(container_id)}:
                return container_id
        return None

    @property
    def text(self) -> str:
        """A cited answer comes in many blocks, and the spaces between them count."""
        return "" if self.stop_reason == "refusal" else text_of(self.message["content"], "")

    @cached_property
    def blocks(self) -> list[Json]:
        """The content to replay: all of it, but for what the API would reject."""
        if self.stop_reason == "refusal":
            return []
        content = [block for block in self.content if block]
        answered = {block.get("tool_use_id") for block in content}
        will_resume = self.stop_reason in ("tool_use", "pause_turn")

        def is_replayable(block: Json) -> bool:
            match block["type"]:
                case "server_tool_use" | "mcp_tool_use":
                    return will_resume or block["id"] in answered
                case "thinking":
                    return bool(block.get("signature")) or block is not content[-1]
                case "compaction":
                    return block.get("content") is not None
            return not is_blank(block)

        blocks = list(filter(is_replayable, content))
        if void := before_fallback(blocks):
            # Version 1 of the log kept these, and may have run the calls, so they pass for the last model's.
            unsent = (each for at, each in enumerate(blocks) if not (at in void and each["type"] in THINKING))
            blocks = [each for each in unsent if each["type"] != "fallback"]
        while blocks and blocks[-1]["type"] in THINKING and not will_resume:  # a finished turn can't end in thinking
            blocks.pop()
        return blocks

    @property
    def is_compaction(self) -> bool:
        """Whether the API put a summary in the place of all that came before."""
        return any(block["type"] == "compaction" for block in self.blocks)


@dataclass(frozen=True, slots=True)
class ApprovalRequest:
    call_id: str
    tool: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class Decision:
    """The answer to the latest `ApprovalRequest` for a call."""

    call_id: str
    approved: bool
    reason: str = ""
    result: tuple[Json, ...] | None = None
    """Of a tool that the caller runs."""
    is_error: bool = False
    arguments: Json | None = None
    """What the approver put in the place of those in the request."""
    by: str = ""
    at: float | None = None


@dataclass(frozen=True, slots=True)
class Start:
    """A tool is about to run. Without an `Answer` after this, nobody knows what it did."""

    call_id: str
    tool: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class Answer:
    call_id: str
    content: tuple[Json, ...]
    """The whole result."""
    is_error: bool = False
    shown: tuple[Json, ...] | None = None
    """What the model gets in place of a result that is too long."""
    found: tuple[Discovery, ...] = ()
    """Schemas that come with the result: a search's hits, or the one that a failed call didn't fit."""
    recalled: tuple[str, ...] = ()
    """The ids of a search's hits that were in the context already."""
    missed: tuple[str, ...] = ()
    """The lines of a search's query that matched nothing."""
    remark: str = ""
    """What the runtime or a server has to say beside the result. It travels within it, never as user text."""
    sources: tuple[str, ...] = ()
    """For a page or for excerpts of the history, the ids of what they were taken from."""
    is_kept: bool = False
    """Whether its tool asked that it never be cleared."""


@dataclass(frozen=True, slots=True)
class Preload:
    """A search written by the runtime, which loads tools that the model didn't ask for."""

    call_id: str
    found: tuple[Discovery, ...]
    note: str
    remark: str = ""
    is_predicted: bool = False
    """Whether a profile chose them for the last prompt. They then go before it in the context, with no note."""


@dataclass(frozen=True, slots=True)
class Summary:
    """A rewrite that puts `text` in the place of the older part of the context."""

    text: str
    keep_from: int | None
    """The position in the log of the first entry that is kept word for word."""
    quotes: tuple[str, ...] = ()
    """The texts of some of the user's messages that it replaces, oldest first."""
    note: str = ""
    """What the runtime tells the model after it."""


@dataclass(frozen=True, slots=True)
class Clearing:
    """A rewrite that puts stubs in the place of old results, and takes out schemas that were never used."""

    before: int
    """The position in the log from which nothing changes."""
    results: tuple[str, ...]
    """The ids of their calls."""
    tools: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class StepDown:
    feature: str
    evidence: str


@dataclass(frozen=True, slots=True)
class Repair:
    """A rewrite that takes out what the API rejected: stale thinking always, and perhaps more."""

    evidence: str
    set_aside: tuple[str, ...] = ()
    """The ids of tools."""
    drops_media: bool = False
    """Whether only text is left of the input since the last reply. Only logs of version 1 have this."""
    abandons_turn: bool = False
    """Whether a turn that the API left open is given up, such as a script whose container has expired."""
    drops_extras: bool = False
    """Whether earlier text and calls lose every field that they can do without."""
    fills_thinking: bool = False
    """Whether calls that have no thinking get an empty one from here on, as some other makers' endpoints require."""


class Part(NamedTuple):
    """The smallest thing that can leave the context: see `parts.py`."""

    position: int
    """Of its item."""
    number: int


WithdrawalReason: TypeAlias = Literal["rejected", "over_limit", "declined", "replaced"]


@dataclass(frozen=True, slots=True)
class Withdrawal:
    """A rewrite that puts a note in the place of some parts of the context."""

    reason: WithdrawalReason
    parts: tuple[Part, ...]
    evidence: str = ""


@dataclass(frozen=True, slots=True)
class Interruption:
    """Why a run stopped short, where that decides what the next prompt does with its input."""

    cause: Literal["cancelled", "rejected"]
    evidence: str = ""


@dataclass(frozen=True, slots=True)
class SideRequest:
    """A request that was paid for, but whose reply is no part of the conversation."""

    kind: Literal["probe", "refresh", "summary", "discarded", "nested", "undone"]
    bill: Bill
    text: str = ""
    """What the user had read of a reply that was stopped. It joins the context if they go on to something else."""


@dataclass(frozen=True, slots=True)
class Fork:
    """The entries before this are a copy of another conversation's, which has paid for them."""

    root: str
    """The id of its first ancestor."""
    keeps_steers: bool = True
    """False where it stops before a prompt: a message that is still waiting there is that prompt, or a later one."""
    replaces_parent: bool = False
    """Whether the parent is gone, so that its bills count here."""


@dataclass(frozen=True, slots=True)
class Nested:
    """An entry of the conversation that a sub-agent has for one call. Its bill is logged again, as a side request.

    If the first is a `Fork`, that conversation begins with this one's entries, up to the reply that made the call.
    """

    call_id: str
    entry: "Entry"


Entry: TypeAlias = (
    Prefix
    | Options
    | Prompt
    | Resume
    | Note
    | Reply
    | ApprovalRequest
    | Decision
    | Start
    | Answer
    | Preload
    | Summary
    | Clearing
    | StepDown
    | Repair
    | Withdrawal
    | Interruption
    | SideRequest
    | Fork
    | Steer
    | Nested
)


def innermost(entry: Entry) -> Entry:
    """The entry itself, whichever sub-agent's it is."""
    return innermost(entry.entry) if isinstance(entry, Nested) else entry
