"""How found schemas reach the model. The ladder only goes down: server search, `reference`, `dispatch`."""

from collections.abc import Iterable
from enum import StrEnum
from typing import TypeAlias

from warmloop.conversation.entries import Delivery

SERVER_DELIVERIES: tuple[Delivery, ...] = ("server_bm25", "server_regex")
MOST_DEFERRED_TOOLS = 10_000

EAGER_TOOLS = 30
EAGER_TOKENS = 10_000

_BETA = "beta:"


class Feature(StrEnum):
    """What an endpoint can turn out to lack. Each beta is one too: see `Feature.beta`."""

    SERVER_SEARCH = "server_search"
    DEFERRAL = "deferral"
    STRICT = "strict"
    STRUCTURED_OUTPUT = "structured_output"
    SERVER_COMPACTION = "server_compaction"
    ONE_HOUR_TTL = "one_hour_ttl"
    CACHE_MARKERS = "cache_markers"
    CACHING = "caching"
    """Markers are accepted, but nothing is reported as cached. They are still sent: the report may be at fault."""
    USAGE = "usage"
    DIAGNOSTICS = "diagnostics"
    LONG_REPLIES = "long_replies"
    """A `max_tokens` that warmloop has raised by itself."""

    @classmethod
    def beta(cls, name: str) -> "Feature":
        feature = str.__new__(cls, _BETA + name)
        feature._name_ = feature._value_ = _BETA + name
        return feature

    @property
    def beta_name(self) -> str | None:
        return self.removeprefix(_BETA) if self.startswith(_BETA) else None


Losses: TypeAlias = dict[Feature, str]
"""Features to go without, each with the evidence against it."""


LADDER = (Feature.SERVER_SEARCH, Feature.DEFERRAL)
PART_OF_THE_PREFIX = (*LADDER, Feature.STRICT, Feature.SERVER_COMPACTION)
"""Taking one of these up again would cost a conversation its cache, so it never does."""


def is_small(tool_tokens: Iterable[int], threshold: int | None) -> bool:
    """Whether loading every tool beats searching. Stops reading as soon as it can tell."""
    total = 0
    for count, tokens in enumerate(tool_tokens, 1):
        total += tokens
        if total >= threshold if threshold is not None else (count > EAGER_TOOLS or total > EAGER_TOKENS):
            return False
    return True


def possible(wanted: Delivery, lost: Losses) -> Delivery:
    if wanted in ("eager", "dispatch"):
        return wanted
    if Feature.DEFERRAL in lost:
        return "dispatch"
    return "reference" if Feature.SERVER_SEARCH in lost else wanted
