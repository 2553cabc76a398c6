"""The agent that `worker.py` measures. It uses only what every release has.

As a program, it is an application that mounts the worker, or with `--in-memory` the same agent with no store.
"""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from warmloop import Agent, tool

IN_FLIGHT = 500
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
    """Do a run for each line of input."""
    async with agent:
        for prompt in sys.stdin:
            print((await agent.run(prompt.strip())).status, flush=True)


def host() -> None:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.routing import Mount

    from warmloop.worker import Worker

    worker = Worker(agent, database=os.environ["WARMLOOP_DATABASE_URL"], concurrency=IN_FLIGHT)
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @asynccontextmanager
    async def lifespan(_: object) -> AsyncIterator[None]:
        async with worker:
            print(json.dumps({"event": "Serving.", "url": f"http://127.0.0.1:{listener.getsockname()[1]}/agent"}))
            sys.stdout.flush()
            yield

    app = Starlette(routes=[Mount("/agent", worker)], lifespan=lifespan)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=75)).run([listener])


if __name__ == "__main__":
    asyncio.run(run_in_memory()) if "--in-memory" in sys.argv else host()
