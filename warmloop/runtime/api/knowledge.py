"""What responses have taught this process about each endpoint and model. Agents share it, and all of it expires."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import anyio
from anyio.lowlevel import RunVar

from warmloop.policies.cache.first_requests import REMEMBERED, FirstRequest
from warmloop.policies.delivery import Feature, Losses
from warmloop.policies.fallback.usage_checks import CacheRecord

T = TypeVar("T")

REMEMBER_SECONDS = 3_600.0


@dataclass(slots=True)
class Expiring(Generic[T]):
    _value: T | None = None
    _until: float = float("-inf")

    def get(self, now: float) -> T | None:
        return self._value if now < self._until else None

    def set(self, value: T, now: float, seconds: float = REMEMBER_SECONDS) -> None:
        self._value, self._until = value, now + seconds

    def update(self, value: T, now: float) -> None:
        """Change the value without making it last longer."""
        self.set(value, now, self._until - now if now < self._until else REMEMBER_SECONDS)


@dataclass(frozen=True, slots=True)
class Finding:
    """What a probe showed about a feature. With neither reason, it works, unless the probe was inconclusive."""

    broken: str | None = None
    unproven: str | None = None
    """The endpoint is up, but gave nothing to judge by."""
    inconclusive: str | None = None
    """The endpoint failed in a way that says nothing about the feature."""


@dataclass(eq=False)
class Knowledge:
    served_model: str | None = None
    """Replaced by each response."""
    deferral: Expiring[Finding] = field(default_factory=Expiring)
    cache: Expiring[CacheRecord] = field(default_factory=Expiring)
    rejected_catalog_bytes: Expiring[int] = field(default_factory=Expiring)
    window: Expiring[int] = field(default_factory=Expiring)
    """Where the endpoint has shown that it takes less than the model does."""
    # Doubts that were looked into and came to nothing, so that the next response doesn't raise them again.
    deferral_rechecked: Expiring[bool] = field(default_factory=Expiring)
    usage_checked: Expiring[bool] = field(default_factory=Expiring)
    first_requests: deque[FirstRequest] = field(default_factory=lambda: deque(maxlen=REMEMBERED))
    """An agent's system prompt never changes, so one with the time in it shows only across agents."""
    _lost: dict[Feature, Expiring[str]] = field(default_factory=dict)

    def note_model(self, *names: object) -> None:
        """Behind an alias, the response may still say which model answered. The first name given wins."""
        self.served_model = next((each for each in names if isinstance(each, str) and each), self.served_model)

    def lost(self, now: float) -> Losses:
        """The evidence for each feature that the endpoint lacks."""
        return {feature: evidence for feature, loss in self._lost.copy().items() if (evidence := loss.get(now))}

    def lose(self, feature: Feature, evidence: str, now: float) -> None:
        self._lost[feature] = Expiring(evidence, now + REMEMBER_SECONDS)

    def regain(self, feature: Feature) -> None:
        self._lost.pop(feature, None)

    @property
    def probing(self) -> anyio.Lock:
        """Held while a probe is out. Agents on other event loops share the findings, but can't share a lock."""
        if (locks := _locks.get(None)) is None:
            _locks.set(locks := {})
        return locks.setdefault(self, anyio.Lock())


_known: dict[tuple[str, str], Knowledge] = {}
_locks = RunVar[dict[Knowledge, anyio.Lock]]("warmloop_probing")


def knowledge_of(url: str, model: str) -> Knowledge:
    return _known.setdefault((url, model), Knowledge())
