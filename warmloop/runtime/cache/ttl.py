"""What is in the cache, which TTL to write it with, and who writes a prefix. None of it changes what the model sees."""

import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from warmloop.conversation.entries import Options, Prefix, Repair, Reply, SideRequest, Summary, Ttl
from warmloop.conversation.log import Conversation
from warmloop.conversation.rendering import render
from warmloop.policies.cache.ttl import LIFETIMES, Rhythm, better_ttl
from warmloop.policies.models import HIDDEN_TOOL_PROMPT, TYPICAL_PRICES, Prices
from warmloop.runtime.run import Run
from warmloop.runtime.settings import Settings

_WAIT_FOR_WRITER = 5.0


@dataclass(slots=True)
class _Reading:
    """How far a log has been read for its rhythm."""

    position: int = 0
    ttl: Ttl | None = None
    rhythm: Rhythm = field(default_factory=Rhythm)


@dataclass(slots=True)
class _SharedPrefix:
    """What an agent's conversations know of a prefix that they have in common."""

    used: dict[Ttl, float] = field(default_factory=dict)
    """When the last request with each TTL began."""
    writing: anyio.Event | None = None

    def is_warm(self, now: float, ttl: Ttl) -> bool:
        """An entry for five minutes is of no use to a request for an hour."""
        return any(now < at + LIFETIMES[each] for each, at in self.used.items() if ttl in ("5m", each))


_readings: WeakKeyDictionary[Conversation, _Reading] = WeakKeyDictionary()
_prefixes: WeakKeyDictionary[Settings[Any], dict[object, _SharedPrefix]] = WeakKeyDictionary()


def rhythm_of(conversation: Conversation) -> Rhythm:
    reading = _readings.setdefault(conversation, _Reading())
    for entry in conversation.entries[reading.position :]:
        match entry:
            case Options():
                reading.ttl = entry.ttl
            case Reply(bill=bill) | SideRequest("refresh" | "summary" | "discarded", bill):
                reading.rhythm = reading.rhythm.after(bill.at, bill.estimated_tokens, reading.ttl)
                if isinstance(entry, Reply) and entry.stop_reason == "compaction":
                    reading.rhythm = reading.rhythm.rewritten()
            case Prefix() | Summary() | Repair():
                reading.rhythm = reading.rhythm.rewritten()
    reading.position = len(conversation.entries)
    return reading.rhythm


def choose_ttl(run: Run) -> Ttl:
    settings = run.settings
    if settings.cache_ttl != "auto":
        return settings.cache_ttl
    rhythm, rendering, now = rhythm_of(run.conversation), render(run.conversation), settings.clock()
    warm_prefix = rendering.prefix_tokens if _shared_prefix(run).is_warm(now, "5m") else 0
    return better_ttl(rhythm, now, rendering.tokens, prices(run), warm_prefix=warm_prefix)


def prices(run: Run) -> Prices:
    return run.session.model.prices(render(run.conversation).tokens) or TYPICAL_PRICES


def prefix_used_since(run: Run, at: float) -> bool:
    return any(used > at for used in _shared_prefix(run).used.values())


@asynccontextmanager
async def prefix_written_once(run: Run) -> AsyncIterator[Callable[[], None]]:
    """Hold a request back while another writes its prefix. Yields what to call when the response begins."""
    shared, clock = _shared_prefix(run), run.settings.clock
    ttl = run.state.options.ttl if run.state.options else None
    writing = await _turn_to_write(run, shared, ttl) if ttl else None
    at = clock()

    def let_others_go() -> None:
        if writing and not writing.is_set():
            shared.writing = None
            writing.set()

    def on_start() -> None:
        if ttl:
            shared.used[ttl] = max(at, shared.used.get(ttl, at))
        let_others_go()

    try:
        yield on_start
    finally:
        let_others_go()  # after a failure, the first of them takes over


async def _turn_to_write(run: Run, shared: _SharedPrefix, ttl: Ttl) -> anyio.Event | None:
    """Returns the event that others will wait for, if it falls to this request to write the prefix."""
    clock, prefix = run.settings.clock, run.state.prefix
    if shared.is_warm(clock(), ttl) or rhythm_of(run.conversation).is_warm(clock()):
        return None
    hidden = HIDDEN_TOOL_PROMPT if prefix and prefix.tools else 0
    if render(run.conversation).prefix_tokens + hidden < run.session.model.cache_minimum:
        return None
    with anyio.move_on_after(_WAIT_FOR_WRITER):
        while shared.writing:
            await shared.writing.wait()
        if not shared.is_warm(clock(), ttl):
            shared.writing = anyio.Event()
            return shared.writing
    return None


def _shared_prefix(run: Run) -> _SharedPrefix:
    """Kept by agent, since runs outside `async with` have no session in common."""
    prefix, size = run.state.prefix, render(run.conversation).prefix_tokens
    assert prefix
    # This tells an agent's few prefixes apart without reading them. An event belongs to one thread's loop.
    key = (threading.get_ident(), prefix.model, prefix.delivery, prefix.tools_digest, size)
    return _prefixes.setdefault(run.settings, {}).setdefault(key, _SharedPrefix())
