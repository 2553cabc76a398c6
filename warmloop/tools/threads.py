"""Threads for our own work. AnyIO's default limit is shared with every tool, and tools may use all of it."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

_THREADS = 40
_limiter = RunVar[anyio.CapacityLimiter]("warmloop_threads")


async def in_thread(function: Callable[[*Arguments], T], *args: *Arguments, abandon_on_cancel: bool = False) -> T:
    """Like `anyio.to_thread.run_sync`, under a limit of our own for each event loop."""
    if (limiter := _limiter.get(None)) is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=abandon_on_cancel, limiter=limiter)


async def in_own_thread(function: Callable[[*Arguments], T], *args: *Arguments) -> T:
    """Work on media, which may take long or wait its turn, without using up a thread that another run needs."""
    with anyio.CancelScope(shield=True):  # a result that has come must reach the log
        done = await anyio.to_thread.run_sync(function, *args, limiter=anyio.CapacityLimiter(1))
    return done  # noqa: RET504
