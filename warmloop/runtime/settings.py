"""Everything that an application can choose about an agent. It is checked once, and never changes."""

import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, Self, TypeAlias, TypeVar, get_args

from warmloop.conversation.calls import Approval
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Delivery, Ttl
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.memo import Memoizing
from warmloop.conversation.result import ToolCall
from warmloop.conversation.typecheck import check_fields
from warmloop.policies.compaction import Compaction
from warmloop.policies.limits import Limits
from warmloop.policies.models import Prices, model_named
from warmloop.policies.permissions import Permissions, read_rules
from warmloop.runtime.api.endpoint import Client
from warmloop.runtime.sub_agent import SubAgent
from warmloop.tools import lookup
from warmloop.tools.builtin import RESERVED_NAMES
from warmloop.tools.catalog import Catalog
from warmloop.tools.connector import Connector
from warmloop.tools.mcp.question import Question
from warmloop.tools.profile import Profile
from warmloop.tools.sandbox import CodeLimits
from warmloop.tools.sdk import ApiTool, SdkTool
from warmloop.tools.search import Embedder
from warmloop.tools.tool import Content, ContextT, Tool, ToolServer

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]

_FIELDS_OF_THE_LOG = ("model", "system", "tools", "messages", "stream", "cache_control", "thread")
_TOOLSETS_RUN_HERE = ("computer_toolset_", "browser_toolset_")  # each call to a member passes the gate


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Settings(Memoizing, Generic[ContextT]):
    model: str = "claude-sonnet-5-6"
    fallback_model: str | None = None
    """Takes over a conversation whose model is still overloaded after `max_retries`."""
    system: str = ""
    name: str = "agent"
    """What traces and metrics call the agent."""
    tools: Iterable[Tool | ToolServer | SdkTool] | Catalog = ()
    semantic: bool | Embedder = False
    """Search by meaning too: `True` for a small local model, or your own embedder."""
    profile: Profile | None = None
    """What earlier conversations say about the tools that a prompt will need."""
    client: Client | None = None
    """Any async client of the `anthropic` package. By default, one configured by the environment."""

    delivery: Delivery | Literal["auto"] = "auto"
    step_down: bool = True
    """Whether `auto` and the server deliveries may fall back on an endpoint that lacks what they need."""
    search_threshold: float | None = None
    """Make `auto` load every tool while they take less than this share of the model's window."""
    compaction: Compaction | None = field(default_factory=Compaction)
    cache_ttl: Ttl | Literal["auto"] = "auto"

    allowed_tools: Iterable[str] | str = ()
    denied_tools: Iterable[str] | str = ()
    approve: Callable[[ToolCall, ContextT], MaybeAwaitable[bool | str | Approval]] | None = None
    """Decides on calls that need approval: `True`, `False`, the reason for a refusal, or an `Approval`."""
    elicit: Callable[[Question, ContextT], MaybeAwaitable[Json | bool | None]] | None = None
    """Answers an MCP server's questions: a form's values, `True` to accept, `False` to decline, or `None`."""
    before_call: Callable[[ToolCall, ContextT], MaybeAwaitable[Json | None]] | None = None
    """May return other arguments, or raise `ToolError` to block the call."""
    after_call: Callable[[ToolCall, Content, ContextT], MaybeAwaitable[Any]] | None = None
    """May return another result, or raise `ToolError` to withhold it."""

    max_turns: int | None = 100
    max_cost: float | None = None
    """US dollars per run. No request begins once it is reached."""
    max_seconds: float | None = None
    max_retries: int = 5
    max_result_tokens: int = 25_000
    tool_timeout: float | None = 600.0

    max_tokens: int | None = None
    """Of one reply. By default 64,000, or 16,000 for a model whose cap is unknown."""
    thinking: Json | None = None
    effort: str | None = None
    metadata: Json | None = None
    betas: Sequence[str] = ()
    extra_headers: Mapping[str, str] = field(default_factory=dict)
    extra_body: Json = field(default_factory=dict)
    api_tools: Sequence[Json] = ()
    """Anthropic's own tools. Calls to one that runs on our side go to the `Tool` of the same name."""
    connectors: Sequence[Connector] = ()
    code: bool | CodeLimits = False
    """Let the model call tools from Python that it writes, in a local sandbox."""

    real_model: str | None = None
    """The model behind an alias or a deployment name, where responses don't say."""
    prices: Prices | None = None
    context_window: int | None = None
    clock: Callable[[], float] = time.time

    def __post_init__(self) -> None:
        if not isinstance(self.client, Client | None):
            raise ConfigError(f"client must be an async client of anthropic, not {type(self.client).__name__}")
        self._check_choice("delivery", ("auto", *get_args(Delivery)))
        self._check_choice("cache_ttl", ("auto", *get_args(Ttl)))
        check_fields(self, Settings, but="tools")  # the catalog has more to say about a stranger
        if isinstance(self.tools, Iterable) and not isinstance(self.tools, Catalog | str | Mapping):
            object.__setattr__(self, "tools", tuple(self.tools))
        for name in ("allowed_tools", "denied_tools"):
            object.__setattr__(self, name, read_rules(getattr(self, name)))
        self._check_numbers()
        self._check_request()
        self._check_tools()

    def _check_numbers(self) -> None:
        for name in (
            "max_turns",
            "max_cost",
            "max_seconds",
            "max_result_tokens",
            "tool_timeout",
            "max_tokens",
            "context_window",
        ):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise ConfigError(f"{name} must be above zero, not {value}")
        for name in ("max_tokens", "context_window"):
            if getattr(self, name) == math.inf:
                raise ConfigError(f"{name} can't be infinite; leave it out for the default")
        if self.max_cost is not None and self.fallback_model and not model_named(self.fallback_model).tiers:
            raise ConfigError(f"max_cost needs a fallback_model whose prices are known, not {self.fallback_model!r}")
        for name in ("max_retries", "search_threshold"):
            if (value := getattr(self, name)) is not None and not value >= 0:
                raise ConfigError(f"{name} can't be below zero, as {value} is")

    def _check_request(self) -> None:
        if taken := [name for name in _FIELDS_OF_THE_LOG if name in self.extra_body]:
            raise ConfigError(f"extra_body can't set {taken[0]!r}, which is rendered from the conversation")

    def _check_tools(self) -> None:
        if self.semantic and not self.catalog.is_semantic:
            raise ConfigError("a Catalog chooses its own ranking, so give `semantic` to it, not to the agent")
        if taken := [name for name in RESERVED_NAMES if self.catalog.get(name)]:
            raise ConfigError(f"the tool name {taken[0]!r} is one of warmloop's own; rename the tool")
        if taken := [name for name in RESERVED_NAMES if name in self.denied_tools]:
            raise ConfigError(f"{taken[0]!r} is one of warmloop's own tools, which rules don't apply to")
        if len({connector.name for connector in self.connectors}) < len(self.connectors):
            raise ConfigError("two connectors have the same name")
        self.narrowed(None)
        agents = list(self._with_descendants()) if self.denied_tools else []
        connectors = [connector.name for agent in agents for connector in agent.connectors]
        lookup.warn_of_idle_rules([agent.catalog for agent in agents], self.permissions, connectors)
        for tool in self.own_tools:
            if tool.pinned and tool.flaw:
                raise ConfigError(f"the tool {tool.id!r} can't be sent to the API: {tool.flaw}")
            if isinstance(tool, SubAgent) and tool.read_only and (tool.agent or self).connectors:
                raise ConfigError(f"{tool.id!r} can't be kept to read-only tools, since the API runs its connectors")

    def _check_choice(self, name: str, choices: Sequence[str]) -> None:
        if (value := getattr(self, name)) not in choices:
            raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")

    def for_run(self, changes: Mapping[str, Any]) -> Self:
        """These settings with a run's own. Unlike `dataclasses.replace`, it doesn't read the tools again."""
        if changes.get("model", self.model) != self.model:  # these describe the agent's own model
            changes = {**changes, "real_model": None, "prices": None, "context_window": None}
        other = self.sibling(**changes)
        vars(other).pop("limits", None)
        other._check_numbers()
        return other

    def as_child_of(self, parent: "Settings[Any]") -> Self:
        """These settings with the parent's deny rules. The parent also lends what reaches the API and the user."""
        lent = parent.extra_headers if self.client in (None, parent.client) else {}
        other = self.sibling(
            denied_tools=(*self.denied_tools, *parent.denied_tools),
            client=self.client or parent.client,
            extra_headers={**lent, **self.extra_headers},
            elicit=self.elicit or parent.elicit,
        )
        for derived in ("permissions", "own_tools", "children"):
            vars(other).pop(derived, None)
        return other

    def _with_descendants(self) -> Iterator["Settings[Any]"]:
        yield self
        for child in self.children.values():
            yield from child._with_descendants()

    def narrowed(self, only: Iterable[str] | None) -> Permissions:
        """The permissions of one run. What the API runs by itself is in the prefix, so no run can leave it out."""
        permissions = replace(self.permissions, only=None if only is None else read_rules(only))
        for connector in self.connectors:
            connector.check(permissions)
        for sub_agent, child in self.children.items():
            if not permissions.denies(sub_agent):
                child.narrowed(permissions.only)
        for tool in self.all_api_tools:
            if (name := str(tool.get("name") or tool.get("type"))).startswith(_TOOLSETS_RUN_HERE):
                continue
            if permissions.leaves_out(name) and not (self.catalog.get(name) or permissions.denies_name(name)):
                raise ConfigError(f"only_tools leaves out {name!r}, which the API would still run; add it")
        return permissions

    @cached_property
    def catalog(self) -> Catalog:
        """The tools as configured. Those of MCP servers exist only while the agent is open."""
        return self.tools if isinstance(self.tools, Catalog) else Catalog(self.tools, semantic=self.semantic)

    @cached_property
    def all_api_tools(self) -> list[Json]:
        """`api_tools`, and the entries of the SDK's built-in tools among `tools`."""
        named = {tool.get("name") for tool in self.api_tools}
        brought = (tool.entry for tool in self.catalog if isinstance(tool, ApiTool) and tool.id not in named)
        return [*self.api_tools, *brought]

    @cached_property
    def permissions(self) -> Permissions:
        return Permissions(tuple(self.allowed_tools), tuple(self.denied_tools))

    @cached_property
    def own_tools(self) -> list[Tool]:
        permissions = self.permissions
        return [tool for tool in self.catalog if not tool.third_party and not permissions.denies(tool)]

    @cached_property
    def children(self) -> "dict[SubAgent, Settings[Any]]":
        """The settings under which each of its sub-agents runs, forks aside."""
        tools = (tool for tool in self.own_tools if isinstance(tool, SubAgent) and tool.agent)
        return {tool: tool.agent.as_child_of(self) for tool in tools}

    @cached_property
    def limits(self) -> Limits:
        return Limits(self.max_turns, self.max_cost, self.max_seconds)
