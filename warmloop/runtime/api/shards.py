"""A connection pool in shards, so that the cost of a request doesn't grow with the number in flight.

httpcore2 looks at every connection of a pool whenever a request starts or ends. Together, the shards keep to the
limits that the application has set.
"""

from copy import copy
from typing import Any

from anthropic import DEFAULT_CONNECTION_LIMITS as DEFAULTS

SHARD_CONNECTIONS = 32


class ShardedPool:
    """Has the settings of an `httpcore2.AsyncConnectionPool`, and none of its connections."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self._shards: list[Any] = []
        most, most_idle = original._max_connections, original._max_keepalive_connections
        # With the SDK's limit of 100, most of 1,000 conversations would connect again after each tool call.
        is_default = (most, most_idle) == (DEFAULTS.max_connections, DEFAULTS.max_keepalive_connections)
        self._most_idle: int = most if is_default else most_idle
        self._unassigned: int = most
        self._add_shard()

    async def handle_async_request(self, request: Any) -> Any:
        while len(self._shards) > 1 and _has_expired(self._shards[-1]):
            await self._remove_shard().aclose()
        shard = min(self._shards, key=_load)
        if self._unassigned and len(shard._requests) >= shard._max_connections:
            shard = self._add_shard()
        return await shard.handle_async_request(request)

    async def aclose(self) -> None:
        for shard in self._shards.copy():
            await shard.aclose()

    def _add_shard(self) -> Any:
        self._shards.append(shard := copy(self._original))
        shard._connections, shard._requests = [], []
        # HTTP/2 has few connections to look at, and each shard would open its own.
        # Under a low limit, a request would often wait for one shard while another had room.
        is_whole = shard._http2 or self._original._max_connections < DEFAULTS.max_connections
        shard._max_connections = self._unassigned if is_whole else min(self._unassigned, SHARD_CONNECTIONS)
        self._unassigned -= shard._max_connections
        self._divide_idle_limit()
        return shard

    def _remove_shard(self) -> Any:
        shard = self._shards.pop()
        self._unassigned += shard._max_connections
        self._divide_idle_limit()
        return shard

    def _divide_idle_limit(self) -> None:
        for number, shard in enumerate(self._shards):
            shard._max_keepalive_connections = (self._most_idle + number) // len(self._shards)


def _load(shard: Any) -> tuple[bool, float]:
    """A shard with an idle connection comes first, and then the emptiest."""
    requests = len(shard._requests)
    return requests >= len(shard._connections), requests / shard._max_connections


def _has_expired(shard: Any) -> bool:
    """httpcore2 closes expired connections only in a pool that gets a request."""
    return not shard._requests and all(each.has_expired() for each in shard._connections)
