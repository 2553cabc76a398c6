"""One server as the agent sees it: its tools stay while links come and go.

No call that may have run is repeated. A link is keyed by its headers, so two identities never share one.
"""

import contextvars
import inspect
import math
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace

import anyio
from anyio.abc import TaskGroup, TaskStatus

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.telemetry.logs import get_logger
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp.link import RELIST_WAIT_SECONDS, Identity, Link
from warmloop.tools.mcp.listing import ListedTools
from warmloop.tools.mcp.listing_file import Listing
from warmloop.tools.mcp.question import Elicit
from warmloop.tools.mcp.resources import has_links
from warmloop.tools.mcp.server import McpServer, ServerError, ServerState
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content, SendState, ToolError, running_call, send_state

log = get_logger(__name__)

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 60.0
MAX_RETRY_AFTER_SECONDS = 3600.0
FRESH_SECONDS = 24 * 3600
"""How long a cached list is taken on trust, unless its server says less."""
ZERO_TTL_SECONDS = 5.0
"""How long a list with a time to live of 0 holds, so that the searches of one turn share it."""


class Upstream:
    """Keeps one server's tools in the catalog, and takes their calls while `run` is running."""

    def __init__(self, server: McpServer, catalog: Catalog, failures: dict[str, str], elicit: Elicit | None) -> None:
        self.server = server
        self._elicit = elicit
        self._state = ServerState()
        self._expires = math.inf
        self._failures = failures
        self._tools = ListedTools(server, catalog, self._call, can_ask=elicit is not None)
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
        self._answered = anyio.Event()
        fresh = trust_cache and await self._restore()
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

    async def _restore(self) -> bool:
        """Enter the cached list, and return whether the server can be left alone until it is needed."""
        age = await in_thread(self._tools.restore)
        if age is None or not (listing := self._tools.listing):
            return False
        self._state.old_handshake = listing.old_handshake
        # The SDKs say 0 unless told otherwise, which is no reason to start every program for a search.
        ttl = listing.ttl if listing.ttl or self.server.url else None
        self._expires = math.inf if ttl is None else anyio.current_time() + ttl - age
        return age < min(FRESH_SECONDS, math.inf if ttl is None else ttl)

    async def _stay_connected(self) -> None:
        backoff = FIRST_BACKOFF_SECONDS
        while True:
            began, asked = anyio.current_time(), 0.0
            try:
                self._own = await self._identity(self.server.list_as)
                async with self._lease(self._own) as link:
                    await link.ended.wait()
                asked = min(link.retry_after, MAX_RETRY_AFTER_SECONDS)
                if link.connected_once and anyio.current_time() - began > MAX_BACKOFF_SECONDS:
                    backoff = FIRST_BACKOFF_SECONDS
            except ServerError as error:
                self._report(str(error))
            await anyio.sleep(max(asked, backoff * random.uniform(0.75, 1)))
            backoff = min(backoff * 2, MAX_BACKOFF_SECONDS)

    @property
    def is_listed(self) -> bool:
        return self._tools.listing is not None

    @property
    def is_stale(self) -> bool:
        """Whether the list has outlived its time to live, and the server could be asked again."""
        return bool(self._tasks) and anyio.current_time() >= self._expires and self.server.name not in self._failures

    async def refresh(self) -> None:
        """Have the tools listed again, and wait briefly. Until then, or if that fails, the old list serves."""
        self._answered = answered = anyio.Event() if self._answered.is_set() else self._answered
        self._wanted.set()
        if self._own is not None and (link := self._links.get(self._own)):
            if link.is_subscribed and self._tools.listing and not self._tools.listing.ttl:
                return
            link.relist()
        with anyio.move_on_after(RELIST_WAIT_SECONDS):
            await answered.wait()
            return
        self._expires = anyio.current_time() + MAX_BACKOFF_SECONDS  # a slow server delays one search, not each

    async def listed(self, seconds: float) -> None:
        """Wait for a first tool list. All waits share one deadline, so a server that hangs costs it once."""
        if not self._tasks:
            return
        self._waiting_since = self._waiting_since or anyio.current_time()
        with anyio.move_on_at(self._waiting_since + seconds):
            await self._tried.wait()
            return
        if not self.is_listed and self.server.name not in self._failures:
            line = self._failures[self.server.name] = f"MCP server {self.server.name!r} is still starting"
            log.warning("%s", line, server=self.server.name)

    async def _call(self, method: str, name: str, arguments: Json) -> Content:
        call = running_call.get(None)
        send_state.get(SendState()).is_unsent = True
        try:
            identity = await self._identity(call.context if call else None)
            self._wanted.set()
            # A link may prove dead only when it is used, so a call that never left gets one fresh link.
            for _ in range(2):
                async with self._lease(identity) as link:
                    if content := await link.call(method, name, arguments):
                        if (reader := self._tools.reader) and has_links(content.sent):
                            hint = text_block(f"[To read a resource link, use the tool {reader.wire_name}.]")
                            return replace(content, blocks=[*content.blocks, hint])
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
            on_listing = self._publish if self._is_own(identity) else None
            link = Link(self.server, identity, on_listing, self._state, self._elicit)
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
        self._expires = math.inf if listing.ttl is None else anyio.current_time() + (listing.ttl or ZERO_TTL_SECONDS)
        self._tried.set()
        self._answered.set()

    def _on_failure(self, link: Link) -> None:
        """What one run's identity is told must not mark the server as down for the others."""
        if self._is_own(link.identity):
            self._report(link.failure)

    def _report(self, cause: str) -> None:
        line = self._failures[self.server.name] = self._is_down(cause)
        self._tried.set()
        self._answered.set()
        if not self._warned:
            log.warning("%s", line, server=self.server.name)
        self._warned = True

    def _is_down(self, cause: str) -> str:
        return f"MCP server {self.server.name!r} is down: {cause}"
