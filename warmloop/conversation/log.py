"""A conversation is an append-only log of plain data, and the only state of a run."""

import json
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, NamedTuple, Self, get_args

from pydantic import TypeAdapter, ValidationError
from pydantic.alias_generators import to_snake

from warmloop.conversation.calls import ToolCall
from warmloop.conversation.children import child_entries
from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import ApprovalRequest, Entry, Fork, Nested
from warmloop.conversation.errors import ConversationError, WarmloopError
from warmloop.conversation.forks import closing_answers, shared_length
from warmloop.conversation.history import messages_in
from warmloop.conversation.importing import entries_of
from warmloop.conversation.state import State
from warmloop.conversation.transcript import transcript
from warmloop.conversation.typecheck import check_types
from warmloop.conversation.usage import Usage

FORMAT = "warmloop.conversation"
VERSION = 2
"""Version 2 adds kinds of entry, and fields with defaults, so it reads every entry of version 1 as it is."""

_TYPE_NAMES = {kind: to_snake(kind.__name__) for kind in get_args(Entry)}
_TYPES = {name: kind for kind, name in _TYPE_NAMES.items()}


class Conversation:
    """Everything said and done so far. Runs append to it in place."""

    def __init__(self, id: str | None = None) -> None:  # noqa: A002
        check_types(Conversation.__init__, id=id)
        self.id = id or uuid.uuid4().hex
        self.state = State()
        self._entries: list[Entry] = []
        self._claims: dict[str, object] = {}

    def __repr__(self) -> str:
        return f"<Conversation {self.id}, {len(self._entries)} entries>"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the log alone, without a running run's claim or anything derived."""
        return self.from_json, (self.to_json(),)

    @property
    def usage(self) -> Usage:
        return self.state.total.usage

    @property
    def cost(self) -> float | None:
        """Of all its runs, in US dollars; `None` if any request's is unknown."""
        return self.state.total.cost

    @property
    def entries(self) -> Sequence[Entry]:
        return self._entries

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that await approval. The id of a sub-agent's is the path to it, as in `toolu_1/toolu_2`."""
        return tuple(each.call for each in self.waiting())

    def waiting(self) -> Iterator["WaitingCall"]:
        """Those calls, each with the conversation that it is in."""
        for call in self.state.pending:
            if call.nested:
                yield from (each._replace(path=(call.id, *each.path)) for each in self.child(call.id).waiting())
            elif call.request and not (call.decision or call.started):
                yield WaitingCall((), call.request, self)

    def child(self, call_id: str) -> Self:
        """A copy of the conversation that a sub-agent had for one of this one's calls."""
        check_types(Conversation.child, call_id=call_id)
        if not (entries := child_entries(self._entries, call_id)):
            raise ConversationError(f"no sub-agent has worked on a call with the id {call_id!r}")
        return self.of_entries(entries, f"{self.id}/{call_id}")

    @classmethod
    def of_entries(cls, entries: Iterable[Entry], id: str | None = None) -> Self:  # noqa: A002
        conversation = cls(id)
        for entry in entries:
            conversation.append(entry)
        return conversation

    def append(self, entry: Entry) -> None:
        """Add an entry, or raise `ConversationError` and change nothing if it can't come next."""
        self.state.apply(len(self._entries), entry)
        self._entries.append(entry)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other runs off the conversation, and attach it to any fault of this one."""
        token = object()
        if self._claims.setdefault("run", token) is not token:  # atomic, from any thread
            raise ConversationError("another run of this conversation is under way")
        try:
            yield
        except WarmloopError as error:
            error.conversation = self
            raise
        finally:
            self._claims.clear()

    def copy(self) -> Self:
        """A conversation with the same id and past, and a future of its own."""
        return self.of_entries(self._entries, self.id)

    def fork(self, *, before: int | None = None) -> Self:
        """A new conversation with this one's past: all of it, or up to the prompt with this index, such as -1."""
        check_types(Conversation.fork, before=before)
        entries = self._entries.copy()  # a run may be under way
        length = shared_length(entries, before)
        other = self.of_entries(entries[:length])
        for answer in closing_answers(other.state.pending, entries[length:]):
            other.append(answer)
        other.append(Fork(self.state.root or self.id, keeps_steers=before is None))
        return other

    def messages(self) -> list[Json]:
        """The whole history in the Messages API's form, with real tool names, and without searches or thinking."""
        return deepcopy([message.plain() for message in messages_in(self._entries)])

    @classmethod
    def from_messages(cls, messages: Iterable[object], id: str | None = None) -> Self:  # noqa: A002
        """Begin with a Messages API history, of dicts or the SDK's objects."""
        return cls.of_entries(entries_of(messages), id)

    def transcript(self) -> str:
        """The whole conversation as text for people, parts that were compacted away included."""
        return transcript(self._entries)

    def to_json(self) -> str:
        entries = list(map(_entry_to_plain, self._entries))
        return to_bytes({"format": FORMAT, "version": VERSION, "id": self.id, "entries": entries}).decode()

    def entries_to_json(self, start: int) -> list[str]:
        """One line for each entry from `start` on, for stores that append."""
        return list(map(entry_to_json, self._entries[start:]))

    @classmethod
    def from_json(cls, text: str | bytes, later_entries: Iterable[str | bytes] = ()) -> Self:
        """Read what `to_json` wrote, and then any lines from `entries_to_json`."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ConversationError(f"the conversation is not valid JSON: {error}") from error
        match document:
            case {"format": kind, "version": 1 | 2, "id": str(name), "entries": list(entries)} if kind == FORMAT:
                conversation = cls(name)
            case {"format": kind, "version": int(version)} if kind == FORMAT and version > VERSION:
                raise ConversationError(
                    f"the conversation has format version {version}, and this warmloop reads up to {VERSION}"
                )
            case _:
                raise ConversationError("this is JSON, but not a warmloop conversation")
        try:
            for entry in entries:
                conversation.append(_entry_from_plain(entry))
            for line in later_entries:
                conversation.append(entry_from_json(line))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            position = len(conversation.entries)
            raise ConversationError(f"entry {position} of the conversation is damaged: {_why(error)}") from error
        return conversation


class WaitingCall(NamedTuple):
    path: tuple[str, ...]
    """The ids of the calls to sub-agents that lead to it."""
    request: ApprovalRequest
    conversation: Conversation

    @property
    def is_clients(self) -> bool:
        """Whether it waits for a result from the caller, and not for a decision."""
        return self.conversation.state.terms.is_clients(self.request.tool)

    @property
    def call(self) -> ToolCall:
        request = self.request
        return ToolCall("/".join([*self.path, request.call_id]), request.tool, deepcopy(request.arguments))

    def nest(self, entry: Entry) -> Entry:
        """An entry about this call, as the top conversation logs it."""
        for call_id in reversed(self.path):
            entry = Nested(call_id, entry)
        return entry


def entry_to_json(entry: Entry) -> str:
    return to_bytes(_entry_to_plain(entry)).decode()


def entry_from_json(line: str | bytes) -> Entry:
    """Read one line of `Conversation.entries_to_json`."""
    return _entry_from_plain(json.loads(line))


def _entry_to_plain(entry: Entry) -> Json:
    if isinstance(entry, Nested):
        return {"type": "nested", "call_id": entry.call_id, "entry": _entry_to_plain(entry.entry)}
    return {"type": _TYPE_NAMES[type(entry)], **_to_plain(entry)}


def _to_plain(value: Any) -> Any:
    """Like `dataclasses.asdict`, without its deep copy of every block."""
    if isinstance(value, tuple):
        return list(map(_to_plain, value))
    if is_dataclass(value):
        return {field.name: _to_plain(getattr(value, field.name)) for field in fields(value)}
    return value


def _entry_from_plain(plain: Json) -> Entry:
    if plain["type"] == "nested":
        return Nested(plain["call_id"], _entry_from_plain(plain["entry"]))
    return _reader(plain["type"]).validate_python(plain)


@cache
def _reader(type_name: str) -> TypeAdapter[Entry]:
    if type_name not in _TYPES:
        raise ValueError(f"unknown type {type_name!r}")
    return TypeAdapter(_TYPES[type_name])


def _why(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
