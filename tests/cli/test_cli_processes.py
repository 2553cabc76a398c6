import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from warmloop.testing import Fail, Say, Use

BIN = Path(sys.executable).parent
FILESYSTEM = "@modelcontextprotocol/server-filesystem@2026.8.31"
NODE_PREFIX = Path(__file__).parents[2] / ".integration" / "server-filesystem"
AGENT = ("--agent", "application:agent")
INSTALLING = dict(os.environ)  # as it is before the fixtures take proxies out of it


def playing(steps, seen):
    """Play the steps, and then say their results. Note the processes that were running."""
    results = []

    def model(turn):
        seen.update(psutil.Process().children(recursive=True))
        results.extend("ERROR" if result.is_error else result.text for result in turn.results)
        return steps[turn.step] if turn.step < len(steps) else Say("\n".join(results))

    return model


@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
@pytest.mark.skipif(not shutil.which("git"), reason="the git server needs git")
def test_a_task_on_the_git_and_time_servers(api, cli, servers, alive, tmp_path, delivery):
    subprocess.run(["git", "init", "--quiet", "repo"], check=True)
    Path("repo/notes.txt").write_text("hello")
    repo = {"repo_path": str(tmp_path / "repo")}
    convert = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
    steps = [
        Use("mcp__git__git_add", repo | {"files": ["notes.txt"]}, query="stage files"),
        Use("mcp__git__git_commit", repo | {"message": "Add notes"}, query="commit changes"),
        Use("mcp__time__convert_time", convert, query="convert a time between timezones"),
    ]
    api.script = playing(steps, seen := set())
    before = set(psutil.Process().children(recursive=True))
    config = servers(git={"command": str(BIN / "mcp-server-git")}, time={"command": str(BIN / "mcp-server-time")})
    code, out, _ = cli("run", "Go", *config, "--allow", "mcp__git__*", "--allow", "mcp__time", "--delivery", delivery)

    assert code == 0
    assert "21:00:00+09:00" in out
    assert subprocess.check_output(["git", "-C", "repo", "log", "--format=%s"], text=True) == "Add notes\n"
    assert ("call_tool" in json.dumps(api.requests[-1].body["tools"])) == (delivery == "dispatch")
    assert len(seen - before) >= 2
    assert not alive(seen - before)


@pytest.mark.integration
@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
def test_a_task_on_the_filesystem_server(api, cli, servers, alive, tmp_path, delivery):
    install = ["npm", "install", "--prefix", NODE_PREFIX, "--ignore-scripts", "--no-audit", "--no-fund", FILESYSTEM]
    subprocess.run(install, check=True, env=INSTALLING)
    note = str(tmp_path / "note.txt")
    steps = [
        Use("mcp__files__write_file", {"path": note, "content": "héllo"}, query="write a file"),
        Use("mcp__files__read_text_file", {"path": note}, query="read a text file"),
    ]
    api.script = playing(steps, seen := set())
    before = set(psutil.Process().children(recursive=True))
    command = NODE_PREFIX / "node_modules" / ".bin" / "mcp-server-filesystem"
    config = servers(files={"command": str(command), "args": [str(tmp_path)]})
    code, out, _ = cli("run", "Go", *config, "--allow", "mcp__files__*", "--delivery", delivery)

    assert (code, out.splitlines()[-1], Path(note).read_text()) == (0, "héllo", "héllo")
    assert seen - before
    assert not alive(seen - before)


def test_no_server_outlives_ctrl_c(api, start, servers, rough, wait_for, alive):
    api.script = [Use("mcp__files__read"), Fail("stall")]
    process = start("run", "Go", "--allow", "mcp__files", *servers(files=rough("read", child="polite")))
    wait_for(lambda: len([request for request in api.requests if not request.is_probe]) == 3)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2

    os.killpg(process.pid, signal.SIGINT)
    out, err = process.communicate(timeout=30)
    assert (process.returncode, out) == (130, "")
    assert err.splitlines()[-1].startswith("tokens ")
    assert not alive(children)


def test_a_second_ctrl_c_reaches_a_tool_that_blocks_the_event_loop(api, start, wait_for):
    api.script = [Use("block")]
    process = start("run", "Go", *AGENT)
    wait_for(Path("blocked").exists)
    wait_for(lambda: process.send_signal(signal.SIGINT) or process.poll() is not None)
    assert process.returncode in (130, -signal.SIGINT)  # a later one may catch it as it exits


def test_a_conversation_survives_kill_9_and_no_tool_runs_twice(api, cli, start, wait_for, monkeypatch):
    api.script = lambda turn: Say(turn.results[0].text) if turn.results else Use("deploy")
    saved = ("run", *AGENT, "--conversation", "c.json")
    process = start(*saved, "Deploy")
    wait_for(Path("deployments").exists)
    wait_for(Path("deployments").read_text)
    process.kill()
    process.wait()

    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        code, out, _ = cli(*saved)
    assert code == 0
    assert "outcome is unknown" in out
    assert Path("deployments").read_text() == "begun\n"
    assert api.requests[-1].usage["cache_read_input_tokens"] > 0


def test_emulate_serves_a_model_that_does_as_it_is_told(cli, start, monkeypatch):
    emulator = start("emulate", "--port", "0", "--alias", "prod=claude-opus-5", "--fault", "reject_deferral")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", emulator.stdout.readline().strip())
    code, out, err = cli("run", 'use add {"a": 20, "b": 22}', *AGENT, "--model", "prod", "--delivery", "server_bm25")
    assert (code, out) == (0, "42\n")
    assert "without deferral" in err

    emulator.terminate()
    assert "Refused: 0." in emulator.communicate(timeout=30)[1]


def test_a_file_that_the_agents_module_leaves_open_is_flushed_at_exit(api, start):
    Path("audited.py").write_text("from application import agent\naudit = open('audit', 'w')\naudit.write('kept')")
    api.script = [Say("Done.")]
    assert start("run", "Go", "--agent", "audited:agent").communicate(timeout=60)[0] == "Done.\n"
    assert Path("audit").read_text() == "kept"


def test_help_imports_nothing_slow():
    program = """
import sys
from warmloop.cli import main
for command in ([], ["run"], ["chat"], ["demo"], ["emulate"]):
    assert main([*command, "--help"]) == 0
sys.exit(", ".join({"anthropic", "mcp", "dbos", "pydantic", "prompt_toolkit"} & sys.modules.keys()) or None)
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert "--mcp-config" in ended.stdout
