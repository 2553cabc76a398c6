"""A link is one connection from start to end, owned by one task, since the SDK must close where it opened."""

from __future__ import annotations

import importlib
import math
import os
import threading
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeAlias

import anyio
from anyio.abc import TaskGroup

from warmloop.conversation.encoding import Json
from warmloop.telemetry import spans
from warmloop.telemetry.logs import get_logger
from warmloop.tools.mcp.listing_file import Listing
from warmloop.tools.mcp.question import Elicit
from warmloop.tools.mcp.server import McpServer, ServerError, ServerState
from warmloop.tools.threads import in_thread

if TYPE_CHECKING:
    from warmloop.tools.mcp.results import ServerResult
    from warmloop.tools.mcp.session import Session

log = get_logger(__name__)

RELIST_PAUSE_SECONDS = 0.2
RELIST_RETRY_SECONDS = 5.0
RELIST_WAIT_SECONDS = 2.0

Identity: TypeAlias = tuple[tuple[str, str], ...]
"""Headers, in sorted order."""
OnListing: TypeAlias = Callable[[Listing], Awaitable[None]]

_importing = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_importing.acquire, after_in_parent=_importing.release, after_in_child=_importing.release
    )


def _import(module: str) -> None:
    """Import a module. A fork waits for that, or the child would wait for ever on a half-imported one."""
    with _importing:
        importlib.import_module(module)


class Link:
    """Connects as one identity. Given `on_listing`, it also lists the tools and follows their changes."""

    def __init__(
        self,
        server: McpServer,
        identity: Identity,
        on_listing: OnListing | None,
        state: ServerState,
        elicit: Elicit | None,
    ) -> None:
        self._state, self._elicit = state, elicit
        self._server, self.identity, self._on_listing = server, identity, on_listing
        self._session: Session | None = None
        self._scope = anyio.CancelScope()
        self._relisting: anyio.Event | None = None
        self.tried = anyio.Event()
        """Set once it is connected, or has failed to."""
        self.ended = anyio.Event()
        self.failure = "the agent has closed its connection"
        self.retry_after = 0.0
        self.users = 0

    @property
    def usable(self) -> bool:
        """Whether it is connected, or may yet be."""
        return not self.ended.is_set() and not (self._session and self._session.channel.closed.is_set())

    def close(self) -> None:
        self._scope.cancel()

    async def run(self, slots: anyio.Semaphore, on_failure: Callable[[Link], None]) -> None:
        try:
            with self._scope:
                async with slots:
                    await self._connect()
        except Exception as error:  # one server's fault must never reach the agent's task group
            self.failure = str(error) if isinstance(error, ServerError) else type(error).__name__
            self.retry_after = error.retry_after if isinstance(error, ServerError) else 0
            on_failure(self)
        finally:
            self.ended.set()
            self.tried.set()

    async def _connect(self) -> None:
        """Connect with the handshake that worked last time, and if that fails, with the other."""
        # The SDK takes a second to import, which the event loop can't spare.
        await in_thread(_import, "warmloop.tools.mcp.calling")
        from warmloop.tools.mcp.session import Session

        # SSE was retired before the newer handshake came.
        old_handshake = self._state.old_handshake or self._server.transport == "sse"
        with (
            spans.mcp_connection(self._server.name) as connected,
            anyio.move_on_after(self._server.connect_timeout) as starting,
        ):
            first_failure = None
            for old in (old_handshake, not old_handshake):
                session = Session(self._server, dict(self.identity), self._state, self._elicit)
                try:
                    async with session.open(old_handshake=old), anyio.create_task_group() as tasks:
                        self._state.old_handshake = not session.is_modern
                        await self._list(session, tasks)
                        starting.deadline = math.inf
                        self._session = session
                        self.tried.set()
                        connected()
                        await session.channel.closed.wait()
                        raise ServerError("the connection closed")
                except ServerError as error:
                    if not session.handshake_failed:
                        raise
                    if first_failure:
                        raise first_failure from None
                    first_failure = error
        if session.handshake_failed:  # it may hang on one handshake only
            self._state.old_handshake = not old
        raise ServerError(session.explain(ServerError(f"it gave no answer in {self._server.connect_timeout:g} s")))

    async def _list(self, session: Session, tasks: TaskGroup) -> None:
        from warmloop.tools.mcp.fetching import list_tools

        if self._on_listing:
            tasks.start_soon(session.listen, subscribed := anyio.Event())
            with anyio.move_on_after(1):
                await subscribed.wait()
            subscribed.set()
            await self._on_listing(await list_tools(session))
            tasks.start_soon(self._follow_changes, session, self._on_listing)

    async def _follow_changes(self, session: Session, publish: OnListing) -> None:
        from warmloop.tools.mcp.fetching import list_tools

        while True:
            await session.changed.wait()
            relisting = self._relisting = self._relisting or anyio.Event()
            pause = RELIST_PAUSE_SECONDS
            try:
                with anyio.fail_after(self._server.connect_timeout):
                    await publish(await list_tools(session))
            except (ServerError, TimeoutError, ValueError) as error:
                # Calls may still work, so the connection and the old list stay.
                log.info("MCP server %r keeps its old tool list: %s", self._server.name, session.explain(error))
                session.changed.set()
                pause = RELIST_RETRY_SECONDS
            self._relisting = None
            relisting.set()
            await anyio.sleep(pause)

    async def call(self, method: str, name: str, arguments: Json) -> ServerResult | None:
        """Call a tool. None means that the link is down, and that the call is known not to have run."""
        await self.tried.wait()
        if not (self._session and self.usable):
            return None
        from warmloop.tools.mcp.calling import call

        content = await call(self._session, method, name, arguments)
        # If the call changed the tools, the next search should find the new ones.
        if self._on_listing and self._session.changed.is_set():
            self._relisting = self._relisting or anyio.Event()
        if self._relisting:
            with anyio.move_on_after(RELIST_WAIT_SECONDS):
                await self._relisting.wait()
        return content

    def relist(self) -> None:
        if self._session:
            self._session.changed.set()

    @property
    def is_subscribed(self) -> bool:
        return self._session is not None and self._session.is_subscribed

    @property
    def connected_once(self) -> bool:
        return self._session is not None
