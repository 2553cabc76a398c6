"""What a test may change while the emulator runs. Each request reads it afresh."""

import time
from dataclasses import KW_ONLY, dataclass, field

from warmloop.testing.response import Summary
from warmloop.testing.steps import Script


class Clock:
    """Seconds, which pass only when told to unless `realtime`."""

    def __init__(self, start: float = 1_800_000_000, *, realtime: bool = False) -> None:
        self._realtime = realtime
        self._offset = 0 if realtime else start

    def __call__(self) -> float:
        return self._offset + (time.time() if self._realtime else 0)

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError(f"the clock can't go back, but was asked to advance by {seconds}")
        self._offset += seconds


@dataclass(eq=False)
class Settings:
    script: Script = ()
    """A list of steps, played from the start for each conversation, or a function from a `Turn` to a step.

    Assigning another starts it from its first step, in conversations under way too.
    """
    _: KW_ONLY
    thinking: bool = False
    """Start each reply with a signed thinking block."""
    latency: float = 0
    """Real seconds before each response begins."""
    window: int | None = None
    """The context window, in place of the model's."""
    summary: Summary = None
    """The reply to a request for a summary: a step, or a function from a `Turn` to one."""
    aliases: dict[str, str] = field(default_factory=dict)
    """Other names for models, such as `{"claude-prod": "claude-opus-5"}`."""
    clock: Clock = field(default_factory=Clock)
    """The time by which cache entries expire."""
    edition: int = field(default=0, init=False, repr=False)
    """How many scripts have been assigned."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "script":
            self.edition += 1
