"""How long to cache for, and when to renew. Both go by when a conversation's requests began, and by prices.

An hour's TTL costs a premium on every token written, and saves writing the context again after each gap of between
five minutes and an hour. After a longer gap, both TTLs write everything again.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

from warmloop.conversation.blocks import is_forced
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Options, Reply, SideRequest, Ttl
from warmloop.conversation.log import Conversation
from warmloop.conversation.state import State
from warmloop.policies.models import Prices

LIFETIMES: dict[Ttl, int] = {"5m": 300, "1h": 3600}

_MEMORY_TOKENS = 300_000  # about two contexts, so that a change of habit shows within a few compactions
_MEMORY_PAUSES = 8  # for a chat that hardly grows
_MARGIN_TO_MOVE_DOWN = 2  # each trip down and up again costs a lapse or two
REFRESH_AHEAD = 60  # seconds, for the request to get there


@dataclass(frozen=True, slots=True)
class RequestHistory:
    """A conversation's requests so far. The sums fade as it grows and pauses, so each request costs one step."""

    at: float = -math.inf
    """When the last request began."""
    ttl: Ttl | None = None
    tokens: int = 0
    """The size of the last request, or 0 if a rewrite has made its cache entries useless."""

    written: float = 0
    gaps_under_1h: float = 0
    """But over five minutes."""
    gaps_over_1h: float = 0
    usual_tokens: float = 0

    @property
    def expires(self) -> float:
        return self.at + LIFETIMES[self.ttl] if self.ttl else -math.inf

    @property
    def pauses(self) -> float:
        """How many gaps of over five minutes there have been of late."""
        return self.gaps_under_1h + self.gaps_over_1h

    @property
    def has_pauses(self) -> bool:
        return self.pauses > 0.5

    def is_warm(self, now: float) -> bool:
        return self.tokens > 0 and now < self.expires

    def has_expired(self, now: float) -> bool:
        return self.ttl is not None and now >= self.expires

    def rewritten(self) -> Self:
        return replace(self, tokens=0)

    def after(self, at: float, tokens: int, ttl: Ttl | None) -> "RequestHistory":
        """With one more request."""
        new = max(tokens - self.tokens, 0) if self.tokens else 0
        gap = at - self.at if self.at > -math.inf else 0  # a pause counts even if a rewrite follows it
        kept = math.exp(-new / _MEMORY_TOKENS - (gap >= LIFETIMES["5m"]) / _MEMORY_PAUSES)
        written = self.written * kept + new
        return RequestHistory(
            at,
            ttl,
            tokens,
            written,
            gaps_under_1h=self.gaps_under_1h * kept + (LIFETIMES["5m"] <= gap < LIFETIMES["1h"]),
            gaps_over_1h=self.gaps_over_1h * kept + (gap >= LIFETIMES["1h"]),
            usual_tokens=self.usual_tokens + (tokens - self.usual_tokens) * new / (written or 1),
        )


@dataclass(slots=True)
class _Cursor:
    position: int = 0
    ttl: Ttl | None = None
    history: RequestHistory = RequestHistory()


def _cursor(_: State) -> _Cursor:
    return _Cursor()


def request_history(conversation: Conversation) -> RequestHistory:
    """Return the history of a log's requests. Each entry is read once."""
    cursor = conversation.state.once(_cursor)
    rewrites = {each.position for each in conversation.state.rewrites_since(cursor.position) if not each.is_at_tail}
    for position, entry in enumerate(conversation.entries[cursor.position :], cursor.position):
        match entry:
            case Options():
                cursor.ttl = entry.ttl
            case Reply(bill=bill) | SideRequest("refresh" | "summary" | "discarded", bill):
                cursor.history = cursor.history.after(bill.at, bill.estimated_tokens, cursor.ttl)
        if position in rewrites:
            cursor.history = cursor.history.rewritten()
    cursor.position = len(conversation.entries)
    return cursor.history


def better_ttl(history: RequestHistory, now: float, tokens: int, prices: Prices, *, warm_prefix: int = 0) -> Ttl:
    """The TTL that would have been cheaper of late, for a request of `tokens` that begins `now`.

    A move up also has to pay for itself: the premium on all of this request. `warm_prefix` is the size of the prefix
    if it is cached although the conversation is not. No gap puts it at risk, and a move up writes it again.
    """
    is_long = history.ttl == "1h"
    if not is_long and history.is_warm(now):
        return "5m"  # a move up is a full write, so it may as well wait for a lapse or a rewrite
    seen = history.after(now, tokens, history.ttl)
    at_stake = max(seen.usual_tokens, tokens) if is_long else tokens - warm_prefix
    saving = seen.gaps_under_1h * at_stake * (prices.cache_write_5m - prices.cache_read)
    surcharge = prices.cache_write_1h - prices.cache_write_5m
    premium = (seen.written + seen.gaps_over_1h * at_stake) * surcharge
    if is_long:
        return "1h" if saving * _MARGIN_TO_MOVE_DOWN > premium else "5m"
    moving = at_stake * surcharge + warm_prefix * (prices.cache_write_1h - prices.cache_read)
    return "1h" if saving > max(premium + moving, 0) else "5m"


def refresh_pays(history: RequestHistory, refreshes: int, prices: Prices, *, warm_prefix: int = 0) -> bool:
    """Whether to renew the cache once more, in a wait that has had so many refreshes.

    Nobody knows how long the wait will be. Stopping once the refreshes add up to the price of writing it all
    again never costs more than twice what foresight would. A `warm_prefix` is read by each refresh, but is safe
    without it.
    """
    write = prices.cache_write_1h if history.ttl == "1h" else prices.cache_write_5m
    saving = (history.tokens - warm_prefix) * (write - prices.cache_read)
    return (refreshes + 1) * history.tokens * prices.cache_read < saving


def allows_refresh(fields: Json) -> bool:
    """Whether the API takes `max_tokens: 0` beside these fields of a request."""
    match fields:
        case {"thinking": {"type": "enabled"}} | {"output_config": {"format": dict()}}:
            return False
    return not is_forced(fields.get("tool_choice"))
