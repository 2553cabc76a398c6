"""What a caller may choose for one run."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic

from typing_extensions import TypedDict

from warmloop.conversation.calls import Approval
from warmloop.conversation.encoding import Json
from warmloop.conversation.events import Event
from warmloop.runtime.calls.approvals import Approvals
from warmloop.runtime.store import Store
from warmloop.tools.tool import Content, ContextT


class RunOptions(TypedDict, Generic[ContextT], total=False):
    context: ContextT
    """For tools, hooks and per-user headers. The model never sees it."""
    background: str
    """Text that changes from run to run, such as the date. It goes before the prompt, after the prefix."""
    approvals: Approvals
    """For each waiting call's id: `True`, `False`, a refusal's reason or an `Approval`. For a client tool, a result."""
    client_tools: Sequence[Json]
    """Definitions of tools that the caller runs. A call to one pauses the run."""
    tags: dict[str, str]
    """Kept with the prompt in the log, and never sent."""
    resumed_after: float
    """Seconds that the last prompt's run has taken so far. With it, that run's turns, cost and time count to limits."""
    only_tools: Iterable[str] | str
    """Rules that narrow this run's tools. They never widen what the agent allows."""
    max_turns: int
    max_cost: float
    max_seconds: float
    model: str
    effort: str
    metadata: Json
    """This and the five before it take the place of the agent's settings. A resume inherits them."""
    extra_headers: Mapping[str, str]
    store: Store
    """Awaited after each append to the log."""
    on_event: Callable[[Event], None]
    """Called with each event as it happens, before the store is."""


def with_input(options: RunOptions[Any], given: Json) -> RunOptions[Any]:
    """The application's options for a run, with what a client has sent for it as plain data."""
    answers = given.get("approvals", {}).items()
    merged = options.copy()
    merged["approvals"] = {key: _verdict(each) for key, each in answers}
    merged["background"] = "\n".join(filter(None, [options.get("background"), given.get("background")]))
    if "client_tools" in given:
        merged |= {"client_tools": given["client_tools"], "tags": {**(options.get("tags") or {}), **given["tags"]}}
    return merged


def _verdict(given: bool | str | Json) -> bool | str | Approval | Content:
    if not isinstance(given, dict):
        return given
    return Approval(**given) if "approved" in given else Content(**given)
