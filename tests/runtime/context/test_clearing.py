import re

import pytest
from long_kit import DELIVERIES, SYSTEM, TOOLS, filler, logged, read, reader, said, size, summaries, turns, was_read

from warmloop import Compaction, Content, Conversation, Tool, events
from warmloop.conversation.entries import Clearing
from warmloop.policies.cache.ttl import request_history
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Call, Say, Search

OLD_AND_NEW = [read("ledger", 3_000), read("ledger", 3_002), read("ledger", 20), *[read("diary", 300)] * 10, Say("One")]


@pytest.fixture
def agent(make_agent):
    def make(**settings):
        return make_agent(
            **{"system": SYSTEM, "tools": TOOLS, "compaction": Compaction(trigger_tokens=60_000)} | settings
        )

    return make


@pytest.fixture
def after_a_pause(api):
    async def run(made, script, then=(), pause=400, **options):
        api.script = [*script, *then, Say("Two")]
        conversation = (await made.run("Go")).conversation
        api.clock.advance(pause)
        return await made.run("More", conversation, **options)

    return run


def stubs(request):
    return re.findall(r'read_result with id \\"(\w+)\\" has it whole', said(request))


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_old_large_results_give_way_to_stubs_that_read_result_opens(api, agent, after_a_pause, delivery):
    api.expect, heard, made = {"rewrites": 1}, [], agent(delivery=delivery)
    result = await after_a_pause(made, OLD_AND_NEW, on_event=heard.append)

    last = turns(api)[-1]
    assert [each.results for each in heard if isinstance(each, events.Cleared)] == [tuple(stubs(last))]
    assert (said(last).count("ledger says"), said(last).count("diary says")) == (1, 10)
    assert '"tokens": 3002' in said(last)
    assert not summaries(api)

    api.script = [Call("read_result", {"id": stubs(last)[1]}), Call("search_history", {"query": "x"}), Say("Three")]
    await made.run("Again", Conversation.from_json(result.conversation.to_json()))
    assert f"ledger says: {filler(3_002)}" in said(turns(api)[-1])


@pytest.mark.parametrize(
    ("pause", "compaction"),
    [
        (10, Compaction(trigger_tokens=60_000)),
        (400, Compaction(trigger_tokens=60_000, early=False)),
        (400, Compaction(trigger_tokens=60_000, clear=False)),
        (400, Compaction()),
    ],
    ids=["warm", "not early", "off", "too little"],
)
async def test_nothing_is_cleared_without_a_reason(agent, after_a_pause, pause, compaction):
    result = await after_a_pause(agent(compaction=compaction), OLD_AND_NEW, pause=pause)
    assert not logged(result.conversation, Clearing)


async def test_a_warm_cache_is_given_up_once_that_pays_and_sooner_at_a_prompt(api, agent):
    async def requests_until_cleared(per_run):
        conversation, made, start = Conversation(), agent(), len(api.requests)
        api.script = OLD_AND_NEW
        await made.run("Go", conversation)
        while not logged(conversation, Clearing):
            api.script = [*(read("menu", 2 * n) for n in range(per_run)), Say("Done")]
            await made.run("More", conversation)
        return next(number for number, each in enumerate(api.requests[start:]) if each.rewrite), conversation

    api.expect = {"rewrites": 2}
    (between, conversation), (within, _) = await requests_until_cleared(0), await requests_until_cleared(30)
    assert len(OLD_AND_NEW) + 2 < between < within
    ledger = read_ledger(conversation)
    [mark] = (each for each in ledger.timeline if each.kind == "clearing")
    assert ledger.requests[mark.request - 1].bill.cache.cause == "clearing"
    assert was_read(api.requests[between]) > len(SYSTEM) / 2.5


async def test_the_trigger_forces_fewer_rounds_before_it_brings_a_summary(api, agent):
    api.script, api.expect = [*(read("ledger", 3_000 + 2 * n) for n in range(10)), Say("Done")], {"rewrites": 1}
    await agent(compaction=Compaction(trigger_tokens=30_000, early=False)).run("Go")
    assert (len(stubs(turns(api)[-1])), summaries(api)) == (7, [])
    assert size(turns(api)[-1]) < 15_000


async def test_a_summary_comes_when_clearing_would_not_free_enough(api, agent):
    api.script, api.expect = [*[read("ledger", 400)] * 14, Say(filler(9_000)), Say("A"), Say("B")], {"rewrites": 1}
    made = agent(compaction=Compaction(trigger_tokens=15_000, early=False))
    conversation = (await made.run("More", (await made.run("Go")).conversation)).conversation
    assert (len(summaries(api)), logged(conversation, Clearing)) == (1, [])


async def test_results_stay_if_their_tool_asks_or_if_they_can_be_cited(api, agent, after_a_pause):
    text = [{"type": "text", "text": f"Cite me {filler(500)}"}]
    source = {"type": "search_result", "source": "a", "title": "A", "content": text, "citations": {"enabled": True}}
    tools = [
        *TOOLS,
        reader("rules", keep_results=True),
        Tool("web", "Web.", {"type": "object"}, lambda _: Content([source])),
    ]
    api.expect = {"rewrites": 1}
    await after_a_pause(agent(tools=tools, delivery="eager"), [read("rules", 3_000), Call("web"), *OLD_AND_NEW])
    last = turns(api)[-1]
    assert (len(stubs(last)), "rules says" in said(last), "Cite me" in said(last)) == (2, True, True)


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "server_bm25"])
async def test_unused_schemas_go_too_and_can_be_found_again(api, agent, after_a_pause, delivery):
    api.expect, made = {"rewrites": 1}, agent(delivery=delivery)
    script = [Search("atlas"), read("ledger"), Search("atlas"), *OLD_AND_NEW[:-1], Search("menu"), Say("One")]
    result = await after_a_pause(made, script, then=[Call("menu"), Call("ledger")])
    assert [each.tools for each in logged(result.conversation, Clearing)] == [("atlas",)]
    assert "Already loaded: atlas" not in said(turns(api)[-1])
    assert "atlas" not in result.conversation.state.loaded

    api.script = [Search("atlas"), Call("atlas"), Say("Found")]
    assert (await made.run("The atlas", result.conversation)).text == "Found"


async def test_the_pause_that_brought_a_clearing_still_counts_towards_the_ttl(api, agent, after_a_pause):
    api.expect = {"rewrites": 1}
    assert request_history((await after_a_pause(agent(), OLD_AND_NEW)).conversation).has_pauses
