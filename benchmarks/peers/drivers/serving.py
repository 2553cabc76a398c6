"""What every driver does alike: read its set-up, run a prompt for each line of input, and report on it.

It uses the standard library alone, and it measures from inside, so that only the system's own work is counted.
"""

import asyncio
import json
import resource
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Ask = Callable[[str, bool], Awaitable[None]]
"""Runs a prompt to its answer. The flag says whether it opens a new conversation."""
Wait = Callable[[float], Awaitable[None]]

KEY = "dummy"
MODEL = "claude-sonnet-5-6"
MAX_TOKENS = 64_000
MAX_TURNS = 1_000


@dataclass
class Setup:
    url: str
    system: str
    catalog: str
    is_coding: bool
    """Whether the tool stands for a coding agent's: it is always loaded, and its calls take time."""
    options: Json
    order: Json = field(default_factory=dict)
    """The line of input that is being served."""

    def now(self) -> float:
        return self.order.get("now", 0)

    def jump_to(self, moment: float) -> None:
        """Move the emulator's clock on, and wait until it has."""
        say({"now": moment})
        self.order |= json.loads(sys.stdin.readline())

    async def wait(self, seconds: float) -> None:
        self.jump_to(self.now() + seconds)

    def tools(self) -> Iterator[Json]:
        with Path(self.catalog).open(encoding="utf-8") as lines:
            yield from map(json.loads, lines)

    def handler(self, name: str, wait: Wait | None = None) -> Callable[..., Awaitable[str]]:
        """A tool that answers the next call expected of it, after the recorded time and at the recorded length."""

        async def answer(**arguments: Any) -> str:
            expected = next(call for call in self.order["calls"] if call["name"] == name)
            self.order["calls"].remove(expected)
            if expected["seconds"]:
                await (wait or self.wait)(expected["seconds"])
            return "r" * max(expected["result_chars"], 1)

        return answer

    @property
    def ttl(self) -> Any:
        return self.options.get("ttl", "5m")

    @property
    def compaction(self) -> Json:
        """The request field for the API's threshold compaction, if that is asked for."""
        if "compact_at" not in self.options:
            return {}
        edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": self.options["compact_at"]}}
        return {"context_management": {"edits": [edit]}}


def say(message: Json) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


def peak_megabytes() -> float:
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, `ru_maxrss` starts at the parent's size.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def serve(system: Callable[[Setup], AbstractAsyncContextManager[Ask]]) -> None:
    asyncio.run(_serve(system))


async def _serve(system: Callable[[Setup], AbstractAsyncContextManager[Ask]]) -> None:
    sys.stdout = sys.stderr
    setup = Setup(**json.loads(sys.stdin.readline()))
    async with system(setup) as ask:
        while line := await asyncio.to_thread(sys.stdin.readline):
            setup.order = json.loads(line)
            error, start = None, time.process_time()
            try:
                await ask(setup.order["prompt"], setup.order["opens"])
            except Exception as failure:
                error = f"{type(failure).__name__}: {failure}"
            end = time.process_time()
            if not error and setup.order["calls"]:
                error = f"{setup.order['calls'][0]['name']} was never run"
            say({"error": error, "cpu": end - start, "cpu_so_far": end, "megabytes": peak_megabytes()})
