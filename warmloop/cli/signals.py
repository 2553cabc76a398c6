"""A signal cancels the work instead of killing it, so servers are stopped and the conversation is saved."""

import asyncio
import math
import signal
import sys
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import anyio

from warmloop.cli.exits import killed_by

T = TypeVar("T")

_BLOCKED_AFTER_SECONDS = 1.0


@contextmanager
def cancelled_by(*signals: signal.Signals) -> Iterator[list[int]]:
    """Cancel the block on any of these signals, and collect those that came. The innermost block gets a signal."""
    loop = asyncio.get_running_loop()
    received: list[int] = []
    first_came = math.inf

    def handle(number: int, _frame: object) -> None:
        nonlocal first_came
        if time.monotonic() - first_came > _BLOCKED_AFTER_SECONDS and not scope.cancel_called:
            raise KeyboardInterrupt  # some code is blocking the event loop, so nothing else can reach it
        first_came = min(first_came, time.monotonic())
        received.append(number)
        loop.call_soon_threadsafe(scope.cancel)

    with anyio.CancelScope() as scope:
        before = {each: signal.signal(each, handle) for each in signals}
        try:
            yield received
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)


def run_until_stopped(command: Awaitable[T]) -> T | int:
    """Return what the command returns, or the exit code for the signal that cancelled it."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under `nohup`
        signals.append(signal.SIGHUP)

    async def watch() -> T | int:
        with cancelled_by(*signals) as received:
            return await command
        return killed_by(received[0])

    return anyio.run(watch)
