import os
import shutil
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from worker_agent import TOOLS
from worker_kit import TOKEN, Client, Postgres, Process, Shop, model

from warmloop.worker import Worker
from warmloop.worker.server import serving


@pytest.fixture(scope="session")
def postgres():
    server = Postgres()
    server.start()
    yield server
    server.crash()
    shutil.rmtree(server.folder)


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.integration)])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/warmloop.db"
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def shop(api, tmp_path, monkeypatch, clean_environment):
    api.script = model
    monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
    monkeypatch.setenv("WARMLOOP_TOKEN", TOKEN)
    return Shop(tmp_path)


@pytest.fixture
def served(database, make_agent, shop):
    """A worker in this process, and a client of it."""

    @asynccontextmanager
    async def serve(agent=None, **options):
        agent = agent or make_agent(system="You run a shop.", tools=TOOLS)
        worker = Worker(agent, **{"database": database, "drain_seconds": 0, **options})
        async with serving(worker, "127.0.0.1", 0) as url, Client(url) as client:
            yield client

    return serve


@pytest.fixture
def spawn(api, database, shop, tmp_path):
    """Starts a worker as a process of its own."""
    processes = []

    def start(*flags, target="worker_agent:agent", **variables):
        environment = {
            **os.environ,
            "PYTHONPATH": str(Path(__file__).parent),
            "ANTHROPIC_BASE_URL": api.url,
            "ANTHROPIC_API_KEY": "emulator",
            "WARMLOOP_DATABASE_URL": database,
            **variables,
        }
        processes.append(Process([target, *flags], tmp_path, environment))
        return processes[-1]

    yield start
    for each in processes:
        each.process.kill()
        each.process.wait()
