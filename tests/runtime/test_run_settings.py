"""A run's own settings, and the fallback model."""

import pytest

from warmloop import ConfigError, Conversation, ModelError, Prices, events
from warmloop.runtime import agent as agent_module
from warmloop.testing import Call, Fail, Say

ONE, MAIN, OTHER = {"id": 1}, "claude-sonnet-5-6", "claude-opus-4-6"


async def test_a_resume_inherits_them_and_the_next_prompt_does_not(api, make_agent, shop, monkeypatch):
    api.script = [Call("pay", ONE), Call("look", ONE), Say("Done")]
    api.expect, own = {"rewrites": 1}, {"model": OTHER, "effort": "low", "metadata": {"user_id": "u7"}, "max_turns": 1}
    tools = [shop.tool("pay", needs_approval=True), shop.tool("look")]
    async with make_agent(tools=tools, prices=Prices(0, 0, 0, 0, 0)) as agent:
        monkeypatch.delattr(agent_module, "open_session")  # so no run can start servers of its own
        paused = await agent.run("Go", **own)
        conversation = Conversation.from_json(paused.conversation.to_json())
        resumed = await agent.run(None, conversation, approvals={paused.pending[0].id: True})
        body = api.requests[-1].body
        assert (body["model"], body["output_config"], body["metadata"]) == (OTHER, {"effort": "low"}, own["metadata"])
        assert (resumed.status, resumed.cost > 0) == ("max_turns", True)
        assert (await agent.run("Next", conversation)).cost == 0
    assert api.requests[-1].body["model"] == MAIN
    assert not api.requests[-1].body.keys() & {"output_config", "metadata"}


async def test_limits_hold_for_one_run_and_are_checked(api, make_agent, shop):
    api.script, agent = [Call("look", ONE), Say("Done")], make_agent(tools=[shop.tool("look")])
    assert (await agent.run("Go", max_cost=1e-9)).status == "max_cost"
    assert (await agent.run("Two", max_seconds=1e-9)).status == "max_seconds"
    assert (await agent.run("Three")).status == "completed"
    for bad in ({"max_turns": 0}, {"max_cost": float("nan")}, {"model": 5}, {"metadata": {"a": object()}}):
        with pytest.raises(ConfigError, match=next(iter(bad))):
            await agent.run("Go", **bad)
    with pytest.raises(ConfigError, match="fallback_model whose prices"):
        make_agent(max_cost=1, fallback_model="an-alias")


async def test_the_fallback_takes_over_and_hands_back_only_after_a_pause(api, make_agent, events_of, turns):
    overloaded, api.expect = {MAIN}, {"rewrites": None}
    api.script = lambda turn: Fail(529, retry_after=0) if turn.body["model"] in overloaded else Say("Done")
    agent, conversation = make_agent(fallback_model=OTHER, max_retries=1), Conversation()
    seen = await events_of(agent, "One", conversation)
    assert [each.feature for each in seen if isinstance(each, events.SteppedDown)] == [MAIN]
    assert conversation.state.prefix.reason == "model"

    overloaded.clear()
    await agent.run("Two", conversation := Conversation.from_json(conversation.to_json()), model=MAIN)
    api.clock.advance(4_000)
    await agent.run("Three", conversation)
    assert [each.body["model"] for each in turns()] == [MAIN, MAIN, OTHER, OTHER, MAIN]

    overloaded.update({MAIN, OTHER})
    with pytest.raises(ModelError):
        await agent.run("Four", conversation)
    assert len(turns()) == 9
