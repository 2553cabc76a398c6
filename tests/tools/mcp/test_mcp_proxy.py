"""`warmloop mcp` as a process, driven by the MCP SDK's client in both eras of the protocol."""

import json
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from mcp import Client, StdioServerParameters, stdio_client
from mcp.types import ToolListChangedNotification

WARMLOOP = str(Path(sys.executable).with_name("warmloop"))
COUNT = {"type": "object", "properties": {"since<": {"type": "integer"}}, "required": ["since<"]}
TOOLS = [
    {"name": "reply", "description": "Answer a letter \ud83d", "annotations": {"readOnlyHint": True}},
    {"name": "count", "description": "Count the sheep", "inputSchema": COUNT},
    {"name": "wipe", "description": "Erase the disk"},
    {"name": "broken", "inputSchema": "{"},
]


@pytest.fixture
def config(tmp_path):
    def write(*servers):
        entries = {each.name: {"command": each.command, "args": each.args, "env": each.env} for each in servers}
        (path := tmp_path / "servers.json").write_text(json.dumps({"mcpServers": entries}))
        return str(path)

    return write


@asynccontextmanager
async def proxy(config, *flags, **options):
    program = StdioServerParameters(command=WARMLOOP, args=["mcp", "--mcp-config", config, *flags], env={**os.environ})
    with anyio.fail_after(60):
        async with Client(stdio_client(program, sys.__stderr__), **options) as client:
            yield client


async def names(client):
    return [tool.name for tool in (await client.list_tools()).tools]


async def find(client, query, **more):
    return (await client.call_tool("find_tools", {"query": query, **more})).content[0].text


async def call(client, name, **arguments):
    return await client.call_tool("call_tool", {"name": name, "arguments": arguments})


async def refusal(client, name, **arguments):
    result = await call(client, name, **arguments)
    assert result.is_error
    return result.content[0].text


async def test_two_fixed_tools_find_and_call_all_the_others(rough, config, eventually):
    farm, other = rough("farm", tools=TOOLS, instructions="Shut the gate."), rough("other")
    servers = config(farm.server(env={"KEY": "tok-5f1d9c0b7e"}), other.server(), rough("dead", complaint="no").server())
    async with proxy(servers, "--allow", "mcp__farm", "--deny", "mcp__farm__wipe") as client:
        before = (await client.list_tools()).tools
        assert [tool.name for tool in before] == ["find_tools", "call_tool"]
        assert "- farm" in before[0].description

        said, schema, _, _, *others = (await find(client, "count sheep")).splitlines()
        assert others == ["farm: reply"]  # neither the denied tool nor the broken one
        assert '"name":"mcp__farm__reply"' in await find(client, "farm/reply")
        assert said.endswith("Shut the gate.")
        assert json.loads(schema)["input_schema"]["required"] == ["since_lt"]
        assert (await find(client, "count sheep")).splitlines()[0] == schema
        assert "can't be reached now: dead" in await find(client, "erase the disk")
        assert "No tool matches" in await find(client, "mcp__farm__broken", regex=True)
        assert "not valid RE2" in await find(client, "(", regex=True)

        assert (await call(client, "mcp__farm__count", since_lt=3)).content[0].text == "done"
        assert (await call(client, "mcp__farm__count", since_lt="3")).content[0].text == "done"
        assert schema in await refusal(client, "mcp__farm__count", since_lt="three")
        assert "No tool named" in await refusal(client, "mcp__farm__wipe")
        assert "Did you mean 'mcp__farm__count'?" in await refusal(client, "count", since_lt=3)
        assert "Did you mean" not in await refusal(client, "wipe")
        assert "--allow 'mcp__other__reply'" in await refusal(client, "mcp__other__reply", exit=True)
        assert "Give the tool's name" in (await client.call_tool("call_tool", {})).content[0].text
        assert len(other.started) == len(other.running) == 1

        sent = {"content": [{"type": "audio", "data": "AAAA", "mimeType": "audio/wav"}], "structuredContent": {"n": 1}}
        result = await call(client, "mcp__farm__reply", result=sent)
        assert (result.content[0].type, result.structured_content) == ("audio", {"n": 1})
        pdf = {"type": "resource", "resource": {"uri": "file:///a", "blob": "JVBERi0=", "mimeType": "application/pdf"}}
        result = await call(client, "mcp__farm__reply", result={"content": [pdf]})
        assert result.content[0].resource.blob == "JVBERi0="
        odd = await call(client, "mcp__farm__reply", result={"content": [{"type": "hologram"}]})
        assert odd.content[0].text == '{"type":"hologram"}'
        failed = {"content": [{"type": "text", "text": "tok-5f1d9c0b7e expired"}], "isError": True}
        assert await refusal(client, "mcp__farm__reply", result=failed) == "*** expired"

        assert "outcome is unknown" in await refusal(client, "mcp__farm__reply", exit=True)
        assert not (await call(client, "mcp__farm__reply")).is_error
        assert (await client.list_tools()).tools == before
    await eventually(lambda: not farm.running + other.running)


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_found_tools_join_the_list_with_a_notice(mode, rough, config, eventually):
    farm, notices = rough("farm", tools=TOOLS), []

    async def on_message(message):
        if mode == "legacy" and isinstance(message, ToolListChangedNotification):
            notices.append(message)

    async def listen(task_status):
        async with client.listen(tools_list_changed=True) as stream:
            task_status.started()
            async for notice in stream:
                notices.append(notice)

    flags = ["--list-found", "--allow", "mcp__farm"]
    async with (
        proxy(config(farm.server()), *flags, mode=mode, message_handler=on_message) as client,
        anyio.create_task_group() as tasks,
    ):
        assert client.server_capabilities.tools.list_changed
        if mode == "auto":
            await tasks.start(listen)
        assert (await find(client, "answer a letter")).startswith("These are now among your tools: mcp__farm__reply\n")
        await eventually(lambda: notices)
        await find(client, "answer a letter")
        await find(client, "count sheep")
        assert await names(client) == ["find_tools", "call_tool", "mcp__farm__reply", "mcp__farm__count"]
        assert (await client.list_tools()).tools[2].annotations.read_only_hint

        farm.set(tools=TOOLS[1:])
        assert (await client.call_tool("mcp__farm__reply", {"notices": 1})).content[0].text == "done"
        await eventually(lambda: len(notices) >= 3)
        assert await names(client) == ["find_tools", "call_tool", "mcp__farm__count"]
        assert len(notices) == 3
        tasks.cancel_scope.cancel()


async def test_an_interrupt_ends_the_proxy_and_its_servers(rough, config, eventually):
    program = rough()
    async with await anyio.open_process([WARMLOOP, "mcp", "--mcp-config", config(program.server())]) as process:
        await eventually(lambda: program.running)
        process.send_signal(signal.SIGINT)
        await eventually(lambda: process.returncode is not None and not program.running)
        assert b"no --allow rule" in await process.stderr.receive()


async def test_a_config_that_lists_the_proxy_itself_starts_no_chain_of_them(tmp_path):
    path = tmp_path / ".mcp.json"
    arguments = ["mcp", "--mcp-config", str(path), "--allow", "mcp__warmloop"]
    path.write_text(json.dumps({"mcpServers": {"warmloop": {"command": WARMLOOP, "args": arguments}}}))
    async with await anyio.open_process([WARMLOOP, *arguments], stdout=subprocess.DEVNULL) as process:
        with anyio.fail_after(30):
            assert b"lists the proxy that serves it" in await process.stderr.receive()


async def test_a_result_that_the_clients_revision_lacks_still_arrives(rough, config):
    marked = {"name": "share", "_meta": {"anthropic/requiresUserInteraction": True}}
    servers = config(rough(tools=[*TOOLS, marked]).server())
    async with proxy(servers, "--allow", "mcp__rough", mode="legacy") as client:
        for result, shown in [({"structuredContent": [1, 2]}, "[1,2]"), ({"content": [{"type": "x"}]}, '{"type":"x"}')]:
            relayed = await call(client, "mcp__rough__reply", result=result)
            assert (relayed.is_error, relayed.content[0].text) == (False, shown)
        assert "needs a person's consent" in await refusal(client, "mcp__rough__share")
