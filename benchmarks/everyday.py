"""The CPU time of what users call outside the loop, on a small and a large input.

    python benchmarks/everyday.py

The model is the emulator, in a process of its own. Work that is linear has a ratio near that of the two sizes.
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import anyio
from anthropic import AsyncAnthropic

from warmloop import Agent, Conversation, FileStore, Tool
from warmloop.telemetry.report import write_report
from warmloop.testing import Call, Emulator, Say, Step, Turn

Job = Callable[[], Awaitable[object]]
DUMP = Tool("dump", "Give text.", {"type": "object"}, lambda arguments: "Line of text.\n" * (arguments["bytes"] // 14))


def model(turn: Turn) -> Step:
    """The system prompt says how many calls to make, and how large their results are."""
    calls, size = map(int, turn.body["system"][0]["text"].split())
    return Call("dump", {"bytes": size}) if turn.step < calls else Say("Done")


def emulate(pipe: Connection) -> None:
    with Emulator(model) as api:
        pipe.send(api.url)
        pipe.recv()


async def milliseconds(job: Job) -> float:
    timings = []
    for _ in range(3):
        start = time.process_time()
        await job()
        timings.append(1000 * (time.process_time() - start))
    return min(timings)


async def jobs(client: AsyncAnthropic, folder: Path, scale: int) -> dict[str, Job]:
    def agent(calls: int, size: int) -> Agent[None]:
        return Agent(system=f"{calls} {size}", tools=[DUMP], client=client, max_turns=None)

    conversation = (await agent(scale, 1_000).run("Go")).conversation
    saved, store = conversation.to_json(), FileStore(folder / f"{scale}.jsonl")
    await store.save(conversation)

    async def at_once() -> None:
        async with agent(2, 1_000) as shared, anyio.create_task_group() as tasks:
            for _ in range(scale):
                tasks.start_soon(shared.run, "Go")

    def blocking(work: Callable[[], object]) -> Job:
        return partial(anyio.to_thread.run_sync, work)

    return {
        "`to_json`, N turns": blocking(conversation.to_json),
        "`from_json`, N turns": blocking(partial(Conversation.from_json, saved)),
        "`FileStore.load`, N turns": blocking(store.load),
        "`transcript`, N turns": blocking(conversation.transcript),
        "A report, N turns": blocking(partial(write_report, conversation, folder / "report.html")),
        "A run with one result of N times 10 KB": partial(agent(1, scale * 10_000).run, "Go"),
        "N conversations at once, of 3 requests each": at_once,
    }


def command_seconds(*arguments: str, folder: Path) -> float:
    timings = []
    for _ in range(3):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], cwd=folder, check=True, capture_output=True)
        timings.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(timings)


async def main(url: str, folder: Path) -> None:
    async with AsyncAnthropic(api_key="dummy", base_url=url) as client:
        small, large = await jobs(client, folder, 100), await jobs(client, folder, 1_000)
        print("| | N = 100 | N = 1,000 | Ratio |\n|---|---|---|---|")
        for name in small:
            less, more = await milliseconds(small[name]), await milliseconds(large[name])
            print(f"| {name} | {less:,.1f} ms | {more:,.1f} ms | {more / less:.1f} |", flush=True)


def commands(folder: Path) -> None:
    rows = (f'{{"name": "get_{number}", "description": "Get one.", "input_schema": {{}}}}\n' for number in range(1_000))
    (folder / "tools.jsonl").write_text("".join(rows))
    print("\n| A new process | Seconds |\n|---|---|")
    for code in ("import warmloop", "import anthropic", "from warmloop import Agent"):
        print(f"| `{code}` | {command_seconds('-c', code, folder=folder):.2f} |")
    tools = [f"tools {each} --catalog tools.jsonl" for each in ("list", "search get", "lint")]
    for command in ("--help", "run --help", "demo", "report 1000.jsonl", *tools):
        print(f"| `warmloop {command}` | {command_seconds('-m', 'warmloop', *command.split(), folder=folder):.2f} |")


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=emulate, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, ours.recv(), Path(scratch))
        commands(Path(scratch))
