"""A run's rights, and the type that it owes, hold wherever it is resumed."""

import pytest
from pydantic import BaseModel

from warmloop import Conversation, ConversationError
from warmloop.testing import Call, Reply, Say


class Count(BaseModel):
    n: int


@pytest.fixture
def paused(api, make_agent, shop):
    async def pause(**options):
        api.script = [Reply(Call("restart", {"id": 1}), Call("cancel_van", {"id": 1})), Say('{"n": 1}')]
        agent = make_agent(tools=shop.plus("restart", needs_approval=True), delivery="eager")
        result = await agent.run("Go", **options)
        return agent, Conversation.from_json(result.conversation.to_json()), {result.pending[0].id: True}

    return pause


@pytest.mark.parametrize(
    ("options", "ran"),
    [
        ({}, ["restart"]),
        ({"only_tools": None}, ["restart"]),
        ({"only_tools": ["*"]}, ["restart", "cancel_van"]),
        ({"only_tools": []}, []),
    ],
)
async def test_a_resumed_run_has_its_rights_unless_it_is_given_others(paused, shop, options, ran):
    agent, conversation, approvals = await paused(only_tools=["restart"])
    await agent.run(conversation=conversation, approvals=approvals, **options)
    assert shop.names == ran


async def test_rights_that_a_resume_gave_hold_for_the_next_resume_and_not_for_the_next_prompt(api, paused, shop):
    agent, conversation, approvals = await paused()
    await agent.run(conversation=conversation, only_tools=["restart"])
    await agent.run(conversation=(conversation := Conversation.from_json(conversation.to_json())), approvals=approvals)
    api.script = [Call("get_van", {"id": 1}), Say("Done")]
    await agent.run("More", conversation)
    assert shop.names == ["restart", "get_van"]


async def test_a_run_that_owes_a_type_is_not_resumed_without_it(paused, shop):
    agent, conversation, approvals = await paused(output=Count)
    with pytest.raises(ConversationError, match="owes an answer of the type Count"):
        await agent.run(conversation=conversation, approvals=approvals)
    assert shop.ran == []
    assert (await agent.run(conversation=conversation, approvals=approvals, output=Count)).output == Count(n=1)
    assert (await agent.run(conversation=conversation)).text == '{"n": 1}'
