"""A prefix that an agent's conversations have in common is written once, however many of them start together."""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import anyio

from warmloop.conversation.entries import Ttl
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.cache.ttl import LIFETIMES, request_history
from warmloop.policies.models import HIDDEN_TOOL_PROMPT
from warmloop.runtime.run import Run
from warmloop.runtime.settings import Settings

_WAIT_FOR_WRITER = 5.0


@dataclass(slots=True)
class SharedPrefix:
    _used: dict[Ttl, float] = field(default_factory=dict)
    """When the last request with each TTL began."""
    _writing: anyio.Event | None = None

    def is_warm(self, now: float, ttl: Ttl) -> bool:
        """An entry for five minutes is of no use to a request for an hour."""
        return any(now < at + LIFETIMES[each] for each, at in self._used.items() if ttl in ("5m", each))

    def was_used_since(self, at: float) -> bool:
        return any(used > at for used in self._used.values())

    def note_use(self, at: float, ttl: Ttl) -> None:
        self._used[ttl] = max(at, self._used.get(ttl, at))

    async def become_writer(self, clock: Callable[[], float], ttl: Ttl) -> anyio.Event | None:
        """Wait for any other writer. If the prefix is still cold, return the event that others will wait for."""
        with anyio.move_on_after(_WAIT_FOR_WRITER):
            while self._writing and not self._writing.is_set():
                await self._writing.wait()
            if not self.is_warm(clock(), ttl):
                self._writing = anyio.Event()
                return self._writing
        return None


def shared_prefix(settings: Settings[Any], state: State) -> SharedPrefix:
    """Kept by agent, since runs outside `async with` have no session in common."""
    prefix, size = state.prefix, render(state).prefix_tokens
    assert prefix
    # This tells an agent's few prefixes apart without reading them. An event belongs to one thread's loop.
    return settings.once(
        _unused_prefix, (threading.get_ident(), prefix.model, prefix.delivery, prefix.tools_digest, size)
    )


def _unused_prefix(_settings: Settings[Any], _key: object) -> SharedPrefix:
    return SharedPrefix()


@asynccontextmanager
async def one_writer(run: Run) -> AsyncIterator[Callable[[], None]]:
    """Hold a request back while another writes its prefix. Yields what to call when the response begins."""
    shared, clock, ttl = shared_prefix(run.settings, run.state), run.settings.clock, run.state.ttl
    is_cold = ttl and not (shared.is_warm(clock(), ttl) or request_history(run.conversation).is_warm(clock()))
    writing = await shared.become_writer(clock, ttl) if ttl and is_cold and _is_cacheable(run) else None
    at = clock()

    def on_start() -> None:
        if ttl:
            shared.note_use(at, ttl)
        if writing:
            writing.set()

    try:
        yield on_start
    finally:
        if writing:
            writing.set()  # after a failure, the first of the others takes over


def _is_cacheable(run: Run) -> bool:
    hidden = HIDDEN_TOOL_PROMPT if run.state.prefix and run.state.prefix.tools else 0
    return render(run.state).prefix_tokens + hidden >= run.session.model.cache_minimum
