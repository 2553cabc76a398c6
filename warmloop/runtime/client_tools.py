"""Tools that the caller runs, as in a browser. A call to one pauses the run, as for an approval."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Decision
from warmloop.conversation.errors import ConfigError
from warmloop.runtime.settings import Settings
from warmloop.tools.builtin import RESERVED_NAMES
from warmloop.tools.tool import Content, Tool, ToolError

MAX_CLIENT_TOOLS = 128


def read_client_tools(definitions: Sequence[Json], settings: Settings[Any]) -> dict[str, Tool]:
    """The tools by name. None may pass for one of the agent's, or a client could write that one's results."""
    if len(definitions) > MAX_CLIENT_TOOLS:
        raise ConfigError(f"a run takes up to {MAX_CLIENT_TOOLS} client tools, not {len(definitions)}")
    tools: dict[str, Tool] = {}
    taken = {*RESERVED_NAMES, *(tool.get("name") for tool in settings.all_api_tools)}
    for each in definitions:
        schema = each.get("input_schema") or {"type": "object"}
        # To hand over a result again does nothing twice.
        tool = Tool(
            each.get("name", ""), each.get("description"), schema, _absent, needs_approval=True, idempotent=True
        )
        name = tool.id
        if name in taken or name in tools or name.startswith("mcp__") or settings.catalog.get(name):
            raise ConfigError(f"the name of the client tool {name[:128]!r} is taken")
        if why := "its name must be of letters, digits, _ and -" if tool.wire_name != name else tool.flaw:
            raise ConfigError(f"the client tool {name[:128]!r} can't be used: {why}")
        tools[name] = tool
    return {name: tool for name, tool in tools.items() if not settings.permissions.denies(tool)}


def with_result(tool: Tool, decision: Decision) -> Tool:
    """The tool, giving the result that came with a decision, so that it passes hooks and limits like any other."""
    if (blocks := decision.result) is None:
        return tool

    async def hand_over(_: Json) -> Content:
        return Content(blocks, decision.is_error)

    return replace(tool, handler=hand_over)


def _absent(_: Json) -> None:
    raise ToolError("The client gave no result.")
