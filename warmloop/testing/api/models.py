"""What each model costs and accepts. A name that is not here gets a 404, as from the API."""

import math
import re
from dataclasses import dataclass

from warmloop.testing.api.wire import ApiError, Json


@dataclass(frozen=True)
class Model:
    """One model. Prices are in USD per million tokens; `minimum` is the shortest prefix that is cached."""

    family: str
    version: float
    input: float
    output: float
    read: float
    minimum: int

    @property
    def name(self) -> str:
        return f"claude-{self.family}-{self.version:g}".replace(".", "-")

    @property
    def window(self) -> int:
        return 1_000_000 if self.version >= 4.6 else 200_000

    @property
    def max_output(self) -> int:
        return 128_000 if self.version >= 4.6 else 32_000 if self.name == "claude-opus-4-1" else 64_000

    @property
    def tool_prompt_tokens(self) -> int:
        return 286 if self.version >= 4.6 else 496

    @property
    def takes_system_messages(self) -> bool:
        return self.version >= 4.8 and self.name != "claude-sonnet-5"

    @property
    def binds_thinking(self) -> bool:
        return self.version >= 5.1

    @property
    def always_thinks(self) -> bool:
        return self.family in ("fable", "mythos") or (self.version >= 5.5 and self.family != "haiku")

    @property
    def max_images(self) -> int:
        return 600 if self.window > 200_000 else 100

    @property
    def efforts(self) -> tuple[str, ...]:
        """The values of `output_config.effort` that it takes."""
        if self.version < 4.6:
            return ("low", "medium", "high") if self.name == "claude-opus-4-5" else ()
        return ("low", "medium", "high", "max", *(("xhigh",) if self.version >= 4.7 else ()))

    @property
    def has_fast_mode(self) -> bool:
        return self.version >= {"opus": 4.8, "fable": 5.2, "mythos": 5.2}.get(self.family, math.inf)

    def cost(self, usage: Json) -> float:
        """The list price of one sampling iteration."""
        written = usage["cache_creation"]
        plain, read = usage["input_tokens"], usage["cache_read_input_tokens"]
        short, long = written["ephemeral_5m_input_tokens"], written["ephemeral_1h_input_tokens"]
        total: float = (plain + 1.25 * short + 2 * long) * self.input + read * self.read
        total += float(usage["output_tokens"] * self.output)
        surcharged = self.name == "claude-haiku-5-5" and plain + read + short + long > 100_000
        return total * (5 if surcharged else 1) / 1e6


MODELS = {
    model.name: model
    for model in (
        Model("opus", 5.6, 4, 20, 0.20, 512),
        Model("opus", 5.5, 4, 20, 0.20, 512),
        Model("opus", 5, 5, 25, 0.50, 512),
        Model("opus", 4.8, 5, 25, 0.50, 1024),
        Model("opus", 4.7, 5, 25, 0.50, 2048),
        Model("opus", 4.6, 5, 25, 0.50, 4096),
        Model("opus", 4.5, 5, 25, 0.50, 4096),
        Model("opus", 4.1, 15, 75, 1.50, 1024),
        Model("sonnet", 5.6, 2, 10, 0.10, 512),
        Model("sonnet", 5.5, 2, 10, 0.10, 512),
        Model("sonnet", 5, 2, 10, 0.20, 1024),
        Model("sonnet", 4.6, 3, 15, 0.30, 1024),
        Model("sonnet", 4.5, 3, 15, 0.30, 1024),
        Model("sonnet", 4, 3, 15, 0.30, 1024),
        Model("haiku", 5.5, 0.10, 0.50, 0.01, 512),
        Model("haiku", 4.5, 1, 5, 0.10, 4096),
        Model("fable", 5.2, 8, 40, 0.20, 512),
        Model("fable", 5.1, 10, 50, 0.25, 512),
        Model("fable", 5, 10, 50, 1, 512),
        Model("mythos", 5.2, 8, 40, 0.20, 512),
        Model("mythos", 5.1, 10, 50, 0.25, 512),
        Model("mythos", 5, 10, 50, 1, 512),
    )
}

# Dated ids, and the spellings of Bedrock (us.anthropic.NAME-DATE-v1:0), Vertex (NAME@DATE) and Foundry (NAME-fast).
SPELLING = re.compile(r"(?:[a-z]+\.)*(claude-.+?)(?:-0)?(?:[-@]\d{8})?(?:-v\d(?::\d)?)?(-fast)?")


def find_model(name: str) -> Model:
    spelled = SPELLING.fullmatch(name)
    if not spelled or spelled[1] not in MODELS or (spelled[2] and not MODELS[spelled[1]].has_fast_mode):
        raise ApiError(f"model: {name}", 404)
    return MODELS[spelled[1]]
