"""Calls as the application knows them: under a tool's real name, whatever the model wrote to make them."""

from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from warmloop.conversation.blocks import (
    CALL_TOOL_NAME,
    HISTORY_TOOL_NAME,
    READ_TOOL_NAME,
    SEARCH_TOOL_NAME,
    SERVER_SEARCH,
)
from warmloop.conversation.encoding import Json, from_model
from warmloop.conversation.typecheck import check_fields

UNKNOWN_OUTCOME = "This call was interrupted, and its outcome is unknown. Check before you repeat it."


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call under the tool's real name, however the model made it."""

    id: str
    tool: str
    arguments: Json


@dataclass(frozen=True, slots=True)
class Approval:
    """A decision on a call, where `True`, `False` or a reason would not say enough."""

    PAUSE: ClassVar["Approval"]
    """No decision yet: the call waits, and the run ends as `approval_required`."""

    approved: bool | None
    _: KW_ONLY
    reason: str = ""
    """The log keeps it, and the model is told that of a refusal."""
    arguments: Json | None = None
    """To run the call with, in the place of all of its own. They are checked again, and the model is told."""
    by: str = ""
    """Who decided. The log keeps this, and the model never sees it."""
    at: float | None = None
    """When, in seconds since the epoch. By default, when it is logged."""

    def __post_init__(self) -> None:
        check_fields(self, Approval)


Approval.PAUSE = Approval(None)


def is_internal(name: str) -> bool:
    """Whether a tool only serves the runtime's way of showing schemas and results, and so means nothing to users."""
    own = (SEARCH_TOOL_NAME, CALL_TOOL_NAME, READ_TOOL_NAME, HISTORY_TOOL_NAME)
    return name in own or name.startswith(SERVER_SEARCH)


def as_meant(call: Json) -> tuple[str, Json]:
    """The name and arguments of a `tool_use` block, or those within it if it is a `call_tool`."""
    wrapped = unwrap(call["input"]) if call["name"] == CALL_TOOL_NAME else None
    return wrapped or (call["name"], call["input"])


def unwrap(given: Json) -> tuple[str, Json] | None:
    """The name and arguments inside a `call_tool`, with the unambiguous slips put right."""
    arguments: Any = given.get("arguments", {key: value for key, value in given.items() if key != "name"})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = from_model(arguments or "{}")
    if "name" not in given and isinstance(arguments, dict) and arguments.keys() == {"name", "arguments"}:
        given, arguments = arguments, arguments["arguments"]
    if isinstance(given.get("name"), str) and isinstance(arguments, dict | None):
        return given["name"], arguments or {}
    return None
