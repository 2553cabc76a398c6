import json
import re
from itertools import pairwise

import pytest
from long_kit import (
    DELIVERIES,
    SYSTEM,
    TOOLS,
    filler,
    logged,
    read,
    reader,
    said,
    size,
    summaries,
    turns,
    was_read,
    was_written,
)

from warmloop import Compaction, Content, Conversation, Tool, events
from warmloop.conversation.entries import Clearing, Summary
from warmloop.policies.cache.ttl import request_history
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Call, Reply, Say, Search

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
    ],
    ids=["warm", "not early", "off"],
)
async def test_nothing_is_cleared_without_a_reason(agent, after_a_pause, pause, compaction):
    result = await after_a_pause(agent(compaction=compaction), OLD_AND_NEW, pause=pause)
    assert not logged(result.conversation, Clearing)


async def test_too_little_is_not_cleared_even_for_free(agent, after_a_pause):
    assert not logged((await after_a_pause(agent(), OLD_AND_NEW[1:])).conversation, Clearing)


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


async def clear_twice(api, made, then):
    """Goes on for over five minutes between two clearings, and returns the first request after each."""
    api.script, api.expect = [Say(filler(4_000)), *OLD_AND_NEW], {"rewrites": 2}
    conversation = (await made.run("Go", (await made.run("Hello")).conversation)).conversation
    api.clock.advance(4_000)
    api.script = [*then, *OLD_AND_NEW]
    await made.run("More", conversation)
    while len(logged(conversation, Clearing)) < 2:
        api.clock.advance(200)
        api.script, conversation = [Say("Done")], Conversation.from_json(conversation.to_json())
        await made.run("And more", conversation)
    return [each for each in api.requests if each.rewrite]


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_clearing_reads_from_the_cache_what_the_last_one_left(api, agent, delivery):
    first, second = await clear_twice(api, agent(delivery=delivery), [])
    assert second.time - first.time > 300
    assert was_read(second) > was_read(first) + 4_000 + len(SYSTEM) / 2.5
    assert max(json.dumps(each.body).count('"cache_control"') for each in api.requests) == 3


async def test_a_reply_of_many_blocks_loses_no_cache_after_a_clearing(api, agent):
    many = Reply(*(Say(f"Point {n}") for n in range(30)), Call("ledger"))
    await clear_twice(api, agent(), [read("menu"), many])
    pairs = [(last, each) for last, each in pairwise(turns(api)[1:]) if not each.rewrite]
    assert [was_read(each) for _, each in pairs] == [size(last) for last, _ in pairs]


async def test_a_summary_after_a_lapse_does_not_pay_to_read_old_results(api, agent, after_a_pause):
    api.expect = {"rewrites": 2}
    await after_a_pause(agent(), [Reply(Say(filler(20_000)), read("atlas", 14_000)), *OLD_AND_NEW])
    [summary] = summaries(api)
    assert len(stubs(summary)) == 3
    assert was_written(summary) < len(SYSTEM)


@pytest.mark.parametrize(
    ("said_tokens", "pause", "kind"),
    [(5_000, 0, Clearing), (5_000, 400, Clearing), (15_000, 0, Clearing), (15_000, 400, None), (28_000, 0, Clearing)],
)
async def test_what_a_clearing_would_leave_decides_what_happens_once_it_pays(api, agent, said_tokens, pause, kind):
    api.script, api.expect = [Say("Hello"), *OLD_AND_NEW[:-1], Say(filler(said_tokens))], {"rewrites": int(bool(kind))}
    made = agent(max_tokens=50_000)
    conversation = (await made.run("Hello")).conversation
    api.clock.advance(pause)
    await made.run("Go", conversation)
    api.script = lambda _: Say("Done")
    for _ in range(70):
        await made.run("More", conversation)
    assert [type(each) for each in logged(conversation, Clearing | Summary)] == ([kind] if kind else [])


async def test_a_large_context_is_summarised_where_a_clearing_pays_but_would_leave_too_much(api, agent):
    api.script = [Reply(Say(filler(55_000)), read("atlas", 18_000)), read("atlas", 18_002), *OLD_AND_NEW]
    api.expect, made = {"rewrites": 1}, agent(compaction=Compaction(), max_tokens=100_000)
    conversation, api.script = (await made.run("Go")).conversation, lambda _: Say("Done")
    for _ in range(20):
        await made.run("More", conversation)
    assert [type(each) for each in logged(conversation, Clearing | Summary)] == [Summary]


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
    assert "atlas" not in result.conversation.state.tools.loaded

    api.script = [Search("atlas"), Call("atlas"), Say("Found")]
    assert (await made.run("The atlas", result.conversation)).text == "Found"


async def test_the_pause_that_brought_a_clearing_still_counts_towards_the_ttl(api, agent, after_a_pause):
    api.expect = {"rewrites": 1}
    assert request_history((await after_a_pause(agent(), OLD_AND_NEW)).conversation).has_pauses
