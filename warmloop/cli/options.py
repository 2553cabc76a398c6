"""The flags that make an agent. Each means the same in every command, and one left out changes nothing."""

from __future__ import annotations

import sys
import traceback
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from cyclopts import Parameter

from warmloop.cli.terminal import say
from warmloop.conversation.errors import ConfigError, WarmloopError

if TYPE_CHECKING:
    from warmloop.runtime.agent import Agent

Reference: TypeAlias = Annotated[str | None, Parameter(metavar="MODULE:NAME")]
File: TypeAlias = Annotated[Path | None, Parameter(metavar="FILE")]
Files: TypeAlias = Annotated[tuple[Path, ...], Parameter(metavar="FILE", show_default=False)]
Folders: TypeAlias = Annotated[tuple[Path, ...], Parameter(metavar="FOLDER", show_default=False)]
Rules: TypeAlias = Annotated[tuple[str, ...], Parameter(metavar="RULE", show_default=False)]

_NOT_SETTINGS = ("agent", "mcp_config", "skills", "allow", "deny", "semantic", "profile")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    agent: Reference = None
    """An Agent of your own, which the other flags then change."""
    mcp_config: Files = ()
    """A file of MCP servers, such as .mcp.json. May be repeated."""
    skills: Folders = ()
    """A folder of Agent Skills, such as .agents/skills. May be repeated."""
    allow: Rules = ()
    """Run these tools without asking, as in `'mcp__git__*'`. May be repeated."""
    deny: Rules = ()
    """Neither find nor run these tools. May be repeated."""
    model: str | None = None
    """A model's id, or your gateway's name for it."""
    real_model: str | None = None
    """The model behind an alias or a deployment name."""
    system: str | None = None
    """The system prompt."""
    delivery: Literal["auto", "reference", "dispatch", "eager", "server_bm25", "server_regex"] | None = None
    """How a found tool's schema reaches the model."""
    semantic: bool | None = None
    """Search by meaning too, which finds more of the right tools. Needs the semantic extra."""
    profile: File = None
    """A file from `warmloop tools learn`, which loads the tools that a prompt is likely to need."""
    effort: str | None = None
    """How hard the model works, such as low or high."""
    code: bool | None = None
    """Let the model call tools from Python, in a local sandbox."""
    max_turns: int | None = None
    """Stop a run after this many replies from the model."""
    max_cost: float | None = None
    """Stop a run after this many US dollars."""
    max_seconds: float | None = None
    """Stop a run after this long."""
    max_tokens: int | None = None
    """The longest reply."""
    max_retries: int | None = None
    """How often a request is sent again after a passing fault."""


def build_agent(flags: AgentFlags) -> Agent[Any]:
    """The agent that the flags describe. Unless it has a client of its own, the environment gives it one."""
    from warmloop.cli.clients import client_from_environment, tool_search_from_environment

    settings = {name: value for name, value in vars(flags).items() if value is not None and name not in _NOT_SETTINGS}
    searching, notice = tool_search_from_environment()
    if flags.delivery is None:
        settings |= searching
    agent = _extend(_base(flags), flags, settings)
    if agent.client is None:
        agent = replace(agent, client=client_from_environment())
    if notice:
        say(notice if flags.delivery is None else "ENABLE_TOOL_SEARCH is set, but --delivery overrides it.", "dim")
    return agent


def load(reference: str) -> object:
    """Import `module:attribute`, looking in the current directory first."""
    module, _, attribute = reference.partition(":")
    if module.endswith(".py") or not all(part.isidentifier() for part in f"{module}.{attribute}".split(".")):
        raise ConfigError(f"{reference!r} is not module:attribute; for `agent` in app/main.py, write app.main:agent")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    try:
        with redirect_stdout(sys.stderr):  # stdout is for a command's result
            imported = import_module(module)
    except Exception as error:
        raise ConfigError(f"can't import {module!r}: {_describe(error)}") from error
    try:
        return attrgetter(attribute)(imported)
    except AttributeError:
        raise ConfigError(f"the module {module!r} has no attribute {attribute!r}") from None


def _describe(error: Exception) -> str:
    """The error, and the last line of the user's own code that led to it."""
    cause = str(error) if isinstance(error, WarmloopError) else f"{type(error).__name__}: {error}"
    lines = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{cause} ({lines[-1].filename}, line {lines[-1].lineno})" if lines else cause


def _base(flags: AgentFlags) -> Agent[Any]:
    from warmloop.runtime.agent import Agent

    if flags.agent is None:
        return Agent()
    agent = load(flags.agent)
    if not isinstance(agent, Agent):
        raise ConfigError(f"{flags.agent} must be an Agent, not {type(agent).__name__}")
    return agent


def _extend(agent: Agent[Any], flags: AgentFlags, settings: dict[str, Any]) -> Agent[Any]:
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.mcp import mcp_servers
    from warmloop.tools.profile import Profile
    from warmloop.tools.skill import skills

    servers = [server for path in flags.mcp_config for server in mcp_servers(path)]
    if (servers or flags.skills) and isinstance(agent.tools, Catalog):
        flag = "--mcp-config" if servers else "--skills"
        raise ConfigError(f"{flags.agent} has a Catalog of its own, so {flag} can't add to it; add them there")
    catalog = agent.catalog
    if servers or flags.skills:
        catalog = Catalog([*catalog, *catalog.servers, *servers, *skills(*flags.skills)], semantic=agent.semantic)
    return replace(
        agent,
        tools=catalog.with_embeddings() if flags.semantic else catalog,
        profile=Profile.load(flags.profile) if flags.profile else agent.profile,
        allowed_tools=(*agent.permissions.allowed, *flags.allow),
        denied_tools=(*agent.permissions.denied, *flags.deny),
        **settings,
    )
