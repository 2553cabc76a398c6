"""How a user's message reaches a run that is under way: into the log at once, and to the model at the next turn."""

from collections.abc import Iterable

import anyio

from warmloop.conversation.entries import Steer
from warmloop.runtime.run import Run


class Inbox:
    """Open from when a run has logged its input until it has decided to end, so all that it takes is read."""

    def __init__(self, waiting: Iterable[Steer] = ()) -> None:
        """`waiting` came before the run began, and is logged before any call can start."""
        self._waiting = list(waiting)
        self._keys: set[str] = set()
        self._run: Run | None = None
        self._is_known = anyio.Event()

    def open(self, run: Run) -> None:
        self._run = run
        for steer in self._waiting:
            self.add(steer)
        self._is_known.set()

    def close(self) -> None:
        self._run = None
        self._is_known.set()

    async def put(self, steer: Steer) -> bool:
        """Log a message and wait for the store. Returns false, having logged nothing, if the run has ended."""
        await self._is_known.wait()
        if run := self._run:
            self.add(steer)
            await run.save()
        return run is not None

    def add(self, steer: Steer) -> None:
        """Log a message without waiting for the store, if the run is open and hasn't had one with this key."""
        if (run := self._run) and not (steer.key and steer.key in self._keys):
            self._keys.add(steer.key)
            run.record(steer)
            for scope in run.asking:
                scope.cancel()
