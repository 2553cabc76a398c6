"""`warmloop serve` with an agent made from flags, and export set up from the environment."""

import json
import re
import signal
import sys

import pytest
from worker_kit import until

from warmloop.testing import Say, Use

SERVER = """
from mcp.server.mcpserver import MCPServer

server = MCPServer("shop")
server.tool("add", description="Add two numbers.")(lambda a, b: int(a) + int(b))
server.tool("wipe", description="Wipe the shop.")(lambda: "Wiped.")
server.run()
"""


@pytest.mark.integration
@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_the_mcp_flags_make_an_agent_and_the_gauges_are_exported(spawn, api, tmp_path):
    servers = {"shop": {"command": sys.executable, "args": ["-c", SERVER]}}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    calls = {"add": Use("mcp__shop__add", {"a": "1", "b": "2"}), "wipe": Use("mcp__shop__wipe", {})}
    api.script = lambda turn: Say(turn.results[-1].text) if turn.results else calls[turn.prompt]
    export = {"OTEL_METRICS_EXPORTER": "console", "OTEL_METRIC_EXPORT_INTERVAL": "500"}
    worker = await spawn("--allow", "mcp__shop__add", target="--mcp-config=mcp.json", **export).ready()

    added, waiting, held = [await worker.client.say("c", each) for each in ("add", "wipe", "add")]
    assert (await worker.client.ending(added))["text"] == "3"
    paused = await worker.client.ending(waiting)
    assert [call["tool"] for call in paused["pending"]] == ["mcp__shop__wipe"]

    def gauges():
        return dict(re.findall(r'"name": "warmloop\.worker\.(\w+)".*?"value": ([\d.]+)', worker.log, re.DOTALL))

    await until(lambda: gauges() == {"queued_runs": "1", "running_runs": "0", "oldest_run_age": "0.0"})
    await worker.client.decide(paused, True)
    assert [(await worker.client.ending(each))["text"] for each in (waiting, held)] == ["Wiped.", "3"]
    assert await worker.stop(signal.SIGTERM) == 0
