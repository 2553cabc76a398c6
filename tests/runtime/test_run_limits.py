import math
from datetime import timedelta

import anyio
import pytest
from long_kit import SYSTEM, TOOLS, read, said, summaries, turns

from warmloop import Compaction, ConfigError, Conversation, Prices, events, tool
from warmloop.testing import Call, Fault, Reply, Say

PRICES = Prices(input=10, output=50, cache_read=1, cache_write_5m=12.5, cache_write_1h=20)


def endless(turn):
    return read("ledger", 1_000)


async def test_the_turn_limit_is_per_run_and_the_conversation_goes_on(api, make_agent):
    api.script, agent = [read("ledger")] * 3 + [Say("Done")], make_agent(tools=TOOLS, max_turns=2)
    first = await agent.run("Go")
    assert (first.status, len(turns(api))) == ("max_turns", 2)
    second = await agent.run(conversation=first.conversation)
    assert (second.status, second.text) == ("completed", "Done")


async def test_the_request_that_crosses_the_cost_limit_is_the_last(api, make_agent):
    api.script = endless
    result = await make_agent(tools=TOOLS, max_cost=0.02).run("Go")
    assert result.status == "max_cost"
    assert api.cost - api.requests[-1].cost < 0.02 <= result.cost == pytest.approx(api.cost)


async def test_a_summary_that_crosses_the_cost_limit_is_the_last_request(api, make_agent):
    api.script = [read("ledger", 6_000), Say("One"), Say("Two")]
    settings = {"system": SYSTEM, "tools": TOOLS}
    conversation = (await make_agent(**settings).run("Go")).conversation
    agent = make_agent(**settings, compaction=Compaction(trigger_tokens=5_000), max_cost=0.0001)
    result = await agent.run("More", conversation)
    assert result.status == "max_cost"
    assert api.requests[-1:] == summaries(api)


@pytest.mark.parametrize("fault", [Fault.NO_USAGE, Fault.ZERO_USAGE])
async def test_the_cost_limit_fires_on_estimates_where_usage_is_missing(api, make_agent, fault):
    api.script = endless
    api.faults.add(fault)
    result = await make_agent(tools=TOOLS, max_cost=0.02).run("Go")
    assert (result.status, result.cost) == ("max_cost", None)
    assert api.cost < 0.04


async def test_a_cost_limit_without_prices_is_an_error_before_anything_is_sent(api, make_agent):
    api.aliases["prod"] = "claude-opus-5"
    with pytest.raises(ConfigError, match="prices of 'prod'"):
        await make_agent(model="prod", tools=TOOLS, max_cost=1).run("Go")
    assert not turns(api)


@pytest.mark.parametrize("known_by", [{"prices": PRICES}, {"real_model": "claude-opus-5"}])
async def test_prices_or_a_real_name_make_a_cost_limit_work_behind_an_alias(api, make_agent, known_by):
    api.aliases["prod"], api.script = "claude-opus-5", endless
    api.faults.add(Fault.HIDE_MODEL)
    result = await make_agent(model="prod", tools=TOOLS, max_cost=0.05, **known_by).run("Go")
    assert result.status == "max_cost"
    assert result.cost == pytest.approx(api.cost * (2 if "prices" in known_by else 1))


@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "claude-opus-5-6", "claude-haiku-5-5", "claude-haiku-4-5"])
@pytest.mark.parametrize("ttl", ["5m", "1h"])
async def test_listed_prices_agree_with_the_emulators_in_every_tier(api, make_agent, model, ttl):
    api.script = [*[read("ledger", 24_000)] * 5, Say("Done")]
    result = await make_agent(model=model, tools=TOOLS, cache_ttl=ttl, compaction=None).run("Go")
    assert result.cost == pytest.approx(api.cost)


async def test_the_time_limit_goes_by_the_clock_between_turns(api, make_agent):
    api.script = endless
    agent = make_agent(tools=TOOLS, max_seconds=100, after_call=lambda *_: api.clock.advance(40))
    assert ((await agent.run("Go")).status, len(turns(api))) == ("max_seconds", 3)


async def test_the_time_limit_interrupts_a_tool_whose_outcome_is_then_unknown(api, make_agent, skip_ahead):
    started = anyio.Event()

    @tool
    async def hang() -> str:
        """Never end."""
        started.set()
        skip_ahead(30)
        await anyio.sleep_forever()

    api.script, conversation = [Call("hang"), Say("Sorry")], Conversation()
    assert (await make_agent(tools=[hang], max_seconds=30).run("Go", conversation)).status == "max_seconds"
    assert started.is_set()
    assert (await make_agent(tools=[hang]).run(conversation=conversation)).text == "Sorry"
    assert "outcome is unknown" in str(api.requests[-1].body["messages"][-1])


async def test_the_time_limit_interrupts_a_request(api, make_agent):
    api.script = [Reply(Say("Late"), latency=60)]
    result = await make_agent(max_seconds=0.1).run("Go")
    assert (result.status, result.text) == ("max_seconds", "")


async def test_a_resumed_run_counts_what_came_since_the_prompt(api, make_agent):
    api.script, agent = endless, make_agent(tools=TOOLS, max_turns=3)
    conversation = (await agent.run("Earlier")).conversation
    await make_agent(tools=TOOLS, max_turns=2).run("Go", conversation)
    assert (await agent.run(None, conversation, resumed_after=0)).status == "max_turns"
    assert len(turns(api)) == 3 + 3


@pytest.mark.parametrize("seconds", [-1, math.nan, "3", timedelta(seconds=3)])
async def test_a_bad_resumed_after_is_refused_before_anything_is_logged(make_agent, seconds):
    conversation = Conversation()
    with pytest.raises(ConfigError, match="resumed_after"):
        await make_agent(max_seconds=10).run("Go", conversation, resumed_after=seconds)
    assert not conversation.entries


@pytest.mark.parametrize(
    ("prompt", "runs", "answer"), [(None, 1, "Paid"), ("Stop", 0, "This call was not run, as the user spoke first.")]
)
async def test_a_run_that_is_out_of_time_starts_no_call(api, make_agent, prompt, runs, answer):
    paid = []

    @tool(needs_approval=True)
    async def pay() -> str:
        """Pay."""
        paid.append(True)
        return "Paid"

    api.script, agent = [Call("pay"), Say("Done")], make_agent(tools=[pay], max_seconds=100)
    asked = await agent.run("Go")
    late = await agent.run(None, asked.conversation, approvals={asked.pending[0].id: True}, resumed_after=101)
    assert (late.status, paid) == ("max_seconds", [])

    await agent.run(prompt, asked.conversation)
    assert len(paid) == runs
    assert answer in said(api.requests[-1])


async def test_a_run_that_is_cancelled_between_steps_starts_no_script(api, make_agent):
    def cancel_after_the_reply(event):
        if isinstance(event, events.TurnFinished):
            scope.cancel()

    api.script, conversation = [Call("run_code", {"code": "6 * 7"}), Say("Done")], Conversation()
    async with make_agent(tools=TOOLS, code=True) as agent:
        with anyio.CancelScope() as scope:
            await agent.run("Go", conversation, on_event=cancel_after_the_reply)
        await agent.run(None, conversation)
    assert "42" in said(api.requests[-1])
