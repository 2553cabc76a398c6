"""What durability costs: latency, conversations in flight, throughput and memory. The model is emulated.

    python benchmarks/worker.py [--postgres] [--runs 10000]

The worker is a real `warmloop serve`. It shares the machine with its database, the emulator and the clients.
"""

import argparse
import asyncio
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import anyio
import psutil

from warmloop import Agent, tool
from warmloop.testing import Emulator, Say, Turn, Use

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests" / "worker"))
from worker_kit import TOKEN, Client, Postgres, Process  # noqa: E402

STEPS, ROUNDS, IN_FLIGHT, CLIENTS = 20, 15, 500, 20
everyone = asyncio.Barrier(IN_FLIGHT)


@tool
async def fetch() -> str:
    """Fetch a record of 2 kB."""
    return "word " * 400


@tool
async def meet() -> str:
    """End only when all the conversations are here at once."""
    await everyone.wait()
    return "Met."


agent = Agent(tools=[fetch, meet])


async def run_in_memory() -> None:
    """The baseline: the same agent in a process of its own, with no store. It does a run for each line it gets."""
    async with agent:
        for prompt in sys.stdin:
            print((await agent.run(prompt.strip())).status, flush=True)


class Model:
    """Plays prompts such as `fetch 20`, and notes when each request came."""

    def __init__(self) -> None:
        self.arrivals: dict[str, list[float]] = defaultdict(list)

    def __call__(self, turn: Turn) -> Say | Use:
        name, times, *label = turn.prompt.split()
        if label:
            self.arrivals[turn.prompt].append(time.perf_counter())
        return Use(name, {}) if turn.step < int(times) else Say("Done.")

    def step_ms(self, label: str) -> float:
        runs = (times for prompt, times in self.arrivals.items() if label in prompt)
        return 1000 * statistics.median(later - earlier for times in runs for earlier, later in pairwise(times))


def report(what: str, figure: str) -> None:
    print(f"{what:<38}{figure}   (load {os.getloadavg()[0]:.1f})", flush=True)


async def complete(client: Client, conversation: str, prompt: str) -> None:
    ending = (await client.events(await client.say(conversation, prompt)))[-1].data
    assert ending["status"] == "completed", ending


async def measure_steps(client: Client, model: Model, environment: dict[str, str]) -> None:
    command = [sys.executable, __file__, "--baseline"]
    async with await anyio.open_process(command, env=environment, stderr=subprocess.DEVNULL) as baseline:
        assert baseline.stdin
        assert baseline.stdout
        for n in range(ROUNDS):
            await baseline.stdin.send(f"fetch {STEPS} library{n}\n".encode())
            assert await baseline.stdout.receive() == b"completed\n"
            await complete(client, f"steps{n}", f"fetch {STEPS} worker{n}")
    library, worker = model.step_ms("library"), model.step_ms("worker")
    report("a turn and a tool call", f"{worker:.1f} ms, against {library:.1f} in memory: +{worker - library:.1f} ms")


async def measure_first_events(client: Client) -> None:
    delays: dict[str, list[float]] = defaultdict(list)
    for n in range(100):
        start, seen = time.perf_counter(), {}
        async with client.stream("GET", f"/v1/runs/{await client.say(f'first{n}', 'fetch 0')}/events") as stream:
            async for line in stream.aiter_lines():
                seen.setdefault(line, 1000 * (time.perf_counter() - start))
        for name in ("run_started", "text_delta"):
            delays[name].append(seen[f"event: {name}"])
    for name, times in delays.items():
        report(f"POST to {name}", f"median {statistics.median(times):.0f} ms, p95 {sorted(times)[94]:.0f} ms")


async def with_clients(url: str, count: int, work: Callable[[Client, int], Awaitable[None]]) -> float:
    async def one(n: int) -> None:
        async with Client(url) as client:
            await work(client, n)

    start = time.perf_counter()
    async with anyio.create_task_group() as tasks:
        for n in range(count):
            tasks.start_soon(one, n)
    return time.perf_counter() - start


def megabytes(process: psutil.Process) -> int:
    return round(process.memory_info().rss / 2**20)


def cpu_seconds(process: psutil.Process) -> float:
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


async def measure_load(url: str, processes: dict[str, psutil.Process], runs: int, api: Emulator) -> None:
    numbers, sizes = iter(range(1, runs + 1)), []
    before = {name: cpu_seconds(process) for name, process in processes.items()}

    async def work(client: Client, _: int) -> None:
        for n in numbers:
            await complete(client, f"load{n}", "fetch 1")
            if n % (runs // 10) == 0:
                sizes.append(megabytes(processes["worker"]))
                api.requests.clear()

    seconds = await with_clients(url, CLIENTS, work)
    report(f"{runs} runs of two turns and a call", f"{runs / seconds:.0f} a second")
    for name, process in processes.items():
        report(f"CPU of the {name} for each", f"{1000 * (cpu_seconds(process) - before[name]) / runs:.1f} ms")
    report("worker's MiB after each tenth", " ".join(map(str, sizes)))


async def main(on_postgres: bool, runs: int) -> None:
    with ExitStack() as stack:
        folder, processes = stack.enter_context(tempfile.TemporaryDirectory()), {}
        database = f"sqlite:///{folder}/warmloop.db"
        if on_postgres:
            postgres = Postgres()
            stack.callback(shutil.rmtree, postgres.folder)
            postgres.start()
            stack.callback(postgres.crash)
            database = postgres.new_database()
            processes["database"] = psutil.Process(postgres.pid)
        api = stack.enter_context(Emulator(model := Model()))
        environment = {"PYTHONPATH": str(HERE), "WARMLOOP_TOKEN": TOKEN, "WARMLOOP_DATABASE_URL": database}
        environment |= {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "emulator"}
        worker = Process(["worker:agent", "--concurrency", str(IN_FLIGHT)], folder, environment)
        stack.callback(worker.process.kill)
        await worker.ready()
        processes["worker"] = psutil.Process(worker.process.pid)

        await measure_steps(worker.client, model, environment)
        await measure_first_events(worker.client)
        await measure_load(worker.url, processes, runs, api)
        seconds = await with_clients(worker.url, IN_FLIGHT, lambda client, n: complete(client, f"all{n}", "meet 1"))
        report(f"{IN_FLIGHT} in flight at once", f"all done in {seconds:.1f} s, {megabytes(processes['worker'])} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true", help="start a Postgres server and use it, not SQLite")
    parser.add_argument("--runs", type=int, default=10_000)
    parser.add_argument("--baseline", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    asyncio.run(run_in_memory() if options.baseline else main(options.postgres, options.runs))
