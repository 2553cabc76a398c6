"""Each example runs as its reader would run it, against the emulator."""

import importlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import httpx2
import pytest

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


async def test_web_service(api, example, monkeypatch):
    api.script, app = [Say("Hi")], example("web_service").app
    monkeypatch.setenv("PROXY_SECRET", "dummy")
    body = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hello"}]}
    async with app, httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://service") as browser:
        assert (await browser.post("/", json=body, headers={"x-user": "ann"})).status_code == 401
        streamed = await browser.post("/", json=body, headers={"x-user": "ann", "x-proxy-secret": "dummy"})
    sent = [json.loads(line[5:]) for line in streamed.text.splitlines() if line]
    assert "".join(each["delta"] for each in sent if each["type"] == "TEXT_MESSAGE_CONTENT") == "Hi"
    assert sent[-1]["result"] == {"status": "completed"}


async def test_agent_as_tool(api, example, capsys):
    def model(turn):
        if turn.results:
            return Say(f"I hear: {turn.results[0].text}")
        if "stock_level" in turn.shown:
            return Call("stock_level", {"product": "lamp"})
        return Call("ask_warehouse", {"prompt": "How many lamps?"})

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
