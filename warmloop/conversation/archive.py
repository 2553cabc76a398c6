"""All that the model may look up again, by id. What a withdrawal takes out of the context goes from here for good."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from warmloop.conversation.blocks import (
    HISTORY_TOOL_NAME,
    READ_TOOL_NAME,
    THINKING,
    is_from_container,
    is_server_search,
    text_block,
    unique,
)
from warmloop.conversation.calls import as_meant
from warmloop.conversation.context import Item, Round
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import (
    Answer,
    Entry,
    Interruption,
    Preload,
    Prompt,
    Reply,
    Resume,
    Summary,
    WithdrawalReason,
)


@dataclass(frozen=True, slots=True)
class Record:
    """A prompt, the application's text before one, a reply with its calls, or a whole result."""

    position: int
    kind: Literal["prompt", "background", "reply", "result"]
    blocks: Sequence[Json]
    shown: Sequence[Json] = ()
    """What the context has in the place of a result that is too long."""
    tool: str = ""
    is_cancelled: bool = False


@dataclass
class Archive:
    records: dict[str, Record] = field(default_factory=dict)
    """Oldest first. A result has the id of its call."""
    kept: dict[str, Json] = field(default_factory=dict)
    """By id, the arguments of each call that succeeded and whose result is to be kept."""
    version: int = 0
    """Goes up when a record loses something or gets another id, but not when one is added."""
    _prompts: list[str] = field(default_factory=list)
    """The ids of the latest run's prompt, and of the messages that steered it."""
    _calls: dict[str, tuple[str, Json]] = field(default_factory=dict)
    """The tool and the arguments of each call in the latest reply whose result the model will see."""
    _is_cancelled: bool = False
    """Whether the latest run is. A message that it left unread becomes a prompt only afterwards."""
    _last_reply: int = -1
    """The position of the latest reply that said something."""
    _withdrawn_remarks: set[str] = field(default_factory=set)

    def add(self, position: int, entry: Entry) -> None:
        match entry:
            case Prompt(repeats=True) | Resume() if self._prompts:
                self._mark_run(is_cancelled=False)
            case Interruption():
                self._mark_run(is_cancelled=entry.cause == "cancelled")
            case Prompt():
                if entry.background.strip():
                    self._put(f"background_{position}", Record(position, "background", [text_block(entry.background)]))
                self._prompts = [*(self._prompts if entry.steers else ()), f"prompt_{position}"]
                self._is_cancelled &= entry.steers
                self._put(self._prompts[-1], Record(position, "prompt", entry.content, is_cancelled=self._is_cancelled))
            case Reply():
                if blocks := entry.blocks:
                    self._last_reply = position
                calls = (each for each in blocks if each["type"] == "tool_use" and not is_from_container(each))
                self._calls = {each["id"]: as_meant(each) for each in calls}
                self._put(f"reply_{position}", Record(position, "reply", list(filter(_is_worth_finding, blocks))))
            case Answer() if entry.call_id in self._calls:
                tool, arguments = self._calls[entry.call_id]
                blocks = [] if entry.sources else list(entry.content)  # a copy would outlive a withdrawal
                self._put(entry.call_id, Record(position, "result", blocks, entry.shown or (), tool))
                if entry.is_kept and not entry.is_error:
                    self.kept[entry.call_id] = arguments

    def _mark_run(self, *, is_cancelled: bool) -> None:
        self._is_cancelled = is_cancelled
        self.records |= {key: replace(self.records[key], is_cancelled=is_cancelled) for key in self._prompts}

    def _put(self, key: str, record: Record) -> None:
        if key in self.records:  # logs of version 1 may use a call's id again
            other = unique(key, self.records.__contains__)
            self.records = {other if name == key else name: each for name, each in self.records.items()}
            self.version += 1
        self.records[key] = record

    def has_result(self, item: Item, answer: Answer) -> bool:
        """Whether its call's id leads to this answer of a round."""
        record = self.records.get(answer.call_id)
        return record is not None and record.position <= item.position

    def was_withdrawn(self, remark: str) -> bool:
        """Whether these words have been withdrawn as a remark, or as a part of one."""
        return any(remark in each for each in self._withdrawn_remarks)

    def withdraw(self, gone: Sequence[tuple[Item, Json]], reason: WithdrawalReason) -> None:
        """Forget these blocks of the context, and the whole of any record that one was cut from.

        Only a block that was rejected by itself takes its copies with it. A prompt with no answer goes as a whole, and
        a refusal doesn't say what it is about, so neither speaks against the same words in an answered message.
        """
        for item, block in gone:
            is_unanswered_prompt = isinstance(item.entry, Prompt) and item.position > self._last_reply
            is_to_blame = reason == "rejected" and not is_unanswered_prompt
            for key in self._sources(item, block, is_to_blame=is_to_blame):
                source = self.records[key]
                lost = [block] if block in source.blocks else source.blocks
                self._forget(lost, self._holding(lost) if is_to_blame else [key])
            if is_to_blame or isinstance(item.entry, Summary):  # a quote stands for its message
                self._forget([block], self.records)
                self.records |= {key: replace(self.records[key], blocks=()) for key in self._with_first_page(block)}
            elif not isinstance(item.entry, Round):
                self._forget([block], [key for key, each in self.records.items() if each.position == item.position])
            remarks = (each.remark for each in item.entries if isinstance(each, Answer | Preload))
            self._withdrawn_remarks.update(each for each in remarks if each == block.get("text"))
        self.version += 1

    def _sources(self, item: Item, block: Json, *, is_to_blame: bool) -> Iterator[str]:
        """The ids of the records that fall with a block of a round. Each excerpt of a search quotes its own."""
        for answer in item.entry.answers if isinstance(item.entry, Round) else ():
            if block in (answer.content if answer.shown is None else answer.shown):
                keys = self.records.keys() & (answer.sources or [answer.call_id])
                if len(keys) > 1:
                    yield from (key for key in keys if is_to_blame and f'"{key}"' in block.get("text", ""))
                else:  # what the model has had whole before is no likely cause of a refusal
                    yield from (key for key in keys if is_to_blame or not answer.sources or self.records[key].shown)

    def _holding(self, blocks: Sequence[Json]) -> list[str]:
        return [key for key, record in self.records.items() if all(each in record.blocks for each in blocks)]

    def _with_first_page(self, block: Json) -> list[str]:
        """The ids of the long results that begin with this page, however they go on."""
        page = _without_last_line(block)
        return [key for key, each in self.records.items() if page and page in map(_without_last_line, each.shown[:1])]

    def _forget(self, blocks: Sequence[Json], keys: Iterable[str]) -> None:
        texts, calls = ({block[key] for block in blocks if key in block} for key in ("text", "id"))

        def stays(block: Json) -> bool:
            is_of_call = block.get("id", block.get("tool_use_id")) in calls
            return not (is_of_call or block.get("text") in texts or block in blocks)

        for key in keys:
            record = self.records[key]
            if len(kept := list(filter(stays, record.blocks))) < len(record.blocks):
                self.records[key] = replace(record, blocks=kept)


def _without_last_line(page: Json) -> str:
    """The last line of a page names its call, so it differs between copies."""
    return str(page.get("text", "")).rpartition("\n[")[0]


def _is_worth_finding(block: Json) -> bool:
    """Every search would find its own query first."""
    if block["type"] == "tool_use":
        return as_meant(block)[0] not in (HISTORY_TOOL_NAME, READ_TOOL_NAME)
    return not (block["type"] in (*THINKING, "compaction") or is_server_search(block))
