"""The settings that a test and the server's thread share. Each request reads them afresh, so a test may change them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import anyio

from warmloop.testing.api.response import Summary
from warmloop.testing.gateway.faults import Fault
from warmloop.testing.record import Request
from warmloop.testing.script.steps import Script


class Clock:
    """Seconds, which pass only when told to unless `realtime`."""

    def __init__(self, start: float = 1_800_000_000, *, realtime: bool = False) -> None:
        self._realtime = realtime
        self._offset = 0 if realtime else start
        self._sleepers: set[Callable[[], object]] = set()

    def __call__(self) -> float:
        return self._offset + (time.time() if self._realtime else 0)

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError(f"the clock can't go back, but was asked to advance by {seconds}")
        self._offset += seconds
        for wake in self._sleepers.copy():
            with suppress(RuntimeError):  # its event loop has closed meanwhile
                wake()

    async def sleep(self, seconds: float) -> None:
        """Wait until this clock has moved on by so much. An agent's refreshes go by this."""
        end, moved = self() + seconds, asyncio.Event()
        self._sleepers.add(wake := partial(asyncio.get_running_loop().call_soon_threadsafe, moved.set))
        try:
            while (left := end - self()) > 0:
                with anyio.move_on_after(left if self._realtime else None):
                    await moved.wait()
                moved.clear()
        finally:
            self._sleepers.remove(wake)


class Settings:
    """An emulator's settings, and its record of requests.

    Args:
        script: Steps to play from the start for each conversation, or a function from a `Turn` to a step.
        thinking: Start each reply with a signed thinking block.
        faults: The ways in which the endpoint misbehaves.
        latency: Real seconds before each response begins.
        window: The context window, in place of the model's.
        summary: The reply to a request for a summary: a step, or a function from a `Turn` to one.
        aliases: Other names for models, such as `{"claude-prod": "claude-opus-5"}`.
        inference_geo: The workspace's default for requests that name none. "us" costs a tenth more.
        clock: The time by which cache entries expire.
        host: The address to listen on.
        port: The port to listen on; by default a free one.
    """

    def __init__(
        self,
        script: Script = (),
        *,
        thinking: bool = False,
        faults: Iterable[Fault | str] = (),
        latency: float = 0,
        window: int | None = None,
        summary: Summary = None,
        aliases: Mapping[str, str] | None = None,
        inference_geo: str | None = None,
        clock: Clock | None = None,
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        self.script_version = 0
        self.script = script
        self.thinking = thinking
        self.faults = {Fault(fault) for fault in faults}
        self.latency = latency
        self.window = window
        self.summary = summary
        self.aliases = dict(aliases or {})
        self.inference_geo = inference_geo
        self.clock = clock or Clock()
        self.host = host
        self.port = port
        self.requests: list[Request] = []
        """The requests for a message, in order of arrival."""
        self.token_counts: list[Request] = []
        """The requests to `count_tokens`."""

    @property
    def script(self) -> Script:
        """Assigning a script starts it from its first step, in conversations under way too."""
        return self._script

    @script.setter
    def script(self, script: Script) -> None:
        self._script = script
        self.script_version += 1
