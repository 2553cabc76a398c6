import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest

from warmloop.cli import main

WARMLOOP = [sys.executable, "-m", "warmloop"]
ROUGH = Path(__file__).parents[1] / "servers" / "rough.py"

APPLICATION = '''
import time
from pathlib import Path
from warmloop import Agent, tool

print("printed on import")

@tool
def add(a: int, b: int) -> int:
    """Add two numbers."""
    print("printed by a tool")
    return a + b

@tool
def crash() -> str:
    """Fail."""
    raise OSError("disk \\x1b[2J [bold]full")

@tool(needs_approval=True)
def pay(to: str) -> str:
    """Pay somebody."""
    with Path("payments").open("a") as payments:
        print(to, file=payments)
    return "paid"

@tool
def deploy() -> str:
    """Take a long time."""
    with Path("deployments").open("a") as deployments:
        print("begun", file=deployments)
    time.sleep(60)

@tool
async def block() -> str:
    """Block the event loop."""
    Path("blocked").touch()
    time.sleep(60)

agent = Agent(system="You do sums.", tools=[add, crash, pay, deploy, block], delivery="reference")
'''


class Ended(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def project(clean_environment, api, monkeypatch, tmp_path):
    """A user's folder, with their agent in `application:agent`, and an environment that points at the emulator."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "emulator")
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("application.py").write_text(APPLICATION)
    yield
    sys.modules.pop("application", None)


@pytest.fixture
def cli(capsys):
    """Run a command in this process, which saves importing the SDK again."""
    return lambda *arguments: Ended(main(arguments), *capsys.readouterr())


@pytest.fixture
def start():
    """Start a command as a process of its own."""
    started = []

    def start(*arguments):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([*WARMLOOP, *arguments], text=True, start_new_session=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def servers():
    """Write `.mcp.json`, and return the flags that name it."""

    def write(**entries):
        Path(".mcp.json").write_text(json.dumps({"mcpServers": entries}))
        return ["--mcp-config", ".mcp.json"]

    return write


@pytest.fixture
def rough(tmp_path):
    """The entry for a server that starts at once, and has tools with these names."""

    def entry(*names, **settings):
        tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
        file = tmp_path / f"rough-{len(list(tmp_path.glob('rough-*')))}.json"
        file.write_text(json.dumps({"tools": tools} | settings))
        return {"command": sys.executable, "args": [str(ROUGH), str(file)]}

    return entry


@pytest.fixture
def wait_for():
    def wait_for(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.01)

    return wait_for


@pytest.fixture
def alive():
    def alive(processes):
        running = []
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                running += [process] if process.status() != psutil.STATUS_ZOMBIE else []
        return running

    return alive
