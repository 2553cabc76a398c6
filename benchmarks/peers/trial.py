"""One system in a fresh process with an empty environment, against a fresh emulator in this one."""

import asyncio
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from starlette.types import Message, Receive, Scope, Send

from peers.model import ScriptedModel
from peers.systems import HERE, System
from peers.workloads import Exchange, Task, Workload
from warmloop.testing import Emulator, Fault
from warmloop.testing.app import App
from warmloop.testing.server import Server

SECONDS_PER_EVENT = 0.001
SECONDS_PER_PROMPT = 20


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

    def play(self, task: Task, pauses: Sequence[float] = ()) -> Report:
        """Run one conversation to its end or its first error. `pauses` are the seconds before its prompts."""
        used = sorted({step.name for exchange in task for step in exchange.steps})
        for index, exchange in enumerate(task):
            self.api.clock.advance(pauses[index] if pauses else SECONDS_PER_PROMPT)
            if (report := self._ask(exchange, used, opens=index == 0)).error:
                break
        return report

    def _ask(self, exchange: Exchange, used: list[str], *, opens: bool) -> Report:
        self.model.begin(exchange, opens=opens)
        calls = [{"name": step.name, "result_chars": step.result_chars} for step in exchange.steps]
        self.tell(prompt=exchange.prompt, opens=opens, calls=calls, used=used, now=self.api.clock())
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise RuntimeError(f"the driver stopped: {self.process.args}")
        return Report(**json.loads(line))

    def tell(self, **message: Any) -> None:
        print(json.dumps(message), file=self.process.stdin, flush=True)


@contextmanager
def start(system: System, workload: Workload, faults: Iterable[Fault] = (), *, is_told: bool = True) -> Iterator[Trial]:
    model = ScriptedModel(is_told=is_told)
    with TemporaryDirectory() as home, PacedEmulator(model, summary=model.forget, faults=faults) as api:
        catalog = Path(home, "tools.jsonl")
        catalog.write_text("".join(f"{json.dumps(row)}\n" for row in workload.tools))
        command, started = [system.python, "-m", f"peers.drivers.{system.driver}"], time.perf_counter()
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=HERE.parent, env={"HOME": home}, text=True, **pipes) as process:
            trial = Trial(api, model, process, started)
            trial.tell(url=api.url, system=workload.system, catalog=str(catalog), options=system.options)
            yield trial
    print(f"{system.title}, {workload.title}: {time.perf_counter() - started:.0f} s", file=sys.stderr)
