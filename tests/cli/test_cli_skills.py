import json
import os
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from PIL import Image
from skill_kit import write_skill

from warmloop import FileStore
from warmloop.testing import Say, Use
from warmloop.tools import skills


@pytest.fixture(autouse=True)
def folder(project):
    Image.new("RGB", (8, 8)).save(write_skill(Path("skills"), "invoices", "Round down.") / "logo.png")
    write_skill(Path("skills"), "broken", description="[TODO]")
    write_skill(Path("more"), "release-notes")


def test_run_adds_skills_to_an_agent_and_warns_of_a_broken_one(cli, api):
    api.script = [Use("mcp__skills__invoices"), Use("add", {"a": 1, "b": 2}), Say("Billed")]
    ended = cli("run", "Bill Acme", "--agent", "application:agent", "--skills", "skills")
    assert (ended.code, ended.out) == (0, "Billed\n")
    assert "broken/SKILL.md" in ended.err
    assert "Round down." in json.dumps(api.requests[-1].body)


def test_tools_lists_skills_beside_servers(cli, servers, rough):
    ended = cli("tools", "list", "--skills", "skills", "--skills", "more", *servers(a=rough("b")), "--json")
    ids = [each["id"] for each in json.loads(ended.out)["tools"]]
    assert sorted(ids) == ["mcp__a__b", "mcp__skills__invoices", "mcp__skills__release-notes"]


@pytest.mark.parametrize("command", [("run", "Hi"), ("serve",), ("mcp",), ("tools", "lint")], ids=str)
def test_a_missing_folder_is_named(cli, command):
    ended = cli(*command, "--skills", "skils")
    assert ended.code == 2
    assert "no folder of skills" in ended.err


async def test_the_proxy_serves_skills():
    arguments = ["-m", "warmloop", "mcp", "--skills", "skills"]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:
        found = await client.call_tool("find_tools", {"query": "invoices"})
        used = await client.call_tool("call_tool", {"name": "mcp__skills__invoices", "arguments": {}})
        logo = await client.call_tool("mcp__skills__invoices", {"resource": "logo.png"})
    assert "mcp__skills__invoices" in found.content[0].text
    assert used.content[0].text.startswith("Round down.")
    assert logo.content[0].type == "image"


async def test_instructions_come_back_in_another_process(api, make_agent, start):
    api.script, api.expect = [Use("mcp__skills__invoices"), Say("word " * 2_000), Say("Yes")], {"rewrites": 1}
    agent, store = make_agent(tools=skills("skills")), FileStore("chat.jsonl")
    conversation = (await agent.run("Bill Acme", store=store)).conversation
    await agent.run("Is that all?", conversation, store=store)
    assert await agent.compact(conversation, store=store)

    api.script = [Say("Done")]
    assert start("run", "More", "--skills", "skills", "--conversation", "chat.jsonl").communicate()[0] == "Done\n"
    assert json.dumps(api.requests[-1].body).count("Its result was:\\nRound down.") == 1
