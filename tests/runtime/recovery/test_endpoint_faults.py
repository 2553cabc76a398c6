"""The same task under every fault, from the first request or from the middle of a conversation."""

from itertools import pairwise

import pytest
from anthropic import DefaultAsyncHttpxClient
from endpoint_task import NEEDS, SCRIPT, Task, delivery, losses, mixed_catalog, probes, side_requests, turns

from warmloop import Catalog, Tool
from warmloop.conversation.events import Retrying, SteppedDown, TurnFinished
from warmloop.testing import Call, Fault, Say, Use, assert_extends

REFUSE_DEFERRAL = [
    Fault.REJECT_DEFERRAL,
    Fault.REJECT_DEFERRAL_FOUNDRY,
    Fault.REJECT_DEFERRAL_ROUTER,
    Fault.REJECT_REFERENCES,
    Fault.OPAQUE_REJECT,
    Fault.LATE_REJECT,
    Fault.REWRITE_MARKERS,
    Fault.REWRITE_NAMES,
]
BREAK_DEFERRAL = [*REFUSE_DEFERRAL, Fault.SILENT_STRIP, Fault.SILENT_BLANK, Fault.EMULATED_DEFERRAL]
LOSSES = {
    **dict.fromkeys([*BREAK_DEFERRAL, Fault.NO_USAGE, Fault.ZERO_USAGE], "deferral"),
    Fault.REJECT_CACHE_MARKERS: "cache_markers",
    Fault.DROP_CACHE_MARKERS: "caching",
    Fault.DOUBLE_USAGE: "usage",
}


@pytest.fixture(scope="module")
def large_task(dataset):
    task = Task(mixed_catalog(dataset))
    task.tools = Catalog(task.tools)
    return task


@pytest.mark.parametrize("fault", Fault)
async def test_the_task_completes_with_default_settings(api, make_agent, large_task, fault):
    large_task.calls.clear()
    api.script, api.faults = SCRIPT, {fault}
    api.expect = {"rewrites": int(fault is Fault.EMULATED_DEFERRAL)}
    first = await make_agent(tools=large_task.tools).run("Go")
    large_task.assert_done(first)
    spent_on_learning = len(api.requests) + len(api.token_counts) - len(turns(api, first))

    assert list(losses(first)) == ([LOSSES[fault]] if fault in LOSSES else [])
    assert delivery(first) == ("dispatch" if LOSSES.get(fault) == "deferral" else "reference")
    assert spent_on_learning <= 3
    assert max(len(request.body["tools"]) for request in api.requests) < 20

    before = len(api.requests) + len(api.token_counts)
    second = await make_agent(tools=large_task.tools).run("Again")
    large_task.assert_done(second, times=2)
    assert len(api.requests) + len(api.token_counts) - before == len(turns(api, second)) == 7
    assert delivery(second) == delivery(first)
    assert_extends(*turns(api, second))


@pytest.mark.parametrize("fault", BREAK_DEFERRAL)
async def test_a_fault_that_appears_later_is_met_in_the_same_conversation(api, make_agent, fault):
    task, events = Task(), []
    agent = make_agent(tools=task.tools)
    api.script = [Use("gauge_7", {"id": 1}), *[Call("gauge_7", {"id": 1})] * 3, Say("Read")]
    conversation = (await agent.run("Read")).conversation
    before = len(api.requests) + len(api.token_counts)

    api.script, api.faults = [*SCRIPT[:-1], Call("gauge_7", {"id": 1}), Say("Done")], {fault}
    api.expect = {"rewrites": 1}
    result = await agent.run("Go", conversation, on_event=events.append)

    assert task.calls.pop("gauge_7") == 5
    task.assert_done(result)
    assert delivery(result) == "dispatch"
    assert [(e.feature, e.evidence) for e in events if isinstance(e, SteppedDown)] == list(losses(result).items())
    kept = sum(isinstance(event, TurnFinished) for event in events)
    assert len(api.requests) + len(api.token_counts) - before - kept <= 3

    api.script, before = SCRIPT, len(api.requests)
    assert delivery(await agent.run("Again")) == "dispatch"
    assert len(api.requests) - before == 7


async def test_the_fiftieth_request_can_step_down(api, make_agent):
    task = Task()

    def model(turn):
        if turn.step == 48:
            api.faults.add(Fault.LATE_REJECT)
        return Use("refund_order", {"id": turn.step}) if turn.step < 52 else Say("Done")

    api.script, api.expect = model, {"rewrites": 1}
    result = await make_agent(tools=task.tools).run("Go")

    assert (result.text, task.calls, delivery(result)) == ("Done", {"refund_order": 52}, "dispatch")
    rewritten = next(request for request in turns(api, result) if request.rewrite)
    blocks = [block for message in rewritten.body["messages"] for block in message["content"]]
    assert not any(block["type"] == "thinking" for block in blocks)
    assert {block["name"] for block in blocks if block["type"] == "tool_use"} == {"search_tools", "call_tool"}


async def test_a_reply_made_on_blanked_references_is_paid_for_and_replaced(api, make_agent):
    task, events = Task(), []

    def model(turn):
        api.faults.add(Fault.SILENT_BLANK)
        if turn.step == 0:
            return Use("refund_order", {"id": 1})
        return Say("Done")

    api.script, api.expect = model, {"rewrites": 1}
    result = await make_agent(tools=task.tools).run("Go", on_event=events.append)

    assert task.calls == {"refund_order": 1}
    assert len(side_requests(result, "discarded")) == 1
    assert "references are dropped" in next(event.cause for event in events if isinstance(event, Retrying))
    assert result.cost == pytest.approx(api.cost)


@pytest.mark.parametrize("wording", [Fault.OPAQUE_ERRORS, Fault.ECHO_422, Fault.WRAP_LITELLM, Fault.WRAP_OPENROUTER])
@pytest.mark.parametrize(
    ("fault", "settings", "feature"),
    [
        (Fault.REJECT_DEFERRAL, {}, "deferral"),
        (Fault.REJECT_SERVER_SEARCH, {"delivery": "server_bm25"}, "server_search"),
        (Fault.REJECT_STRICT, {}, "strict"),
        (Fault.REJECT_LONG_TTL, {"cache_ttl": "1h"}, "one_hour_ttl"),
        (Fault.REJECT_CACHE_MARKERS, {}, "cache_markers"),
        (Fault.REJECT_BETAS, {"betas": ["context-management-2025-06-27"]}, "beta:context-management-2025-06-27"),
    ],
)
async def test_only_the_refused_feature_is_lost_however_it_is_worded(
    api, make_agent, fault, settings, feature, wording
):
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    strict = Tool("clock", "Tell the time.", schema, lambda arguments: "noon", pinned=True, strict=True)
    agent = make_agent(tools=[strict, *Task().tools], **settings)
    api.script, api.faults = [Say("Done")], {fault, wording}

    assert list(losses(await agent.run("Go"))) == [feature]
    before = len(api.requests)
    assert list(losses(await agent.run("Again"))) == [feature]
    assert [request.status for request in api.requests[before:] if not request.is_probe] == [200]


async def test_a_dropped_ttl_is_seen_in_the_writes(api, make_agent):
    task = Task()
    api.script, api.faults = SCRIPT, {Fault.DROP_LONG_TTL}
    result = await make_agent(tools=task.tools, cache_ttl="1h").run("Go")

    assert list(losses(result)) == ["one_hour_ttl"]
    assert result.conversation.state.options.ttl == "5m"


async def test_markers_are_still_sent_where_nothing_seems_cached_and_reads_clear_the_loss(api, make_agent):
    agent = make_agent(tools=Task().tools)
    api.script, api.faults = SCRIPT, {Fault.DROP_CACHE_MARKERS}
    assert list(losses(await agent.run("Go"))) == ["caching"]

    api.faults.clear()
    assert (await agent.run("Again")).usage.cache_read_input_tokens > 0
    assert losses(await agent.run("Once more")) == {}


@pytest.mark.parametrize("fault", [Fault.NO_USAGE, Fault.ZERO_USAGE, Fault.DOUBLE_USAGE, Fault.NO_CACHE_USAGE])
@pytest.mark.parametrize("wanted", ["auto", "dispatch"])
async def test_usage_that_cannot_be_trusted_is_unknown(api, make_agent, fault, wanted):
    api.script, api.faults = SCRIPT, {fault}
    result = await make_agent(tools=Task().tools, delivery=wanted).run("Go")

    assert result.cost is None
    assert result.usage.cache_read_input_tokens is None
    assert (result.usage.input_tokens is None) == (fault is not Fault.NO_CACHE_USAGE)


async def test_the_conversation_id_keeps_a_spread_alias_on_one_backend(api, make_agent):
    api.script, api.faults = SCRIPT, {Fault.SPREAD_BACKENDS}
    result = await make_agent(tools=Task().tools).run("Go")

    assert {request.headers["x-litellm-session-id"] for request in turns(api, result)} == {result.conversation.id}
    assert all(request.usage["cache_read_input_tokens"] for request in turns(api, result)[1:])


async def test_misses_from_a_gateway_that_ignores_affinity_lose_no_feature(api, make_agent):
    task = Task()
    api.script, api.faults = SCRIPT, {Fault.SPREAD_BACKENDS}
    api.expect = {"rewrites": None}  # each header is another conversation to the emulator
    backends = (f"backend {number}" for number in range(100))

    async def scatter(request):
        request.headers["x-litellm-session-id"] = next(backends)

    client = api.client(http_client=DefaultAsyncHttpxClient(event_hooks={"request": [scatter]}))
    result = await make_agent(tools=task.tools, client=client).run("Go")

    assert any(each.cause == "endpoint_lost" for each in result.cache)
    assert (losses(result), task.calls) == ({}, dict.fromkeys(NEEDS, 1))


async def test_a_cache_that_lapses_during_each_search_is_not_blamed_on_discoveries(api, make_agent):
    def model(turn):
        if turn.step < 3 and list(NEEDS)[turn.step] not in turn.shown:
            api.clock.advance(3_601)
        return SCRIPT[turn.step]

    api.script = model
    result = await make_agent(tools=Task().tools, cache_ttl="5m").run("Go")

    lapses = [later for earlier, later in pairwise(turns(api, result)) if later.time > earlier.time]
    assert [request.usage["cache_read_input_tokens"] for request in lapses] == [0, 0, 0]
    assert losses(result) == {}
    assert len(probes(api)) == 4  # what was known has expired each time
