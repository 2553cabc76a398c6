"""No odd reply ends a run too soon, or keeps it going for nothing."""

import json

import pytest

from warmloop import ToolError
from warmloop.testing import Call, Fault, Reply, Say, Search, Use


@pytest.fixture
def agent(make_agent, shop):
    return lambda **settings: make_agent(**{"tools": shop.tools, "delivery": "eager", **settings})


@pytest.mark.parametrize("empty", [Reply(), Say(" "), Reply(stop_reason="tool_use")])
@pytest.mark.parametrize("thinking", [False, True])
async def test_an_empty_reply_is_asked_for_again_a_few_times(api, agent, empty, thinking):
    api.thinking, api.script = thinking, lambda turn: empty
    result = await agent().run("Go")
    assert (result.status, len(api.requests)) == ("no_progress", 3)
    assert api.requests[0].body == api.requests[1].body

    api.script = lambda turn: Say("Here")
    assert (await agent().run(conversation=result.conversation)).text == "Here"


async def test_a_call_that_is_cut_off_gets_more_room_up_to_the_cap_and_then_the_run_stops(api, agent, results):
    api.script = lambda turn: Reply(Call("get_order", {"id": 1}), stop_reason="max_tokens")
    made = agent(max_tokens=4_000)
    result = await made.run("Go")
    assert [each.body["max_tokens"] for each in api.requests] == [4_000, 16_000, 64_000, 128_000, 128_000]
    assert (result.status, "cut off" in results()[-1][0]) == ("no_progress", True)

    api.script = [Say("Yes")]
    await made.run("Something else", result.conversation)
    assert api.requests[-1].body["max_tokens"] == 4_000


@pytest.mark.parametrize(("settings", "room"), [({}, 64_000), ({"model": "alias"}, 16_000), ({"max_tokens": 99}, 99)])
async def test_the_default_room_suits_a_model_that_thinks(api, agent, settings, room):
    api.script, api.aliases = [Say("Yes")], {"alias": "claude-opus-5"}
    await agent(**settings).run("Go")
    assert api.requests[0].body["max_tokens"] == room


async def test_the_third_identical_result_says_so_and_polling_goes_on(api, agent, shop, results):
    answers = iter([*["waiting"] * 7, "ready"])
    api.script = [*[Call("poll", {"id": 1})] * 8, Say("Done")]
    assert (await agent(tools=[shop.tool("poll", lambda arguments: next(answers))]).run("Go")).text == "Done"
    assert ["same result" in text for text, _ in results()] == [False, False, *[True] * 5, False]


def fail(arguments):
    raise ToolError("No such order.")


async def test_five_identical_failures_in_a_row_end_the_run_and_it_can_go_on(api, agent, shop):
    api.script, made = lambda turn: Call("find", {"id": 1}), agent(tools=[shop.tool("find", fail)])
    result = await made.run("Go")
    assert (result.status, len(api.requests)) == ("no_progress", 5)
    api.script = [Say("I give up")]
    assert (await made.run(conversation=result.conversation)).text == "I give up"


@pytest.mark.parametrize(
    "calls", [[Call("find", {"id": n}) for n in range(8)], [Call("find", {"id": 1}), Call("get_van", {"id": 1})] * 6]
)
async def test_failures_that_differ_or_have_work_between_them_do_not(api, agent, shop, calls):
    api.script = [*calls, Say("Done")]
    assert (await agent(tools=shop.plus("find", fail)).run("Go")).text == "Done"


async def test_a_forced_choice_holds_for_the_first_request_of_each_run(api, agent):
    forced = {"type": "tool", "name": "get_van", "disable_parallel_tool_use": True}
    api.script = lambda turn: Call("get_van", {"id": 1}) if turn.body["tool_choice"] == forced else Say("Done")
    made, api.expect = agent(model="claude-opus-5", extra_body={"tool_choice": forced}), {"rewrites": 3}
    await made.run("Again", (await made.run("Go")).conversation)
    free = {"type": "auto", "disable_parallel_tool_use": True}
    assert [each.body["tool_choice"] for each in api.requests] == [forced, free] * 2


@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
async def test_what_a_search_has_to_say_is_never_user_text(api, agent, delivery):
    api.faults.add(Fault.EMPTY_AFTER_RESULTS_AND_TEXT)
    api.script = [Search("get order"), Search("get_order\nget_van\nxyzzy"), Use("get_van", {"id": 1}), Say("Done")]
    result = await agent(delivery=delivery).run("Go")
    assert (result.text, result.conversation.state.replies) == ("Done", 4)
    assert "Already loaded: get_order" in json.dumps(api.requests[-1].body)


SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans"}}


@pytest.mark.parametrize("odd", [Reply(Say("Let me look"), stop_reason="tool_use"), Reply(Say("Let me look"), SEARCH)])
async def test_a_reply_whose_call_went_missing_is_asked_for_again(api, agent, odd):
    api.script, api.thinking = lambda turn: odd if turn.prompt == "Go" else Say("Done"), False
    assert (await agent().run("Go")).text == "Done"


async def test_pauses_that_bring_nothing_end_the_run(api, agent):
    api.script, api.thinking, api.expect = lambda turn: Reply(stop_reason="pause_turn"), False, {"rewrites": None}
    assert ((await agent().run("Go")).status, len(api.requests)) == ("no_progress", 5)
