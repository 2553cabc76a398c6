"""The worker's threads: a pool for each attempt, and one heap for all."""

import asyncio
import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_THREADS = 32
_M_ARENA_MAX = -8  # from glibc's malloc.h

_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("warmloop_attempt_pool", default=None)


def share_one_heap() -> None:
    """With a heap for each thread, glibc keeps what the database's threads free, and memory creeps up."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


class ThreadPools:
    """A pool for each attempt, in place of the event loop's default executor.

    `asyncio.to_thread` and the lookup of host names share that executor, which has a few threads. Tools that filled it
    would keep every other run from its own tools, and from connecting to the model.
    """

    def __init__(self) -> None:
        self._open: set[ThreadPoolExecutor] = set()

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Route the running loop's work by who asks for it. The host's own still goes to the host's executor."""
        # Not `set_default_executor`: a loop doesn't tell which executor it has, so that could never be put back.
        loop: Any = asyncio.get_running_loop()
        original = loop.run_in_executor

        def run_in_executor(executor: Executor | None, func: Callable[..., Any], *args: Any) -> Any:
            # A task that a tool started may outlive the attempt, and its pool.
            is_ours = executor is None and _pool.get() in self._open
            return original(_pool.get() if is_ours else executor, func, *args)

        loop.run_in_executor = run_in_executor
        try:
            yield
        finally:
            loop.run_in_executor = original

    @contextmanager
    def one_for_this_task(self) -> Iterator[None]:
        """A pool for the current task and those that it starts. It has no threads until it is used."""
        pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="warmloop-run")
        self._open.add(pool)
        _pool.set(pool)
        try:
            yield
        finally:
            self._open.remove(pool)
            pool.shutdown(wait=False)
