import asyncio
import gzip
import json
import os
import signal
from pathlib import Path

import pytest

from warmloop import Agent
from warmloop.testing import Emulator

DATA = Path(__file__).parents[2] / "shared" / "data"
AMBIENT = ("ANTHROPIC_", "ENABLE_TOOL_SEARCH", "OTEL_", "AWS_", "AZURE_", "GOOGLE_", "CLOUD", "CLAUDE_", "WARMLOOP_")


def pytest_configure():
    """A shell's background job ignores SIGINT, and so would the processes that tests start and interrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    """No test sees a key, an exporter, a proxy or a cache of the machine that runs it."""
    for name in list(os.environ):
        if name.startswith(AMBIENT) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("WARMLOOP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("WARMLOOP_DATA_DIR", str(tmp_path / "data"))


@pytest.fixture(scope="session")
def dataset():
    """Read a file of the public data sets, such as `catalogs/large`, or skip where they are absent."""

    def read(name):
        path = DATA / f"{name}.jsonl.gz"
        if not path.exists():
            pytest.skip(f"the data set {name} is absent")
        with gzip.open(path, "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]

    return read


@pytest.fixture
def skip_ahead():
    """Move the event loop's clock on. A deadline that is long, and skipped to, never fires early on a slow machine."""

    def skip(seconds):
        loop = asyncio.get_running_loop()
        before = loop.time
        loop.time = lambda: before() + seconds

    return skip


@pytest.fixture
def api():
    """An emulator, which thinks before each reply. At the end it must have refused nothing, and each request must
    have extended the last. A test that means to cause either says so in `api.expect`."""
    with Emulator(thinking=True) as emulator:
        emulator.expect = {}
        yield emulator
    emulator.assert_healthy(**emulator.expect)


@pytest.fixture
def make_agent(api):
    def make(**settings):
        return Agent(**{"client": api.client(), "clock": api.clock, **settings})

    return make
