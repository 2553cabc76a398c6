"""The client that the MCP conformance suite runs: a config file, `warmloop login` when that is asked for, and an agent.

The model is the emulator, and it calls every tool. The browser follows redirects, on loopback only.
"""

import json
import logging
import os
import shlex
import sys
import tempfile
import webbrowser
from logging.handlers import BufferingHandler
from pathlib import Path

import anyio
import httpx2
from oauth_kit import Browser

from warmloop import Agent
from warmloop.cli import main as cli
from warmloop.testing import Emulator, Say, Use
from warmloop.tools import mcp_servers

URL, SCENARIO = sys.argv[-1], os.environ["MCP_CONFORMANCE_SCENARIO"]
GIVEN = json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}"))
SAMPLES = {"number": 2, "integer": 2, "boolean": True}
MOST_LOGINS = 3


def oauth():
    """What the scenario's user would have written in the file."""
    settings = {"clientId": GIVEN.get("client_id"), "clientSecret": GIVEN.get("client_secret")}
    if SCENARIO == "auth/basic-cimd":  # the URL is only a name, which nobody fetches
        document = "https://conformance-test.local/client-metadata.json"
        settings |= {"clientMetadataUrl": document, "redirectUri": "http://127.0.0.1:0/callback"}
    if SCENARIO == "auth/client-credentials-basic":
        resource = httpx2.get(URL.replace("/mcp", "/.well-known/oauth-protected-resource/mcp")).json()
        settings |= {"grantType": "client_credentials", "issuer": resource["authorization_servers"][0]}
    return settings


def calls(tools):
    if "toolCalls" in GIVEN:
        return [(each["name"], each["arguments"]) for each in GIVEN["toolCalls"]]
    if SCENARIO == "json-schema-2020-12-preservation":
        return [("json_schema_echo", {"schema": tools["json_schema_2020_12_tool"].input_schema})]
    return [(name, required_arguments(tool.input_schema)) for name, tool in tools.items() if not tool.flaw]


def required_arguments(schema):
    kinds = {name: schema["properties"][name].get("type") for name in schema.get("required", ())}
    return {name: SAMPLES.get(kind, "x") for name, kind in kinds.items()}


async def use_every_tool(config):
    with Emulator([]) as api:
        settings = {"allowed_tools": ["mcp__s"], "elicit": lambda *_: True, "client": api.client()}
        async with Agent(tools=mcp_servers(config), **settings) as agent:
            tools = {tool.name: tool for tool in await agent.list_tools()}
            api.script = [*(Use(f"mcp__s__{name}", arguments) for name, arguments in calls(tools)), Say("Done")]
            print((await agent.run("Go")).conversation.transcript())


def main(folder):
    os.environ.update(WARMLOOP_CACHE_DIR=folder, WARMLOOP_DATA_DIR=folder)
    config = Path(folder, "mcp.json")
    config.write_text(json.dumps({"mcpServers": {"s": {"url": URL, "oauth": oauth()}}}))
    webbrowser.open = Browser().open
    logging.basicConfig()
    logging.getLogger("warmloop").addHandler(warnings := BufferingHandler(1000))
    for logins in range(MOST_LOGINS + 1):
        warnings.flush()
        anyio.run(use_every_tool, config)
        advice = [record.getMessage().partition("run: warmloop ")[2] for record in warnings.buffer]
        if not any(advice) or logins == MOST_LOGINS:
            return
        cli(shlex.split(next(filter(None, advice))))


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
