"""The client scenarios of the official MCP conformance suite, and servers on old releases of the Python SDK."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from warmloop.tools import McpServer

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[3]
INSTALLED = ROOT / ".integration"
INSTALLING = dict(os.environ)  # as it is before the fixtures take proxies out of it
SUITE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"
# Extensions to the protocol that we don't have. docs/internals.md names them.
UNSUPPORTED = re.compile(r"auth/(client-credentials-jwt|enterprise-managed-authorization|dpop.*|wif-.*)|sep-2640-.*")
OLD_SERVER = """
from mcp.server.fastmcp import FastMCP
server = FastMCP("old")
server.add_tool(lambda: "pong", name="ping")
server.run()
"""


def install(*command):
    subprocess.run(command, check=True, env=INSTALLING)


def for_node_20(program):
    """A copy without the one import that needs Node 22. No client scenario uses it, and one that did would fail."""
    copy = program.with_name("node20.js")
    copy.write_text(re.sub(r"globSync as \w+,", "", program.read_text("utf-8"), count=1), "utf-8")
    return copy


def scenarios(suite):
    """Each core scenario at its oldest and newest revision. Logins don't differ by revision, so those run at one."""
    listed = subprocess.check_output([*suite, "list", "--client"], text=True)
    for name, tags in re.findall(r"- (\S+) \[(.*)\]", listed):
        revisions = tags.split(",")
        if not UNSUPPORTED.fullmatch(name):
            chosen = {revisions[-1]} if name.startswith("auth/") else {revisions[0], revisions[-1]}
            yield from ((name, revision) for revision in sorted(chosen))


def test_every_client_scenario_passes_from_a_config_file(tmp_path):
    prefix = INSTALLED / "conformance"
    install("npm", "install", "--prefix", prefix, "--ignore-scripts", "--no-audit", "--no-fund", SUITE)
    suite = ["node", for_node_20((prefix / "node_modules" / ".bin" / "conformance").resolve())]
    client = f"{sys.executable} {Path(__file__).with_name('conformance_client.py')}"
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests" / "support")}

    def run(scenario):
        name, revision = scenario
        flags = ["--scenario", name, *([] if revision == "extension" else ["--spec-version", revision])]
        command = [*suite, "client", "--command", client, "--timeout", "300000", *flags]
        return subprocess.run(command, capture_output=True, text=True, env=env, cwd=tmp_path, check=False)

    chosen = list(scenarios(suite))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ended = dict(zip(chosen, pool.map(run, chosen), strict=True))
    assert len(ended) > 40
    assert {scenario: each.stderr[-2000:] for scenario, each in ended.items() if each.returncode} == {}


@pytest.mark.parametrize("release", ["1.2.0", "1.6.0", "1.9.3"])
async def test_a_server_on_an_old_python_sdk_works(release, serving, caplog):
    if not (packages := INSTALLED / f"mcp-{release}").exists():
        install(sys.executable, "-m", "pip", "install", "-q", "--target", packages, f"mcp=={release}", "pydantic<2.12")
    server = McpServer("old", command=sys.executable, args=["-S", "-c", OLD_SERVER], env={"PYTHONPATH": str(packages)})
    async with serving(server) as served:
        assert await served.text("ping") == "pong"
    assert "is down" not in caplog.text
