"""Every limit on a run is checked here, and ends it with the status of the same name."""

from dataclasses import dataclass

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.result import Status
from warmloop.policies.models import Model


@dataclass(frozen=True, slots=True)
class Limits:
    max_turns: int | None
    max_cost: float | None
    max_seconds: float | None

    def reached(self, turns: int, cost: float, seconds: float) -> Status | None:
        if self.max_turns is not None and turns >= self.max_turns:
            return "max_turns"
        if self.max_seconds is not None and seconds >= self.max_seconds:
            return "max_seconds"
        if self.max_cost is not None and cost >= self.max_cost:
            return "max_cost"
        return None

    def require_prices(self, model: Model) -> None:
        if self.max_cost is not None and not model.tiers:
            raise ConfigError(
                f"max_cost needs the prices of {model.name!r}, which are unknown; give `prices` or `real_model`"
            )
