"""A signal cancels the work and never cuts it short, so servers are stopped and the conversation is saved."""

import asyncio
import signal
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio

from warmloop.cli.exits import killed_by


@contextmanager
def cancelled_by(*signals: signal.Signals) -> Iterator[list[int]]:
    """Cancel the block on any of these signals, and collect those that came. The innermost block gets a signal."""
    loop = asyncio.get_running_loop()
    received: list[int] = []

    def handle(number: int, _frame: object) -> None:
        received.append(number)
        loop.call_soon_threadsafe(scope.cancel)

    with anyio.CancelScope() as scope:
        # One that is ignored stays so, as `nohup` intends.
        before = {each: signal.signal(each, handle) for each in signals if signal.getsignal(each) != signal.SIG_IGN}
        try:
            yield received
        finally:
            for each, handler in before.items():
                signal.signal(each, handler)


def run_until_stopped(command: Awaitable[Any]) -> Any:
    """Return what the command returns, or the exit code for the signal that cancelled it."""

    async def watch() -> Any:
        with cancelled_by(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as received:
            return await command
        return killed_by(received[0])

    return anyio.run(watch)
