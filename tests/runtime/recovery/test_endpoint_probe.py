"""When an endpoint is probed, what that costs, and what is never taken as evidence."""

import json

import anyio
import httpx2
import pytest
from endpoint_task import SCRIPT, Task, delivery, losses, probes, side_requests
from meddler import Meddler, error

from warmloop import ModelError, Tool
from warmloop.runtime.recovery import probing as probe
from warmloop.testing import Fail, Fault, Say, Search


@pytest.fixture
def behind(api, make_agent):
    def make(meddle, **settings):
        api.script, make.transport = SCRIPT, Meddler(meddle)
        client = api.client(http_client=httpx2.AsyncClient(transport=make.transport))
        return make_agent(tools=Task().tools, client=client, **settings)

    return make


def has_reference(body):
    return "tool_reference" in json.dumps(body["messages"])


async def test_conversations_that_start_together_share_one_probe_and_one_pays(api, make_agent):
    api.script, api.latency, results = [Say("Hi")], 0.02, []

    async def converse():
        results.append(await make_agent(tools=Task().tools).run("Go"))

    async with anyio.create_task_group() as tasks:
        for _ in range(8):
            tasks.start_soon(converse)

    assert (len(probes(api)), len(api.token_counts)) == (1, 1)
    assert "x-litellm-session-id" not in probes(api)[0].headers
    assert sum(len(side_requests(result, "probe")) for result in results) == 1
    assert sum(result.cost for result in results) == pytest.approx(api.cost)


@pytest.mark.parametrize("settings", [{"delivery": "eager"}, {"delivery": "dispatch"}, {"tools": []}])
async def test_an_agent_that_defers_nothing_sends_no_probe(api, make_agent, settings):
    api.script = [Say("Hi")]
    await make_agent(**{"tools": Task().tools} | settings).run("Go")

    assert (len(api.requests), api.token_counts) == (1, [])


@pytest.mark.parametrize("model", ["claude-opus-4-1", "claude-sonnet-4-20250514"])
async def test_a_model_below_4_5_gets_the_dispatcher_unprobed(api, make_agent, model):
    task = Task()
    api.script = SCRIPT
    result = await make_agent(tools=task.tools, model=model).run("Go")

    task.assert_done(result)
    assert (delivery(result), probes(api)) == ("dispatch", [])


async def test_a_loss_is_kept_by_model_and_expires_for_new_conversations_only(api, make_agent):
    api.script, api.faults = lambda turn: Say("Hi"), {Fault.REJECT_DEFERRAL}
    agent = make_agent(tools=Task().tools)
    old = await agent.run("Go")
    api.faults.clear()

    assert delivery(await make_agent(tools=agent.tools, model="claude-opus-5").run("Go")) == "reference"
    assert delivery(await agent.run("Go")) == "dispatch"
    api.clock.advance(3_601)
    assert delivery(await agent.run("Go")) == "reference"
    assert delivery(await agent.run("More", old.conversation)) == "dispatch"


@pytest.mark.parametrize("status", [400, 401, 404, 429, 500, 503, 529, None])
async def test_a_failure_of_every_request_is_blamed_on_no_feature(api, behind, status):
    async def meddle(path, body):
        if is_down and status is None:
            raise httpx2.ConnectError("refused")
        return error(status, "Your credit balance is too low.") if is_down else None

    agent, is_down = behind(meddle, max_retries=0), True
    with pytest.raises(ModelError) as raised:
        await agent.run("Go")
    assert raised.value.status == status

    is_down = False
    for result in (await agent.run(None, raised.value.conversation), await agent.run("Again")):
        assert (delivery(result), losses(result)) == ("reference", {})


@pytest.mark.parametrize("status", [429, 529])
async def test_a_busy_endpoint_is_probed_again_later(api, behind, status):
    async def meddle(path, body):
        return error(status) if body.get("max_tokens") == 1 and api.clock() == start else None

    start, agent = api.clock(), behind(meddle)
    assert losses(await agent.run("Go")) == {}
    api.faults.add(Fault.SILENT_BLANK)
    api.clock.advance(31)
    assert "references are dropped" in losses(await agent.run("Again"))["deferral"]


@pytest.mark.parametrize("how", ["drop", "500"])
async def test_a_server_that_chokes_on_references_never_gets_a_real_one(behind, how):
    async def meddle(path, body):
        if has_reference(body) and how == "drop":
            raise httpx2.RemoteProtocolError("Server disconnected without sending a response.")
        return error(500) if has_reference(body) else None

    result = await behind(meddle).run("Go")

    assert (result.text, delivery(result)) == ("Done", "dispatch")
    assert [body["max_tokens"] for body in behind.transport.bodies if "max_tokens" in body] == [1] * 3 + [64_000] * 7


async def test_a_server_that_begins_to_choke_on_references_is_found_out(api, behind):
    async def meddle(path, body):
        return error(500) if has_reference(body) and len(api.requests) > 2 else None

    api.expect = {"rewrites": 1}
    result = await behind(meddle, max_retries=0).run("Go")

    assert (result.text, delivery(result)) == ("Done", "dispatch")


async def test_one_dropped_connection_is_no_evidence(behind):
    async def meddle(path, body):
        if len(behind.transport.bodies) == 2:
            raise httpx2.ReadError("reset")

    assert losses(await behind(meddle).run("Go")) == {}


async def test_a_probe_with_no_answer_means_the_dispatcher_and_an_unknown_cost(behind, skip_ahead):
    async def meddle(path, body):
        if body.get("max_tokens") == 1:
            skip_ahead(probe.DEADLINE_SECONDS)
            await anyio.sleep_forever()

    result = await behind(meddle).run("Go")

    assert (result.text, delivery(result), result.cost) == ("Done", "dispatch", None)
    assert "no answer" in losses(result)["deferral"]


@pytest.mark.parametrize(("count", "refusals"), [(10, 0), (5_800, 1)])
async def test_a_count_that_took_another_route_is_overruled(api, behind, count, refusals):
    async def meddle(path, body):
        return httpx2.Response(200, json={"input_tokens": count}) if path.endswith("count_tokens") else None

    api.expect = {"refusals": refusals}  # the dangling reference
    result = await behind(meddle).run("Go")

    assert (delivery(result), losses(result)) == ("reference", {})
    assert result.cost == pytest.approx(api.cost)


async def test_a_server_that_loads_deferred_tools_is_spared_the_long_probe(api, make_agent):
    api.script, api.faults = [Say("Hi")], {Fault.SILENT_STRIP}
    await make_agent(tools=Task().tools).run("Go")

    assert [request.usage["input_tokens"] < 600 for request in probes(api)] == [True]


async def test_blanking_that_spares_the_probe_costs_only_that_conversation(api, behind):
    async def meddle(path, body):
        api.faults = {Fault.SILENT_BLANK} if is_faulty and body.get("max_tokens", 1) > 1 else set()

    api.expect = {"rewrites": 1}
    agent, is_faulty = behind(meddle), True
    assert "references are dropped" in losses(await agent.run("Go"))["deferral"]
    is_faulty = False
    assert delivery(await agent.run("Again")) == "reference"


async def test_an_opaque_refusal_that_no_probe_confirms_stays_with_its_conversation(api, behind):
    async def meddle(path, body):
        is_cursed = "cursed" in json.dumps(body["messages"])
        return error(400, "Invalid request Error") if is_cursed and has_reference(body) else None

    api.expect = {"rewrites": 1}
    agent = behind(meddle)
    assert delivery(await agent.run("cursed")) == "dispatch"
    assert delivery(await agent.run("Go")) == "reference"


async def test_one_agents_schema_does_not_cost_the_others_strict_tools(api, make_agent):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    agent = make_agent(tools=[Tool("clock", "Tell the time.", schema, lambda arguments: "", pinned=True, strict=True)])
    api.script, api.expect = [Fail(400, message="Schema is too complex for compilation."), Say("Hi")], {"rewrites": 1}
    assert list(losses(await agent.run("Go"))) == ["strict"]

    api.script = [Say("Hi")]
    assert losses(await agent.run("Again")) == {}


@pytest.mark.parametrize("message", ["max_tokens: 16000 > 8192, which is the maximum", "Something is wrong"])
async def test_a_400_that_no_step_down_cures_is_raised_and_leaves_no_trace(api, behind, message):
    async def meddle(path, body):
        return error(400, message) if is_refusing and body.get("max_tokens", 1) > 1 else None

    agent, is_refusing = behind(meddle), True
    with pytest.raises(ModelError, match=message) as raised:
        await agent.run("Go")

    is_refusing = False
    result = await agent.run(None, raised.value.conversation)
    assert (delivery(result), losses(result)) == ("reference", {})


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("settings", [{"delivery": "reference"}, {"step_down": False}])
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault.REJECT_DEFERRAL, "defer_loading: Extra inputs"),
        (Fault.LATE_REJECT, "Invalid request Error"),
        (Fault.SILENT_BLANK, "references are dropped"),
        (Fault.SILENT_STRIP, "deferred tools are|lost at each"),
    ],
)
async def test_a_forbidden_step_down_is_an_error_that_names_the_cause(api, make_agent, settings, fault, cause, is_late):
    def model(turn):
        api.faults.add(fault)
        return SCRIPT[turn.step]

    api.script, api.faults = model, set() if is_late else {fault}
    with pytest.raises(ModelError, match=f"needs deferral, and may not step down: .*({cause})"):
        await make_agent(tools=Task().tools, **settings).run("Go")


async def test_lack_of_proof_does_not_fail_an_explicit_delivery(api, make_agent):
    api.script, api.faults = SCRIPT, {Fault.NO_USAGE}
    result = await make_agent(tools=Task().tools, delivery="reference").run("Go")

    assert (result.text, delivery(result)) == ("Done", "reference")


async def test_discoveries_of_tiny_tools_raise_no_doubt_on_a_sound_endpoint(api, make_agent):
    tools = [Tool(f"gauge_{n}", "Read it.", {"type": "object"}, str) for n in range(40)]
    api.script = [Search("gauge_1\ngauge_2\ngauge_3\nzzzz"), Search("gauge_4\ngauge_1\ngauge_5"), Say("Done")]
    await make_agent(tools=tools).run("Go")

    assert len(probes(api)) == 1
