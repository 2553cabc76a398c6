"""What the runs of an open agent share: a client, connections to servers, and work that is done once."""

import math
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Terms
from warmloop.conversation.memo import Memoizing
from warmloop.policies.models import Model, model_named
from warmloop.runtime.api.endpoint import Endpoint, default_client
from warmloop.runtime.api.knowledge import Knowledge, knowledge_of
from warmloop.runtime.api.pools import Loop
from warmloop.runtime.client_tools import read_client_tools
from warmloop.runtime.settings import Settings
from warmloop.runtime.tasks import background_tasks
from warmloop.telemetry.logs import get_logger
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections
from warmloop.tools.sandbox import CodeLimits, Sandbox
from warmloop.tools.tool import Tool

log = get_logger(__name__)

RUN_SETTINGS = ("max_turns", "max_cost", "max_seconds", "model", "effort", "metadata")


@dataclass(eq=False)
class Session(Memoizing):
    settings: Settings[Any]
    endpoint: Endpoint
    knowledge: Knowledge
    catalog: Catalog
    connections: Connections
    sandbox: Sandbox | None
    set_aside: set[str] = field(default_factory=set)
    """The ids of tools that the API would reject, or has."""
    loop: Loop = field(default_factory=Loop.current)
    """Where it was opened. Its connections and locks work nowhere else."""

    children: "dict[Settings[Any], Session]" = field(default_factory=dict)
    """Those of its sub-agents, which stay open with it."""

    base: "Session | None" = None
    """The agent's own session, if this is one run's view of it."""

    client_tools: dict[str, Tool] = field(default_factory=dict)
    """That run's, by name."""

    def under(self, terms: Terms) -> "Session":
        """The same connections and tools, with a run's own settings."""
        base = self.base or self
        changes = {name: value for name in RUN_SETTINGS if (value := getattr(terms, name)) is not None}
        if base.settings.fallback_model and terms.overloaded == (terms.model or base.settings.model):
            changes["model"] = base.settings.fallback_model
        if not (changes or terms.client_tools):
            return base
        settings = base.settings.for_run(changes)
        knowledge, tools = (
            knowledge_of(base.endpoint.url, settings.model),
            read_client_tools(terms.client_tools, settings),
        )
        return base.sibling(base=base, settings=settings, knowledge=knowledge, client_tools=tools)

    @property
    def tools_version(self) -> object:
        """Changes whenever the tools that can be sent do."""
        return self.catalog.version, len(self.set_aside)

    @property
    def model(self) -> Model:
        settings = self.settings
        model = model_named(settings.real_model or self.knowledge.served_model or settings.model, settings.prices)
        window = min(settings.context_window or model.window, self.knowledge.window.get(settings.clock()) or math.inf)
        return model if window == model.window else replace(model, window=int(window))

    def definition(self, tool: Tool) -> Json | None:
        """The tool's form on the wire, or `None` if it has been set aside."""
        if tool.flaw and tool.id not in self.set_aside:
            self.set_tool_aside(tool.id, tool.flaw)
        return None if tool.id in self.set_aside else tool.wire.definition

    def usable(self, tools: Iterable[Tool]) -> list[Tool]:
        denies = self.settings.permissions.denies
        return [tool for tool in tools if not denies(tool) and self.definition(tool)]

    def set_tool_aside(self, tool_id: str, why: str) -> None:
        self.set_aside.add(tool_id)
        log.warning("Set aside the tool %r: %s", tool_id, why)


@asynccontextmanager
async def open_session(settings: Settings[Any]) -> AsyncIterator[Session]:
    async with AsyncExitStack() as stack:
        client = settings.client or await stack.enter_async_context(default_client())
        endpoint = Endpoint(client, [secret for each in settings.connectors for secret in each.secrets()])
        catalog = settings.catalog.fork() if settings.catalog.servers else settings.catalog
        connections = Connections(catalog, settings.permissions, elicit=settings.elicit)
        if catalog.servers:
            tasks = await stack.enter_async_context(background_tasks())
            await tasks.start(connections.serve)
        sandbox = None
        if settings.code:
            limits = settings.code if isinstance(settings.code, CodeLimits) else None
            sandbox = await stack.enter_async_context(Sandbox(limits))
        session = Session(settings, endpoint, knowledge_of(endpoint.url, settings.model), catalog, connections, sandbox)
        for tool, child in settings.children.items():
            if tool.agent not in session.children:
                opening = open_session(child.sibling(client=child.client or client))
                session.children[tool.agent] = await stack.enter_async_context(opening)
        yield session
