"""The API's own search, and the ladder down from it."""

import json

import pytest
from endpoint_task import SCRIPT, Task, delivery, losses, turns

from warmloop import ModelError, Tool
from warmloop.runtime.api.knowledge import knowledge_of
from warmloop.runtime.context import server_catalog
from warmloop.testing import Call, Fail, Fault, Reply, Say, Search, Use

both_kinds = pytest.mark.parametrize("wanted", ["server_bm25", "server_regex"])


@pytest.fixture
def wanted():
    return "server_bm25"


def blocks(request, role):
    return [block for message in request.body["messages"] if message["role"] == role for block in message["content"]]


def carries_catalog(request):
    return len(request.body["tools"]) > 30


@both_kinds
async def test_searches_are_replayed_untouched_and_never_answered(api, make_agent, wanted):
    task = Task()
    api.script = SCRIPT
    result = await make_agent(tools=task.tools, delivery=wanted).run("Go")

    task.assert_done(result)
    *earlier, last = turns(api, result)
    assert blocks(last, "assistant") == [block for request in earlier for block in request.response["content"]]
    assert sum(block["type"] == "tool_search_tool_result" for block in blocks(last, "assistant")) >= 2
    assert "srvtoolu_" not in json.dumps(blocks(last, "user"))
    assert losses(result) == {}


@pytest.mark.parametrize(
    "opening",
    [
        pytest.param([Search("zzzz")], id="empty"),
        pytest.param([Search("refund", error="unavailable")], id="error"),
        pytest.param([Reply(Search("refund"), stop_reason="pause_turn")], id="paused"),
        pytest.param([Search(f"gauge_{n}") for n in range(11)], id="loop limit"),
        pytest.param([Use("gauge_1", {}), Reply(Search("refund"), Call("gauge_1", {}))], id="result comes next"),
    ],
)
@both_kinds
async def test_the_task_goes_on_after_any_kind_of_search(api, make_agent, wanted, opening):
    task = Task()
    api.script = [*opening, *SCRIPT]
    result = await make_agent(tools=task.tools, delivery=wanted).run("Go")

    task.calls.pop("gauge_1", None)
    task.assert_done(result)
    assert (delivery(result), losses(result)) == (wanted, {})


async def test_the_catalog_is_encoded_once(api, make_agent, wanted, monkeypatch):
    task, encoded, encode = Task(), [], server_catalog.deferred
    monkeypatch.setattr(server_catalog, "deferred", lambda definition: encoded.append(definition) or encode(definition))
    api.script = SCRIPT
    async with make_agent(tools=task.tools, delivery=wanted) as agent:
        await agent.run("Go")
        await agent.run("Again")

    assert len(encoded) == len(task.tools)


@pytest.mark.parametrize("after_steps", [0, 1])
@pytest.mark.parametrize(
    ("fault", "lands_on"),
    [
        (Fault.REJECT_SERVER_SEARCH, "reference"),
        (Fault.REJECT_SERVER_SEARCH_TAG, "reference"),
        (Fault.DEMOTE_SERVER_SEARCH, "reference"),
        (Fault.REJECT_DEFERRAL_FOUNDRY, "dispatch"),
        (Fault.OPAQUE_REJECT, "dispatch"),
        (Fault.SILENT_STRIP, "dispatch"),
    ],
)
async def test_after_a_step_down_no_request_carries_the_catalog(api, make_agent, wanted, fault, lands_on, after_steps):
    def model(turn):
        api.faults.add(fault)
        return SCRIPT[turn.step]

    task = Task()
    agent = make_agent(tools=task.tools, delivery=wanted)
    api.script, api.faults = model, set() if after_steps else {fault}
    api.expect = {"rewrites": int(after_steps or fault is Fault.DEMOTE_SERVER_SEARCH)}
    result = await agent.run("Go")

    task.assert_done(result)
    assert delivery(result) == lands_on
    carried = list(map(carries_catalog, turns(api, result)))
    assert carried == sorted(carried, reverse=True)
    assert sum(carried) <= 2

    before = len(api.requests)
    assert delivery(await agent.run("Again")) == lands_on
    assert not any(carries_catalog(request) or request.is_probe for request in api.requests[before:])


async def test_a_step_down_can_come_while_a_search_is_open(api, make_agent, wanted):
    def model(turn):
        api.faults.add(Fault.REJECT_SERVER_SEARCH)
        return [Reply(Search("refund"), stop_reason="pause_turn"), *SCRIPT][turn.step]

    task = Task()
    api.script, api.expect = model, {"rewrites": 1}
    task.assert_done(await make_agent(tools=task.tools, delivery=wanted).run("Go"))


async def test_a_catalog_that_starts_to_fill_the_window_is_taken_out(api, make_agent, wanted):
    def model(turn):
        api.faults.add(Fault.SILENT_STRIP)
        return SCRIPT[turn.step]

    task = Task()
    api.script, api.window, api.expect = model, 10_000, {"rewrites": 1, "refusals": 1}
    result = await make_agent(tools=task.tools, delivery=wanted).run("Go")

    task.assert_done(result)
    assert delivery(result) == "dispatch"


@pytest.mark.parametrize(
    ("count", "size", "why"),
    [(10_000, 0, "the API defers up to 10,000"), (300, 70_000, "a request may have 20,000,000")],
)
async def test_a_catalog_over_a_limit_is_never_sent(api, make_agent, wanted, count, size, why):
    schema = {"type": "object", "properties": {"x": {"const": "x" * size}}} if size else {"type": "object"}
    tools = [Tool(f"tool_{n}", "", schema, lambda arguments: "") for n in range(count)]
    api.script = [Say("Hi")]
    result = await make_agent(tools=tools, delivery=wanted, client=api.client("mantle")).run("Go")

    assert why in losses(result)["server_search"]
    assert not any(map(carries_catalog, api.requests))


async def test_a_413_rules_out_catalogs_of_that_size_only(api, make_agent, wanted):
    large, small = make_agent(tools=Task().tools, delivery=wanted), make_agent(tools=Task([]).tools, delivery=wanted)
    api.script, api.expect = [Fail(413), Say("Hi")], {"rewrites": 1}
    assert "too large" in losses(await large.run("Go"))["server_search"]

    api.script = [Say("Hi")]
    assert delivery(await large.run("Again")) == "reference"
    assert delivery(await small.run("Go")) == wanted


@pytest.mark.parametrize("faults", [{Fault.REJECT_SERVER_SEARCH}, {Fault.REJECT_SERVER_SEARCH, Fault.OPAQUE_ERRORS}])
async def test_the_step_down_can_be_forbidden(api, make_agent, wanted, faults):
    api.faults = faults
    with pytest.raises(ModelError, match=f"'{wanted}' needs server_search, and may not step down: .* answered 400"):
        await make_agent(tools=Task().tools, delivery=wanted, step_down=False).run("Go")


async def test_a_loss_learned_elsewhere_waits_for_the_end_of_a_paused_turn(api, make_agent, wanted):
    def model(turn):
        knowledge_of(str(agent.client.base_url), agent.model).lose("deferral", "seen elsewhere", api.clock())
        return [Reply(Search("refund"), stop_reason="pause_turn"), *SCRIPT][turn.step]

    task = Task()
    agent = make_agent(tools=task.tools, delivery=wanted)
    api.script, api.expect = model, {"rewrites": 1}
    result = await agent.run("Go")

    task.assert_done(result)
    assert list(map(carries_catalog, turns(api, result)))[:3] == [True, True, False]
