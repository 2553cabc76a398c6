"""The tools that `warmloop tools` looks at: from the one source that the flags name, and never from a cache."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import anyio
from cyclopts import Parameter

from warmloop.cli.exits import Exit
from warmloop.cli.options import Files, Folders, Reference, Rules, load
from warmloop.cli.terminal import console
from warmloop.conversation.errors import ConfigError
from warmloop.policies.permissions import Permissions, read_rules

if TYPE_CHECKING:
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.tool import Tool


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SourceFlags:
    mcp_config: Files = ()
    """A file of MCP servers, such as .mcp.json, which are started to list their tools. May be repeated."""
    skills: Folders = ()
    """A folder of Agent Skills, alone or beside --mcp-config. May be repeated."""
    agent: Reference = None
    """An Agent, a Catalog or a list of tools."""
    catalog: Files = ()
    """JSON Lines, gzipped or not, of server, name, description and input_schema. May be repeated."""
    deny: Rules = ()
    """Leave these tools out. May be repeated."""


@dataclass(frozen=True)
class Source:
    catalog: Catalog
    permissions: Permissions
    failures: Mapping[str, str]
    """Why each server that is missing from the catalog is down."""

    @property
    def tools(self) -> list[Tool]:
        return [tool for tool in self.catalog if not self.permissions.denies(tool)]

    def offers(self, tool: Tool) -> bool:
        """Whether an agent's search could return this tool."""
        return not (self.permissions.denies(tool) or tool.flaw)

    @property
    def exit(self) -> Exit:
        return Exit.FAULT if self.failures else Exit.OK


def open_source(flags: SourceFlags, *, semantic: bool = False) -> Source:
    catalog, permissions = _configured(flags)
    if semantic:
        catalog = catalog.with_embeddings()
    catalog, permissions = catalog.fork(), replace(permissions, denied=permissions.denied + read_rules(flags.deny))
    with console(stderr=True).status("Listing the servers' tools"):
        return Source(catalog, permissions, anyio.run(list_tools, catalog, permissions))


def _configured(flags: SourceFlags) -> tuple[Catalog, Permissions]:
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.mcp import mcp_servers
    from warmloop.tools.quality.jsonl import read_catalog
    from warmloop.tools.skill import skills

    if sum(map(bool, (flags.mcp_config or flags.skills, flags.agent, flags.catalog))) != 1:
        raise ConfigError("say where the tools are with one of --mcp-config, --agent and --catalog, or with --skills")
    if flags.mcp_config or flags.skills:
        servers = (server for path in flags.mcp_config for server in mcp_servers(path))
        return Catalog([*servers, *skills(*flags.skills)]), Permissions()
    if not flags.agent:
        return Catalog(tool for path in flags.catalog for tool in read_catalog(path)), Permissions()
    loaded = load(flags.agent)
    if isinstance(loaded, Iterable):
        return loaded if isinstance(loaded, Catalog) else Catalog(loaded), Permissions()

    from warmloop.runtime.agent import Agent

    if not isinstance(loaded, Agent):
        raise ConfigError(f"{flags.agent} must be an Agent, a Catalog or a list of tools, not {type(loaded).__name__}")
    return loaded.catalog, loaded.permissions


async def list_tools(catalog: Catalog, permissions: Permissions) -> dict[str, str]:
    """Fill the catalog from its servers, and return why each that failed is down."""
    from warmloop.tools.mcp import Connections

    connections = Connections(catalog, permissions, trust_cache=False)
    async with anyio.create_task_group() as tasks:
        await tasks.start(connections.serve)
        await connections.ready(everything=True)
        failures = dict(connections.failures)
        tasks.cancel_scope.cancel()
    return failures
