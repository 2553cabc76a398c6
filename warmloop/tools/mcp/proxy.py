"""Many servers behind one. The client's tool list never changes, unless found tools are to be added to it.

A call meets the agent's rules in the agent's order. There is nobody here to ask, so what isn't allowed is refused.
"""

from contextlib import suppress
from importlib.metadata import version
from typing import Any

import anyio
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.stdio import stdio_server
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged
from mcp_types.methods import validate_server_result
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from warmloop.conversation.calls import unwrap
from warmloop.conversation.encoding import Json, plain_copy, to_text
from warmloop.policies.permissions import Permissions
from warmloop.telemetry.logs import get_logger
from warmloop.tools import lookup
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp.connections import Connections
from warmloop.tools.mcp.results import ServerResult
from warmloop.tools.profile import Profile
from warmloop.tools.schema.wire import InvalidArgumentsError, WireTool
from warmloop.tools.tool import Content, Tool, ToolError

log = get_logger(__name__)

FIND, CALL = "find_tools", "call_tool"
_RELAYED = ("content", "structuredContent")


class Proxy:
    """Serves a catalog of MCP servers and skills to one client."""

    def __init__(
        self, catalog: Catalog, permissions: Permissions, *, list_found: bool = False, profile: Profile | None = None
    ) -> None:
        self._profile = profile
        self._catalog, self._permissions, self._list_found = catalog, permissions, list_found
        self._connections = Connections(catalog, permissions)
        lookup.warn_of_idle_rules([catalog], permissions)
        about = f"{lookup.SEARCH_TOOLS['description']} There are tools for:\n{lookup.directory(catalog, permissions)}"
        self._search = WireTool(FIND, about, lookup.SEARCH_TOOLS["input_schema"])
        self._introduced: set[str | None] = set()
        self._set_aside: set[str] = set()
        self._listed: dict[str, Tool] = {}
        self._notices = InMemorySubscriptionBus()

    async def serve_stdio(self) -> None:
        """Serve until the client closes our input."""
        server: Server[Any] = Server(
            "warmloop",
            version=version("warmloop"),
            on_list_tools=self._on_list,
            on_call_tool=self._on_call,
            on_subscriptions_listen=ListenHandler(self._notices) if self._list_found else None,
        )
        options = server.create_initialization_options(NotificationOptions(tools_changed=self._list_found))
        async with stdio_server() as (incoming, outgoing), anyio.create_task_group() as tasks:
            await tasks.start(self._connections.serve)
            await server.run(incoming, outgoing, options)
            tasks.cancel_scope.cancel()

    async def _on_list(self, _: object, __: object) -> types.ListToolsResult:
        found = (_described(tool.wire.definition, tool.read_only) for tool in self._listed.values())
        own = [_described(self._search.definition, read_only=True), _described(lookup.CALL_TOOL, read_only=False)]
        return types.ListToolsResult(tools=[*own, *found])

    async def _on_call(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        found: list[Tool] = []
        try:
            call = unwrap(params.arguments or {}) if params.name == CALL else (params.name, params.arguments)
            if call is None:
                raise ToolError(lookup.HOW_TO_CALL)
            if call[0] == FIND:
                found, text = await self._find(self._search.read(call[1] or {}))
                result = _text(text)
            else:
                result = await self._call(call[0], call[1] or {}, context.protocol_version)
        except (ToolError, InvalidArgumentsError) as error:
            result = _text(str(error), is_error=True)
        if self._list_found and self._update_list(found):
            if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
                await self._notices.publish(ToolsListChanged())
            else:
                await context.session.send_tool_list_changed()
        return result

    async def _find(self, arguments: Json) -> tuple[list[Tool], str]:
        """A schema is sent each time that it is found, since we can't see what the client's context still holds."""
        catalog, permissions = self._catalog, self._permissions
        await self._connections.settled()
        scores, runners_up, missed = await anyio.to_thread.run_sync(
            lookup.find, catalog, permissions, arguments, self._is_usable, self._profile, abandon_on_cancel=True
        )
        found, left_out = lookup.split_by_size(scores, runners_up)
        lines = lookup.instructions(catalog, (tool.server for tool in found if tool.server not in self._introduced))
        self._introduced.update(tool.server for tool in found)
        if found and self._list_found:
            lines.append(f"These are now among your tools: {', '.join(tool.wire_name for tool in found)}")
        elif found:
            lines += (to_text(tool.wire.definition) for tool in found)
            lines.append(f"Use {CALL} with the name and the arguments.")
        if left_out:
            lines.append(lookup.not_loaded(left_out))
        if missed:
            lines.append(lookup.nothing_for(catalog, permissions, missed, self._connections.down))
        return found, "\n".join(lines)

    async def _call(self, name: str, arguments: Json, revision: str) -> types.CallToolResult:
        if not self._catalog.get(name):
            await self._connections.settled()
        tool = self._catalog.get(name)
        if not tool or self._permissions.denies(tool) or not self._is_usable(tool):
            unknown = lookup.no_such_tool(name, self._catalog, self._permissions, (FIND, CALL))
            raise ToolError(f"{unknown} Use {FIND} for the tool that you need.")
        try:
            arguments = tool.wire.read(arguments)
        except InvalidArgumentsError as error:
            raise ToolError(f"{error}\n{to_text(tool.wire.definition)}") from None
        if not self._permissions.allows(tool):
            raise ToolError(f"This call was not run. To allow it, the user must add --allow {tool.id!r} to the proxy.")
        if tool.needs_approval:
            raise ToolError("This call was not run. The tool needs a person's consent, and the proxy can't ask for it.")
        return _relayed(await tool.handler(arguments), revision)

    def _update_list(self, found: list[Tool]) -> bool:
        """Add these tools, follow the servers' changes to the others, and say whether the list is different."""
        before = self._listed
        current = map(self._catalog.get, [*before, *(tool.id for tool in found)])
        self._listed = {tool.id: tool for tool in current if tool and self._is_usable(tool)}
        return self._listed != before

    def _is_usable(self, tool: Tool) -> bool:
        if tool.flaw and tool.id not in self._set_aside:
            self._set_aside.add(tool.id)
            log.warning("Set aside the tool %r: %s", tool.id, tool.flaw)
        return not tool.flaw


def _described(definition: Json, read_only: bool) -> types.Tool:
    return types.Tool(**plain_copy(definition), annotations=types.ToolAnnotations(read_only_hint=read_only))


def _relayed(result: Content, revision: str) -> types.CallToolResult:
    """The result as it was sent, as far as the client's revision of MCP can take it."""
    # An error's blocks have had the config's secrets taken out.
    if isinstance(result, ServerResult) and not result.is_error:
        sent: Json = {"content": []}
        sent |= {key: result.sent[key] for key in _RELAYED if result.sent.get(key) is not None}
        with suppress(ValueError, RecursionError):
            relayed = _result(sent)
            validate_server_result("tools/call", revision, relayed.model_dump(by_alias=True, exclude_none=True))
            return relayed
    return _result({"content": [_content(block) for block in result.blocks], "isError": result.is_error})


def _content(block: Json) -> Json:
    if block["type"] == "text":
        return block
    data, kind = block["source"]["data"], block["source"]["media_type"]
    if block["type"] == "image":
        return {"type": "image", "data": data, "mimeType": kind}
    return {"type": "resource", "resource": {"uri": "attachment:document.pdf", "blob": data, "mimeType": kind}}


def _text(text: str, is_error: bool = False) -> types.CallToolResult:
    return _result({"content": [{"type": "text", "text": text}], "isError": is_error})


def _result(result: Json) -> types.CallToolResult:
    return types.CallToolResult.model_validate(plain_copy(result))  # the copy has no lone surrogate to break the pipe
