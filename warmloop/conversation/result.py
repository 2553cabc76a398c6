"""How a run ended. Stopping early is an ordinary result, and its conversation can go on."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from warmloop.conversation.calls import ToolCall as ToolCall
from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import CacheDiagnosis, Usage

OutputT = TypeVar("OutputT", covariant=True, default=None)

Status: TypeAlias = Literal[
    "completed",
    "approval_required",
    "max_turns",
    "max_cost",
    "max_seconds",
    "max_tokens",
    "context_window_exceeded",
    "server_timeout",
    "refusal",
    "invalid_output",
    "no_progress",
    "incomplete",
]


@dataclass(frozen=True, slots=True)
class Result(Generic[OutputT]):
    status: Status
    text: str
    """The model's last words in this run."""
    usage: Usage
    """Of this run, side requests included."""
    cost: float | None
    """Of this run, in US dollars; `None` where the usage or the model's prices are unknown."""
    conversation: Conversation
    pending: tuple[ToolCall, ...] = ()
    """The calls that await approval."""
    output: OutputT | None = None
    """An instance of the run's `output` type, when the status is `completed`."""
    cache: tuple[CacheDiagnosis, ...] = ()
    """One for each request of this run that was paid for, in order, side requests included."""
    calls: tuple[ToolCall, ...] = ()
    """Those that this run made, in the order in which they started. One that was denied isn't among them."""
