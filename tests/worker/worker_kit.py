"""A scripted model, a client, and workers and Postgres servers as real processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import httpx2
import sqlalchemy as sa
from worker_agent import TOOLS

from warmloop.testing import Say, Use
from warmloop.worker.database import Database

TOKEN = "a-token-for-tests"
PATIENCE = 60
SERVE = (Path(sys.executable).with_name("warmloop"), "serve", "--port", "0")


def model(turn):
    """Calls the tools that the prompt names, one after another, and then repeats the last result."""
    plan, last = turn.prompt, turn.results[-1] if turn.results else None
    step = last.arguments["step"] + 1 if last and last.arguments["plan"] == plan else 0
    names = [word for word in plan.split() if word in {each.name for each in TOOLS}]
    if step < len(names):
        return Use(names[step], {"plan": plan, "step": step})
    return Say(last.text if step else f"You said: {plan}")


async def until(condition):
    """Wait for a function, sync or async, to give something true."""
    with anyio.fail_after(PATIENCE):
        while True:
            value = condition()
            if value := await value if hasattr(value, "__await__") else value:
                return value
            await anyio.sleep(0.02)


def query(url, sql):
    with closing(Database(url)) as database, database.transaction() as connection:
        result = connection.execute(sa.text(sql.replace("dbos.", "") if database.file else sql))
        return result.all() if result.returns_rows else None


class Call(NamedTuple):
    pid: str
    tool: str
    plan: str
    step: str


class Shop:
    """What the tools did, and the means to hold them up."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "calls").touch()

    @property
    def calls(self):
        return [Call(*line.split("|")) for line in (self.folder / "calls").read_text().splitlines()]

    @property
    def tools(self):
        return [call.tool for call in self.calls]

    def hold(self, tool):
        (self.folder / f"hold-{tool}").touch()

    def release(self, tool):
        (self.folder / f"hold-{tool}").unlink()


class Event(NamedTuple):
    id: int
    name: str
    data: dict


class Client(httpx2.AsyncClient):
    def __init__(self, url, token=TOKEN, **options):
        headers = {"Authorization": f"Bearer {token}"}
        super().__init__(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False, **options)

    async def offer(self, conversation, content, **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return await self.post(f"/v1/conversations/{conversation}/messages", json={"content": content}, headers=headers)

    async def say(self, conversation, content, **headers):
        response = await self.offer(conversation, content, **headers)
        assert response.status_code == 202, response.text
        return response.json()["run_id"]

    async def run(self, run_id):
        return (await self.get(f"/v1/runs/{run_id}")).raise_for_status().json()

    async def events(self, run_id, after=0):
        response = await self.get(f"/v1/runs/{run_id}/events", headers={"Last-Event-ID": str(after)})
        frames = [each for each in response.raise_for_status().text.split("\n\n") if each.startswith("id")]
        parts = [[line.partition(": ")[2] for line in frame.split("\n")] for frame in frames]
        return [Event(int(number), name, json.loads(data)) for number, name, data in parts]

    async def ending(self, run_id):
        with anyio.fail_after(PATIENCE):
            return (await self.events(run_id))[-1].data

    async def decide(self, run, verdict):
        approvals = {call["id"]: verdict for call in run["pending"]}
        return await self.post(f"/v1/runs/{run['id']}/approvals", json={"approvals": approvals})


class Process:
    """`warmloop serve`, with its log in a file."""

    def __init__(self, arguments, folder, environment, command=SERVE):
        handle, name = tempfile.mkstemp(".log", dir=folder)
        self.log_file = Path(name)
        command = [*command, *arguments]
        self.process = subprocess.Popen(command, cwd=folder, env=environment, stdout=handle, stderr=handle)
        self.pid = str(self.process.pid)
        os.close(handle)

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def is_dead(self):
        return self.process.poll() is not None

    async def ready(self):
        await until(lambda: '"Serving."' in self.log or self.is_dead)
        [serving] = [line for line in self.log.splitlines() if '"Serving."' in line] or [None]
        assert serving, self.log
        self.url = json.loads(serving)["url"]
        self.client = Client(self.url)
        return self

    async def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        await until(lambda: self.is_dead)
        return self.process.returncode


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Postgres:
    """A server on loopback. It refuses to run as root, so root runs it as `nobody`."""

    def __init__(self):
        found = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl")) or [shutil.which("pg_ctl")]
        assert found[-1], "these tests need Postgres; .ci/run installs it"
        self.program = found[-1]
        self.folder = Path(tempfile.mkdtemp(prefix="warmloop-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None
        if self.user:
            shutil.chown(self.folder, self.user)
        self.port = free_port()
        self.databases = 0
        self._control("initdb", "-o", "--username=test --auth=trust --encoding=UTF8 --no-sync")

    def _control(self, *arguments):
        command = [self.program, "--pgdata", self.folder / "data", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k {self.folder}"
        self._control("start", "--log", self.folder / "log", "-o", options)

    @property
    def pid(self):
        return int((self.folder / "data" / "postmaster.pid").read_text().split()[0])

    def crash(self):
        self._control("stop", "--mode=immediate")

    def new_database(self, *options):
        self.databases += 1
        name, server = f"test{self.databases}", ["-h", "127.0.0.1", "-p", str(self.port), "-U", "test"]
        subprocess.run([Path(self.program).with_name("createdb"), *server, *options, name], check=True)
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    @contextmanager
    def behind_pgbouncer(self, url, mode="transaction", size=4):
        """The same database's URL through a PgBouncer that changes the session as often as it can."""
        program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "these tests need PgBouncer; .ci/run installs it"
        name, port = url.rpartition("/")[2], free_port()
        settings, log = self.folder / f"{port}.ini", self.folder / f"{port}.log"
        settings.write_text(
            f"[databases]\n{name} = host=127.0.0.1 port={self.port} user=test\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = {mode}\ndefault_pool_size = {size}\nserver_round_robin = 1\n"
        )
        with log.open("w") as output, subprocess.Popen([program, settings], user=self.user, stderr=output) as pooler:
            try:
                while "listening on" not in log.read_text():
                    assert pooler.poll() is None, log.read_text()
                    time.sleep(0.02)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                pooler.kill()
