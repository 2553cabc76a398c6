"""CPU per request, beside bare requests through the SDK's client.

    python benchmarks/overhead.py DATA

DATA is as for recall.py, and the task is that of catalog_size.py, among 1,000 tools. The emulator has its own process.
A bare request sends what warmloop sent, and reads the events. It assembles no reply, and runs no search or tool.
`messages.create` is the SDK's method for that. `post` is the least that the client can do: it is given the body as
bytes, and yields plain JSON.
"""

import argparse
import json
import multiprocessing
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import anyio
from anthropic import AsyncAnthropic, AsyncStream
from catalog_size import SYSTEM, TASK, sample
from recall import read_tools

from warmloop import Agent
from warmloop.testing import Call, Emulator, Reply, Say, Search, Step, Turn

Json = dict[str, Any]
Job = Callable[[], Awaitable[object]]
ROUNDS = 40
REPLIES = {"Calls alone": 0, "400 characters before each call": 400, "4,000 characters before each call": 4_000}
CALLS = [(name, arguments, query) for name, arguments, query, times in TASK for _ in range(times)]


def model(turn: Turn) -> Step:
    """The prompt says how many calls to make, and how many characters to write before each."""
    calls, characters = map(int, turn.body["messages"][0]["content"][0]["text"].split())
    blocks = (block for message in turn.body["messages"] for block in message["content"])
    made = sum(block.get("name", "").startswith("mcp__") for block in blocks)
    if made == calls:
        return Say("a" * max(characters, 200))
    name, arguments, query = CALLS[made]
    if name not in turn.shown:
        return Search(name if any(result.name == "search_tools" for result in turn.results) else query)
    return Reply(*[Say("w" * characters)] * bool(characters), Call(name, arguments))


def emulate(pipe: Connection) -> None:
    with Emulator(model) as api:
        pipe.send(api.url)
        while pipe.recv():
            api.assert_healthy(rewrites=None)  # a bare request repeats an earlier one
            pipe.send([request.body for request in api.requests])
            api.requests.clear()


async def create(client: AsyncAnthropic, bodies: Sequence[Json]) -> None:
    for body in bodies:
        async for _ in await client.messages.create(**body):
            pass


async def post(client: AsyncAnthropic, bodies: Sequence[bytes]) -> None:
    for body in bodies:
        options: Json = {"content": body, "cast_to": object, "stream": True, "stream_cls": AsyncStream[object]}
        async for _ in await client.post("/v1/messages", **options):
            pass


async def measure(job: Job, pipe: Connection) -> tuple[float, list[Json]]:
    """The milliseconds of CPU for each request of a job, and their bodies."""
    start = time.process_time()
    await job()
    spent = time.process_time() - start
    pipe.send(True)
    bodies = pipe.recv()
    return 1000 * spent / len(bodies), bodies


async def main(data: Path, pipe: Connection) -> None:
    connect = partial(AsyncAnthropic, api_key="dummy", base_url=pipe.recv())
    tools = sample(read_tools(data, "large"), 1_000)
    print("| Replies | warmloop | `messages.create` | Ratio | `post` | Ratio |\n|---|---|---|---|---|---|")
    async with connect() as client, connect() as bare, Agent(system=SYSTEM, tools=tools, client=client) as agent:
        for title, characters in REPLIES.items():
            converse = partial(agent.run, f"{len(CALLS)} {characters}")
            await measure(converse, pipe)  # the first builds the index, and probes the endpoint
            _, bodies = await measure(converse, pipe)
            jobs = (
                converse,
                partial(create, bare, bodies),
                partial(post, bare, [json.dumps(each).encode() for each in bodies]),
            )
            # They take turns, so that a change in the machine's load falls on all alike.
            rounds = [[(await measure(job, pipe))[0] for job in jobs] for _ in range(ROUNDS)]
            ours, *others = map(median, zip(*rounds, strict=True))
            cells = (f"{each:.2f} ms | {ours / each:.2f}" for each in others)
            print(f"| {title} | {ours:.2f} ms | {' | '.join(cells)} |", flush=True)
    pipe.send(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.Process(target=emulate, args=(theirs,), daemon=True).start()
    theirs.close()
    anyio.run(main, data, ours)
