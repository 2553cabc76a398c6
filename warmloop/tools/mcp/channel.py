"""What lies between a transport and the SDK's client, so that a fault is seen at once and with its cause."""

from collections.abc import AsyncIterable, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import anyio
from anyio.abc import TaskGroup
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCError, JSONRPCRequest
from pydantic import ValidationError

from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.mcp.messages import failure_in, messages_in
from warmloop.tools.mcp.muting import muted

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
UNREADABLE_GRACE_SECONDS = 0.5

Outgoing: TypeAlias = Any
"""A stream that takes messages for the server. The SDK keeps its protocol private."""

_CLOSED = (anyio.ClosedResourceError, anyio.BrokenResourceError)


class Channel:
    """The messages from a server, and why they stopped."""

    _tasks: TaskGroup

    def __init__(self) -> None:
        self.incoming, self.received = anyio.create_memory_object_stream[SessionMessage | Exception]()
        self.closed = anyio.Event()
        self.reason: str | None = None
        self.stderr = b""
        self.credentials: dict[str, None] = {}
        """The `Authorization` headers that were sent and their refresh tokens, oldest first."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        with self.incoming, self.received:
            async with anyio.create_task_group() as self._tasks:
                yield
                self._tasks.cancel_scope.cancel()

    def close(self, reason: str | None = None) -> None:
        """Fail the requests in flight. Only the first closing gives the reason."""
        if not self.closed.is_set():
            self.reason = reason
            self.closed.set()
            self.incoming.close()

    async def deliver(self, line: str) -> None:
        """Pass on the messages in a line of output. An answer that can't be read fails its request."""
        messages = list(messages_in(line))
        for message in messages:
            await self.incoming.send(SessionMessage(message))
        if not messages and (failure := failure_in(line)):
            self._tasks.start_soon(self._fail_soon, failure)

    async def _fail_soon(self, failure: JSONRPCError) -> None:
        # The line may be a log of the answer, cut short. The answer itself then comes first.
        await anyio.sleep(UNREADABLE_GRACE_SECONDS)
        with suppress(*_CLOSED):
            await self.incoming.send(SessionMessage(failure))

    @asynccontextmanager
    async def carried_by(self, transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Outgoing]:
        """Open one of the SDK's transports, and close this channel when its messages end."""
        async with transport as (messages, outgoing), anyio.create_task_group() as tasks:
            tasks.start_soon(self._relay, messages)
            yield outgoing
            tasks.cancel_scope.cancel()

    async def _relay(self, messages: AsyncIterable[SessionMessage | Exception]) -> None:
        with suppress(*_CLOSED):
            async for message in messages:
                if isinstance(message, ValidationError):
                    await self.deliver(_rejected_text(message))
                else:
                    await self.incoming.send(message)
        self.close()


def _rejected_text(error: ValidationError) -> str:
    """The message that the SDK couldn't read. These two kinds of error hold the whole of it."""
    whole = (each for each in error.errors() if each["type"] in ("json_invalid", "missing") and len(each["loc"]) <= 2)
    sent = next(whole, {"input": ""})["input"]
    return sent if isinstance(sent, str) else to_text(sent)


@dataclass(frozen=True)
class Rejection:
    """An HTTP answer with an error status. Its texts may hold secrets."""

    status: int
    body: str = ""
    retry_after: float = 0
    missing_scopes: tuple[str, ...] = ()


@dataclass
class Exchange:
    """What became of one request. The SDK sends in the caller's context, so a transport can fill it in."""

    result: Json = field(default_factory=dict)
    """As the server sent it."""
    request_id: int | str | None = None
    session_id: str | None = None
    rejection: Rejection | None = None
    """Of the last POST."""
    posts: int = 0
    stopped_posts: int = 0

    @property
    def never_ran(self) -> bool:
        """Whether every POST is known to have stopped short of the server's handler."""
        return 0 < self.posts == self.stopped_posts


current_exchange: ContextVar[Exchange | None] = ContextVar("current_exchange", default=None)


@contextmanager
def exchange() -> Iterator[Exchange]:
    token = current_exchange.set(current := Exchange())
    try:
        with muted():
            yield current
    finally:
        current_exchange.reset(token)


@dataclass
class NotingIds:
    """An `Outgoing` that notes each request's id in its exchange, since the SDK tells only its own span."""

    outgoing: Outgoing

    async def send(self, sent: SessionMessage) -> None:
        if isinstance(sent.message, JSONRPCRequest) and (current := current_exchange.get()):
            current.request_id = sent.message.id
        await self.outgoing.send(sent)

    async def aclose(self) -> None:
        await self.outgoing.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
