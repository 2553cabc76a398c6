"""Telling the application what happens. A listener gets copies, and its faults never pass for those of the run."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import CallFinished, CallStarted, ChildEvent, Event, RunFinished

_NOT_ASYNC = "on_event must be a plain function; to await between events, use `stream`"


class Listeners:
    def __init__(self, *functions: Callable[[Event], object] | None, outer: "Listeners | None" = None) -> None:
        """`outer` are those of the parent's run, whose faults stop this one too."""
        self._outer = outer
        self._functions = [function for function in functions if function is not None]
        self._error: Exception | None = None
        if any(inspect.iscoroutinefunction(part) for each in self._functions for part in (each, type(each).__call__)):
            raise TypeError(_NOT_ASYNC)

    def __bool__(self) -> bool:
        return bool(self._functions)

    def __call__(self, event: Event) -> None:
        for function in self._functions:
            try:
                if inspect.iscoroutine(returned := function(_copy(event))):
                    returned.close()
                    raise TypeError(_NOT_ASYNC)
            except Exception as error:
                self._error = self._error or error
                self._functions = [each for each in self._functions if each is not function]

    def raise_fault(self) -> None:
        """Raise what a listener raised, if any did. This waits for a point where no paid work is lost by it."""
        if self._outer is not None:
            self._outer.raise_fault()
        error, self._error = self._error, None
        if error:  # as itself, it could pass for a fault of the request that is under way
            raise WarmloopError(f"on_event raised {error!r}") from error


def _copy(event: Event) -> Event:
    """Events are frozen, but arguments and blocks are dicts."""
    match event:
        case CallStarted():
            return deepcopy(event)
        case CallFinished():
            return replace(event, call=deepcopy(event.call), content=deepcopy(event.content))
        case ChildEvent():
            return replace(event, event=_copy(event.event))
        case RunFinished(result):
            return RunFinished(replace(result, pending=deepcopy(result.pending), output=deepcopy(result.output)))
    return event
