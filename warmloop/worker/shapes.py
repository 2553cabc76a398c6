"""What clients send and get. The OpenAPI description is made from these."""

import math
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictInt,
    Tag,
    model_validator,
)
from pydantic.alias_generators import to_snake

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.events import CallFinished, ChildEvent, Event
from warmloop.conversation.result import Status, ToolCall
from warmloop.conversation.usage import Usage

RunStatus: TypeAlias = Literal["queued", "running", "failed", "cancelled", Status]
UNFINISHED = ("queued", "running", "approval_required")

NAME = r"[A-Za-z0-9][A-Za-z0-9._:@+=-]{0,127}"
MAX_RESULT_BYTES = 128 * 1024
"""Of a tool's result in an event. The log has all of it."""
_MAX_ARGUMENT_DEPTH = 64
_event_name = cache(to_snake)
_TEXT_BLOCK_BYTES = len('{"type":"text","text":""},')


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("the text is blank")
    return text


Text: TypeAlias = Annotated[str, Field(min_length=1), AfterValidator(_not_blank)]


class _Input(BaseModel):
    model_config = ConfigDict(extra="forbid")


class TextBlock(_Input):
    type: Literal["text"]
    text: Text


class _Base64(_Input):
    type: Literal["base64"]
    data: Annotated[str, Field(pattern=r"^(?:[A-Za-z0-9+/]{4})*[A-Za-z0-9+/]{2}(?:==|[A-Za-z0-9+/][A-Za-z0-9+/=])$")]


class ImageSource(_Base64):
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]


class PdfSource(_Base64):
    media_type: Literal["application/pdf"]


class TextSource(_Input):
    type: Literal["text"]
    media_type: Literal["text/plain"]
    data: Text


class ImageBlock(_Input):
    type: Literal["image"]
    source: ImageSource


class DocumentBlock(_Input):
    type: Literal["document"]
    source: Annotated[PdfSource | TextSource, Field(discriminator="type")]
    title: Text | None = None


# A client can't write tool results, or name files that belong to the worker's API key.
Block: TypeAlias = Annotated[TextBlock | ImageBlock | DocumentBlock, Field(discriminator="type")]


class Steering(_Input):
    content: Text | Annotated[list[Block], Field(min_length=1, fail_fast=True)]


class NewMessage(Steering):
    background: str | None = None
    output_schema: Json | None = None


def _names_no_file(value: Any) -> Any:
    """Files belong to the worker's API key, and so are not a client's to name."""
    if isinstance(value, dict) and "file_id" in value:
        raise ValueError("a history can't name a file by its id")
    inner = [value.get("content"), value.get("source")] if isinstance(value, dict) else value
    for each in inner if isinstance(inner, list) else ():
        _names_no_file(each)
    return value


class NewHistory(_Input):
    messages: Annotated[list[Json], Field(fail_fast=True), AfterValidator(_names_no_file)]


class NewFork(_Input):
    id: Annotated[str, Field(pattern=f"^{NAME}$")]
    before: StrictInt | None = None


def _is_json(value: Json) -> Json:
    """Python's parser takes NaN, and nesting of a depth that the log's would not."""
    _check_value(value, _MAX_ARGUMENT_DEPTH)
    return value


def _check_value(value: object, depth: int) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError("JSON has no such number")
    if isinstance(value, dict | list):
        if not depth:
            raise ValueError(f"the arguments are nested more than {_MAX_ARGUMENT_DEPTH} deep")
        for each in value.values() if isinstance(value, dict) else value:
            _check_value(each, depth - 1)


class Verdict(_Input):
    approved: StrictBool
    reason: str = ""
    arguments: Annotated[Json, AfterValidator(_is_json)] | None = None

    @model_validator(mode="after")
    def _refusal_changes_nothing(self) -> Self:
        if self.arguments is not None and not self.approved:
            raise ValueError("a call that is refused takes no arguments")
        return self


def _verdict_kind(given: object) -> str:
    return "[object]" if isinstance(given, dict | Verdict) else "[plain]"


# Tagged, so that an error is that of the form which was sent.
_AnyVerdict: TypeAlias = Annotated[
    Annotated[StrictBool | str, Tag("[plain]")] | Annotated[Verdict, Tag("[object]")], Discriminator(_verdict_kind)
]


class Approvals(_Input):
    approvals: Annotated[dict[str, _AnyVerdict], Field(min_length=1, fail_fast=True)]


class Accepted(BaseModel):
    run_id: str


class Problem(BaseModel):
    detail: str


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Run(BaseModel):
    id: str
    conversation_id: str
    status: RunStatus
    text: str = ""
    output: Json | None = None
    usage: Usage
    cost: float | None
    pending: list[ToolCall] = []
    error: str | None = None
    attempts: int
    created_at: datetime


class PausedRun(BaseModel):
    """What an approver sees of a run: whose it is, and the calls that they may decide."""

    id: str
    conversation_id: str
    owner: Any
    pending: list[ToolCall]
    created_at: datetime


class ApprovalPage(BaseModel):
    runs: list[PausedRun]
    next: str | None


class Spending(BaseModel):
    """What a principal's requests have used, and their cost in US dollars.

    `cost` leaves out the `unpriced_requests`, whose usage or prices are unknown.
    """

    usage: Usage
    cost: float
    unpriced_requests: int


class ConversationSummary(BaseModel):
    id: str
    created_at: datetime


class ConversationPage(BaseModel):
    conversations: list[ConversationSummary]
    next: str | None


class Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: list[Json]


class ConversationDetail(ConversationSummary):
    log_id: str
    usage: Usage
    cost: float | None
    runs: list[Run]
    messages: list[Message]


class StoredEvent(NamedTuple):
    name: str
    data: str


class NumberedEvent(NamedTuple):
    number: int
    name: str
    data: str


def stored_event(event: Event) -> StoredEvent:
    name, data = _named(event)
    return StoredEvent(name, as_json(data))


def _named(event: Event) -> tuple[str, object]:
    data: object = event
    if isinstance(event, CallFinished):
        content, is_truncated = _within_limit(event.content)
        data = _plain(replace(event, content=content)) | {"truncated": is_truncated}
    elif isinstance(event, ChildEvent):
        name, inner = _named(event.event)
        data = {"call_id": event.call_id, "tool": event.tool, "event": name, "data": _plain(inner)}
    return _event_name(type(event).__name__), data


def _within_limit(blocks: Sequence[Json]) -> tuple[tuple[Json, ...], bool]:
    """The blocks that fit in an event, and whether any was cut. Text can be cut, but half an image is of no use."""
    kept, room, is_truncated = list[Json](), MAX_RESULT_BYTES, False
    for block in blocks:
        if block["type"] == "text" and (text := _start(block["text"], room - _TEXT_BLOCK_BYTES)) != block["text"]:
            return (*kept, text_block(text)) if text else tuple(kept), True
        if (size := len(to_bytes(block)) + 1) <= room:
            kept.append(block)
            room -= size
        else:
            is_truncated = True
    return tuple(kept), is_truncated


def _start(text: str, room: int) -> str:
    """A start of the text that takes at most this many bytes within a JSON string."""
    text = text[: max(room, 0)]
    while text and (size := len(to_bytes(text)) - 2) > room:
        text = text[: len(text) * room // size]
    return text


def as_json(value: object) -> str:
    return to_bytes(_plain(value)).decode()


def _plain(value: Any) -> Any:
    """An exception's text may hold secrets, so only its type is given."""
    if value is None or isinstance(value, str | int | float | dict):
        return value
    if isinstance(value, BaseException):
        return type(value).__name__
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value
