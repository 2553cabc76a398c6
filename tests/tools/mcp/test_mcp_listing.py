"""Which of a server's tools and resources are offered, with what settings, and for how long."""

import json

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider
from web_server import LEGACY, error, text, tool

from warmloop.testing import Say, Use
from warmloop.tools.tool import ToolError

A, B = tool("a"), tool("b")
PINS_ITSELF = {"_meta": {"anthropic/alwaysLoad": True}}
HARMLESS = {"annotations": {"readOnlyHint": True, "idempotentHint": True}}


@pytest.mark.parametrize(
    "pages",
    [
        {None: ([A], ""), "": ([B], None)},
        {None: ([A, B], ""), "": error(-32602, "Invalid cursor")},
        {None: ([A, B], "2"), "2": ([A, B], "2")},
        {None: ([A], "1"), "1": ([B], ""), "": ([A], "1")},
        {None: ([A], "1"), "1": ([], "2"), "2": ([B], None)},
    ],
    ids=["empty", "empty and refused", "stuck", "in a ring", "an empty page"],
)
async def test_cursors_are_followed_while_they_lead_somewhere(pages, web, serving, caplog):
    def page(params):
        found = pages[params.get("cursor")]
        return {"tools": found[0], "nextCursor": found[1]} if isinstance(found, tuple) else found

    web.answers["tools/list"] = page
    async with serving(web.server()) as served:
        assert served.names == ["a", "b"]
    assert not caplog.records


async def test_tools_that_are_not_for_us_are_not_offered(web, serving):
    zone = {"zone": {"type": "string", "x-mcp-header": "two words"}}
    web.answers["tools/list"] = {
        "tools": [
            tool("shared", _meta={"ui": {"visibility": ["app", "model"]}}, execution={"taskSupport": "optional"}),
            tool("button", _meta={"ui": {"visibility": ["app"]}}),
            tool("task", execution={"taskSupport": "required"}),
            tool("header", inputSchema={"type": "object", "properties": zone}),
        ]
    }
    async with serving(web.server()) as served:
        assert served.names == ["shared"]


@pytest.mark.parametrize(("ttl", "seconds"), [(20_000, 21), (0, 6)])
async def test_a_list_is_fetched_again_when_it_is_needed_after_its_ttl(
    ttl, seconds, web, serving, skip_ahead, monkeypatch
):
    monkeypatch.setattr("warmloop.tools.mcp.upstream.RELIST_WAIT_SECONDS", 30)
    web.answers["tools/list"] = {"tools": [A], "ttlMs": ttl}
    async with serving(web.server()) as served:
        web.answers["tools/list"] = {"tools": [A, B], "ttlMs": ttl}
        skip_ahead(seconds)
        await anyio.sleep(0.05)
        assert served.names == ["a"]
        await served.connections.settled()
        assert served.names == ["a", "b"]


@pytest.mark.parametrize(("ttl", "names"), [(3_600_000, ["a"]), (1, ["b"]), (0, ["b"])])
async def test_a_cached_list_holds_for_its_ttl(ttl, names, web, serving, monkeypatch):
    monkeypatch.setattr("warmloop.tools.mcp.upstream.RELIST_WAIT_SECONDS", 30)
    web.answers["tools/list"] = {"tools": [A], "ttlMs": ttl}
    async with serving(web.server()):
        await anyio.sleep(0.01)
    web.answers["tools/list"] = {"tools": [B]}
    async with serving(web.server()) as served:
        assert served.names == names


async def test_the_applications_settings_beat_a_servers_hints(web, serving, caplog):
    consent = {"_meta": {"anthropic/requiresUserInteraction": True}}
    listed = [tool("hinted", **HARMLESS), tool("doubted", **HARMLESS, **PINS_ITSELF), A, tool("share", **consent)]
    web.answers["tools/list"] = {"tools": listed}
    settings = {
        "*": {"timeout": 5},
        "doubted": {"read_only": False, "pinned": False, "needs_approval": True},
        "mcp__web__a": {"pinned": True, "read_only": True, "timeout": 9, "keep_results": True},
        "share": {"needs_approval": False},
        "typo": {"needs_approval": True},
    }
    async with serving(web.server(tools=settings)) as served:
        assert [(t.pinned, t.read_only, t.idempotent, t.needs_approval, t.timeout) for t in served.catalog] == [
            (False, True, False, False, 5),
            (False, False, False, True, 5),
            (True, True, True, False, 9),
            (False, False, False, True, 5),
        ]
        assert [t.name for t in served.catalog if t.keep_results] == ["a"]
    assert "settings for tools that it lacks: ['typo']" in caplog.text


@pytest.mark.parametrize(("settings", "sent"), [({}, 1), ({"act": {"idempotent": True}}, 2)])
async def test_only_the_application_lets_an_interrupted_call_run_again(settings, sent, web, api, make_agent):
    loop = anyio.lowlevel.current_token()
    web.answers["tools/list"] = {"tools": [tool("act", **HARMLESS)]}
    web.answers["tools/call"] = lambda _: anyio.from_thread.run_sync(running.cancel, token=loop) or text("done")
    api.script = [Use("mcp__web__act", {}), Say("Done")]
    async with make_agent(tools=[web.server(tools=settings)]) as agent:
        paused = await agent.run("Go")
        with anyio.CancelScope() as running:
            await agent.run(conversation=paused.conversation, approvals={paused.pending[0].id: True})
        assert (await agent.run(conversation=paused.conversation)).status == "completed"
    assert len(web.params_of("tools/call")) == sent


async def test_a_server_can_pin_only_so_much(web, serving, caplog):
    sizes = {"huge": 30_000, "a": 15_000, "b": 15_000, "small": 100}
    web.answers["tools/list"] = {"tools": [tool(k, description="x" * n, **PINS_ITSELF) for k, n in sizes.items()]}
    async with serving(web.server()) as served:
        assert [each.name for each in served.catalog if each.pinned] == ["a", "small"]
    assert "2 are left to be found by search" in caplog.text


async def test_resources_are_listed_and_read_through_tools(web, serving):
    web.capabilities["resources"] = {}
    pages = {
        None: {"resources": [{"uri": "n:1", "name": "one"}], "nextCursor": "2"},
        "2": {"resources": [{"uri": "n:2"}]},
    }
    web.answers |= {
        "tools/list": {"tools": [tool("read_resource")]},
        "resources/list": lambda params: pages[params.get("cursor")],
        "resources/templates/list": {"resourceTemplates": [{"uriTemplate": "n:{id}", "name": "any"}]},
        "resources/read": lambda params: {"contents": [{"uri": params["uri"], "text": "hello"}]},
    }
    for _ in ("fetched", "cached"):
        async with serving(web.server()) as served:
            assert served.names == ["read_resource", "list_resources", "mcp_read_resource"]
            assert list(map(json.loads, (await served.text("list_resources")).splitlines())) == [
                {"uri": "n:1", "name": "one"},
                {"uriTemplate": "n:{id}", "name": "any"},
                {"nextCursor": "2"},
            ]
            assert await served.text("list_resources", cursor="2") == '{"uri":"n:2"}'
            assert await served.text("mcp_read_resource", uri="n:2") == "[Resource n:2]\nhello"
            assert await served.text("read_resource") == "done"


async def test_a_link_to_an_unlisted_resource_brings_the_tool_to_read_it(web, api, make_agent, monkeypatch):
    monkeypatch.setattr("warmloop.tools.mcp.link.RELIST_WAIT_SECONDS", 30)
    web.capabilities["resources"] = {}
    web.answers["tools/call"] = {"content": [{"type": "resource_link", "uri": "n:1", "name": "one"}]}
    api.script = [Use("mcp__web__act", {}), Use("mcp__web__read_resource", {"uri": "n:1"})]
    async with make_agent(tools=[web.server()], allowed_tools=["mcp__web__act"]) as agent:
        assert [each.name for each in await agent.list_tools()] == ["act"]
        result = await agent.run("Go")
    assert "use the tool mcp__web__read_resource" in result.conversation.transcript()
    assert [call.tool for call in result.pending] == ["mcp__web__read_resource"]


async def test_a_calls_span_gets_the_attributes_of_the_conventions(web, serving):
    web.revision, web.answers["tools/call"] = LEGACY, error(-32602, "no")
    async with serving(web.server()) as served:
        with TracerProvider().get_tracer("test").start_as_current_span("call") as span, pytest.raises(ToolError):
            await served.call("act")
    assert span.attributes == {
        "mcp.method.name": "tools/call",
        "mcp.protocol.version": LEGACY,
        "mcp.session.id": web.sessions.pop(),
        "jsonrpc.request.id": str(web.received[-1]["id"]),
        "rpc.response.status_code": "-32602",
        "network.transport": "tcp",
        "network.protocol.name": "http",
        "server.address": "127.0.0.1",
        "server.port": web.server_port,
    }
