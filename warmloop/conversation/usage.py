"""Token counts. One that an endpoint didn't report is `None`, never zero, and so is any sum that has it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, Protocol, Self, TypeAlias, TypeVar

from warmloop.conversation.encoding import Json

Number = TypeVar("Number", int, float)


def add_known(first: Number | None, second: Number | None) -> Number | None:
    return None if first is None or second is None else first + second


def _count(counts: object, name: str) -> int | None:
    value = counts.get(name) if isinstance(counts, dict) else None
    return value if type(value) is int and value >= 0 else None


@dataclass(frozen=True, slots=True)
class Usage:
    """As in the API, `input_tokens` leaves out what was read from the cache or written to it."""

    input_tokens: int | None = 0
    cache_read_input_tokens: int | None = 0
    cache_creation_input_tokens: int | None = 0
    output_tokens: int | None = 0
    cache_creation_1h_input_tokens: int = 0
    """The part of the writes that is known to have been made for an hour."""
    web_search_requests: int = 0

    @classmethod
    def iterations(cls, usage: Json) -> list["Usage"]:
        """What each pass of the model used, from a response's `usage`, whose top level leaves a compaction out.

        The last one's input is the size of the context.
        """
        *earlier, last = usage.get("iterations") or [usage]
        searches = _count(usage.get("server_tool_use"), "web_search_requests") or 0
        return [*map(cls._read, earlier), cls._read(last, searches)]

    @classmethod
    def _read(cls, counts: Json, searches: int = 0) -> "Usage":
        usage = cls(
            _count(counts, "input_tokens"),
            _count(counts, "cache_read_input_tokens"),
            _count(counts, "cache_creation_input_tokens"),
            _count(counts, "output_tokens"),
            _count(counts.get("cache_creation"), "ephemeral_1h_input_tokens") or 0,
            searches,
        )
        # No request is empty, so zeros throughout come from a gateway that didn't count.
        return usage if usage.total_input_tokens else cls(None, None, None, usage.output_tokens or None)

    @property
    def total_input_tokens(self) -> int | None:
        if self.input_tokens is None:
            return None
        return self.input_tokens + (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)

    def __add__(self, other: "Usage") -> Self:
        return type(self)(
            add_known(self.input_tokens, other.input_tokens),
            add_known(self.cache_read_input_tokens, other.cache_read_input_tokens),
            add_known(self.cache_creation_input_tokens, other.cache_creation_input_tokens),
            add_known(self.output_tokens, other.output_tokens),
            self.cache_creation_1h_input_tokens + other.cache_creation_1h_input_tokens,
            self.web_search_requests + other.web_search_requests,
        )


UNKNOWN_USAGE = Usage(None, None, None, None)

CacheOutcome: TypeAlias = Literal["hit", "partial", "miss", "cold", "unknown"]
CacheCause: TypeAlias = Literal[
    "first_use",
    "below_minimum",
    "one_off",
    "ttl_expired",
    "ttl_changed",
    "compaction",
    "clearing",
    "delivery_changed",
    "system_changed",
    "system_unstable",
    "tools_changed",
    "model_changed",
    "settings_changed",
    "history_changed",
    "caching_off",
    "endpoint_lost",
    "usage_unreported",
]


@dataclass(frozen=True, slots=True)
class CacheDiagnosis:
    """How one request fared with the prompt cache."""

    outcome: CacheOutcome = "unknown"
    cause: CacheCause | None = "usage_unreported"
    """`None` for a hit."""
    detail: str = ""
    """The cause as a sentence. It never quotes the conversation."""
    expected_tokens: int = 0
    """What earlier requests should have left for this one to read."""
    read_tokens: int | None = None
    written_tokens: int | None = None
    lost: float | None = None
    """US dollars paid beyond the price of a hit; `None` where the usage or the model's prices are unknown."""
    kept_tokens: int = 0
    """What this request should have left for the next."""
    kept_seconds: int = 0

    @property
    def is_miss(self) -> bool:
        """Whether tokens that should have been read were paid for again."""
        return self.outcome in ("partial", "miss")

    @property
    def missed_tokens(self) -> int:
        read = self.read_tokens if self.outcome == "partial" else 0
        return max(self.expected_tokens - (read or 0), 0) if self.is_miss else 0


def total_lost(diagnoses: Iterable[CacheDiagnosis]) -> float | None:
    return reduce(add_known, [0.0, *(each.lost for each in diagnoses)])


@dataclass(frozen=True, slots=True)
class Bill:
    """What one request used."""

    at: float
    """When the request began, which is when the lifetime of its cache entries starts."""
    usage: Usage
    cost: float | None
    """In US dollars; `None` where the usage or the model's prices are unknown."""
    estimated_tokens: int
    """Our own count of the input, to judge the reported one by."""
    cache: CacheDiagnosis = CacheDiagnosis()
    model: str = ""
    """The model that it was priced as."""
    catalog_tokens: int = 0
    """Our estimate of all the tools that the agent had then, loaded or not."""
    own_prices: tuple[float, ...] = ()
    """The fields of the agent's `Prices`, if it had its own."""
    price_factor: float = 1.0
    """What the prices for tokens were multiplied by, as for fast mode."""


FREE = Bill(0.0, Usage(), 0.0, 0)
"""Of a reply that no request of ours paid for."""


class Billed(Protocol):
    @property
    def usage(self) -> Usage: ...
    @property
    def cost(self) -> float | None: ...


@dataclass(frozen=True, slots=True)
class Total:
    """The sum of some bills."""

    usage: Usage = Usage()
    cost: float | None = 0.0

    @classmethod
    def of(cls, bills: Iterable[Billed]) -> "Total":
        return reduce(cls.__add__, bills, cls())

    def __add__(self, other: Billed) -> "Total":
        return Total(self.usage + other.usage, add_known(self.cost, other.cost))
