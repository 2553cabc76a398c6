"""What the replays of long conversations share: an emulator in this thread, a model that reads again, and the sums."""

from collections import deque
from dataclasses import astuple, dataclass
from typing import Any

import httpx2

from warmloop import Compaction, events
from warmloop.testing import Call, Emulator
from warmloop.testing.api.models import find_model
from warmloop.testing.app import App

MODEL = "claude-sonnet-5-6"
PLAIN = Compaction(early=False, clear=False, prompt_tokens=0)
"""A summary at 150,000 tokens, and nothing else."""


def filler(tokens: int) -> str:
    return "word " * max(tokens // 2, 1)


def client_of(api: Emulator) -> Any:
    """A client that calls the emulator directly, so that nothing depends on the timing of threads."""
    return api.client(http_client=httpx2.AsyncClient(transport=httpx2.ASGITransport(App(api))))


class Rereader:
    """A listener that picks a share of the cleared results, for the model to read again."""

    def __init__(self, share: float) -> None:
        self.calls: deque[Call] = deque()
        self._share, self._owed = share, 0.5  # so that rounding favours neither side
        self._read: dict[str, str] = {}
        """By the id of a reading, that of the result which it read."""

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.CallFinished) and event.call.tool == "read_result":
            self._read[event.call.id] = event.call.arguments["id"]
        elif isinstance(event, events.Cleared):
            for each in event.results:
                self._owed += self._share
                if self._owed >= 1:
                    self._owed -= 1
                    self.calls.append(Call("read_result", {"id": self._read.get(each, each)}))


@dataclass(frozen=True)
class Outcome:
    input_bill: float = 0
    whole_bill: float = 0
    summaries: int = 0
    rewrites: int = 0
    """Summaries and clearings."""
    refreshes: int = 0

    @classmethod
    def of(cls, api: Emulator, model: str) -> "Outcome":
        api.assert_healthy(rewrites=None)
        cost, requests = find_model(model).cost, api.requests
        return cls(
            sum(cost(each.usage | {"output_tokens": 0}) for each in requests),
            api.cost,
            sum(each.is_summary for each in requests),
            sum(bool(each.rewrite) for each in requests),
            sum(each.is_refresh for each in requests),
        )

    def __add__(self, other: "Outcome") -> "Outcome":
        return Outcome(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))
