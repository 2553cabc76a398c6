import json
import os
import socket
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest
from web_server import WebServer

from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections, McpServer
from warmloop.tools.tool import CallContext, running_call

SERVERS = Path(__file__).parents[2] / "servers"


class Served:
    """What an agent would hold."""

    def __init__(self, servers):
        self.catalog = Catalog(servers)
        self.connections = Connections(self.catalog)

    @property
    def names(self):
        return [tool.name for tool in self.catalog]

    def tool(self, name):
        return next(tool for tool in self.catalog if name in (tool.name, tool.id))

    async def call(self, name, /, context=None, **arguments):
        running_call.set(CallContext(context, "call", "conversation"))
        return await self.tool(name).handler(arguments)

    async def text(self, name, /, **arguments):
        return "\n".join(block["text"] for block in (await self.call(name, **arguments)).blocks)


@pytest.fixture
def serving():
    @asynccontextmanager
    async def serve(*servers, wait=True):
        served = Served(servers)
        with anyio.fail_after(60):
            async with anyio.create_task_group() as tasks:
                await tasks.start(served.connections.serve)
                if wait:
                    await served.connections.ready(everything=True)
                yield served
                tasks.cancel_scope.cancel()

    return serve


@pytest.fixture
def eventually():
    async def wait(condition):
        with anyio.fail_after(20):
            while not condition():  # noqa: ASYNC110
                await anyio.sleep(0.01)

    return wait


class Rough:
    """The settings and the processes of one `rough.py`."""

    def __init__(self, folder, settings):
        folder.mkdir()
        self.file = folder / "settings.json"
        self.set(**settings)

    def set(self, **settings):
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(settings))
        draft.replace(self.file)

    def server(self, *args, **options):
        args = [str(SERVERS / "rough.py"), str(self.file), *args]
        return McpServer(self.file.parent.name, command=sys.executable, args=args, **options)

    @property
    def started(self):
        pids = self.file.with_name("pids")
        return [int(pid) for pid in pids.read_text().split()] if pids.exists() else []

    @property
    def running(self):
        return [pid for pid in self.started if is_running(pid)]


def is_running(pid):
    """A killed orphan stays a zombie where the first process reaps nothing, as in many containers."""
    try:
        os.kill(pid, 0)
        stat = Path(f"/proc/{pid}/stat")
        return not (sys.platform == "linux" and stat.read_text().rpartition(") ")[2].startswith("Z"))
    except (ProcessLookupError, FileNotFoundError):
        return False


@pytest.fixture
def rough(tmp_path):
    return lambda name="rough", **settings: Rough(tmp_path / name, settings)


class Shop:
    """One `shop.py`, which can be killed and started again on the same port."""

    def __init__(self, folder, transport, tokens):
        self.transport, self.ledger, self.port = transport, folder / "ledger", 0
        self.env = {"LEDGER": str(self.ledger), "TOKENS": " ".join(tokens)}
        self.args = [str(SERVERS / "shop.py"), transport]
        self.process = None
        self.start()

    def start(self):
        if self.transport != "stdio":
            with socket.create_server(("127.0.0.1", self.port)) as listener:
                self.port, fd = listener.getsockname()[1], listener.fileno()
                self.process = subprocess.Popen([sys.executable, *self.args, str(fd)], env=self.env, pass_fds=[fd])

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def answer_next_post_with(self, status):
        self.ledger.with_name("status").write_text(str(status))

    @property
    def charges(self):
        return self.ledger.read_text().split() if self.ledger.exists() else []

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/{'sse' if self.transport == 'sse' else 'mcp'}"

    def server(self, **options):
        if self.transport == "stdio":
            return McpServer("shop", command=sys.executable, args=self.args, env=self.env, **options)
        return McpServer("shop", **{"url": self.url} | options)


@pytest.fixture(scope="module")
def start_shop(tmp_path_factory):
    shops = []

    def start(transport, tokens=()):
        shops.append(Shop(tmp_path_factory.mktemp("shop"), transport, tokens))
        return shops[-1]

    yield start
    for shop in shops:
        shop.kill()


@pytest.fixture
def web():
    with WebServer() as server:
        yield server
