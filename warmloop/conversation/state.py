"""What a log amounts to, kept up one entry at a time. The rules of turn-taking live here and nowhere else.

The log is in the order in which things happened. The *context* is what the model sees, in the order that the
API demands. The two differ in four ways:

- Calls end in any order. Their answers enter the context together, as a `Round`, in the order of the calls.
- While the API awaits something (results, or the rest of its own turn), all other input is held back.
- Tools that are predicted from a prompt are logged after it, but stand before it.
- A `Rewrite` changes what has been sent already. It makes what came before it *stale*.

An entry that can't come next is refused before anything changes: see `_why_illegal`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Literal, NamedTuple, TypeAlias

from warmloop.conversation.archive import Archive
from warmloop.conversation.blocks import before_fallback, is_server_search, text_block
from warmloop.conversation.clearing import cleared
from warmloop.conversation.context import CLOSE_TURN, Item, Round, text_only, without_extras, without_server_calls
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import (
    Answer,
    ApprovalRequest,
    Clearing,
    Decision,
    Entry,
    Fork,
    Interruption,
    Nested,
    Note,
    Options,
    Part,
    Prefix,
    Preload,
    Prompt,
    Repair,
    Reply,
    Resume,
    SideRequest,
    Start,
    Steer,
    StepDown,
    Summary,
    Terms,
    Ttl,
    Withdrawal,
    WithdrawalReason,
)
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.memo import Memoizing
from warmloop.conversation.open_calls import Call, CallEntry
from warmloop.conversation.parts import parts_of, tool_of, without
from warmloop.conversation.shown_tools import ShownTools
from warmloop.conversation.usage import UNKNOWN_USAGE, Total

_NOTES: dict[WithdrawalReason, str | None] = {
    "rejected": "[Left out here: something that the endpoint rejected.]",
    "over_limit": "[Left out here: an older attachment, since a request can hold only so many.]",
    "declined": "[Left out here: something that the API declined.]",
    "replaced": None,
}


Reason: TypeAlias = Literal[
    "prefix",
    "compaction",
    "clearing",
    "withdrawal",
    "tool_rejected",
    "media_rejected",
    "thinking_rejected",
    "turn_abandoned",
]


class Rewrite(NamedTuple):
    """A point after which a request no longer extends the last. All other code takes that fact from here."""

    position: int
    """In the log, of the entry that caused it."""
    reason: Reason
    prefix: Prefix
    """The one in force until then."""
    is_at_tail: bool = False
    """Whether only input that had no answer changed, so that nothing is stale and the cache holds."""


@dataclass
class State(Memoizing):
    total: Total = field(default_factory=Total)
    inherited: int = 0
    """How many entries were imported, or copied from a parent."""
    root: str | None = None
    """The id of a fork's first ancestor, whose cache it shares."""
    prefix: Prefix | None = None
    options: Options | None = None
    lost: dict[str, str] = field(default_factory=dict)
    """The evidence for each feature that was given up."""

    context: list[Item] = field(default_factory=list)
    rewrites: list[Rewrite] = field(default_factory=list)
    stale: int = 0
    """How many items of the context date from before the last rewrite."""
    prompts: list[Item] = field(default_factory=list)
    """The user's current request, and the messages that have steered it. A compaction keeps them all."""
    terms: Terms = field(default_factory=Terms)
    replies: int = 0
    """Since the last prompt."""
    cut_off_calls: int = 0
    """How many of those ran out of tokens within a call."""
    interruption: Interruption | None = None
    steers: list[Steer] = field(default_factory=list)
    """Those that no prompt has taken into the context yet."""
    reply: Reply | None = None
    needs_reply: bool = False
    calls: dict[str, Call] = field(default_factory=dict)
    call_ids: set[str] = field(default_factory=set)
    """Of every call so far."""
    archive: Archive = field(default_factory=Archive)
    is_shortened: bool = False
    """Whether a summary or a clearing has ever taken something out of the context."""
    cleared_before: tuple[int, int] = (0, 0)
    """The positions up to which the last two clearings went, the latest last."""

    tools: ShownTools = field(default_factory=ShownTools)
    fills_thinking: bool = False

    _queued: list[Item] = field(default_factory=list)
    _server_calls: dict[str, Json] = field(default_factory=dict)
    _paused: bool = False
    _stopped: Item | None = None
    _started: set[str] = field(default_factory=set)

    @property
    def ttl(self) -> Ttl | None:
        return self.options.ttl if self.options else None

    @property
    def prompt(self) -> Item | None:
        """The latest of those."""
        return self.prompts[-1] if self.prompts else None

    @property
    def pending(self) -> list[Call]:
        return [call for call in self.calls.values() if call.answer is None]

    @property
    def unanswered(self) -> list[Item]:
        """The end of the context, which no reply has followed and so the API may never have accepted."""
        return list(takewhile(lambda item: not isinstance(item.entry, Reply), reversed(self.context)))[::-1]

    @property
    def unanswered_prompt(self) -> Item | None:
        """The user's current request, if it is in the context and no reply has followed it."""
        return next((item for item in self.unanswered if self.prompt and item.entry is self.prompt.entry), None)

    @property
    def is_steered(self) -> bool:
        """Whether the user has said something during the run that the model has yet to read. No call may start."""
        return bool(self.steers) or any(isinstance(entry, Prompt) and entry.steers for _, entry in self._queued)

    @property
    def mid_turn(self) -> bool:
        """Whether the API awaits something, so that nothing else may be sent."""
        return bool(self.calls) or self.awaits_server

    @property
    def awaits_server(self) -> bool:
        """Whether the API is in the middle of a turn of its own."""
        return bool(self._server_calls or self._paused)

    def has_child(self, call_id: str) -> bool:
        """Whether a call is open, and a sub-agent has begun on it."""
        return call_id in self.calls and bool(self.calls[call_id].nested)

    def rewrites_since(self, position: int) -> list[Rewrite]:
        return list(takewhile(lambda each: each.position >= position, reversed(self.rewrites)))[::-1]

    def _why_illegal(self, entry: object) -> str | None:
        match entry:
            case ApprovalRequest() | Decision() | Start() | Nested() | Answer():
                return self._why_call_cannot_advance(entry)
            case Reply(is_imported=True) if self.prefix:
                return "a history can be imported only at the start"
            case Reply(is_imported=False) | Summary() | Clearing() | Repair() | Preload() if self.prefix is None:
                return f"a {type(entry).__name__.lower()} needs a prefix before it"
            case Preload(is_predicted=True) if not (self.context and isinstance(self.context[-1].entry, Prompt)):
                return "predicted tools need a prompt that has had no reply"
            case Resume() | Interruption() | Steer() if self.prompt is None:
                return "there has been no run"
            case Reply() | Prefix() | Summary() | Clearing() | Repair() | Withdrawal() if self.calls:
                return f"a {type(entry).__name__.lower()} can't come while a call is unanswered"
            case Reply() if not all(map(_is_well_formed, entry.blocks)):
                return "a call lacks its id, its name or its input"
            case Summary(keep_from=int(start)) if all(item.position != start for item in self.context):
                return f"a summary keeps the context from entry {start}, which isn't in it"
            case Withdrawal() if not entry.parts or not parts_of(self.context).keys() >= set(entry.parts):
                return "a withdrawal names a part that isn't in the context"
        return None if isinstance(entry, Entry) else f"a log takes entries, not a {type(entry).__name__}"

    def _why_call_cannot_advance(self, entry: CallEntry) -> str | None:
        if (call := self.calls.get(entry.call_id)) is None:
            # A call from a script has the script's id, a dot and a number.
            is_from_script = entry.call_id.rpartition(".")[0] in self._started
            return None if is_from_script else f"there is no open call with the id {entry.call_id!r}"
        if call.answer:
            return f"the call {call.id!r} has its answer already"
        if isinstance(entry, Decision) and not call.request:
            return f"nobody was asked to approve the call {call.id!r}"
        if isinstance(entry, Start) and call.decision and not call.decision.approved:
            return f"the call {call.id!r} was denied"
        if isinstance(entry, Nested) and not (call.started and isinstance(entry.entry, Entry)):
            return f"the call {call.id!r} hasn't started, or what is nested in it is no entry"
        return None

    def apply(self, position: int, entry: Entry) -> None:
        if why := self._why_illegal(entry):
            raise ConversationError(why)
        self.archive.add(position, entry)
        match entry:
            case Prompt():
                self._take_prompt(position, entry)
            case Note() | Preload():
                self._queue_input(Item(position, entry))
            case Reply():
                self._take_reply(position, entry)
            case ApprovalRequest() | Decision() | Start() | Nested() | Answer():
                self._advance_call(position, entry)
            case Prefix() | Summary() | Clearing() | Repair() | Withdrawal():
                self._rewrite(position, entry)
            case Options():
                self.options = entry
            case Resume():
                self.terms, self.interruption = entry.terms, None
            case Interruption():
                self.interruption = entry
            case Steer():
                self.steers.append(entry)
            case StepDown():
                self.lost[entry.feature] = entry.evidence
        self._account(position, entry)

    def _account(self, position: int, entry: Entry) -> None:
        if isinstance(entry, Reply | SideRequest):
            self.total += entry.bill
        if isinstance(entry, SideRequest) and entry.text:
            message = {"content": [text_block(entry.text)], "stop_reason": "end_turn"}
            self._stopped = Item(position, Reply(message, replace(entry.bill, usage=UNKNOWN_USAGE)))
        elif isinstance(entry, Reply) or (isinstance(entry, Withdrawal) and entry.reason == "replaced"):
            self._stopped = None
        if isinstance(entry, Fork):
            self.root, self.steers = entry.root, self.steers if entry.keeps_steers else []
            if not entry.replaces_parent:
                self.total, self.inherited = Total(), position + 1
        if self.prefix is None and isinstance(entry, Reply | Answer):
            self.inherited = position + 1

    def _take_prompt(self, position: int, prompt: Prompt) -> None:
        if prompt.steers:
            del self.steers[:1]
            if self.interruption and self.interruption.cause == "rejected":
                self.interruption = None  # or this would be taken for the input that was rejected
        else:
            self.terms, self.interruption, self.replies, self.cut_off_calls = prompt.terms, None, 0, 0
        if not (prompt.repeats and self.prompt):
            self.prompts = [*(self.prompts if prompt.steers else ()), Item(position, prompt)]
            if not prompt.is_in_result:
                self._queue_input(self.prompts[-1])

    def _queue_input(self, item: Item) -> None:
        if isinstance(item.entry, Preload):
            self.tools.load(item.entry)
            if item.entry.is_predicted:
                self.stale += self.stale == len(self.context)
                self.context.insert(-1, item)
                return
            self.tools.evicted = []
        elif self._stopped and not self.mid_turn:
            self.context.append(self._stopped)
            self.archive.add(self._stopped.position, *self._stopped.entries)
            self._stopped = None
        self._queued.append(item)
        self.needs_reply = True
        self._release_input()

    def _release_input(self) -> None:
        if self._queued and not self.mid_turn:
            self.context += self._queued
            self._queued = []
            self.needs_reply = True

    def _take_reply(self, position: int, reply: Reply) -> None:
        blocks = reply.blocks
        was_awaited = self.awaits_server
        self._open_calls(reply, blocks)
        # The API rejects a history in which it has ended its turn without finishing one of its own calls.
        is_turn_lost = (was_awaited and not blocks) or (self._server_calls and not (self.calls or self._paused))
        self.reply, self.needs_reply, self.tools.evicted = reply, self._paused, []
        self.replies, self.interruption = self.replies + 1, None
        self.cut_off_calls += reply.stop_reason == "max_tokens" and not all(c.is_whole for c in self.calls.values())
        self.context.append(Item(position, reply))
        self.tools.load(reply)
        if reply.is_compaction:
            # The API ignores all before its block, but the first message still has to be the user's.
            self.context = [*self.prompts[:1], self.context[-1]]
            self.is_shortened = True
            if is_turn_lost:
                self._server_calls.clear()
            self._rewritten(position, "compaction")
        elif is_turn_lost:
            self._abandon_server_calls()
            self._rewritten(position, "turn_abandoned")
        if reply.stop_reason == "compaction":
            self._resume_after_compaction(position)
        self._release_input()

    def _open_calls(self, reply: Reply, blocks: list[Json]) -> None:
        unfinished = [reply.content[index] for index in reply.unfinished]
        content = list(filter(None, reply.content))
        void = [content[index] for index in before_fallback(content)]
        errors = {(reply.content[index] or {}).get("id"): error for index, error in reply.input_errors}
        for block in blocks:
            match block:
                case {"type": "tool_use", "id": call_id}:
                    self.calls[call_id] = Call(block, block not in unfinished, errors.get(call_id), block in void)
                    self.call_ids.add(call_id)
                case {"type": "server_tool_use" | "mcp_tool_use", "id": call_id}:
                    self._server_calls[call_id] = block
                case {"tool_use_id": call_id}:
                    self._server_calls.pop(call_id, None)
        self._paused = reply.stop_reason == "pause_turn"

    def _resume_after_compaction(self, position: int) -> None:
        """The API paused after its summary, so the user's request can follow it word for word."""
        compacted = self.stale == len(self.context)
        self._queued += self.prompts if compacted and self.prompts else [Item(position, CLOSE_TURN)]

    def _advance_call(self, position: int, entry: CallEntry) -> None:
        if isinstance(entry, Start):
            self.tools.last_used[entry.tool] = position
            self._started.add(entry.call_id)
        call = self.calls.get(entry.call_id)
        if call is None:
            return  # calls from `run_code` are logged, but never enter the context
        call.advance(entry)
        if isinstance(entry, Answer):
            self._take_answer(position, entry)

    def _take_answer(self, position: int, answer: Answer) -> None:
        self.tools.load(answer)
        if not self.pending:
            answers = tuple(call.answer for call in self.calls.values() if call.answer)
            self.context.append(Item(position, Round(answers, exclusive=bool(self._server_calls))))
            self.calls, self.needs_reply = {}, True
            self._release_input()

    def _rewrite(self, position: int, entry: Prefix | Summary | Clearing | Repair | Withdrawal) -> None:
        match entry:
            case Prefix():
                self._rewritten(position, "prefix", entry)
            case Summary():
                self.context = [Item(position, entry), *self._kept_from(entry.keep_from)]
                self.is_shortened |= bool(entry.note)  # a log of version 1 goes on with the same bytes
                self._rewritten(position, "compaction")
            case Clearing():
                self.context, self.is_shortened = cleared(self.context, entry), True
                self.cleared_before = self.cleared_before[1], entry.before
                self._rewritten(position, "clearing")
            case Repair():
                self._rewritten(position, self._repair(entry))
            case Withdrawal():
                self._withdraw(position, entry)
        self._release_input()

    def _repair(self, repair: Repair) -> Reason:
        self.tools.set_aside.update(repair.set_aside)
        self.fills_thinking = repair.fills_thinking or (self.fills_thinking and not repair.drops_extras)
        if repair.drops_extras:
            self.context = without_extras(self.context)
        if repair.drops_media:
            self._drop_media()
            return "media_rejected"
        if repair.abandons_turn:
            self._abandon_server_calls()
            return "turn_abandoned"
        return "tool_rejected" if repair.set_aside else "thinking_rejected"

    def _drop_media(self) -> None:
        start, parts = len(self.context) - len(self.unanswered), parts_of(self.unanswered)
        self._forget({part: block for part, block in parts.items() if block["type"] != "text"}, "rejected")
        self._set_context([*self.context[:start], *(Item(at, text_only(entry)) for at, entry in self.unanswered)])

    def _abandon_server_calls(self) -> None:
        self.context, self._server_calls = without_server_calls(self.context, self._server_calls), {}

    def _withdraw(self, position: int, withdrawal: Withdrawal) -> None:
        gone, parts = set(withdrawal.parts), parts_of(self.context)
        positions = {part.position for part in gone}
        first = next(index for index, item in enumerate(self.context) if item.position in positions)
        # Input that no reply has followed was never part of a signature or of a prefix that was read.
        is_at_tail = not any(isinstance(item.entry, Reply) and item.entry.blocks for item in self.context[first:])
        self.tools.set_aside.update(filter(None, (tool_of(parts[part]) for part in gone)))
        self._forget({part: parts[part] for part in gone}, withdrawal.reason)
        self._set_context(without(self.context, gone, _NOTES[withdrawal.reason], self.tools.names(self.prefix)))
        for part in gone:
            self._server_calls.pop(parts[part].get("id", ""), None)
        if is_at_tail and self.prefix:
            self.rewrites.append(Rewrite(position, "withdrawal", self.prefix, is_at_tail=True))
            self.tools.reload((*self.context, *self._queued), self.prefix)
        else:
            self._rewritten(position, "withdrawal")

    def _forget(self, parts: dict[Part, Json], reason: WithdrawalReason) -> None:
        items = {item.position: item for item in reversed(self.context)}
        self.archive.withdraw([(items[part.position], block) for part, block in parts.items()], reason)

    def _set_context(self, edited: list[Item]) -> None:
        self.context = edited
        if last := self.prompt:
            left = {item.position: item for item in (*edited, *self._queued) if isinstance(item.entry, Prompt)}
            earlier = (left[item.position] for item in self.prompts[:-1] if item.position in left)
            self.prompts = [*earlier, left.get(last.position, last)]

    def reduced_to(self, parts: Iterable[Part]) -> "State":
        """A state to render and throw away, whose context has only these parts, in their plainest form."""
        gone = parts_of(self.context).keys() - set(parts)
        context = without_server_calls(
            without(self.context, gone, None, self.tools.names(self.prefix)), self._server_calls
        )
        items = [item for item in without_extras(context) if isinstance(item.entry, Reply | Round) or parts_of([item])]
        items = [Item(-1, Note("Hello.")), *items, Item(-1, CLOSE_TURN)]
        return replace(self, context=items, stale=len(items))

    def _kept_from(self, position: int | None) -> list[Item]:
        positions = [item.position for item in self.context]
        kept = [] if position is None else self.context[positions.index(position) :]
        staying = {item.position for item in kept}
        return [*(item for item in self.prompts if item.position not in staying), *kept]

    def _rewritten(self, position: int, reason: Reason, prefix: Prefix | None = None) -> None:
        if self.prefix:  # the first prefix rewrites nothing
            self.rewrites.append(Rewrite(position, reason, self.prefix))
            self.fills_thinking &= prefix is None or prefix.model == self.prefix.model
        self.prefix = prefix or self.prefix
        # Stale searches are rendered as the runtime's own, so one that is still open is simply left out.
        self._server_calls = {key: call for key, call in self._server_calls.items() if not is_server_search(call)}
        was_paused, self._paused = self._paused, self._paused and bool(self._server_calls)
        in_open_turn = was_paused or (self.context and isinstance(self.context[-1].entry, Round))
        if in_open_turn and not self.mid_turn:
            self.context.append(Item(position, CLOSE_TURN))
        self.stale = len(self.context)
        self.tools.reload((*self.context, *self._queued), self.prefix)


def _is_well_formed(block: Json) -> bool:
    match block:
        case {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
            return True
    return bool(block["type"] != "tool_use")
