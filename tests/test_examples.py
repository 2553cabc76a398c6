"""Each example runs as its reader would run it, against the emulator."""

import importlib
import json
import shutil
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import anyio
import httpx2
import pytest
import uvicorn

from warmloop.testing import Call, Say, Use

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def example(api, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


async def test_first_agent(api, example, capsys):
    api.script = [Use("lookup_order", {"order": 1182}), Say('{"order": 1182, "status": "shipped"}')]
    await example("first_agent").main()
    assert capsys.readouterr().out.startswith("Order 1182 is shipped.\ncompleted")
    assert "49.0" in json.dumps(api.requests[-1].body)


@pytest.mark.skipif(not shutil.which("git"), reason="the git server needs git")
async def test_mcp_with_approvals(api, example, capsys, monkeypatch, tmp_path):
    await anyio.run_process(["git", "init", "--quiet"])
    await anyio.Path("notes.txt").write_text("Notes")
    git = {"command": sys.executable, "args": ["-m", "mcp_server_git"]}
    await anyio.Path("mcp.json").write_text(json.dumps({"mcpServers": {"git": git}}))
    here, questions = {"repo_path": str(tmp_path)}, []
    monkeypatch.setattr("builtins.input", lambda question: questions.append(question) or "y")

    api.script = [Use("mcp__git__git_status", here), Use("mcp__git__git_add", {**here, "files": ["."]}), Say("Staged")]
    await example("mcp_with_approvals").main("mcp.json", "Stage my changes")

    assert (capsys.readouterr().out, len(questions)) == ("Staged\n", 1)
    assert b"A  notes.txt" in (await anyio.run_process(["git", "status", "--short"])).stdout


async def test_web_service_loses_nothing_when_a_browser_leaves(api, example, free_tcp_port):
    def reply(turn):
        may_reply.wait(60)
        return Say(f"Re: {turn.prompt}")

    api.script, may_reply = reply, threading.Event()
    service = example("web_service")
    server = uvicorn.Server(uvicorn.Config(service.app, host="127.0.0.1", port=free_tcp_port, log_config=None))
    stays, leaves = (f"/chats/{uuid.uuid4()}" for _ in range(2))
    async with anyio.create_task_group() as tasks, httpx2.AsyncClient() as browser:
        browser.base_url = f"http://127.0.0.1:{free_tcp_port}"
        tasks.start_soon(server.serve)
        while not server.started:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        try:
            async with browser.stream("POST", leaves, json={"prompt": "Bye"}):
                assert (await browser.post(leaves, json={"prompt": "Too soon"})).status_code == 409
            may_reply.set()
            streamed = await browser.post(stays, json={"prompt": "Hello"})
            for run in list(service.runs.values()):
                await run
            kept = await browser.get(leaves)
        finally:
            server.should_exit = True

    messages = [json.loads(line[5:]) for line in streamed.text.splitlines() if line]
    assert "".join(each.get("text", "") for each in messages) == "Re: Hello"
    assert messages[-1] == {"status": "completed"}
    assert kept.text == "User: Bye\n\nAssistant: Re: Bye"


async def test_agent_as_tool(api, example, capsys):
    def model(turn):
        if turn.results:
            return Say(f"I hear: {turn.results[0].text}")
        if "stock_level" in turn.shown:
            return Call("stock_level", {"product": "lamp"})
        return Call("ask_warehouse", {"question": "How many lamps?"})

    api.script = model
    await example("agent_as_tool").main()
    assert capsys.readouterr().out == "I hear: I hear: 12\n"


async def test_custom_search(api, example, capsys):
    api.script = [Use("roll_back", {"service": "checkout"}, query="yank it"), Say("Rolled back")]
    await example("custom_search").main()
    assert capsys.readouterr().out == "['roll_back']\nRolled back\n"
    assert json.dumps(api.requests[-1].body["messages"]).count('"search_tools"') == 1


def test_test_my_agent(tmp_path):
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:cacheprovider", EXAMPLES / "test_my_agent.py"]
    assert "1 passed" in subprocess.check_output(command, cwd=tmp_path, text=True)
