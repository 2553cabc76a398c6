"""An agent with a profile. Scripts use `Call`, which fails unless the request has shown the tool."""

import json
from dataclasses import replace

import pytest

from warmloop import ConfigError, Conversation, ConversationError, ModelError, Profile
from warmloop.conversation.entries import Preload
from warmloop.conversation.rendering import render
from warmloop.testing import Call, Fail, Fault, Reply, Say, Search, Use

LESSONS = {"Where is my package": "get_parcel", "Scrap that purchase": "cancel_order"}


@pytest.fixture
def teach(api, make_agent, shop):
    async def conversations(prompts, *steps, **settings):
        api.script = [*steps, Say("Done")]
        agent = make_agent(**{"tools": shop.tools, **settings})
        return [(await agent.run(prompt)).conversation for prompt in prompts]

    return conversations


@pytest.fixture
async def history(teach):
    taught = [await teach([f"{text}, Ada?", f"{text}?"], Use(tool, {"id": 1})) for text, tool in LESSONS.items()]
    return [each for conversations in taught for each in conversations]


@pytest.fixture
def agent(make_agent, shop, history):
    return make_agent(tools=shop.tools, profile=Profile.learn(history))


def preloaded(conversation):
    return [[each.tool for each in entry.found] for entry in conversation.entries if isinstance(entry, Preload)]


async def test_each_prompt_gets_its_tools_after_the_same_prefix(api, agent, delivery):
    agent = replace(agent, delivery=delivery)
    api.script = [Call("get_parcel", {"id": 2}), Say("Here"), Call("cancel_order", {"id": 2}), Say("Gone"), Say("Ok")]
    conversation = Conversation()
    for prompt in ("Where is Bo's package?", "Scrap the purchase", "Where is my package?"):
        await agent.run(prompt, conversation)

    assert preloaded(conversation) == ([] if delivery == "eager" else [["get_parcel"], ["cancel_order"]])
    assert not conversation.state.rewrites
    body = api.requests[-1].body
    kinds = [{block["type"] for block in message["content"]} for message in body["messages"]]
    assert {"tool_result", "text"} not in kinds
    assert "Ada" not in json.dumps(body)
    loaded = Conversation.from_json(conversation.to_json())
    assert render(loaded.state).body({}, "5m") == render(conversation.state).body({}, "5m")
    assert render(loaded.state).sizes == render(conversation.state).sizes


async def test_an_unlike_prompt_sends_what_it_would_without_a_profile(api, agent):
    api.script = [Say("Hi")]
    for each in (agent, replace(agent, profile=None)):
        await each.run("Good morning")
    assert api.requests[-1].body["messages"] == api.requests[-2].body["messages"]


async def test_nothing_is_loaded_that_is_forbidden_gone_or_dearer_than_a_search(api, agent, shop):
    others = [tool for tool in shop.tools if tool.name != "get_parcel"]
    huge = replace(shop.tool("get_parcel"), description="Parcel. " * 3_000)
    api.script = [Say("No")]
    results = [
        await replace(agent, denied_tools="get_parcel").run("Where is my package?"),
        await agent.run("Where is my package?", only_tools="get_order"),
        await replace(agent, tools=others).run("Where is my package?"),
        await replace(agent, tools=[*others, huge]).run("A package came"),
    ]
    assert [preloaded(each.conversation) for each in results] == [[]] * 4


async def test_a_failed_run_is_resumed_with_its_one_preload(api, agent):
    api.script = [Fail(401), Call("get_parcel", {"id": 2}), Say("Here")]
    with pytest.raises(ModelError) as failure:
        await agent.run("Where is my package?")
    result = await agent.run(None, Conversation.from_json(failure.value.conversation.to_json()))
    assert (result.text, preloaded(result.conversation)) == ("Here", [["get_parcel"]])
    with pytest.raises(ConversationError, match="need a prompt"):
        result.conversation.append(Preload("toolu_1", (), "", is_predicted=True))


async def test_a_preload_outlasts_a_rejected_prompt_and_can_follow_a_summary(api, agent):
    def script(turn):
        if "4111" in json.dumps(turn.body):
            return Fail(400, message="Blocked by policy")
        tool = "cancel_order" if "purchase" in turn.prompt else "get_parcel"
        return Say("Done. " * 500) if turn.results else Call(tool, {"id": 1})

    api.script, conversation = script, Conversation()
    with pytest.raises(ModelError):
        await agent.run("Where is my package 4111?", conversation)
    for _ in range(3):
        await agent.run("Where is my package?", conversation)
    assert await agent.compact(conversation)
    assert (await agent.run("Scrap the purchase", conversation)).status == "completed"
    assert (preloaded(conversation)[0], ["cancel_order"] in preloaded(conversation)) == (["get_parcel"], True)
    api.expect = {"rewrites": 2}


async def test_a_preload_follows_a_step_down(api, agent):
    api.faults = {Fault.REJECT_DEFERRAL}
    api.script = [Call("get_parcel", {"id": 2}), Say("Here")]
    result = await agent.run("Where is my package?")
    assert (result.text, result.conversation.state.prefix.delivery) == ("Here", "dispatch")


async def test_a_query_that_once_needed_more_tries_finds_its_tool(api, teach, make_agent, shop):
    tries = Search("abort a purchase"), Search("order"), Search("cancel_order"), Call("cancel_order", {"id": 1})
    both = Search("who delivers to us\nlist suppliers\nget a van"), Call("list_supplier", {"id": 1})
    profile = Profile.learn([*await teach("ab", *tries), *await teach("ab", *both)])
    assert (profile.tools_for_query("list suppliers").keys(), profile.tools_for_query("van")) == ({"list_supplier"}, {})

    api.script = [Search("abort the purchase"), Call("cancel_order", {"id": 1}), Say("Done")]
    assert (await make_agent(tools=shop.tools, profile=profile).run("Go")).text == "Done"


async def test_only_successful_calls_and_words_of_two_conversations_are_learned(teach, shop, tmp_path):
    calls = Reply(Call("get_van", {"id": 1}, blind=True), Call("get_shelf", {"id": "bad"}, blind=True))
    one, other = await teach(["lorry hunter", "lorry please"], calls)
    profile = Profile.learn([one, other, one.copy(), one.fork()])
    assert (profile.tools_for_prompt("lorry").keys(), profile.tools_for_prompt("hunter")) == ({"get_van"}, {})

    profile.save(path := tmp_path / "profile.json")
    assert len(json.loads(path.read_text())["prompts"]) == 1
    assert "lorr" not in path.read_text()


async def test_the_file_is_the_same_in_any_order_and_loads_as_it_was(history, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    Profile.learn(history).save(first)
    Profile.learn(reversed(history)).save(second)
    assert first.read_bytes() == second.read_bytes()
    assert Profile.load(first) == Profile.learn(history) != Profile.learn([])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[]", "is not a profile"),
        ('{"format": "warmloop.profile", "version": 2}', "another version"),
        ('{"format": "warmloop.profile", "version": 1, "prompts": {"a": [1, {"b": NaN}]}, "queries": {}}', "damaged"),
        ('{"format": "warmloop.profile", "version": 1, "prompts": {"a": [0, {}]}, "queries": {}}', "damaged"),
    ],
)
def test_a_bad_file_is_refused(content, cause, tmp_path):
    (path := tmp_path / "profile.json").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        Profile.load(path)


@pytest.mark.parametrize("given", ["saved/", ["saved.json"], Conversation()])
def test_a_profile_is_learned_only_from_conversations(given):
    with pytest.raises(ConfigError, match=r"(?i)conversation"):
        Profile.learn(given)
