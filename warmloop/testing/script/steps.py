"""The steps of a script: what the model does. The player works out how to say that with the tools on offer."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from itertools import pairwise
from typing import Any, Literal

from warmloop.testing.api.wire import InjectedError, Json
from warmloop.testing.script.turn import Turn


@dataclass(frozen=True)
class Say:
    """Answer in text."""

    text: str


@dataclass(frozen=True, init=False)
class Search:
    """Search with whatever the request offers, passing on any further arguments.

    `error` makes a server-side search fail with that code, such as "unavailable".
    """

    query: str
    error: str | None
    more: Json

    def __init__(self, query: str, *, error: str | None = None, **more: Any) -> None:
        vars(self).update(query=query, error=error, more=more)


@dataclass(frozen=True)
class Call:
    """Call a tool that the request has shown. With `blind`, play a model that guesses."""

    name: str
    arguments: Json = field(default_factory=dict)
    _: KW_ONLY
    blind: bool = False


@dataclass(frozen=True)
class Use:
    """Call a tool, first searching for it if need be: by `query`, then by its exact name."""

    name: str
    arguments: Json = field(default_factory=dict)
    _: KW_ONLY
    query: str | None = None


@dataclass(frozen=True, init=False)
class Reply:
    """One response made of several steps or raw content blocks.

    With `stop_reason="max_tokens"`, a final `Call` is cut off in the middle of its JSON. `latency` is the
    real seconds before the response begins. `iterations` are entries of `usage.iterations` to report and bill
    before the reply's own, such as an advisor's. Other keywords, such as `container`, are fields of the message.
    """

    parts: tuple[Say | Search | Call | Use | Json, ...]
    stop_reason: str | None
    latency: float | None
    iterations: Sequence[Json]
    fields: Json

    def __init__(
        self,
        *parts: Say | Search | Call | Use | Json,
        stop_reason: str | None = None,
        latency: float | None = None,
        iterations: Sequence[Json] = (),
        **fields: Any,
    ) -> None:
        vars(self).update(parts=parts, stop_reason=stop_reason, latency=latency, iterations=iterations, fields=fields)


@dataclass(frozen=True)
class Replay:
    """Send the recorded events of one streamed response, untouched."""

    events: Sequence[Json]

    @classmethod
    def each(cls, events: Sequence[Json]) -> list["Replay"]:
        """A step for each response in a recording of several."""
        starts = [index for index, event in enumerate(events) if event["type"] == "message_start"]
        return [cls(events[start:end]) for start, end in pairwise([*starts, len(events)])]


@dataclass(frozen=True)
class Fail:
    """Fail once in each conversation: with an HTTP status, or part of the way through `during`.

    After a 200, "drop" cuts the connection, "close" ends the stream cleanly but early, "stall" goes silent
    until the client leaves, and "error" sends an overloaded error as an event.
    """

    how: int | Literal["drop", "close", "stall", "error"] = 529
    _: KW_ONLY
    message: str | None = None
    code: str | None = None
    paths: Sequence[str] = ()
    """The blocks that the error blames, in `error.details.paths`."""
    retry_after: float | None = None
    headers: dict[str, str] = field(default_factory=dict)
    during: Say | Call | Reply = field(default=Say("This reply will not be finished."))

    def __post_init__(self) -> None:
        if self.how not in (*range(400, 600), "drop", "close", "stall", "error"):
            raise ValueError(f'Fail takes an error status, "drop", "close", "stall" or "error", not {self.how!r}')

    def as_error(self) -> InjectedError:
        status = self.how if isinstance(self.how, int) else 529
        usual = "Overloaded" if status == 529 else f"The script failed this request with status {status}."
        details = {"paths": list(self.paths)} if self.paths else None
        error = InjectedError(self.message or usual, status, code=self.code, details=details)
        error.headers |= self.headers
        if self.retry_after is not None:
            error.headers["retry-after"] = f"{self.retry_after:g}"
        return error


Step = Say | Search | Call | Use | Reply | Replay | Fail
Script = Sequence[Step] | Callable[[Turn], Step]
