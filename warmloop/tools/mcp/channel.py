"""What lies between a transport and the SDK's client, so that a fault is seen at once and with its cause."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anyio
from mcp.shared.message import SessionMessage

from warmloop.conversation.encoding import Json
from warmloop.tools.mcp.muting import muted

MAX_MESSAGE_BYTES = 64 * 1024 * 1024

Outgoing: TypeAlias = Any
"""A stream that takes messages for the server. The SDK keeps its protocol private."""


class Channel:
    """The messages from a server, and why they stopped."""

    def __init__(self) -> None:
        self.incoming, self.received = anyio.create_memory_object_stream[SessionMessage | Exception]()
        self.closed = anyio.Event()
        self.reason: str | None = None
        self.stderr = b""

    def close(self, reason: str | None = None) -> None:
        """Fail the requests in flight. Only the first closing gives the reason."""
        if not self.closed.is_set():
            self.reason = reason
            self.closed.set()
            self.incoming.close()

    @asynccontextmanager
    async def carried_by(self, transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Outgoing]:
        """Open one of the SDK's transports, and close this channel when its messages end."""
        async with transport as (messages, outgoing), anyio.create_task_group() as tasks:
            tasks.start_soon(self._relay, messages)
            yield outgoing
            tasks.cancel_scope.cancel()

    async def _relay(self, messages: AsyncIterable[SessionMessage | Exception]) -> None:
        with suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
            async for message in messages:
                await self.incoming.send(message)
        self.close()


@dataclass
class Exchange:
    """What became of one request. The SDK sends in the caller's context, so a transport can fill it in."""

    result: Json = field(default_factory=dict)
    """As the server sent it."""
    status: int | None = None
    """Of the last POST, if that was an error."""
    posts: int = 0
    turned_away: int = 0

    @property
    def never_ran(self) -> bool:
        """Whether every POST is known to have stopped short of the server's handler."""
        return 0 < self.posts == self.turned_away


current_exchange: ContextVar[Exchange | None] = ContextVar("current_exchange", default=None)


@contextmanager
def exchange() -> Iterator[Exchange]:
    token = current_exchange.set(current := Exchange())
    try:
        with muted():
            yield current
    finally:
        current_exchange.reset(token)
