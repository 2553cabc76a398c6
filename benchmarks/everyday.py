"""The CPU time of what users call outside the loop, on a small and a large input, and the time of each command.

    python benchmarks/everyday.py [--only "at once"]

The model is the emulator, in a process of its own. Work that is linear has a ratio near that of the two sizes.
"""

import argparse
import json
import multiprocessing
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path

import anyio
from anthropic import AsyncAnthropic, DefaultAioHttpClient

from warmloop import Agent, Conversation, FileStore, Tool
from warmloop.telemetry.report import write_report
from warmloop.testing import Call, Emulator, Say, Step, Turn

Job = Callable[[], Awaitable[object]]
DUMP = Tool("dump", "Give text.", {"type": "object"}, lambda arguments: "Line of text.\n" * (arguments["bytes"] // 14))
SERVER = Path(__file__).resolve().parents[1] / "tests" / "servers" / "rough.py"
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
COMMANDS = {  # with what each prints once it is ready, if it doesn't end by itself
    "--help": "",
    "run --help": "",
    "demo": "",
    "run Go": "",
    "run Go --mcp-config mcp.json": "",
    "chat": ">",
    "doctor": "",
    "report 1000.jsonl": "",
    **{f"tools {each} --catalog tools.jsonl": "" for each in ("list", "search get", "lint")},
    "serve --port 0": '"Serving."',
    "report --database sqlite:///warmloop.db 1000.jsonl": "",
    "mcp --mcp-config mcp.json": '"serverInfo"',
    "emulate --port 0": "http://",
}


def model(turn: Turn) -> Step:
    """The system prompt says how many calls to make, and how large their results are. A command's makes none."""
    order = re.search(r"calls=(\d+) size=(\d+)", str(turn.body.get("system")))
    calls, size = map(int, order.groups()) if order else (0, 0)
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
        return Agent(system=f"{calls=} {size=}", tools=[DUMP], client=client, max_turns=None)

    conversation = (await agent(scale, 1_000).run("Go")).conversation
    saved, store = conversation.to_json(), FileStore(folder / f"{scale}.jsonl")
    await store.save(conversation)

    async def at_once(client: AsyncAnthropic) -> None:
        async with replace(agent(2, 1_000), client=client) as shared, anyio.create_task_group() as tasks:
            for _ in range(scale):
                tasks.start_soon(shared.run, "Go")

    async def in_batches() -> None:
        """The best of three batches of 100 is one that the garbage collector spared. Here it has its share of both."""
        for _ in range(1_000 // scale):
            await at_once(client)

    async def on_aiohttp() -> None:
        async with client.with_options(http_client=DefaultAioHttpClient()) as other:
            await at_once(other)

    def blocking(work: Callable[[], object]) -> Job:
        return partial(anyio.to_thread.run_sync, work)

    return {
        "`to_json`, N turns": blocking(conversation.to_json),
        "`from_json`, N turns": blocking(partial(Conversation.from_json, saved)),
        "`FileStore.load`, N turns": blocking(store.load),
        "`transcript`, N turns": blocking(conversation.transcript),
        "A report, N turns": blocking(partial(write_report, conversation, folder / "report.html")),
        "A run with one result of N times 10 KB": partial(agent(1, scale * 10_000).run, "Go"),
        "N conversations at once, of 3 requests each": partial(at_once, client),
        "1,000 such conversations, N at once": in_batches,
        **({"N at once, on aiohttp": on_aiohttp} if find_spec("aiohttp") else {}),
    }


async def main(url: str, folder: Path, only: str) -> None:
    async with AsyncAnthropic(api_key="dummy", base_url=url) as client:
        small, large = await jobs(client, folder, 100), await jobs(client, folder, 1_000)
        print("| | N = 100 | N = 1,000 | Ratio |\n|---|---|---|---|")
        for name in (each for each in small if only in each):
            less, more = await milliseconds(small[name]), await milliseconds(large[name])
            print(f"| {name} | {less:,.1f} ms | {more:,.1f} ms | {more / less:.1f} |", flush=True)


def launch(arguments: list[str], folder: Path, url: str, ready: str) -> tuple[float, float]:
    """The seconds on the clock and of CPU until Python ends, or until it prints `ready`."""
    environment = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": "dummy", "WARMLOOP_CACHE_DIR": str(folder)}
    ours, theirs = os.openpty() if "chat" in arguments else [end.detach() for end in socket.socketpair()]
    if "mcp" in arguments:
        os.write(
            ours, json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}).encode() + b"\n"
        )
    start, used, output = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), b""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, cwd=folder, env=environment) as process:
        os.close(theirs)
        while not (is_ready := ready and ready.encode() in output) and (more := os.read(ours, 65_536)):
            output += more
        seconds = time.perf_counter() - start
        if is_ready:
            process.kill()
    os.close(ours)
    assert is_ready if ready else process.returncode == 0, output
    return seconds, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def commands(url: str, folder: Path) -> None:
    tools = [{"name": f"get_{number}", "description": "Get one.", "inputSchema": {}} for number in range(1_000)]
    (folder / "tools.jsonl").write_text("\n".join(map(json.dumps, tools)).replace("inputSchema", "input_schema"))
    (folder / "server.json").write_text(json.dumps({"tools": tools}))
    server = {"command": sys.executable, "args": [str(SERVER), "server.json"]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"records": server}}))

    def row(title: str, arguments: list[str], ready: str = "") -> None:
        clock, cpu = map(min, zip(*(launch(arguments, folder, url, ready) for _ in range(3)), strict=True))
        print(f"| `{title}`{', until ready' if ready else ''} | {clock:.2f} s | {cpu:.2f} s |", flush=True)

    print("\n| A new process | On the clock | CPU |\n|---|---|---|")
    for code in ("import warmloop", "import anthropic", "from warmloop import Agent"):
        row(code, ["-c", code])
    for command, ready in COMMANDS.items():
        row(f"warmloop {command}", ["-m", "warmloop", *command.split()], ready)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="only the rows of the first table whose titles have these words")
    only = parser.parse_args().only
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=emulate, args=(theirs,), daemon=True).start()
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, url := ours.recv(), Path(scratch), only)
        if not only:
            commands(url, Path(scratch))
