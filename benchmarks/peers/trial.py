"""One system in a fresh process with an empty environment, against a fresh emulator in this one."""

import asyncio
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from starlette.types import Message, Receive, Scope, Send

from peers.model import ScriptedModel
from peers.systems import HERE, System
from peers.workloads import Exchange, Task, Workload
from warmloop.testing import Emulator
from warmloop.testing.app import App
from warmloop.testing.server import Server

SECONDS_PER_EVENT = 0.001


class PacedEmulator(Emulator):
    """An emulator that notes when each request arrives, and can send a stream one event at a time."""

    paced = False

    def __enter__(self) -> Self:
        self._app, self._arrivals = App(self), dict[int, float]()
        self._server = Server(self._handle, self.host, self.port)
        return self

    @property
    def first_turn_arrived(self) -> float:
        return next(self._arrivals[index] for index, request in enumerate(self.requests) if not request.is_probe)

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_slowly(message: Message) -> None:
            *events, rest = message.get("body", b"").split(b"\n\n")
            for event in events:
                await send(message | {"body": event + b"\n\n", "more_body": True})
                await asyncio.sleep(SECONDS_PER_EVENT)
            await send(message | {"body": rest} if events else message)

        self._arrivals[len(self.requests)] = time.perf_counter()
        await self._app(scope, receive, send_slowly if self.paced else send)


@dataclass(frozen=True)
class Report:
    """What a driver says after a prompt. Times are in seconds."""

    error: str | None
    cpu: float
    cpu_so_far: float
    megabytes: float


@dataclass(frozen=True)
class Trial:
    api: PacedEmulator
    model: ScriptedModel
    process: "subprocess.Popen[str]"
    started: float

    def play(self, task: Task) -> Report:
        """Run one conversation to its end or its first error."""
        for index, exchange in enumerate(task):
            if (report := self._ask(exchange, opens=index == 0)).error:
                break
        return report

    def _ask(self, exchange: Exchange, *, opens: bool) -> Report:
        clock = self.api.clock
        clock.advance(exchange.pause)
        self.model.begin(exchange, opens=opens)
        calls = [{"name": s.name, "result_chars": s.result_chars, "seconds": s.seconds} for s in exchange.steps]
        self.tell(prompt=exchange.prompt, opens=opens, calls=calls, now=clock())
        while "now" in (message := self._listen()):  # A call takes time.
            clock.advance(message["now"] - clock())
            self.tell(now=clock())
        return Report(**message)

    def _listen(self) -> Any:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the driver stopped: {self.process.args}")
        return json.loads(line)

    def tell(self, **message: Any) -> None:
        print(json.dumps(message), file=self.process.stdin, flush=True)


@contextmanager
def start(system: System, workload: Workload, *, is_told: bool = True, **emulator: Any) -> Iterator[Trial]:
    model = ScriptedModel(is_told=is_told)
    with TemporaryDirectory() as home, PacedEmulator(model, summary=model.forget, **emulator) as api:
        catalog = Path(home, "tools.jsonl")
        catalog.write_text("".join(f"{json.dumps(row)}\n" for row in workload.tools))
        command, started = [system.python, "-m", f"peers.drivers.{system.driver}"], time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=HERE.parent, env={"HOME": home}, text=True, **pipes) as process:
            trial = Trial(api, model, process, started)
            task = {"system": workload.system, "catalog": str(catalog), "is_coding": workload.is_coding}
            trial.tell(url=api.url, options=system.options, **task)
            yield trial
