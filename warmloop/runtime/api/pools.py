"""One connection pool for each event loop and process that uses a client.

A connection works only on the loop that opened it, and after a fork two processes would read each other's replies
from it. So each pool inside a client is swapped for a stand-in that keeps a copy per loop. All else stays the
application's own: its transports, proxies, TLS settings, hooks and credentials.
"""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from copy import copy
from typing import Any, NamedTuple

import httpx2
from anyio.lowlevel import current_token

from warmloop.conversation.errors import ConfigError
from warmloop.runtime.api.shards import ShardedPool


class Loop(NamedTuple):
    """An event loop, and the process that it runs in."""

    process: int
    native: object

    @classmethod
    def current(cls) -> "Loop":
        return cls(os.getpid(), current_token().native_token)

    @property
    def is_closed(self) -> bool:
        return isinstance(self.native, asyncio.AbstractEventLoop) and self.native.is_closed()


_closers: dict[Loop, tuple[weakref.WeakSet[Any], AsyncGenerator[None]]] = {}


def separate_by_loop(client: httpx2.AsyncClient) -> None:
    """Make a client safe to use on the running loop, or raise `ConfigError` if it can't be."""
    holders: list[object] = [client]
    for holder in holders:
        inner = list(_inner_senders(holder))
        known = set(map(id, holders))
        holders += [each for each in inner if not isinstance(each, _PoolPerLoop) and id(each) not in known]
        if not inner and isinstance(holder, httpx2.AsyncBaseTransport):
            _require_first_loop(holder)


def _inner_senders(holder: object) -> Iterator[object]:
    """The transports, clients and pools that an object holds. Each pool is swapped as it is found."""
    from httpcore2 import AsyncConnectionPool  # as in httpx2, imported only once it is needed

    attributes = vars(holder)
    slots = {"": [getattr(holder, name, None) for name in getattr(holder, "__slots__", ())]}
    for place in (attributes, slots, *(value for value in list(attributes.values()) if isinstance(value, dict))):
        for key, value in list(place.items()):
            if isinstance(value, AsyncConnectionPool):
                value = place[key] = _PoolPerLoop(value, ShardedPool)
            elif type(value).__name__ == "AiohttpTransport" and (value.client is None or callable(value.client)):
                value = place[key] = _PoolPerLoop(value, copy)  # it has no session yet, so each copy will make its own
            for part in value if isinstance(value, list | tuple) else (value,):
                if isinstance(part, httpx2.AsyncBaseTransport | httpx2.AsyncClient):
                    yield part


def _require_first_loop(transport: httpx2.AsyncBaseTransport) -> None:
    """Tie a transport with connections of an unknown kind to one loop. A mock has none, so it has no `aclose`."""
    if type(transport).aclose is httpx2.AsyncBaseTransport.aclose:
        return
    if vars(transport).setdefault("_warmloop_first_loop", here := Loop.current()) != here:
        raise ConfigError(
            f"the client's transport, {type(transport).__name__}, was first used in another event loop or process, "
            "and its connections can't be shared; make a client for each loop and process"
        )


class _PoolPerLoop(httpx2.AsyncBaseTransport):
    """Stands in for a pool, and sends each request through a copy that belongs to the running loop."""

    def __init__(self, original: Any, empty_copy: Callable[[Any], Any]) -> None:
        self._original, self._empty_copy = original, empty_copy
        self._first_loop = Loop.current()
        self._pools: dict[Loop, Any] = {}

    async def handle_async_request(self, request: Any) -> Any:
        if (here := Loop.current()) not in self._pools:
            _forget_closed_loops(self._pools)
            self._pools[here] = pool = self._empty_copy(self._original)
            await _close_at_end_of(here, pool)
        return await self._pools[here].handle_async_request(request)

    async def aclose(self) -> None:
        """Close this loop's pool. The others can be closed only by their own loops."""
        if pool := self._pools.pop(here := Loop.current(), None):
            await pool.aclose()
        if here == self._first_loop:  # the application may have used it before we did
            await self._original.aclose()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)


async def _close_at_end_of(loop: Loop, pool: Any) -> None:
    """Have a pool closed when its loop shuts down, which is when a loop closes the generators still suspended."""

    async def closer(pools: weakref.WeakSet[Any]) -> AsyncGenerator[None]:
        try:
            yield
        finally:
            if loop.process == os.getpid():  # in a forked child, this would end the parent's connections
                _closers.pop(loop, None)
                for each in list(pools):
                    await each.aclose()

    if loop not in _closers:
        _forget_closed_loops(_closers)
        pools = weakref.WeakSet[Any]()
        _closers[loop] = pools, closer(pools)
        await anext(_closers[loop][1])
    _closers[loop][0].add(pool)


def _forget_closed_loops(by_loop: dict[Loop, Any]) -> None:
    for loop in list(by_loop):
        if loop.is_closed:
            by_loop.pop(loop, None)
