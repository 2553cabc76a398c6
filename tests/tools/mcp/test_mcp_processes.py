import asyncio
import signal
import sys

import anyio
import pytest

from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections, stdio
from warmloop.tools.tool import ToolError

HOST = """
import asyncio, sys, anyio
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections, McpServer

async def main():
    connections = Connections(Catalog([McpServer("rough", command=sys.executable, args=sys.argv[1:])]))
    async with anyio.create_task_group() as tasks:
        await tasks.start(connections.serve)
        await connections.ready(everything=True)
        print("ready", flush=True)

asyncio.run(main())
"""


@pytest.fixture(autouse=True)
def short_grace(monkeypatch):
    monkeypatch.setattr(stdio, "GRACE_SECONDS", 0.2)


@pytest.mark.parametrize(
    "settings",
    [{"child": "polite"}, {"child": "stubborn", "stubborn": True}, {"child": "stubborn", "hang": True}],
    ids=["leaves a child", "ignores every request to stop", "is still starting"],
)
async def test_no_process_outlives_the_connections(settings, rough, serving, eventually):
    program = rough(**settings)
    async with serving(program.server(), wait="hang" not in settings):
        await eventually(lambda: len(program.running) == 2)
    await eventually(lambda: not program.running)


async def test_asyncios_own_cancellation_cannot_interrupt_the_clean_up(rough, eventually):
    program = rough(child="stubborn", stubborn=True)
    catalog = Catalog([program.server()])
    task = asyncio.create_task(Connections(catalog).serve())
    await eventually(lambda: len(catalog))
    others = asyncio.all_tasks() - {asyncio.current_task()}
    ours = [other for other in others if "warmloop" in other.get_name()]
    assert ours
    while not task.done():
        for other in (task, *ours):
            other.cancel()
        await anyio.sleep(0.01)
    assert task.cancelled()
    await eventually(lambda: not program.running)


async def test_no_process_outlives_a_host_that_is_interrupted_or_killed(rough, eventually):
    async def end_host_with(number):
        program = rough(number.name, child="stubborn", stubborn=True)
        async with await anyio.open_process([sys.executable, "-c", HOST, *program.server().args]) as host:
            assert (await host.stdout.receive()).startswith(b"ready")
            assert len(program.running) == 2
            host.send_signal(number)
            await host.wait()
        await eventually(lambda: not program.running)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(end_host_with, signal.SIGINT)
        tasks.start_soon(end_host_with, signal.SIGKILL)


async def test_a_server_that_exits_takes_its_children_and_comes_back_unasked(rough, serving, eventually):
    program = rough(child="polite")
    async with serving(program.server()) as served:
        first = program.started
        with pytest.raises(ToolError, match=r"it exited with code 3. The outcome is unknown"):
            await served.call("reply", exit=True)
        await eventually(lambda: len(program.started) == 4 and not served.connections.failures)
        assert not set(first) & set(program.running)


async def test_a_call_after_the_end_starts_nothing(rough, serving):
    program = rough()
    async with serving(program.server()) as served:
        pass
    with pytest.raises(ToolError, match=r"was not made.*closed"):
        await served.call("reply")
    assert len(program.started) == 1
