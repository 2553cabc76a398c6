"""One server as the agent sees it: its tools stay while links come and go.

No call that may have run is repeated. A link is keyed by its headers, so two identities never share one.
"""

import contextvars
import inspect
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup, TaskStatus

from warmloop.conversation.encoding import Json
from warmloop.telemetry.logs import get_logger
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp.link import Identity, Link
from warmloop.tools.mcp.listing import ListedTools, Listing
from warmloop.tools.mcp.server import McpServer, ServerError
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content, ToolError, running_call

log = get_logger(__name__)

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 60.0


class Upstream:
    """Keeps one server's tools in the catalog, and takes their calls while `run` is running."""

    def __init__(self, server: McpServer, catalog: Catalog, failures: dict[str, str]) -> None:
        self.server = server
        self._failures = failures
        self._tools = ListedTools(server, catalog, self._call)
        self._tasks: TaskGroup | None = None

    async def run(self, trust_cache: bool, *, task_status: TaskStatus[None]) -> None:
        self._links: dict[Identity, Link] = {}  # least recently used first
        self._own: Identity | None = None  # the one that lists the tools, and is kept connected
        self._waiting_since: float | None = None
        self._warned = False
        self._context = contextvars.copy_context()
        self._tried, self._wanted, self._released = anyio.Event(), anyio.Event(), anyio.Event()
        # With one slot, an old process has gone before its successor starts.
        self._slots = anyio.Semaphore(self.server.max_connections if callable(self.server.headers) else 1)
        self._publishing = anyio.Lock()
        fresh = trust_cache and await in_thread(self._tools.restore)
        try:
            async with anyio.create_task_group() as self._tasks:
                task_status.started()
                if fresh:
                    await self._wanted.wait()
                await self._stay_connected()
        finally:
            self._tasks = None
            self._tried.set()
            self._released.set()

    async def _stay_connected(self) -> None:
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            began = anyio.current_time()
            try:
                self._own = await self._identity(self.server.list_as)
                async with self._lease(self._own) as link:
                    await link.ended.wait()
                if link.connected_once and anyio.current_time() - began > MAX_BACKOFF_SECONDS:
                    backoff = FIRST_BACKOFF_SECONDS
            except ServerError as error:
                self._report(str(error))
            await anyio.sleep(backoff * random.uniform(0.75, 1))
            backoff = min(backoff * 2, MAX_BACKOFF_SECONDS)

    @property
    def is_listed(self) -> bool:
        return self._tools.listing is not None

    async def listed(self, patience: float) -> None:
        """Wait for a first tool list. All waits share one deadline, so a server that hangs costs it once."""
        if not self._tasks:
            return
        self._waiting_since = self._waiting_since or anyio.current_time()
        with anyio.move_on_at(self._waiting_since + patience):
            await self._tried.wait()
            return
        if not self.is_listed and self.server.name not in self._failures:
            line = self._failures[self.server.name] = f"MCP server {self.server.name!r} is still starting"
            log.warning("%s", line, server=self.server.name)

    async def _call(self, name: str, arguments: Json) -> Content:
        call = running_call.get(None)
        try:
            identity = await self._identity(call.context if call else None)
            self._wanted.set()
            # A link may prove dead only when it is used, so a call that never left gets one fresh link.
            for _ in range(2):
                async with self._lease(identity) as link:
                    if content := await link.call(name, arguments):
                        return content
                if not link.connected_once:
                    break
            await link.ended.wait()
            raise ServerError(link.failure)
        except ServerError as error:
            raise ToolError(f"The call was not made. {self._is_down(str(error))}") from error.__cause__

    async def _identity(self, context: object) -> Identity:
        given = self.server.headers
        try:
            headers = given(context) if callable(given) else given
            if inspect.isawaitable(headers):
                with anyio.fail_after(self.server.connect_timeout):
                    headers = await headers
            return tuple(sorted((name.lower(), value.strip()) for name, value in headers.items()))
        except Exception as error:  # the application's own code, whose messages may hold secrets
            raise ServerError(f"getting its headers raised {type(error).__name__}") from error

    @asynccontextmanager
    async def _lease(self, identity: Identity) -> AsyncIterator[Link]:
        while self._tasks and identity not in self._links and not self._make_room():
            self._released = anyio.Event() if self._released.is_set() else self._released
            await self._released.wait()
        if not self._tasks:
            raise ServerError("the agent has closed its connection")
        link = self._links.pop(identity, None)
        if not (link and link.usable):
            link = Link(self.server, identity, self._publish if self._is_own(identity) else None)
            # The link outlives this call, so it must not inherit the call's context or trace.
            self._context.copy().run(self._tasks.start_soon, link.run, self._slots, self._on_failure)
        self._links[identity] = link
        link.users += 1
        try:
            yield link
        finally:
            link.users -= 1
            self._released.set()

    def _make_room(self) -> bool:
        if len(self._links) < self.server.max_connections:
            return True
        for identity, link in self._links.items():
            if not link.users:
                self._links.pop(identity).close()
                return True
        return False

    def _is_own(self, identity: Identity) -> bool:
        return identity == self._own or not callable(self.server.headers)

    async def _publish(self, listing: Listing) -> None:
        async with self._publishing:
            await in_thread(self._tools.update, listing)
        self._failures.pop(self.server.name, None)
        self._warned = False
        self._tried.set()

    def _on_failure(self, link: Link) -> None:
        """What one run's identity is told must not mark the server as down for the others."""
        if self._is_own(link.identity):
            self._report(link.failure)

    def _report(self, cause: str) -> None:
        line = self._failures[self.server.name] = self._is_down(cause)
        self._tried.set()
        if not self._warned:
            log.warning("%s", line, server=self.server.name)
        self._warned = True

    def _is_down(self, cause: str) -> str:
        return f"MCP server {self.server.name!r} is down: {cause}"
