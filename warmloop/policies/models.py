"""What is known of a model from its name. Where that is nothing, the values are safe ones, and cost is unknown."""

import math
import re
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from typing import Any

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.typecheck import check_fields
from warmloop.conversation.usage import Usage

_NAME = re.compile(r"claude-(?:[a-z]+-\d(?:[-.]\d(?!\d))?|\d(?:[-.]\d)?-[a-z]+)(?!\d)")
_FAST_NAME = re.compile(r"claude-(opus|fable|mythos)-[-.\d]+-fast\b")
_SAFE_WINDOW = 200_000
SAFE_MINIMUM = 4_096
HIDDEN_TOOL_PROMPT = 600
"""About how many tokens the API adds to a request that has tools."""
_MINIMUMS = {
    "claude-opus-4-8": 1_024,
    "claude-opus-4-7": 2_048,
    "claude-sonnet-5": 1_024,
    "claude-sonnet-4-6": 1_024,
    "claude-sonnet-4-5": 1_024,
    "claude-opus-4-1": 1_024,
    "claude-opus-4": 1_024,
    "claude-sonnet-4": 1_024,
}


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars per million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write_5m: float
    cache_write_1h: float
    web_search: float = 0.01
    """Per search."""

    def __post_init__(self) -> None:
        check_fields(self, Prices)
        for name in self.__dataclass_fields__:
            if not 0 <= (price := getattr(self, name)) < math.inf:
                raise ConfigError(f"Prices.{name} must be finite and not below zero, not {price}")

    def of(self, usage: Usage) -> float | None:
        if usage.input_tokens is None or usage.output_tokens is None or usage.cache_read_input_tokens is None:
            return None
        for_an_hour = usage.cache_creation_1h_input_tokens
        per_million = (
            usage.input_tokens * self.input
            + usage.output_tokens * self.output
            + usage.cache_read_input_tokens * self.cache_read
            + ((usage.cache_creation_input_tokens or 0) - for_an_hour) * self.cache_write_5m
            + for_an_hour * self.cache_write_1h
        )
        return per_million / 1e6 + usage.web_search_requests * self.web_search

    def scaled(self, factor: float) -> "Prices":
        """These prices, with each one for tokens multiplied."""
        return replace(Prices(*(price * factor for price in astuple(self))), web_search=self.web_search)


TYPICAL_PRICES = Prices(input=1, output=5, cache_read=0.1, cache_write_5m=1.25, cache_write_1h=2)
"""Proportions for decisions about a model whose prices are unknown. Never used for a bill."""


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    window: int = _SAFE_WINDOW
    cache_minimum: int = SAFE_MINIMUM
    """The fewest tokens that the API will cache."""
    version: tuple[int, int] | None = None
    """`None` for a name that doesn't say which Claude it is."""
    tiers: tuple[tuple[int, Prices], ...] = ()
    """The prices for prompts of over so many tokens, in rising order."""
    max_output: int | None = None
    """The largest `max_tokens` that the model takes, or `None` if that is unknown."""

    def prices(self, input_tokens: int = 0) -> Prices | None:
        return next((prices for start, prices in reversed(self.tiers) if input_tokens > start or not start), None)

    def cost(self, usage: Usage) -> float | None:
        prices = self.prices(usage.total_input_tokens or 0)
        return prices.of(usage) if prices else None

    def scaled(self, factor: float) -> "Model":
        """This model at a multiple of its prices for tokens, as in fast mode."""
        if factor == 1:
            return self
        return replace(self, tiers=tuple((start, prices.scaled(factor)) for start, prices in self.tiers))


@lru_cache(maxsize=256)
def model_named(name: str, prices: Prices | None = None) -> Model:
    """Understands the platforms' spellings too, such as `us.anthropic.claude-sonnet-4-5-20250929-v1:0`."""
    model = Model(name)
    if match := _NAME.search(name.lower()):
        plain = match[0].replace(".", "-").removesuffix("-0")
        major, minor, *_ = *map(int, re.findall(r"\d", plain)), 0
        minimum = _MINIMUMS.get(plain, 512 if major >= 5 else SAFE_MINIMUM)
        cap = _max_output(plain, (major, minor))
        model = _with_listing(Model(plain, cache_minimum=minimum, version=(major, minor), max_output=cap))
    return replace(model, tiers=((0, prices),)) if prices else model


@lru_cache(maxsize=256)
def is_fast(name: str) -> bool:
    """Whether a name is that of a model which always runs in fast mode, as Foundry's `claude-fable-5-2-fast` is."""
    return bool(_FAST_NAME.search(name.lower()))


def _max_output(name: str, version: tuple[int, int]) -> int:
    if version >= (4, 6):
        return 128_000
    if version >= (3, 7):
        return 32_000 if "opus" in name and version < (4, 5) else 64_000
    return 8_192 if version >= (3, 5) else 4_096


def _with_listing(model: Model) -> Model:
    import genai_prices  # takes 0.2 s

    name = model.name.replace("mythos", "fable")  # they share prices and windows, and only Fable is always listed
    try:
        listing = genai_prices.calc_price(genai_prices.Usage(), name, provider_id="anthropic")
    except LookupError:
        return model
    rates: list[Any] = [
        getattr(listing.model_price, f"{kind}_mtok", None)
        for kind in ("input", "output", "cache_read", "cache_write", "cache_write_1h")
    ]
    model = replace(model, window=listing.model.context_window or model.window)
    if None in rates:
        return model
    starts = sorted({0, *(tier.start for rate in rates for tier in getattr(rate, "tiers", ()))})
    return replace(model, tiers=tuple((at, Prices(*(_rate_from(at, rate) for rate in rates))) for at in starts))


def _rate_from(start: int, rate: Any) -> float:
    reached = [tier.price for tier in getattr(rate, "tiers", ()) if tier.start <= start]
    return float(reached[-1] if reached else getattr(rate, "base", rate))
