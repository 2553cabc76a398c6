"""Sends one call. A failure says whether the call may have run."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
from mcp import MCPError, types
from mcp.client import InputRequiredRoundsExceededError
from mcp.client.oauth import OAuthError
from mcp.shared.dispatcher import ProgressFnT
from mcp.shared.exceptions import ConnectionClosedError
from opentelemetry import trace
from pydantic import ValidationError

from warmloop.conversation.encoding import Json, plain_copy
from warmloop.telemetry import spans
from warmloop.telemetry.logs import get_logger
from warmloop.tools.mcp import faults, resources
from warmloop.tools.mcp.channel import Exchange, exchange
from warmloop.tools.mcp.fetching import fetch_page
from warmloop.tools.mcp.listing import CALL
from warmloop.tools.mcp.paging import all_pages
from warmloop.tools.mcp.results import ServerResult, to_content
from warmloop.tools.mcp.secrets import Tokens
from warmloop.tools.mcp.server import ServerError
from warmloop.tools.mcp.session import MOST_QUOTED, SIDE_REQUEST_SECONDS, Session
from warmloop.tools.threads import in_own_thread
from warmloop.tools.tool import SendState, ToolError, running_call, send_state

log = get_logger(__name__)

_REQUEST_ERRORS = (MCPError, OAuthError, ValidationError, InputRequiredRoundsExceededError)


async def call(session: Session, method: str, name: str, arguments: Json) -> ServerResult | None:
    """Call a tool. None means that the connection was gone, and the call is known not to have run."""
    session.was_called = True
    # A lone surrogate would break the transport for every other call too.
    send = partial(_send, session, method, name, plain_copy(arguments))
    async with session.elicitation.turn() if session.elicitation and not session.is_modern else nullcontext():
        seen, error = await send()
        if isinstance(error, MCPError) and error.code == types.URL_ELICITATION_REQUIRED and session.elicitation:
            is_ready = await session.elicitation.were_visited(list(faults.links_in(error, seen)))
            seen, error = await send() if is_ready else (seen, error)
    if error:
        if faults.was_rejected(error, seen) and await _is_gone(session, error, seen):
            return None
        raise ToolError(_call_failure(session, method, error, seen))
    result = await _as_tool_result(session, method, arguments, seen.result)
    if resources.has_links(result) and session.has_resources is False and session.client.server_capabilities.resources:
        session.has_resources = True
        session.changed.set()
    content = await in_own_thread(_without_tokens, result, session.tokens)
    if content.is_error:
        hide = session.secrets.hide
        return ServerResult([block | {"text": hide(block["text"])} for block in content.blocks], is_error=True)
    return content


def _without_tokens(result: Json, tokens: Tokens) -> ServerResult:
    content = to_content(tokens.hide_in(result))
    # Text that came as base64 can be read only now.
    blocks = [block | {"text": tokens.hide(block["text"])} if "text" in block else block for block in content.blocks]
    return replace(content, blocks=blocks)


async def _send(session: Session, method: str, name: str, arguments: Json) -> tuple[Exchange, Exception | None]:
    failure = None
    sending = send_state.get(SendState())
    sending.is_unsent = False
    with exchange() as seen:
        try:
            if method == CALL:
                await session.client.call_tool(name, arguments, progress_callback=_progress_callback(session))
            elif method == resources.READ:
                await session.client.read_resource(arguments["uri"])
            else:
                await session.client.list_resources(cursor=arguments.get("cursor"))
        except _REQUEST_ERRORS as error:
            failure = error
            sending.is_unsent = faults.was_rejected(error, seen)
    if trace.get_current_span().is_recording():
        spans.annotate(_attributes(session, method, seen, failure))
    return seen, failure


def _progress_callback(session: Session) -> ProgressFnT | None:
    """A server sends progress only if asked, so it is asked only if someone listens."""
    if not ((running := running_call.get(None)) and running.on_progress):
        return None

    async def report(progress: float, total: float | None, message: str | None) -> None:
        running.progress(session.secrets.hide(message or "")[:MOST_QUOTED], done=progress, total=total)

    return report


def _attributes(session: Session, method: str, seen: Exchange, error: Exception | None) -> spans.Attributes:
    """What OpenTelemetry's conventions for MCP add to the span of a tool call."""
    url = urlsplit(session.server.url) if session.server.url else None
    is_answer = isinstance(error, MCPError) and not isinstance(error, ConnectionClosedError)
    return {
        "mcp.method.name": method,
        "mcp.protocol.version": session.revision,
        "mcp.session.id": seen.session_id,
        "jsonrpc.request.id": None if seen.request_id is None else str(seen.request_id),
        "rpc.response.status_code": str(getattr(error, "code", "")) if is_answer else None,
        "network.transport": "tcp" if url else "pipe",
        "network.protocol.name": url and "http",
        "server.address": url and url.hostname,
        "server.port": url and (url.port or (443 if url.scheme == "https" else 80)),
    }


async def _as_tool_result(session: Session, method: str, arguments: Json, answer: Json) -> Json:
    if method != resources.LIST:
        return answer if method == CALL else resources.read_result(answer)
    templates: list[Any] = []
    if "cursor" not in arguments:
        with suppress(ServerError):
            fetch = partial(fetch_page, session, session.client.list_resource_templates, absent=None)
            templates, _ = await all_pages(fetch, "resourceTemplates")
    return resources.list_result(answer, resources.entries_in({"resourceTemplates": templates}))


async def _is_gone(session: Session, error: Exception, seen: Exchange) -> bool:
    """Whether a call was rejected because of its connection, so that a new one may take it."""
    rejection = seen.rejection
    if not rejection or rejection.status == 404:
        return seen.never_ran and session.channel.closed.is_set() and not isinstance(error, OAuthError)
    if rejection.status != 400 or not seen.session_id:
        return False
    async with session.probing:  # calls that fail together share one verdict
        if not session.channel.closed.is_set() and await _is_lost(session):
            session.is_lost = True
            session.channel.close(faults.answered(rejection))
    return session.is_lost


async def _is_lost(session: Session) -> bool:
    """The protocol has 404 for a lost session, but many servers say 400, in words that a tool could use too.

    A lost session fails every request, and a bad call fails alone. Some reject every ping, so a list confirms it.
    """
    for probe in (types.PingRequest(), types.ListToolsRequest()):
        with exchange() as seen, anyio.move_on_after(SIDE_REQUEST_SECONDS), suppress(*_REQUEST_ERRORS):
            await session.client.session.send_request(probe, types.EmptyResult)
        if (status := seen.rejection and seen.rejection.status) != 400:
            return status == 404
    return True


def _call_failure(session: Session, method: str, error: Exception, seen: Exchange) -> str:
    """Word a failure for the model. What only the user can put right is logged too."""
    server, secrets, rejection = f"MCP server {session.server.name!r}", session.secrets, seen.rejection
    words = secrets.hide(faults.server_message(error, rejection))[:MOST_QUOTED]
    cause = session.explain(error, seen) if rejection or isinstance(error, OAuthError | ConnectionClosedError) else ""
    if isinstance(error, OAuthError) or (rejection and (rejection.retry_after or rejection.missing_scopes)):
        log.warning("%s turned a call away: %s", server, cause, server=session.server.name)
    if isinstance(error, ValidationError | InputRequiredRoundsExceededError):
        words = "it sent no valid result"
    elif seen.result.get("inputRequests") and not cause:
        words = f"it asked for input that it could not be given ({words})"
    for link in faults.links_in(error, seen):
        remedy = secrets.line(f"{link.url} ({link.message})", MOST_QUOTED)
        log.warning("%s asks you to open %s", server, remedy, server=session.server.name)
        words += f"\nIt needs the user to open {remedy}"
    detail = ": ".join(filter(None, (cause, words)))
    if faults.was_rejected(error, seen):
        return f"{server} refused the call: {detail}"
    ended = f"The call to {server} ended in an error: {detail.removesuffix('.')}."
    return f"{ended} {faults.OUTCOME_UNKNOWN}" if method == CALL else ended
