import json
import logging
import sys
import webbrowser
from pathlib import Path

import anyio
import pytest
import structlog
from mcp import Client
from mcp.server.lowlevel import Server
from oauth_kit import Browser, GuardedServer
from opentelemetry import trace
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, ParentBased, TraceIdRatioBased
from opentelemetry.trace import SpanKind, StatusCode
from plans import ask, following
from telemetry_shop import DELIVERIES, SWITCH, SYSTEM, TASK, TOOLS, answer, shop_tool
from web_server import error

from warmloop import Compaction, Conversation, ModelError, Tool
from warmloop.telemetry.metrics import Bounded
from warmloop.testing import Call, Fail, Fault, Reply, Say, Search, Use
from warmloop.tools.mcp import McpServer, mcp_servers
from warmloop.tools.mcp.login import log_in

SERVERS = Path(__file__).parents[1] / "servers"
SECRET = "hunter2-very-secret"
TOKENS = {
    "input_tokens": ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    "output_tokens": ("output_tokens",),
    "cache_read.input_tokens": ("cache_read_input_tokens",),
    "cache_write.input_tokens": ("cache_creation_input_tokens",),
}


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_run_is_one_tree_under_the_hosts_span(api, shop, otel, delivery):
    api.script = TASK
    with trace.get_tracer("host").start_as_current_span("checkout"):
        result = await shop(delivery=delivery, name="support").run("Refund it")

    [run] = otel.spans("invoke_agent support")
    assert otel.parent(run).name == "checkout"
    assert run.attributes["gen_ai.conversation.id"] == result.conversation.id
    assert len({span.context.trace_id for span in otel.spans()}) == 1
    tools = otel.spans("execute_tool")
    assert [span.name for span in tools] == ["execute_tool refund_order", "execute_tool close_ticket"]
    assert {otel.parent(span) for span in (*tools, *otel.spans("warmloop.search"))} == {run}
    last = otel.spans("chat claude-sonnet-5-6")[-1]
    assert (last.kind, otel.parent(last)) == (SpanKind.CLIENT, run)
    assert last.attributes["warmloop.cache.outcome"] == "hit"
    assert last.attributes["gen_ai.response.finish_reasons"] == ("end_turn",)


@pytest.mark.parametrize(
    ("platform", "provider"),
    [
        ("anthropic", "anthropic"),
        ("foundry", "anthropic"),
        ("aws", "anthropic"),
        ("mantle", "aws.bedrock"),
        ("bedrock", "aws.bedrock"),
        ("vertex", "gcp.vertex_ai"),
    ],
)
async def test_each_request_has_exactly_one_chat_span_on_every_client(api, shop, otel, platform, provider):
    api.script = TASK
    await shop(client=api.client(platform)).run("Refund it")
    chats = [span for span in otel.spans() if span.attributes.get("gen_ai.operation.name") == "chat"]
    assert [span.attributes["gen_ai.provider.name"] for span in chats] == [provider] * len(api.requests)
    assert {span.instrumentation_scope.name for span in otel.spans()} == {"warmloop"}


async def test_spans_metrics_and_the_result_equal_the_bill_side_requests_included(api, shop, otel):
    async def slow(arguments):
        api.clock.advance(285)
        with anyio.fail_after(10):
            while not any(request.is_refresh for request in api.requests):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        return "word " * 4_000

    api.expect = {"rewrites": None}
    api.script = [Fail(529, retry_after=0), TASK[0], Use("slow", {}), TASK[1], Say("Done")]
    agent = shop(tools=[*TOOLS, shop_tool("slow", handler=slow)], compaction=Compaction(trigger_tokens=6_000))
    result = await agent.run("Refund it")

    billed = [request for request in api.requests if request.usage]
    assert all(any(getattr(each, kind) for each in billed) for kind in ("is_probe", "is_refresh", "is_summary"))
    chats = otel.spans("chat")
    assert len(chats) == len(api.requests)
    for name, fields in TOKENS.items():
        bill = sum(request.usage[field] for request in billed for field in fields)
        assert sum(span.attributes.get(f"gen_ai.usage.{name}", 0) for span in otel.spans()) == bill
        assert otel.total(f"gen_ai.client.inference.usage.{name}") == bill
        assert sum(getattr(result.usage, field) for field in fields) == bill
    assert otel.total("warmloop.cost") == pytest.approx(api.cost) == result.cost

    parents = {otel.parent(span).name for span in chats}
    assert parents == {"invoke_agent agent", "warmloop.probe", "warmloop.refresh", "warmloop.compaction"}
    assert len(otel.spans("warmloop.retry")) == 1
    assert "refund_order" in otel.spans("warmloop.rediscovery")[0].attributes["warmloop.rediscovery.loaded_tools"]
    assert otel.total("warmloop.compactions") == sum(request.is_summary for request in billed)
    assert chats[-1].attributes["gen_ai.conversation.compacted"]


async def test_a_clearing_has_its_span_and_its_count(api, shop, otel):
    async def long(arguments):
        return "word " * 1_000

    api.script, api.expect = [*(Use("long", {}) for _ in range(10)), Say("Done")], {"rewrites": 1}
    await shop(tools=[shop_tool("long", handler=long)], compaction=Compaction(trigger_tokens=20_000)).run("Go")
    [span] = otel.spans("warmloop.clearing")
    assert span.attributes["warmloop.clearing.results"] > 0
    assert (otel.total("warmloop.clearings"), otel.spans("warmloop.compaction")) == (1, [])


async def test_a_reply_that_broke_off_is_counted_on_its_failed_span(api, shop, otel):
    api.script = [Fail("drop"), Say("Done")]
    result = await shop(delivery="eager").run("Hello")
    broken, whole = otel.spans("chat")
    assert (broken.status.status_code, whole.status.status_code) == (StatusCode.ERROR, StatusCode.UNSET)
    counts = [span.attributes["gen_ai.usage.input_tokens"] for span in (broken, whole)]
    assert sum(counts) == result.usage.total_input_tokens


@pytest.mark.parametrize(
    ("delivery", "side"), [("reference", "local"), ("dispatch", "local"), ("server_bm25", "server")]
)
async def test_searches_show_what_they_found_loaded_and_missed(api, shop, otel, delivery, side):
    api.script = [Search("refund"), Search("refund"), Search("xylophone"), Call("refund_order", {}), Say("Done")]
    await shop(delivery=delivery).run("Refund it")

    found, again, empty = (
        {key.removeprefix("warmloop.search."): value for key, value in span.attributes.items()}
        for span in otel.spans("warmloop.search")
    )
    assert [(each["side"], each["hits"], each["loaded"]) for each in (found, again, empty)] == [
        (side, 2, 2),
        (side, 2, 0),
        (side, 0, 0),
    ]
    assert set(found["tools"]) == {"refund_order", "refund_shipping"}
    assert found["tokens_added"] > again["tokens_added"] == 0
    assert len(found.get("scores", ())) == (2 if side == "local" else 0)
    counts = [otel.total(f"warmloop.{name}") for name in ("searches", "searches.empty", "tools.unused")]
    assert counts == [3, 1, 1]


async def test_a_miss_is_on_its_span_and_counted_by_cause(api, shop, otel):
    api.script = answer
    conversation = (await shop().run("Hello")).conversation
    api.clock.advance(301)
    otel.clear()
    [late] = (await shop().run("Hello", conversation)).cache
    attributes = otel.spans("chat")[0].attributes
    fields = [attributes[f"warmloop.cache.{name}"] for name in ("outcome", "cause", "expected_tokens", "lost")]
    assert fields == ["miss", "ttl_expired", late.expected_tokens, late.lost]
    for name, value in (("warmloop.cache.misses", 1), ("warmloop.cache.lost", late.lost)):
        assert [(p.attributes["warmloop.cache.cause"], p.value) for p in otel.points(name)] == [("ttl_expired", value)]


async def test_a_loss_that_is_unknown_is_not_recorded_as_zero(api, shop, otel):
    api.script = answer
    api.faults.add(Fault.NO_USAGE)
    await shop(delivery="eager").run("Hello")
    assert not {"warmloop.run.cost", "warmloop.run.lost"} & otel.spans("invoke_agent")[0].attributes.keys()


async def test_a_step_down_has_one_span_and_one_count(api, shop, otel):
    api.script, api.expect = TASK, {"rewrites": None}
    api.faults.add(Fault.REJECT_DEFERRAL)
    await shop().run("Refund it")
    assert [span.attributes["warmloop.feature"] for span in otel.spans("warmloop.step_down")] == ["deferral"]
    assert otel.total("warmloop.steps_down") == 1


async def test_parallel_calls_each_parent_their_own_spans(api, shop, otel):
    def traced(name):
        async def handler(arguments):
            with trace.get_tracer("host").start_as_current_span(f"inside {name}"):
                await anyio.sleep(0.01)

        return shop_tool(name, handler=handler, read_only=True)

    api.script = [Reply(Call("a", {}), Call("b", {})), Say("Done")]
    await shop(tools=[traced("a"), traced("b")]).run("Go")
    assert {(span.name, otel.parent(span).name) for span in otel.spans("inside")} == {
        ("inside a", "execute_tool a"),
        ("inside b", "execute_tool b"),
    }


def test_a_blocking_run_nests_under_the_hosts_span_too(api, shop, otel):
    api.script, agent = answer, shop(delivery="eager")
    with trace.get_tracer("host").start_as_current_span("checkout"):
        agent.run_sync("Hello")
    agent.close()
    assert otel.parent(*otel.spans("invoke_agent")).name == "checkout"


async def test_a_cancelled_run_ends_its_spans_and_its_call_is_no_refusal(api, shop, otel):
    async def hang(arguments):
        scope.cancel()
        await anyio.sleep_forever()

    api.script = [Call("hang", {}), Say("Done")]
    agent, conversation = shop(tools=[shop_tool("hang", handler=hang)]), Conversation()
    with anyio.CancelScope() as scope:
        await agent.run("Go", conversation)
    ended = [span.attributes["error.type"] for span in (*otel.spans("execute_tool"), *otel.spans("invoke_agent"))]
    assert ended == ["cancelled", "cancelled"]
    assert not structlog.contextvars.get_contextvars()
    await agent.run(None, conversation)
    assert not otel.spans("warmloop.refusal")


def test_a_label_takes_only_so_many_values():
    label = Bounded(2)
    assert [label(each) for each in "abcab"] == ["a", "b", "_OTHER", "a", "b"]


async def test_the_trace_reaches_an_mcp_server_as_one_span_for_the_call(api, shop, otel, monkeypatch):
    always = TraceIdRatioBased(1)
    monkeypatch.setattr(ALWAYS_ON, "should_sample", ParentBased(always, local_parent_sampled=always).should_sample)
    server = McpServer("shop", command=sys.executable, args=[str(SERVERS / "shop.py"), "stdio"])
    api.script = lambda turn: Say(turn.results[0].text) if turn.results else Use("mcp__shop__caller", {})
    result = await shop(tools=[server], allowed_tools=["mcp__shop"], delivery="eager").run("Who calls?")

    [call] = otel.spans("execute_tool mcp__shop__caller")
    _, trace_id, parent_id, flags = json.loads(result.text)["traceparent"].split("-")
    assert (int(trace_id, 16), int(parent_id, 16)) == (call.context.trace_id, call.context.span_id)
    assert int(flags, 16) & 1
    [connection] = otel.spans("warmloop.mcp.connect")
    assert connection.attributes == {"warmloop.mcp.server": "shop"}
    assert connection.end_time < call.start_time
    assert {span.instrumentation_scope.name for span in otel.spans()} == {"warmloop"}


async def test_the_hosts_own_mcp_calls_keep_the_sdks_spans(otel):
    async with Client(Server("empty"), mode="legacy"):
        assert otel.spans("MCP send initialize")


@pytest.fixture
async def run_with_secrets(api, shop, tmp_path):
    def explode(arguments):
        raise ValueError(f"exception {SECRET}")

    (tmp_path / "settings.json").write_text("{}")
    tools = [
        *TOOLS,
        shop_tool("echo", handler=lambda arguments: f"result {SECRET}"),
        shop_tool("explode", handler=explode),
        McpServer("rough", command=sys.executable, args=[str(SERVERS / "rough.py"), str(tmp_path / "settings.json")]),
        # The emulator is no MCP server, so this connection fails.
        McpServer("web", url=f"{api.url}/mcp", headers={"Authorization": f"Bearer header-{SECRET}"}),
    ]
    client = api.client().with_options(api_key=f"key-{SECRET}")
    api.script = [
        Search(f"query {SECRET}"),
        Use("echo", {"note": f"argument {SECRET}"}),
        Call("echo", {"note": [SECRET]}),
        Call(f"no_{SECRET}", {}, blind=True),
        Call("search_tools", {"limit": SECRET}),
        Use("explode", {}),
        Use("mcp__rough__reply", {"error": f"server {SECRET}"}),
        Fail(500, retry_after=0, message=f"echoed {SECRET}"),
        Fail(401, message=f"bad key-{SECRET} and tenant-{SECRET}"),
    ]

    async def run():
        agent = shop(system=f"{SYSTEM} system {SECRET}", tools=tools, client=client, allowed_tools=["mcp__rough"])
        with pytest.raises(ModelError, match="401"):
            await agent.run(
                f"prompt {SECRET} with key-{SECRET} and tenant-{SECRET}", extra_headers={"x-tenant": f"tenant-{SECRET}"}
            )

    return run


async def test_a_secret_reaches_no_span_metric_or_log(otel, run_with_secrets, caplog, capfd):
    caplog.set_level(logging.DEBUG, "warmloop")
    await run_with_secrets()

    assert caplog.records
    assert SECRET not in "".join([otel.text(), *(repr(vars(record)) for record in caplog.records)])
    assert capfd.readouterr().out == ""
    assert [span.status.status_code for span in otel.spans("MCP send tools/call")] == [StatusCode.ERROR]
    assert not [record for record in caplog.records if record.name.startswith("opentelemetry")]
    [event] = otel.spans("execute_tool explode")[0].events
    assert event.attributes["exception.type"] == "ValueError"
    assert "in explode" in event.attributes["exception.stacktrace"]
    refused = [span.attributes["warmloop.refusal.tool"] for span in otel.spans("warmloop.refusal")]
    assert refused == ["echo", "unknown", "search_tools"]
    failed = [span for span in otel.spans("warmloop.mcp.connect") if span.status.status_code == StatusCode.ERROR]
    assert {span.attributes["warmloop.mcp.server"] for span in failed} == {"web"}


async def test_a_logins_tokens_reach_no_span_even_with_content_on(api, shop, otel, tmp_path, monkeypatch):
    monkeypatch.setenv(SWITCH, "true")
    monkeypatch.setattr(webbrowser, "open", Browser().open)
    api.script = [Use("mcp__web__act", {}), Say("Done")]
    with GuardedServer() as web:
        (config := tmp_path / "mcp.json").write_text(json.dumps({"web": {"url": web.url}}))
        await log_in(*mcp_servers(config))
        web.access.clear()
        web.answers["tools/call"] = lambda _: error(-32603, f"not for {list(web.access)}")
        await shop(tools=mcp_servers(config), allowed_tools=["mcp__web"]).run("Go")
    assert "not for ['***']" in otel.text()
    assert web.MARK not in otel.text()


async def test_the_switch_records_content_but_never_a_key(otel, run_with_secrets, monkeypatch):
    monkeypatch.setenv(SWITCH, "true")
    await run_with_secrets()

    text = otel.text()
    for kind in ("system", "prompt", "query", "argument", "result", "exception", "echoed"):
        assert f"{kind} {SECRET}" in text
    assert "with [hidden] and [hidden]" in text
    assert not any(f"{kind}-{SECRET}" in text for kind in ("key", "tenant", "header"))


async def test_logs_carry_the_trace_conversation_and_run(api, shop, otel, caplog):
    caplog.set_level(logging.INFO, "warmloop")
    api.script = [Fail(529, retry_after=0), Say("Done")]
    with structlog.contextvars.bound_contextvars(name="a key that logging reserves", tenant="acme"):
        result = await shop().run("Hello")

    [record], [run] = caplog.records, otel.spans("invoke_agent")
    assert (record.conversation_id, record.tenant) == (result.conversation.id, "acme")
    assert (int(record.trace_id, 16), record.run_id) == (run.context.trace_id, run.attributes["warmloop.run.id"])


@pytest.mark.parametrize("size", [50, 2_000])
async def test_attributes_stay_small_at_any_catalog_size(api, shop, otel, size):
    api.script = TASK
    await shop(tools=[*TOOLS, *(shop_tool(f"refund_kind{number}") for number in range(size))]).run("Refund it")
    attributes = sum(len(json.dumps(dict(span.attributes))) for span in otel.spans())
    assert attributes / len(api.requests) < 3_000


@pytest.mark.parametrize("arguments", [{"text": "word " * 20_000}, {"rows": [{"a": "b"}] * 9_000}, {"k" * 40_000: 1}])
async def test_content_that_is_cut_is_still_json(api, make_agent, otel, monkeypatch, arguments):
    monkeypatch.setenv(SWITCH, "true")
    api.script = [Use("echo", arguments), Say("Done")]
    await make_agent(tools=[Tool("echo", "Echo.", {"type": "object"}, json.dumps)]).run("Go")
    names = ("gen_ai.input.messages", "gen_ai.output.messages", "gen_ai.tool.call.arguments")
    values = [span.attributes[name] for span in otel.spans() for name in names if name in span.attributes]
    assert len(values) == 7
    assert all(json.loads(value) and len(value) <= 32_000 for value in values)


async def test_a_request_names_its_server_and_token_counts_their_modality(api, shop, otel):
    api.script = answer
    await shop(delivery="eager").run("Hello")
    [span], [point] = otel.spans("chat"), otel.points("gen_ai.client.inference.usage.input_tokens")
    assert f"http://{span.attributes['server.address']}:{span.attributes['server.port']}" == api.url
    assert point.attributes["gen_ai.token.modality"] == "unknown"


async def test_a_sub_agents_spans_nest_in_its_call(api, make_agent, otel):
    api.script = following(Go=[ask("clerk", "File")], File=[])
    await make_agent(name="lead", tools=[make_agent(name="clerk").as_tool("clerk", "Files.")]).run("Go")
    [child] = otel.spans("invoke_agent clerk")
    assert otel.parent(child).name == "execute_tool clerk"
    assert otel.parent(otel.parent(child)).name == "invoke_agent lead"
    assert [otel.parent(each).name for each in otel.spans("chat")].count("invoke_agent clerk") == 1
