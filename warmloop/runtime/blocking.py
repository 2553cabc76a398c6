"""One event loop in the background for all blocking calls, so that they share connections and servers."""

import atexit
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from copy import copy
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskStatus
from anyio.from_thread import start_blocking_portal

from warmloop.runtime.session import Session, open_session
from warmloop.runtime.settings import Settings

T = TypeVar("T")


def _in_process(process: int, action: Callable[[], object]) -> None:
    """Run a clean-up, unless this is a forked child, where it would call on a thread that doesn't exist."""
    if process == os.getpid():
        action()


class _Background:
    """The loop, and the sessions that are open in it."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self.portal = self._stack.enter_context(start_blocking_portal(name="warmloop"))
        self.sessions: weakref.WeakKeyDictionary[Settings[Any], _Held] = weakref.WeakKeyDictionary()
        atexit.register(_in_process, os.getpid(), self._stop)

    def _stop(self) -> None:
        self.portal.call(self.portal.stop, True)
        self._stack.close()


class _Held:
    """A session that stays open until it is closed, its agent is collected, or the program ends."""

    session: Session

    def __init__(self, agent: Settings[Any], background: _Background) -> None:
        self._closed = threading.Event()
        # The session gets a copy, or it would keep the agent alive.
        holder, self.session = background.portal.start_task(self._hold, copy(agent))
        self._cancel = weakref.finalize(agent, _in_process, os.getpid(), holder.cancel)
        self._cancel.atexit = False

    async def _hold(self, settings: Settings[Any], *, task_status: TaskStatus[Session]) -> None:
        try:
            async with open_session(settings) as session:
                task_status.started(session)
                await anyio.sleep_forever()
        finally:
            self._closed.set()

    def close(self) -> None:
        self._cancel()
        self._closed.wait()


_backgrounds: dict[int, _Background] = {}
_locks: dict[int, "threading.RLock"] = {}


def _lock() -> "threading.RLock":
    """This process's lock. A forked child could inherit one that another thread holds."""
    return _locks.setdefault(os.getpid(), threading.RLock())


def _background() -> _Background:
    """Each process has its own, because a forked child doesn't inherit the thread."""
    with _lock():
        if (process := os.getpid()) not in _backgrounds:
            _backgrounds[process] = _Background()
        return _backgrounds[process]


def session_for(agent: Settings[Any]) -> Session:
    with _lock():
        background = _background()
        if agent not in background.sessions:
            background.sessions[agent] = _Held(agent, background)
        return background.sessions[agent].session


def close(agent: Settings[Any]) -> None:
    if (background := _backgrounds.get(os.getpid())) and (held := background.sessions.pop(agent, None)):
        held.close()


def block_on(function: Callable[[], Awaitable[T]]) -> T:
    """Wait for a result. Ctrl-C cancels the work, and is raised once the work has stopped."""
    started, stopped = threading.Event(), threading.Event()

    async def work() -> T:
        started.set()
        try:
            return await function()
        finally:
            stopped.set()

    future = _background().portal.start_task_soon(work)
    try:
        return future.result()
    finally:
        if future.cancel() and started.is_set():
            stopped.wait()
