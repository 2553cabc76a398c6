"""CPU and bytes per request as the catalog grows, beside the SDK's bare streaming loop with the same tools deferred.

    python benchmarks/catalog_size.py DATA

DATA is as for recall.py. The emulator has its own process, so its CPU is not counted. Each conversation finds
three tools and makes eight calls, behind a system prompt of 8 KB, with results of 1 KB.
"""

import argparse
import multiprocessing
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median
from typing import Any

import anyio
from anthropic import AsyncAnthropic
from recall import read_tools

from warmloop import Agent, Tool
from warmloop.testing import Emulator, Say, Use
from warmloop.tools.builtin import SERVER_SEARCH_TOOLS
from warmloop.tools.schema.wire import UnusableToolError

SYSTEM, RESULT = "Answer briefly. " * 500, "A line of output. " * 56
TASK = [
    ("mcp__github__list_issues", {"owner": "a", "repo": "b"}, "list the issues of a github repository", 3),
    ("mcp__slack__slack_post_message", {"channel_id": "a", "text": "b"}, "post a message to slack", 2),
    ("mcp__grafana__list_datasources", {}, "list grafana datasources", 3),
]


def emulate(pipe: Connection) -> None:
    script = [Use(name, arguments, query=query) for name, arguments, query, calls in TASK for _ in range(calls)]
    with Emulator([*script, Say("All done. " * 20)]) as api:
        pipe.send(api.url)
        while pipe.recv():
            api.assert_healthy()
            pipe.send([request.size for request in api.requests])
            api.requests.clear()


async def answer(arguments: object) -> str:
    return RESULT


def sample(tools: Sequence[Tool], size: int) -> list[Tool]:
    needed = {name for name, *_ in TASK}
    shuffled = random.Random(size).sample(tools, len(tools))
    return [replace(tool, handler=answer) for tool in sorted(shuffled, key=lambda each: each.id not in needed)[:size]]


def bare_loop(client: AsyncAnthropic, tools: Sequence[Tool]) -> Callable[[], Awaitable[None]]:
    definitions: list[Any] = [SERVER_SEARCH_TOOLS["server_bm25"]]
    for tool in tools:
        try:
            definitions.append({**tool.wire.definition, "defer_loading": True})
        except UnusableToolError:
            continue

    async def converse() -> None:
        messages: list[Any] = [{"role": "user", "content": f"Go, {random.random()}"}]
        while True:
            request = {"system": SYSTEM, "tools": definitions, "messages": messages}
            async with client.messages.stream(model="claude-sonnet-5-6", max_tokens=1000, **request) as stream:
                reply = await stream.get_final_message()
            if not (calls := [block for block in reply.content if block.type == "tool_use"]):
                return
            results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]

    return converse


async def measure(converse: Callable[[], Awaitable[object]], pipe: Connection, repeats: int) -> str:
    """The first conversation builds the index and probes the endpoint, so it is left out."""
    timings = []
    for _ in range(1 + repeats):
        start = time.process_time()
        await converse()
        spent = time.process_time() - start
        pipe.send(True)
        sizes = pipe.recv()
        timings.append(1000 * spent / len(sizes))
    return f"{median(timings[1:]):.1f} ms, {fmean(sizes) / 1000:,.0f} KB"


async def main(data: Path, pipe: Connection) -> None:
    everything = read_tools(data, "large")
    print("| Tools | `reference` | `dispatch` | `server_bm25` | The SDK's loop |\n|---|---|---|---|---|")
    async with AsyncAnthropic(api_key="dummy", base_url=pipe.recv()) as client:
        for size in (60, 1_000, 9_100):
            tools, few = sample(everything, size), 1 if size > 1_000 else 5
            cells = []
            for delivery, repeats in (("reference", 15), ("dispatch", 15), ("server_bm25", few)):
                async with Agent(system=SYSTEM, tools=tools, client=client, delivery=delivery) as agent:
                    cells.append(await measure(lambda agent=agent: agent.run("Go"), pipe, repeats))
            cells.append(await measure(bare_loop(client, tools), pipe, few))
            print(f"| {len(tools):,} | {' | '.join(cells)} |", flush=True)
    pipe.send(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=emulate, args=(theirs,), daemon=True).start()
    theirs.close()
    anyio.run(main, parser.parse_args().data, ours)
