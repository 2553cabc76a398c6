"""Keeping the cache from lapsing, and from being written twice. Nothing here changes what the model sees."""

import math
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import anyio

from warmloop.conversation.entries import Options, Prefix, Repair, Reply, SideRequest, Summary, Ttl
from warmloop.conversation.errors import ModelError
from warmloop.conversation.log import Conversation
from warmloop.conversation.state import Round
from warmloop.conversation.usage import Bill
from warmloop.policies.cache import LIFETIMES, Rhythm, allows_refresh, better_ttl, refresh_time
from warmloop.policies.delivery import Feature
from warmloop.policies.models import TYPICAL_PRICES, Prices
from warmloop.runtime.model import next_request, send_unstreamed
from warmloop.runtime.rendering import render
from warmloop.runtime.run import Run
from warmloop.runtime.session import background_tasks
from warmloop.runtime.settings import Settings
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_WAIT_FOR_WRITER = 5.0
_WAIT_FOR_REFRESH = 10.0
_SHORTEST_NAP, _LONGEST_NAP = 0.02, 5.0
_HIDDEN_TOOL_PROMPT = 500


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
    early = settings.compaction and settings.compaction.early_trigger(run.session.model.window, settings.cache_ttl)
    return better_ttl(
        rhythm,
        now,
        rendering.tokens,
        _prices(run),
        warm_prefix=rendering.prefix_tokens if _shared_prefix(run).is_warm(now, "5m") else 0,
        # A lapse past the early trigger is only the occasion for a compaction, which pays for itself.
        most_at_stake=rendering.prefix_tokens + early / 2 if early else math.inf,
    )


def _prices(run: Run) -> Prices:
    return run.session.model.prices(render(run.conversation).tokens) or TYPICAL_PRICES


async def refresh(run: Run) -> Bill | None:
    """Send the last request again for no output, which renews its cache entries. Before any, write the prefix."""
    prefix_only = run.state.reply is None
    if not _can_refresh(run) or (prefix_only and not render(run.conversation).prefix_tokens):
        return None
    async with prefix_written_once(run) as on_start:
        response = await send_unstreamed(run, next_request(run, refresh=True, prefix_only=prefix_only))
        on_start()
    await run.append(SideRequest("refresh", response.bill))
    return response.bill


def _can_refresh(run: Run) -> bool:
    state = run.state
    if not (state.prefix and state.options and state.options.ttl) or Feature.CACHING in run.lost:
        return False
    if state.prefix.model != run.settings.model:
        return False  # the next turn is a rewrite
    # The request that a server call was waiting for would have the API run that call again.
    resumes_server = any(isinstance(item.speech, Round) and item.speech.exclusive for item in state.context[-2:])
    return not (state.awaits_server or resumes_server) and allows_refresh(state.prefix.settings | state.options.fields)


@asynccontextmanager
async def kept_warm(run: Run) -> AsyncIterator[None]:
    """Refresh the cache for as long as the block takes, and that is cheaper than writing it again."""
    refreshing = anyio.Lock()
    async with background_tasks() as tasks:
        tasks.start_soon(_keep_warm, run, refreshing)
        yield
        if refreshing.locked():  # it will be paid for, so it should be counted
            with anyio.move_on_after(_WAIT_FOR_REFRESH):
                await refreshing.acquire()


async def _keep_warm(run: Run, refreshing: anyio.Lock) -> None:
    nap, refreshes = _SHORTEST_NAP, 0
    while True:
        # The clock is read again and again, since it needn't be the one that sleeping goes by.
        await anyio.sleep(nap)
        nap = min(nap * 1.1, _LONGEST_NAP)
        if not _is_refresh_due(run, refreshes):
            continue
        refreshes += 1
        try:
            async with refreshing:
                bill = await refresh(run)
        except ModelError as error:
            log.warning("A refresh failed, and the cache is left to lapse.", status=error.status)
            return
        if bill is None or bill.usage.cache_read_input_tokens == 0:
            return


def _is_refresh_due(run: Run, refreshes: int) -> bool:
    rhythm, now, reply = rhythm_of(run.conversation), run.settings.clock(), run.state.reply
    if not (reply and rhythm.is_warm(now)) or run.settings.limits.reached(run.turns, run.spent, 0):
        return False
    if reply.bill.usage.cache_read_input_tokens == reply.bill.usage.cache_creation_input_tokens == 0:
        return False  # too short to cache, or the markers never arrived
    others_use_prefix = any(at > rhythm.at for at in _shared_prefix(run).used.values())
    warm_prefix = render(run.conversation).prefix_tokens if others_use_prefix else 0
    due = refresh_time(rhythm, refreshes, _prices(run), warm_prefix=warm_prefix)
    return due is not None and now >= due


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
    hidden = _HIDDEN_TOOL_PROMPT if prefix and prefix.tools else 0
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
