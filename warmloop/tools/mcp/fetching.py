"""Asks a server what it offers."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
from mcp import MCPError, types
from mcp.client.oauth import OAuthError
from mcp.shared.inbound import find_invalid_x_mcp_header
from pydantic import ValidationError

from warmloop.conversation.encoding import Json
from warmloop.telemetry.logs import get_logger
from warmloop.tools.mcp import faults, resources
from warmloop.tools.mcp.channel import exchange
from warmloop.tools.mcp.listing_file import Listing
from warmloop.tools.mcp.paging import all_pages
from warmloop.tools.mcp.server import ServerError
from warmloop.tools.mcp.session import SIDE_REQUEST_SECONDS, Session, mirrors_headers
from warmloop.tools.threads import in_thread

log = get_logger(__name__)


async def list_tools(session: Session) -> Listing:
    session.changed = anyio.Event() if session.changed.is_set() else session.changed
    tools, ttl = await all_pages(partial(_tools_page, session), "tools")
    if session.server.url and session.is_modern:
        tools = [tool for tool in tools if _has_valid_headers(session, tool)]
    if session.has_resources is None:
        found = await _lists_resources(session)
        session.has_resources = session.has_resources or found
    is_personal = bool(session.server.oauth and session.channel.credentials)
    tools, instructions = await in_thread(session.tokens.hide_in, (tools, session.client.instructions))
    return Listing(tools, instructions, session.has_resources, ttl, not session.is_modern, is_personal)


async def _tools_page(session: Session, cursor: str | None) -> Json:
    is_optional = not session.client.server_capabilities.tools  # it may offer only prompts or resources
    return await fetch_page(session, session.client.list_tools, cursor, absent={"tools": []} if is_optional else None)


async def fetch_page(
    session: Session, fetch: Callable[..., Awaitable[object]], cursor: str | None, absent: Json | None
) -> Json:
    """One page of a list as it was sent, or `absent` if the server has no such list."""
    with exchange() as seen:
        try:
            await fetch(cursor=cursor)
        except (MCPError, OAuthError) as error:
            if absent is not None and isinstance(error, MCPError) and error.code == types.METHOD_NOT_FOUND:
                return absent
            cause = faults.cause_of(error, session.server, seen.rejection) + faults.advice_in(error, seen)
            is_said = isinstance(error, MCPError) and not seen.rejection
            wait = seen.rejection.retry_after if seen.rejection else 0
            raise ServerError(f"listing its tools failed: {cause}" if is_said else cause, wait) from None
        except ValidationError:
            pass  # a malformed item among those that the SDK is shown; the page itself is kept
    return seen.result


def _has_valid_headers(session: Session, tool: Any) -> bool:
    """The protocol has a client drop a tool whose arguments can't be copied into headers as it asks."""
    if isinstance(tool, dict) and mirrors_headers(tool) and find_invalid_x_mcp_header(tool.get("inputSchema")):
        name = session.secrets.line(str(tool.get("name")))
        log.warning("Set aside the tool %r of MCP server %r: its x-mcp-header is invalid", name, session.server.name)
        return False
    return True


async def _lists_resources(session: Session) -> bool:
    """Servers on the Python SDK claim the capability even when they have no resource."""
    if session.client.server_capabilities.resources is None:
        return False
    with anyio.move_on_after(SIDE_REQUEST_SECONDS), suppress(ServerError):
        for fetch in (session.client.list_resources, session.client.list_resource_templates):
            page = await fetch_page(session, fetch, None, absent={})
            if resources.entries_in(page) or page.get("nextCursor"):
                return True
        return False
    return True
