"""A well-behaved server on the MCP SDK: `shop.py stdio`, or `shop.py http|legacy-http|sse FD`.

FD is a bound socket. Each call of `charge` adds a line to the file $LEDGER. With $TOKENS set, a
request needs one of those bearer tokens, and `/token` gives out the first to an OAuth client.
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from mcp.types import ElicitRequest, ElicitRequestFormParams, InputRequiredResult, ToolAnnotations
from pydantic import Field
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse

shop = MCPServer("shop", instructions="Prices are in cents.", log_level="CRITICAL")


@shop.tool(annotations=ToolAnnotations(read_only_hint=True))
def echo(text: str) -> str:
    """Say the text back."""
    return text


@shop.tool()
def order(region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]) -> dict[str, str]:
    """Look up an order."""
    return {"region": region, "state": "paid"}


@shop.tool()
async def charge(then: str = "answer") -> str:
    """Take a payment, and then answer, die or hang."""
    with Path(os.environ["LEDGER"]).open("a") as ledger:  # noqa: ASYNC230
        print(then, file=ledger)
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if then == "hang":
        await anyio.sleep_forever()
    return "charged"


@shop.tool()
async def stock(name: str, ctx: Context) -> str:
    """Add a tool."""
    shop.add_tool(lambda: name, name=name)
    if ctx.protocol_version >= "2026-07-28":
        await ctx.notify_tools_changed()
    else:
        await ctx.session.send_tool_list_changed()
    return "stocked"


@shop.tool()
async def wrap(gift: str, ctx: Context) -> str | InputRequiredResult:
    """Ask how to wrap a gift."""
    fields = {"paper": {"type": "string"}, "bow": {"type": "boolean", "default": True}}
    form = {"message": f"How to wrap {gift}?", "requested_schema": {"type": "object", "properties": fields}}
    if ctx.protocol_version < "2026-07-28":
        answer = await ctx.session.elicit_form(**form, related_request_id=ctx.request_id)
    elif not (answer := (ctx.input_responses or {}).get("form")):
        return InputRequiredResult(input_requests={"form": ElicitRequest(params=ElicitRequestFormParams(**form))})
    return json.dumps([answer.action, answer.content])


@shop.tool()
async def caller(ctx: Context, seconds: float = 0) -> str:
    """Describe the request."""
    await anyio.sleep(seconds)
    headers = ctx.headers or {}
    return json.dumps(
        {
            "token": headers.get("authorization"),
            "session": headers.get("mcp-session-id"),
            "revision": ctx.protocol_version,
            "traceparent": (ctx.request_context.meta or {}).get("traceparent"),
        }
    )


def gateway(app, *, legacy):
    tokens = os.environ.get("TOKENS", "").split()

    async def handle(scope, receive, send):
        response = answer(Request(scope)) if scope["type"] == "http" else None
        await (response or app)(scope, receive, send)

    def answer(request):
        origin = str(request.base_url).rstrip("/")
        if request.url.path == "/.well-known/oauth-authorization-server":
            endpoints = {"token_endpoint": f"{origin}/token", "authorization_endpoint": f"{origin}/authorize"}
            return JSONResponse({"issuer": origin, "response_types_supported": ["code"], **endpoints})
        if request.url.path.startswith("/.well-known/oauth-protected-resource"):
            return JSONResponse({"resource": f"{origin}/mcp", "authorization_servers": [origin]})
        if request.url.path == "/token":
            return JSONResponse({"access_token": tokens[0], "token_type": "Bearer"})
        if tokens and request.headers.get("authorization", "").removeprefix("Bearer ") not in tokens:
            return PlainTextResponse("Who are you?", 401, {"WWW-Authenticate": "Bearer"})
        if legacy and request.headers.get("mcp-method") == "server/discover":
            return PlainTextResponse("No session", 400)
        if (fault := Path(os.environ["LEDGER"]).with_name("status")).exists() and request.method == "POST":
            status = int(fault.read_text())
            fault.unlink()
            return PlainTextResponse("From the gateway", status)
        return None

    return handle


if __name__ == "__main__":
    if sys.argv[1] == "stdio":
        shop.run()
    else:
        app = shop.sse_app() if sys.argv[1] == "sse" else shop.streamable_http_app()
        config = uvicorn.Config(gateway(app, legacy=sys.argv[1] == "legacy-http"), log_level="critical")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
