"""A change is tried on a copy of the log, and joins the real one only if the endpoint then answers."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

from warmloop.conversation.entries import Entry, SideRequest
from warmloop.policies.delivery import Losses
from warmloop.runtime.run import Run


@dataclass(eq=False, kw_only=True)
class Trial(Run):
    real: Run
    start: int
    """The length of the log when it was copied."""

    @classmethod
    def of(cls, run: Run, suspects: Losses, changes: Iterable[Entry] = ()) -> Self:
        copy = run.conversation.copy()
        shared = {each.name: getattr(run, each.name) for each in fields(Run)}
        own: dict[str, Any] = {"conversation": copy, "store": None, "suspects": run.suspects | suspects}
        trial = cls(**shared | own, real=run, start=len(copy.entries))
        for entry in changes:
            trial.record(entry)
        return trial

    def record(self, entry: Entry) -> None:
        if isinstance(entry, SideRequest):
            self.real.record(entry)  # it was paid for, whatever becomes of the trial
        else:
            self.conversation.append(entry)

    def adopt(self) -> None:
        for entry in self.conversation.entries[self.start :]:
            self.real.record(entry)
