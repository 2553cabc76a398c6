import json

import httpx2
import pytest
from long_kit import DELIVERIES, SYSTEM, TOOLS, filler, logged, read, reader, said, size, summaries, turns, was_read
from meddler import Meddler
from pydantic import BaseModel

from warmloop import Compaction, ConfigError, Conversation, ModelError
from warmloop.conversation.entries import Preload, Summary
from warmloop.policies.models import Model, model_named
from warmloop.testing import Call, Fail, Fault, Reply, Say, Search

SMALL = Compaction(trigger_tokens=10_000)
PAST_THE_TRIGGER = [read("ledger", 3_000)] * 3 + [read("diary", 500)]


@pytest.fixture
def agent(make_agent):
    def make(**settings):
        return make_agent(**{"system": SYSTEM, "tools": TOOLS, "compaction": SMALL, **settings})

    return make


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_compaction_keeps_the_prefix_the_request_and_the_tools_in_use(api, agent, delivery):
    api.script, api.expect = [*PAST_THE_TRIGGER, Call("ledger"), Say("Done")], {"rewrites": 1}
    result = await agent(delivery=delivery).run("Audit 1182, to the cent")

    [summary], last = summaries(api), turns(api)[-1]
    before, after = (api.requests[api.requests.index(summary) + step] for step in (-1, 1))
    assert result.text == "Done"
    assert was_read(summary) == size(before) or delivery.startswith("server")
    assert was_read(summary) > 6_000
    assert was_read(after) > len(SYSTEM) / 2.5
    assert after.size < summary.size * 0.7
    assert "Audit 1182, to the cent" in said(last)
    assert result.conversation.transcript().count(filler(3_000).strip()) == 3
    assert result.cost == pytest.approx(api.cost)


def test_the_default_trigger_is_below_150k_the_window_and_any_dearer_tier():
    assert Compaction().trigger(model_named("claude-sonnet-5-6")) == 150_000
    assert Compaction().trigger(Model("small", window=32_000)) == 24_000
    assert Compaction().trigger(model_named("claude-haiku-5-5")) == 75_000
    assert Compaction(trigger_tokens=300_000).trigger(model_named("claude-haiku-5-5")) == 300_000


async def test_compaction_is_on_by_default_and_can_be_turned_off(api, make_agent):
    api.script, api.expect = [*PAST_THE_TRIGGER, Say("Done")], {"rewrites": 1}
    await make_agent(tools=TOOLS, context_window=12_000, compaction=None).run("Go")
    assert not summaries(api)
    await make_agent(tools=TOOLS, context_window=12_000).run("Go")
    assert len(summaries(api)) == 1


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "server_bm25"])
async def test_a_tool_that_was_found_but_never_used_is_dropped_and_can_be_found_again(api, agent, delivery):
    api.script, api.expect = [Search("atlas"), *PAST_THE_TRIGGER, Say("Done")], {"rewrites": 1}
    made = agent(delivery=delivery)
    result = await made.run("Go")
    assert set(result.conversation.state.tools.loaded) == {"ledger", "diary", "search_history"}
    assert "Read the atlas" not in str(turns(api)[-1].body["messages"])

    api.script = [Search("atlas"), Call("atlas"), Say("Found")]
    assert (await made.run("The atlas", result.conversation)).text == "Found"


async def test_the_most_recently_used_tools_come_back_first_and_the_rest_are_named(api, agent):
    tools = [reader(name, description=f"{name} {filler(400)}") for name in ("aa", "bb", "cc", "dd")]
    api.script = [*map(read, ("bb", "aa", "dd", "cc", "bb")), Say("Done")]
    made = agent(tools=tools, delivery="reference", compaction=Compaction(restore_tokens=1_000))
    conversation = (await made.run("Go")).conversation
    api.script, api.expect = [Say(filler(2_000)), Call("bb"), Call("cc"), Say("Done")], {"rewrites": 1}
    await made.run("Tell me at length", conversation)
    assert await made.compact(conversation)
    await made.run("Again", conversation)

    [preload] = logged(conversation, Preload)
    assert [each.tool for each in preload.found] == ["bb", "cc", "search_history"]
    assert "dd, aa" in preload.note


async def test_tools_that_come_back_leave_room_for_new_ones_in_a_small_window(api, agent):
    tools = [reader(f"tool_{letter}", description=f"{letter} {filler(1_500)}") for letter in "abcdefghijkl"]
    api.script, api.window = [*(read(tool.name) for tool in tools), Say("Done")], 12_000
    api.expect = {"rewrites": None}
    result = await agent(tools=tools, delivery="reference", context_window=12_000).run("Go")
    assert result.text == "Done"
    assert len(summaries(api)) < len(tools) / 2


async def test_the_reply_that_the_user_is_answering_stays_word_for_word(api, agent):
    draft = f"Dear Ms Smiht, {filler(1_500)}"
    api.script, api.expect = [read("ledger", 5_000), Say(draft), Say("Fixed")], {"rewrites": 1}
    made = agent()
    conversation = (await made.run("Draft a letter")).conversation
    api.clock.advance(400)
    await made.run("Fix the typo", conversation)
    assert "ledger says" not in said(turns(api)[-1])
    assert draft in said(turns(api)[-1])


async def test_a_summary_in_pieces_reads_attached_text(api, agent):
    contract = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Due on 3 May"}}
    api.script, api.window = [Say("Read"), read("ledger", 20_000), Say("Done")], 10_000
    made = agent(compaction=Compaction())
    await made.run("Go", (await made.run([contract, "Keep this in mind"])).conversation)
    api.expect = {"rewrites": 1, "refusals": sum("too long" in (each.error or "") for each in api.requests)}
    assert any("Due on 3 May" in said(each) for each in summaries(api) if each.status == 200)


async def test_parallel_calls_are_never_parted_from_their_results(api, agent):
    api.script = [Reply(read("ledger", 900), read("diary", 900), read("menu", 900))] * 12 + [Say("Done")]
    api.expect = {"rewrites": None}
    assert (await agent().run("Go")).text == "Done"
    assert len(summaries(api)) >= 3


async def test_a_large_prefix_does_not_bring_a_summary_on_every_turn(api, agent):
    api.script = [read("ledger", 200)] * 10 + [Say("Done")]
    await agent(system=filler(12_000)).run("Go")
    assert not summaries(api)


async def test_schemas_that_would_come_straight_back_do_not_count_as_freed(api, agent):
    tools = [reader(name, description=f"{name} {filler(3_500)}") for name in ("aa", "bb", "cc")]
    api.script = [*map(read, ["aa", "bb", "cc"] * 4), Say("Done")]
    await agent(tools=tools, delivery="reference").run("Go")
    assert size(turns(api)[-1]) > SMALL.trigger_tokens
    assert not summaries(api)


@pytest.mark.parametrize("fault", [Fault.NO_USAGE, Fault.ZERO_USAGE, Fault.NO_CACHE_USAGE, Fault.DOUBLE_USAGE])
async def test_missing_or_implausible_usage_gives_way_to_an_estimate(api, agent, fault):
    api.script, api.expect = [read("ledger", 3_000)] * 12 + [Say("Done")], {"rewrites": 1}
    api.faults.add(fault)
    await agent(compaction=Compaction(trigger_tokens=30_000, clear=False)).run("Go")
    [summary] = summaries(api)
    assert 29_000 < size(summary) < 34_000


@pytest.mark.parametrize(
    "bad",
    [
        Fail(500),
        Fail(400),
        Fail("drop"),
        Say("<summary> </summary>"),
        Say("Let me go on with the audit."),
        Reply(Say("<summary>So far</summary>"), stop_reason="max_tokens"),
        Reply(Say("<summary>No</summary>"), stop_reason="refusal"),
        Call("ledger"),
    ],
)
async def test_a_summary_that_is_not_whole_never_replaces_the_history(api, agent, bad):
    api.script, api.summary = [*PAST_THE_TRIGGER, *[read("menu")] * 8, Say("Done")], bad
    result = await agent(max_retries=0, compaction=Compaction(trigger_tokens=10_000, clear=False)).run("Go")
    assert result.text == "Done"
    assert not logged(result.conversation, Summary)
    assert 1 <= len(summaries(api)) <= 2


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_prompt_that_is_too_long_is_compacted_and_sent_again(api, agent, delivery):
    api.script = [*[read("ledger", 3_000)] * 4, Call("ledger"), Say("Done")]
    api.window, api.expect = 12_000, {"rewrites": 1, "refusals": 2}
    result = await agent(delivery=delivery, compaction=Compaction()).run("Go")
    api.expect["refusals"] = sum("too long" in (each.error or "") for each in api.requests)
    assert result.text == "Done"
    assert api.expect["refusals"] in (1, 2)


async def test_a_history_that_fits_in_no_request_is_summarised_in_pieces(api, agent):
    api.script = [*(read(tool.name, 8_000) for tool in TOOLS), Say("Done")]
    conversation = (await agent(compaction=None).run("Go")).conversation
    api.script, api.window, api.expect = [Say("Still here")], 10_000, {"rewrites": 1, "refusals": 1}
    result = await agent(context_window=10_000).run("And now?", conversation)

    pieces = [said(each) for each in summaries(api) if each.status == 200]
    assert result.text == "Still here"
    assert len(pieces) > 3
    assert all(size(each) + each.body["max_tokens"] <= 10_000 for each in summaries(api) if each.status == 200)
    assert all(any(f"{tool.name} says" in piece for piece in pieces) for tool in TOOLS)
    assert all("Your summary of the part before" in piece for piece in pieces[1:])


async def test_one_result_that_overflows_the_window_is_summarised_too(api, agent):
    api.script, api.window = [read("ledger", 20_000), Say("Done")], 10_000
    result = await agent(compaction=Compaction()).run("Go")
    api.expect = {"rewrites": 1, "refusals": sum("too long" in (each.error or "") for each in api.requests)}
    assert result.text == "Done"


@pytest.mark.parametrize("tokens", [40_000, 11_000])
async def test_a_request_that_is_too_long_by_itself_fails_and_the_next_one_works(api, agent, tokens):
    api.script, api.window = [read("ledger", 500), Say("One"), Say("Two")], 10_000
    made = agent(context_window=10_000, delivery="reference")
    conversation = (await made.run("Go")).conversation
    with pytest.raises(ModelError, match="too long"):
        await made.run(filler(tokens), conversation)

    result = await made.run("Never mind", conversation)
    assert (result.text, len(result.cache), summaries(api)) == ("Two", 1, [])
    assert was_read(turns(api)[-1]) > 1_000
    api.expect = {"rewrites": None, "refusals": sum("too long" in (each.error or "") for each in api.requests)}


async def test_a_reply_that_fills_the_window_goes_on_after_a_compaction(api, agent):
    cut_off = Reply(Say("The total is"), stop_reason="model_context_window_exceeded")
    api.script, api.expect = [read("ledger", 3_000), cut_off, Say("42")], {"rewrites": 1}
    result = await agent().run("Go")
    assert (result.status, result.text) == ("completed", "42")


async def test_compacting_on_request_passes_on_the_instructions(api, agent):
    made = agent(compaction=Compaction(instructions="Keep every order id."))
    assert not await made.compact(Conversation())
    api.script, api.summary = [read("ledger", 2_000), Say("One"), Say("Two")], Say("<summary>Order 7.</summary>")
    conversation = (await made.run("Go")).conversation
    assert await made.compact(conversation)
    assert not await made.compact(conversation)

    api.expect = {"rewrites": 1}
    await made.run("More", conversation)
    assert "Keep every order id." in said(summaries(api)[0])
    assert "Order 7." in said(turns(api)[-1])
    assert "ledger says" not in said(turns(api)[-1])


@pytest.mark.parametrize(
    ("tokens", "pause", "settings", "compacts"),
    [
        (6_000, 400, {}, True),
        (6_000, 200, {}, False),
        (1_500, 400, {}, False),
        (6_000, 400, {"cache_ttl": "5m"}, False),
        (6_000, 400, {"compaction": Compaction(trigger_tokens=10_000, early=False)}, False),
        (6_000, 400, {"cache_ttl": "1h", "compaction": Compaction(trigger_tokens=10_000, early=True)}, False),
        (6_000, 4_000, {"cache_ttl": "1h", "compaction": Compaction(trigger_tokens=10_000, early=True)}, True),
    ],
)
async def test_a_lapsed_cache_brings_compaction_forward(api, agent, tokens, pause, settings, compacts):
    api.script, api.expect = [read("ledger", tokens), Say("One"), Say("Two")], {"rewrites": int(compacts)}
    made = agent(**settings)
    conversation = (await made.run("Go")).conversation
    api.clock.advance(pause)
    await made.run("More", conversation)
    assert [each.usage["input_tokens"] > tokens for each in summaries(api)] == [True] * compacts


@pytest.mark.parametrize(
    ("tokens", "pause", "settings", "compacts"),
    [
        (7_000, 400, {}, True),
        (7_000, 200, {}, False),
        (4_000, 400, {}, False),
        (7_000, 400, {"cache_ttl": "5m"}, False),
    ],
)
async def test_a_user_who_takes_breaks_gets_the_summary_between_prompts(api, agent, tokens, pause, settings, compacts):
    api.script = [Say("Hello"), read("ledger", tokens), Say("One"), Say("Two")]
    api.expect = {"rewrites": int(compacts)}
    made = agent(**settings)
    conversation = (await made.run("Hello")).conversation
    api.clock.advance(pause)
    await made.run("Go", conversation)
    assert not summaries(api)

    await made.run("More", conversation)
    assert [each.usage["cache_read_input_tokens"] > tokens for each in summaries(api)] == [True] * compacts


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_the_api_can_compact_and_every_iteration_is_billed(api, agent, delivery):
    api.script = [*[read("ledger", 20_000)] * 3, Call("ledger"), Say("One"), Call("ledger"), Say("Two")]
    api.expect = {"rewrites": 1}
    made = agent(delivery=delivery, compaction=Compaction(trigger_tokens=50_000, server=True))
    conversation = (await made.run("Audit 1182")).conversation
    assert (await made.run("More", Conversation.from_json(conversation.to_json()))).text == "Two"

    [block] = [block for each in turns(api) for block in each.response["content"] if block["type"] == "compaction"]
    replayed = [block for message in turns(api)[-1].body["messages"] for block in message["content"]]
    assert block in replayed
    assert "Audit 1182" in str(replayed[replayed.index(block) :])
    assert not summaries(api)
    assert size(turns(api)[-1]) < 5_000
    assert conversation.cost == pytest.approx(sum(each.cost for each in api.requests[:-2]))


@pytest.mark.parametrize(("system", "prompt"), [(60_000, 2), (2, 60_000)])
async def test_the_api_is_not_left_compacting_what_cannot_get_shorter(api, agent, system, prompt):
    api.script = [read("ledger"), read("diary"), Say("Done")]
    made = agent(system=filler(system), compaction=Compaction(trigger_tokens=50_000, server=True), max_turns=6)
    result = await made.run(filler(prompt))
    assert result.text == "Done"
    assert [each.response["stop_reason"] for each in turns(api)].count("compaction") == 1
    assert not summaries(api)


async def test_when_the_api_writes_no_summary_the_client_does(api, agent):
    api.script, api.expect = [*[read("ledger", 20_000)] * 3, Call("ledger"), Say("Done")], {"rewrites": 2}
    api.summary = lambda turn: Say("" if "context_management" in turn.body else "<summary>Read thrice.</summary>")
    result = await agent(compaction=Compaction(trigger_tokens=50_000, server=True), max_turns=8).run("Go")
    assert result.text == "Done"
    assert [each.text for each in logged(result.conversation, Summary)] == ["Read thrice."]


async def test_a_summary_has_room_however_short_replies_are_kept(api, agent):
    api.script, api.summary = [*PAST_THE_TRIGGER, Say("Done")], Say(f"<summary>{filler(1_000)}</summary>")
    api.expect = {"rewrites": 1}
    assert logged((await agent(max_tokens=500).run("Go")).conversation, Summary)


async def test_summaries_that_keep_failing_thin_out_across_runs_and_reloads(api, agent):
    api.script, api.summary = [*[read("ledger", 3_000)] * 4, *[Say("Yes")] * 16], Say("No tags")
    made = agent()
    conversation = (await made.run("Go")).conversation
    for _ in range(15):
        conversation = (await made.run("More", Conversation.from_json(conversation.to_json()))).conversation
    assert len(summaries(api)) == 3


async def test_a_summary_after_the_apis_own_takes_its_place(api, agent):
    api.script, api.expect = [*[read("ledger", 20_000)] * 3, Say("One"), Say("Two")], {"rewrites": 2}
    made = agent(compaction=Compaction(trigger_tokens=50_000, server=True))
    conversation = (await made.run("Go")).conversation
    assert await made.compact(conversation)
    await made.run("More", conversation)
    assert '"compaction"' not in said(turns(api)[-1])  # the API would ignore all before that block


async def test_side_requests_go_to_the_agents_model_and_not_to_the_one_in_the_log(api, agent):
    api.script, api.expect = [read("ledger", 3_000), Say("Done")], {"rewrites": 1}
    conversation = (await agent(model="claude-opus-5").run("Go")).conversation
    made = agent()
    assert await made.warm(conversation) is None
    assert await made.compact(conversation)
    assert [each.body["model"] for each in summaries(api)] == [made.model]
    assert conversation.cost + (await made.warm()).cost == pytest.approx(api.cost)


async def test_an_endpoint_that_cannot_compact_gets_a_summary_from_the_client(api, agent):
    api.script, api.expect = [*[read("ledger", 20_000)] * 3, Say("Done")], {"rewrites": 1}
    api.faults.add(Fault.REJECT_BETAS)
    result = await agent(compaction=Compaction(trigger_tokens=50_000, server=True)).run("Go")
    assert result.text == "Done"
    assert len(summaries(api)) == 1


@pytest.mark.parametrize(
    "bad",
    [{"trigger_tokens": 0}, {"trigger_tokens": 49_999, "server": True}, {"restore_tokens": -1}, {"prompt_tokens": -1}],
)
def test_impossible_settings_are_refused(bad):
    with pytest.raises(ConfigError, match=next(iter(bad))):
        Compaction(**bad)


class Verdict(BaseModel):
    reason: str


class Total(BaseModel):
    cents: int


@pytest.mark.parametrize(("output", "answer"), [(Verdict, '{"reason": "x"}'), (Total, '{"cents": 1}')])
async def test_a_summary_keeps_the_output_format_if_it_can_be_written_in_it(api, agent, output, answer):
    def summary(turn):
        text = '<summary>The "ledger"\nwas read.</summary>'
        return Say(json.dumps({"reason": text}) if "format" in turn.body.get("output_config", {}) else text)

    api.script, api.summary, api.expect = [*PAST_THE_TRIGGER, Say(answer)], summary, {"rewrites": None}
    result = await agent().run("Go", output=output)
    [request], [entry] = summaries(api), logged(result.conversation, Summary)
    assert entry.text == 'The "ledger"\nwas read.'
    assert (was_read(request) > 6_000) == (output is Verdict)


async def test_a_summary_in_pieces_has_the_agents_fields_and_keeps_what_it_paid_for_at_the_limit(api, agent):
    api.script, api.expect = [*[read("ledger", 3_000 + n) for n in range(12)], Say("Done")], {"rewrites": None}
    conversation = (await agent(compaction=None, max_turns=12).run("Go")).conversation
    api.window, fields = 10_000, {"extra_body": {"inference_geo": "us"}, "metadata": {"user_id": "u"}}
    small = agent(context_window=10_000, max_cost=0.02, **fields)
    results = [await small.run(conversation=conversation)]
    while results[-1].status == "max_cost" and len(results) < 10:
        results.append(await small.run(conversation=conversation))

    api.expect["refusals"] = sum(each.refused for each in api.requests)
    assert [each.status for each in results[-2:]] == ["max_cost", "completed"]
    assert max(each.cost for each in results) < 0.04
    assert all(each.body["inference_geo"] == "us" and each.body["metadata"] for each in summaries(api))


async def test_a_document_that_only_the_endpoint_can_measure_brings_on_a_summary(api, agent):
    document = {"type": "document", "source": {"type": "url", "url": "https://example.com/report.pdf"}}
    transport = Meddler(recount=lambda body, tokens: tokens + 400_000 * ("report.pdf" in json.dumps(body)))
    made = agent(client=api.client(http_client=httpx2.AsyncClient(transport=transport)), compaction=Compaction())
    api.script, api.expect, conversation = lambda turn: Say("Yes"), {"rewrites": 1}, Conversation()
    for prompt in ([document, "Read it"], "One", "Two"):
        await made.run(prompt, conversation)
    assert len(logged(conversation, Summary)) == 1
    assert "report.pdf" not in said(turns(api)[-1])


async def test_a_document_that_is_smaller_than_its_bytes_suggest_brings_on_no_summary(api, agent):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0x" + "A" * 4_000_000}
    transport = Meddler(recount=lambda body, tokens: 2_500)
    made = agent(client=api.client(http_client=httpx2.AsyncClient(transport=transport)), delivery="eager")
    api.script, conversation = lambda turn: Say("Yes"), Conversation()
    for prompt in ([{"type": "document", "source": source}, "Read it"], "One", "Two"):
        await made.run(prompt, conversation)
    assert not summaries(api)
