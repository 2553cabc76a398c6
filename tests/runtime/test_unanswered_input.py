"""What a new prompt does with input that got no answer."""

import json

import anyio
import pytest

from warmloop import Conversation, ModelError, events
from warmloop.testing import Call, Fail, Reply, Say


def texts(api):
    messages = api.requests[-1].body["messages"]
    return [block["text"] for each in messages for block in each["content"] if block["type"] == "text"]


async def cancelled(agent, prompt, conversation):
    with anyio.CancelScope() as scope:
        await agent.run(prompt, conversation, on_event=lambda _: scope.cancel())
    assert scope.cancelled_caught
    return Conversation.from_json(conversation.to_json())


async def test_a_cancelled_prompt_is_marked_before_the_next(api, make_agent):
    api.script = [Fail("stall", during=Say("Deleting")), Say("Noon")]
    conversation = await cancelled(agent := make_agent(), "Delete all my files", Conversation())
    await agent.run("What time is it?", conversation)
    first, mark, last = texts(api)
    assert (first, "cancelled" in mark, last) == ("Delete all my files", True, "What time is it?")


@pytest.mark.parametrize("again", [None, "Go"])
async def test_a_cancelled_prompt_that_is_taken_up_again_is_live_and_single(api, make_agent, again):
    api.script = [Fail("stall", during=Say("Going")), Fail(401), Say("Yes")]
    conversation = await cancelled(agent := make_agent(), "Go", Conversation())
    with pytest.raises(ModelError):
        await agent.run(again, conversation)
    await agent.run("Well?", conversation)
    assert texts(api) == ["Go", "Well?"]


@pytest.mark.parametrize(("background", "sent"), [("Monday", ["Monday", "Go"]), ("Tuesday", ["Tuesday", "Go"])])
async def test_a_prompt_sent_again_after_an_outage_is_not_doubled(api, make_agent, background, sent):
    api.script, api.expect = [Fail(529), Say("Yes")], {"rewrites": int(background != "Monday")}
    agent, conversation = make_agent(max_retries=0), Conversation()
    with pytest.raises(ModelError):
        await agent.run("Go", conversation, background="Monday")
    assert (await agent.run("Go", conversation, background=background)).text == "Yes"
    assert texts(api) == sent


async def test_a_prompt_sent_again_after_an_outage_in_mid_run_goes_on_with_that_run(api, make_agent, shop):
    api.script = [Call("cancel_order", {"id": 1}), Fail(529), Say("Done")]
    agent, conversation = make_agent(tools=shop.tools, delivery="eager", max_retries=0), Conversation()
    with pytest.raises(ModelError):
        await agent.run("Cancel it", conversation)
    assert (await agent.run("Cancel it", conversation)).text == "Done"
    assert (texts(api), shop.names, conversation.transcript().count("Cancel it")) == (
        ["Cancel it"],
        ["cancel_order"],
        1,
    )


async def test_the_same_words_after_an_answer_are_a_new_prompt(api, make_agent):
    api.script, agent = lambda turn: Say("More"), make_agent()
    await agent.run("Go on", (await agent.run("Go on")).conversation)
    assert texts(api) == ["Go on", "More", "Go on"]


def declines(word, otherwise):
    return lambda turn: Reply(stop_reason="refusal") if word in json.dumps(turn.body) else otherwise(turn)


async def test_a_declined_prompt_leaves_and_nothing_else(api, make_agent):
    api.script, api.expect = declines("secret", lambda turn: Say("Yes")), {"rewrites": None}
    agent, conversation, heard = make_agent(), Conversation(), []
    prompts = ("Hello", "The secret", "The secret, please", "Two and two?")
    statuses = [(await agent.run(each, conversation, on_event=heard.append)).status for each in prompts]
    assert statuses == ["completed", "refusal", "refusal", "completed"]
    assert texts(api)[:2] == ["Hello", "Yes"]
    assert {each.reason for each in heard if isinstance(each, events.Withdrawn)} == {"declined"}


async def test_after_a_refusal_in_mid_run_the_last_round_leaves_and_the_model_knows_that_it_called(
    api, make_agent, shop
):
    steps = [Call("get_order", {"id": 1}), Call("cancel_van", {"id": 2})]
    api.script = declines("cancel_van done", lambda turn: steps[turn.step] if turn.step < 2 else Say("Yes"))
    agent, api.expect = make_agent(tools=shop.tools, delivery="eager"), {"rewrites": 1}
    refused = await agent.run("Tidy up")
    assert (refused.status, (await agent.run("Skip that", refused.conversation)).text) == ("refusal", "Yes")
    sent = json.dumps(api.requests[-1].body["messages"])
    assert [each in sent for each in ("Tidy up", "get_order done", '"cancel_van"')] == [True] * 3


async def test_a_second_refusal_takes_the_rest_of_the_declined_run_out(api, make_agent, shop):
    def model(turn):
        sent = json.dumps(turn.body["messages"])
        if "Tidy up" in sent:
            return Reply(stop_reason="refusal") if "tool_result" in sent else Call("get_order", {"id": 1})
        return Say("Yes")

    api.script, api.expect = model, {"rewrites": None}
    agent, conversation = make_agent(tools=shop.tools, delivery="eager"), Conversation()
    statuses = [(await agent.run(each, conversation)).status for each in ("Hello", "Tidy up", "Why?", "Hi")]
    assert (statuses[1:], texts(api)[0]) == (["refusal", "refusal", "completed"], "Hello")


async def test_a_turn_that_was_cancelled_while_paused_does_not_go_on(api, make_agent):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "files"}}
    api.script = [Reply(search, stop_reason="pause_turn")]
    agent, conversation = make_agent(), Conversation()
    with anyio.CancelScope() as scope:
        await agent.run(
            "Delete", conversation, on_event=lambda e: isinstance(e, events.TurnFinished) and scope.cancel()
        )
    api.script = lambda turn: Say(turn.prompt)
    assert ((await agent.run("Stop", conversation)).text, len(api.requests)) == ("Stop", 2)
