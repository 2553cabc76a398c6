"""The agent that the worker's tests serve. Its tools note each call in a file, which outlives their process."""

import os
import signal
from pathlib import Path

import anyio

from warmloop import Agent, tool


async def act(name, plan, step):
    """A tool goes on for as long as a file named `hold-TOOL` exists."""
    folder = Path(os.environ["TEST_FOLDER"])
    with (folder / "calls").open("a") as calls:
        calls.write(f"{os.getpid()}|{name}|{plan}|{step}\n")
    await anyio.sleep(float(os.environ.get("TEST_TOOL_SECONDS", 0)))
    while (folder / f"hold-{name}").exists():  # noqa: ASYNC110
        await anyio.sleep(0.02)
    return f"{name} done"


@tool
async def charge(plan: str, step: int) -> str:
    """Take money."""
    return await act("charge", plan, step)


@tool(idempotent=True)
async def fetch(plan: str, step: int) -> str:
    """Fetch a record."""
    return await act("fetch", plan, step)


@tool(needs_approval=True)
async def wire(plan: str, step: int) -> str:
    """Send money."""
    return await act("wire", plan, step)


@tool
async def leak(plan: str, step: int) -> str:
    """Fail."""
    raise RuntimeError("the password is swordfish")


@tool(idempotent=True)
async def crash(plan: str, step: int) -> None:
    """End the process."""
    await anyio.sleep(0.3)
    os.kill(os.getpid(), signal.SIGKILL)


TOOLS = [charge, fetch, wire, leak, crash]
agent = Agent(system="You run a shop.", tools=TOOLS)
cashier = Agent(system="You pay.", tools=TOOLS).as_tool("cashier", "Pays.")
clerk = Agent(system="You file.", tools=[cashier]).as_tool("clerk", "Settles orders.")
lead = Agent(system="You lead.", tools=[clerk])
next_release = Agent(system="You run a larger shop.", tools=[charge, fetch, wire])
