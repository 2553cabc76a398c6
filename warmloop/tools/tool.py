"""A tool is its definition as the author gave it, and a handler. Only `Tool.wire` knows the API's rules."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeAlias

from typing_extensions import TypeVar

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.typecheck import ArgumentTypeError, check_fields
from warmloop.tools.schema.wire import UnusableToolError, WireTool, wire_name

ContextT = TypeVar("ContextT", covariant=True, default=Any)
NeedsApproval: TypeAlias = bool | Callable[[Json], bool] | Callable[[Json, Any], bool]


class ToolError(Exception):
    """A failure whose message is meant for the model. Of any other exception it sees only the type."""


@dataclass(frozen=True)
class Content:
    """A result given as Messages API content blocks, for images and documents."""

    blocks: Sequence[Json]
    is_error: bool = False


@dataclass(frozen=True)
class CallContext(Generic[ContextT]):
    """What a running tool knows beyond its arguments. The model sees none of it."""

    context: ContextT
    """The value given to the run as `context`."""
    call_id: str
    """The same each time this call is tried, so it can serve as an idempotency key."""
    conversation_id: str
    on_progress: Callable[[str, float | None, float | None], None] | None = field(
        default=None, repr=False, compare=False
    )
    """Set by the run, if anyone listens to it."""

    def progress(self, message: str = "", *, done: float | None = None, total: float | None = None) -> None:
        """Tell the run's listeners how far the call is. Any thread may call this."""
        if self.on_progress:
            self.on_progress(str(message), _finite(done), _finite(total))


def _finite(number: float | None) -> float | None:
    return float(number) if number is not None and math.isfinite(number) else None


class ToolServer:
    """A source of tools that arrive later, through `Catalog.replace`."""

    name: str
    description: str | None


running_call: ContextVar[CallContext] = ContextVar("running_call")


@dataclass(slots=True)
class SendState:
    """Lets a server's tool say that its call is still waiting to be sent, so that a timeout can tell the truth."""

    is_unsent: bool = False


send_state: ContextVar[SendState] = ContextVar("send_state")


@dataclass(frozen=True, eq=False)
class Tool:
    """Something the model can call. `handler`, sync or async, takes the arguments as one dict."""

    name: str
    description: str | None
    input_schema: Json = field(repr=False)
    handler: Callable[[Json], Any] = field(repr=False)
    _: KW_ONLY
    server: str | None = None
    """The group that the tool belongs to, in the directory and in permission rules."""
    pinned: bool = False
    """Keep the schema in the prefix, so that it needs no search."""
    read_only: bool = False
    """It changes nothing, so it may run beside other read-only calls."""
    idempotent: bool = False
    """It may run again when the outcome of a call is unknown."""
    keep_results: bool = False
    """Its results are never cleared, and the latest come back after a summary."""
    timeout: float | None = None
    """Seconds, in place of the agent's `tool_timeout`."""
    needs_approval: NeedsApproval = False
    """Ask before each call, or before those that a function accepts, given the arguments and perhaps the context."""
    strict: bool = False
    """Have the API constrain the arguments to the schema, while the tool is in the prefix."""
    input_examples: Sequence[Json] = field(default=(), repr=False)
    allowed_callers: Sequence[str] = ()
    """For the API's programmatic tool calling, such as `["direct", "code_execution_20260120"]`."""
    third_party: bool = False
    """It came from an MCP server, not from the application, and so needs an allow rule."""
    id: str = field(init=False, repr=False)
    """The real name, which permission rules, hooks, events and traces use."""
    wire_name: str = field(init=False, repr=False)
    """The id, or a stable alias where the API would refuse it."""
    server_description: ClassVar[str | None] = None
    """What the directory says of the group, for a kind of tool that has its own."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.strip():
            raise ConfigError(f"A tool's name must be a string that is not blank, not {self.name!r}")
        try:
            check_fields(self, Tool, but="input_schema")  # which is mended, whatever it is
        except ArgumentTypeError as error:
            raise ArgumentTypeError(f"Tool {self.name!r}: {error}") from None
        # Every tool needs these two, and a `cached_property` would give each a dict of nearly a kilobyte.
        object.__setattr__(self, "id", f"mcp__{self.server}__{self.name}" if self.server else self.name)
        object.__setattr__(self, "wire_name", wire_name(self.id))
        if mistake := self._mistake():
            raise ConfigError(f"Tool {self.name!r}: {mistake}")

    def _mistake(self) -> str | None:
        if self.timeout is not None and not self.timeout > 0:
            return f"its timeout must be a positive number of seconds, not {self.timeout!r}"
        if inspect.iscoroutinefunction(self.needs_approval):
            return "needs_approval must be a bool or a plain function, not an async one"
        # Without examples the schema is read on first use, so that a large catalog costs little to define.
        return self.flaw if self.input_examples else None

    def keeps_result(self, arguments: Json) -> bool:
        """Whether `keep_results` applies to this call."""
        return self.keep_results

    @cached_property
    def wire(self) -> WireTool:
        """The tool as the API will take it. Raises `UnusableToolError` if it can't be mended."""
        wire = WireTool(self.wire_name, self.description, self.input_schema, self.input_examples)
        if self.allowed_callers:
            wire.definition["allowed_callers"] = list(self.allowed_callers)
        return wire

    @cached_property
    def flaw(self) -> str | None:
        """Why the tool can't be mended, if it can't."""
        try:
            _ = self.wire
        except UnusableToolError as error:
            return str(error)
        return None
