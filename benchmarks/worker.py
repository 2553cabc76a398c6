"""What durability costs: latency, conversations in flight, throughput and memory. The model is emulated.

    python benchmarks/worker.py [--postgres] [--mounted] [--runs 10000 | --long | --against CHECKOUT]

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
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import anyio
import psutil
from worker_app import IN_FLIGHT

from warmloop.testing import Emulator, Say, Turn, Use

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests" / "worker"))
from worker_kit import TOKEN, Client, Postgres, Process  # noqa: E402

APP = HERE / "worker_app.py"
STEPS, ROUNDS, CLIENTS, PAIRS = 20, 15, 20, 3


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
    command = [sys.executable, APP, "--in-memory"]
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


async def measure_beside(workers: dict[str, Process], api: Emulator) -> None:
    """In alternating batches, so that both meet the same machine. The first warms them up."""
    batches, size, seconds = 6, 200, dict.fromkeys(workers, 0.0)
    for batch in range(batches + 1):
        for name, worker in workers.items():
            names = iter([f"beside{batch}-{n}" for n in range(size)])

            async def work(client: Client, _: int, names: Iterator[str] = names) -> None:
                for conversation in names:
                    await complete(client, conversation, "fetch 1")

            before = cpu_seconds(process := psutil.Process(worker.process.pid))
            await with_clients(worker.url, CLIENTS, work)
            seconds[name] += cpu_seconds(process) - before if batch else 0
            api.requests.clear()
    ours, theirs = (1000 * each / (batches * size) for each in seconds.values())
    report("CPU for a run, beside the other's", f"{ours:.1f} ms, against {theirs:.1f}: {ours / theirs:.2f} times")


async def measure_long_conversations(worker: Process, api: Emulator) -> None:
    """The 40 runs round a conversation's 400th against those round another's 40th, in turn."""
    process, seconds = psutil.Process(worker.process.pid), {40: 0.0, 400: 0.0}

    async def converse(conversation: str, runs: int) -> float:
        before = cpu_seconds(process)
        for _ in range(runs):
            await complete(worker.client, conversation, "fetch 1")
            api.requests.clear()
        return cpu_seconds(process) - before

    for pair in range(PAIRS):
        for nth in seconds:
            await converse(f"long{pair}-{nth}", nth - 20)
        for nth in (40, 400, 400, 40) * 5:
            seconds[nth] += await converse(f"long{pair}-{nth}", 4)
    early, late = (1000 * each / (40 * PAIRS) for each in seconds.values())
    report("CPU for the 400th run, and the 40th", f"{late:.1f} ms, against {early:.1f}: {late / early:.2f} times")


async def main(options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        folder, processes, postgres = stack.enter_context(tempfile.TemporaryDirectory()), {}, None
        if options.postgres:
            postgres = Postgres()
            stack.callback(shutil.rmtree, postgres.folder)
            postgres.start()
            stack.callback(postgres.crash)
            processes["database"] = psutil.Process(postgres.pid)
        api = stack.enter_context(Emulator(model := Model()))
        environment = {"WARMLOOP_TOKEN": TOKEN, "ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "emulator"}

        async def start(name: str, checkout: Path) -> Process:
            database = postgres.new_database() if postgres else f"sqlite:///{folder}/{name}.db"
            path = os.pathsep.join(filter(None, [str(checkout), str(HERE), os.environ.get("PYTHONPATH")]))
            variables = environment | {"PYTHONPATH": path, "WARMLOOP_DATABASE_URL": database}
            if options.mounted:
                worker = Process([APP], folder, variables, command=[sys.executable])
            else:
                worker = Process(["worker_app:agent", "--concurrency", str(IN_FLIGHT)], folder, variables)
            stack.callback(worker.process.kill)
            await worker.ready()
            return worker

        worker = await start("ours", HERE.parent)
        processes["worker"] = psutil.Process(worker.process.pid)
        if options.against:
            await measure_beside({"ours": worker, "theirs": await start("theirs", options.against)}, api)
        elif options.long:
            await measure_long_conversations(worker, api)
        else:
            await measure_steps(worker.client, model, environment)
            await measure_first_events(worker.client)
            await measure_load(worker.url, processes, options.runs, api)
            took = await with_clients(worker.url, IN_FLIGHT, lambda client, n: complete(client, f"all{n}", "meet 1"))
            report(f"{IN_FLIGHT} in flight at once", f"all done in {took:.1f} s, {megabytes(processes['worker'])} MiB")


def checkout_at(text: str) -> Path:
    if not ((folder := Path(text).resolve()) / "warmloop" / "worker").is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a checkout of warmloop")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--postgres", action="store_true", help="start a Postgres server and use it, not SQLite")
    parser.add_argument("--mounted", action="store_true", help="mount the worker in a Starlette application")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--runs", type=int, default=10_000)
    which.add_argument("--long", action="store_true", help="compare a conversation's 400th run with its 40th")
    which.add_argument(
        "--against",
        type=checkout_at,
        metavar="CHECKOUT",
        help="compare the CPU for a run with another checkout's, whose dependencies must be installed too",
    )
    asyncio.run(main(parser.parse_args()))
