"""What responses have taught this process about each endpoint and model. All of it expires."""

from dataclasses import dataclass, field

REMEMBER_SECONDS = 3_600.0


@dataclass(eq=False)
class Knowledge:
    served_model: str | None = None
    probed_until: float = float("-inf")
    _lost: dict[str, tuple[str, float]] = field(default_factory=dict)

    def lost(self, now: float) -> dict[str, str]:
        """The evidence for each feature that the endpoint lacks."""
        return {feature: evidence for feature, (evidence, until) in self._lost.items() if now < until}

    def lose(self, feature: str, evidence: str, now: float) -> None:
        self._lost[feature] = (evidence, now + REMEMBER_SECONDS)


_known: dict[tuple[str, str], Knowledge] = {}


def knowledge_of(url: str, model: str) -> Knowledge:
    return _known.setdefault((url, model), Knowledge())


def forget_all() -> None:
    _known.clear()
