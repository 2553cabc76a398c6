"""An OpenAPI document as searchable tools. FastMCP, in a process of its own, makes an MCP tool of each operation.

pip install fastmcp
python openapi_tools.py openapi.json https://api.example.com "Which orders are late?"
"""

import json
import sys
from pathlib import Path
from typing import Any

import httpx2

from warmloop import Agent, ToolCall
from warmloop.tools import McpServer


def serve(document: str, url: str) -> None:
    from fastmcp import FastMCP

    def name_by_effect(route: Any, tool: Any) -> None:
        """So that one rule can allow all that only reads."""
        tool.name = f"{'read' if route.method == 'GET' else 'write'}_{tool.name}"

    client = httpx2.AsyncClient(base_url=url)  # the API's credentials go here, where the model never sees them
    server = FastMCP.from_openapi(json.loads(Path(document).read_bytes()), client, mcp_component_fn=name_by_effect)
    server.run(show_banner=False)


def ask(call: ToolCall, context: None) -> bool:
    return input(f"Run {call.tool} with {json.dumps(call.arguments)}? [y/N] ") == "y"


def main(document: str, url: str, prompt: str) -> None:
    api = McpServer("api", command=sys.executable, args=[__file__, "--serve", document, url])
    print(Agent(tools=[api], allowed_tools="mcp__api__read_*", approve=ask).run_sync(prompt).text)


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
