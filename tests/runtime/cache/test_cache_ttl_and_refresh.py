import anyio
import pytest
from long_kit import SYSTEM, TOOLS, filler, logged, read, refreshes, size, summaries, ttl, turns, was_read, was_written
from pydantic import BaseModel

from warmloop import Compaction, Conversation, ModelError, Prices, tool
from warmloop.conversation.entries import SideRequest
from warmloop.runtime.cache import shared_prefix
from warmloop.testing import Call, Fail, Fault, Reply, Say, Search


@pytest.fixture
def agent(make_agent):
    return lambda **settings: make_agent(**{"system": SYSTEM, "tools": TOOLS, **settings})


@pytest.fixture
def slow(api):
    @tool(pinned=True)
    async def slow(steps: int, seconds: int = 250, expect: int = 0) -> str:
        """Take a long time, and wait for the refreshes that the test expects."""
        for step in range(steps):
            api.clock.advance(seconds)
            with anyio.move_on_after(5):
                while len(refreshes(api)) < min(step + 1, expect):  # noqa: ASYNC110
                    await anyio.sleep(0.002)
            await anyio.sleep(0.03)
        return "At last"

    return slow


async def chat(api, agent, pauses, conversation=None, tokens=300):
    """The TTL of each request in a conversation with these pauses before them."""
    conversation, api.script = conversation or Conversation(), lambda turn: Say(f"Reply {turn.step}")
    async with agent:
        for pause in pauses:
            api.clock.advance(pause)
            await agent.run(filler(tokens), conversation)
    return [ttl(each) for each in turns(api)[-len(pauses) :]]


@pytest.mark.parametrize("pause", [0, 290, 4_000])
async def test_pauses_that_an_hour_would_not_help_keep_five_minutes(api, agent, pause):
    assert set(await chat(api, agent(), [pause] * 6)) == {"5m"}


async def test_breaks_move_a_conversation_to_an_hour_when_its_cache_has_lapsed_anyway(api, agent):
    assert await chat(api, agent(), [0, 10, 600, 600, 10, 3_000]) == ["5m", "5m", "1h", "1h", "1h", "1h"]
    assert was_read(turns(api)[-1]) == size(turns(api)[-2])


async def test_a_conversation_goes_back_to_five_minutes_without_losing_its_cache(api, agent):
    made = agent(compaction=Compaction(trigger_tokens=30_000, early=False))
    ttls = await chat(api, made, [0, 600, 600, *[10] * 50], tokens=4_000)
    api.expect = {"rewrites": len(summaries(api))}
    down = ttls.index("5m", 3)
    assert ttls[2] == "1h"
    assert was_read(turns(api)[down]) == size(turns(api)[down - 1])


@pytest.mark.parametrize("server", [False, True])
async def test_a_second_break_that_loses_a_large_context_moves_to_an_hour_whoever_compacts(api, agent, server):
    ttls = await chat(api, agent(compaction=Compaction(server=server)), [*[10] * 7, 600, 600], tokens=5_000)
    assert ttls[-2:] == ["5m", "1h"]


async def test_the_choice_goes_by_the_prices(api, agent):
    dear_hour = Prices(input=1, output=5, cache_read=0.1, cache_write_5m=1.25, cache_write_1h=20)
    assert set(await chat(api, agent(prices=dear_hour), [0, 600, 600])) == {"5m"}


async def test_the_choice_comes_from_the_log_alone(api, agent):
    conversation = Conversation()
    await chat(api, agent(), [0, 600], conversation)
    assert await chat(api, agent(), [10], Conversation.from_json(conversation.to_json())) == ["1h"]


async def test_a_prefix_that_others_keep_warm_is_not_written_again_for_an_hour(api, agent):
    api.script, conversation = lambda turn: Say("Hello"), Conversation()
    async with agent(system=filler(20_000)) as made:
        for _ in range(4):
            await made.run("Mine", conversation)
            for _ in range(2):
                api.clock.advance(200)
                await made.run("Another's")
    assert sum(was_written(each) > 20_000 for each in api.requests) == 1


@pytest.mark.parametrize("fixed", ["5m", "1h"])
async def test_a_fixed_ttl_stays(api, agent, fixed):
    assert set(await chat(api, agent(cache_ttl=fixed), [0, 600, 600])) == {fixed}


async def test_an_endpoint_that_refuses_an_hour_keeps_five_minutes(api, agent):
    api.faults.add(Fault.REJECT_LONG_TTL)
    await chat(api, agent(), [0, 600, 600, 600])
    assert {ttl(each) for each in turns(api) if each.status == 200} == {"5m"}
    assert sum(each.status != 200 for each in turns(api)) == 1


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "server_bm25"])
async def test_a_slow_tool_gets_refreshes_and_they_are_in_the_cost(api, agent, slow, delivery):
    api.script = [read("ledger", 5_000), Call("slow", {"steps": 3, "expect": 3}), Say("Done")]
    result = await agent(tools=[*TOOLS, slow], delivery=delivery).run("Go")

    assert [was_written(each) for each in refreshes(api)] == [0, 0, 0]
    assert was_read(turns(api)[-1]) == size(turns(api)[-2])
    assert result.cost == pytest.approx(api.cost)


async def test_refreshes_stop_before_they_cost_more_than_a_write(api, agent, slow):
    prices = Prices(input=1, output=5, cache_read=0.35, cache_write_5m=1.25, cache_write_1h=2)
    api.script = [Call("slow", {"steps": 4, "expect": 2}), Say("Done")]
    await agent(tools=[slow], prices=prices).run("Go")
    assert len(refreshes(api)) == 2


async def test_a_short_conversation_on_a_large_prefix_in_use_is_not_worth_a_refresh(api, agent):
    @tool(pinned=True)
    async def busy() -> str:
        """Take a long time, while other conversations go on."""
        api.clock.advance(200)
        await made.run("Another's")
        api.clock.advance(80)
        await anyio.sleep(0.05)
        return "At last"

    api.script = lambda turn: Call("busy") if turn.prompt == "Mine" and not turn.results else Say("Done")
    async with agent(system=filler(20_000), tools=[busy]) as made:
        await made.run("Mine")
    assert not refreshes(api)


class Answer(BaseModel):
    total: int


@pytest.mark.parametrize(
    ("arguments", "settings", "options"),
    [
        pytest.param({"seconds": 100}, {}, {}, id="soon over"),
        pytest.param({"seconds": 400}, {}, {}, id="lapsed already"),
        pytest.param({}, {"cache_ttl": "1h"}, {}, id="an hour left"),
        pytest.param({}, {"system": "", "model": "claude-haiku-4-5"}, {}, id="too short to cache"),
        pytest.param({}, {"max_turns": 1}, {}, id="no turn left"),
        pytest.param({}, {}, {"output": Answer}, id="an output format"),
        pytest.param(
            {}, {"model": "claude-sonnet-4-6", "thinking": {"type": "enabled", "budget_tokens": 2_000}}, {}, id="budget"
        ),
        pytest.param({}, {"model": "claude-opus-5", "extra_body": {"tool_choice": {"type": "any"}}}, {}, id="forced"),
    ],
)
async def test_no_refresh_is_sent_that_is_useless_or_would_be_refused(api, agent, slow, arguments, settings, options):
    api.script = [Call("slow", {"steps": 1, **arguments}), Say('{"total": 1}')]
    api.expect = {"rewrites": int("extra_body" in settings)}  # a forced choice is let go after the first request
    result = await agent(tools=[slow], **settings).run(filler(1_000), **options)
    assert "At last" in result.conversation.transcript()
    assert not refreshes(api)


@pytest.mark.parametrize("fault", [Fault.REJECT_CACHE_MARKERS, Fault.DROP_CACHE_MARKERS])
async def test_no_refresh_is_sent_where_markers_are_lost(api, agent, slow, fault):
    api.script = [Call("slow", {"steps": 1}), Say("Done")]
    api.faults.add(fault)
    assert (await agent(tools=[slow]).run("Go")).text == "Done"
    assert not refreshes(api)


async def test_no_refresh_is_sent_in_the_middle_of_a_server_turn(api, agent, slow):
    api.script = [Reply(Search("ledger"), Call("slow", {"steps": 1})), Call("slow", {"steps": 1}), Say("Done")]
    assert (await agent(tools=[*TOOLS, slow], delivery="server_bm25").run("Go")).text == "Done"
    assert not refreshes(api)


async def test_a_failed_refresh_is_not_repeated_and_does_not_fail_the_run(api, agent, slow):
    def refuse_refreshes(call, context):
        api.faults.add(Fault.REJECT_CACHE_MARKERS)

    api.script = [Call("slow", {"steps": 1, "expect": 1}), Say("Done")]
    made = agent(tools=[slow], before_call=refuse_refreshes, after_call=lambda *_: api.faults.clear())
    assert (await made.run("Go")).text == "Done"
    assert [each.status for each in refreshes(api)] == [400]


async def test_a_refresh_that_is_under_way_when_the_tool_ends_is_still_counted(api, agent, slow):
    api.script = [Reply(Call("slow", {"steps": 1, "expect": 1}), latency=0), Reply(Say("Done"), latency=0)]
    api.latency = 0.2
    result = await agent(tools=[slow]).run("Go")
    assert [each.kind for each in logged(result.conversation, SideRequest)] == ["refresh"]
    assert result.cost == pytest.approx(api.cost)


async def test_nothing_is_spent_between_runs_unless_the_host_warms(api, agent):
    api.script = [read("ledger", 5_000), Say("One"), Say("Two")]
    async with agent() as made:
        conversation = (await made.run("Go")).conversation
        for count in range(3):
            api.clock.advance(280)
            await anyio.sleep(0.02)
            assert len(refreshes(api)) == count
            bill = await made.warm(conversation)
            assert bill.cost == pytest.approx(api.requests[-1].cost)
        await made.run("More", conversation)
    assert was_read(turns(api)[-1]) == size(turns(api)[-2])
    assert conversation.cost == pytest.approx(api.cost)


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "eager", "server_bm25"])
async def test_warming_after_a_compaction_writes_what_the_next_run_reads(api, agent, delivery):
    api.script = [read("ledger", 9_000), read("diary", 100), Say("One"), Say("Two")]
    api.expect = {"rewrites": 2}  # the refresh and the next turn both follow the summary
    async with agent(delivery=delivery) as made:
        conversation = (await made.run("Go")).conversation
        assert await made.compact(conversation)
        await made.warm(conversation)
        await made.run("More", conversation)
    [refresh] = refreshes(api)
    assert was_read(turns(api)[-1]) == was_read(refresh) + was_written(refresh) > was_read(refresh)


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "eager", "server_bm25"])
async def test_warming_with_no_conversation_writes_the_prefix_and_nothing_else(api, agent, delivery):
    api.script, made, empty = [Say("Hello")], agent(delivery=delivery), Conversation()
    bill = await made.warm()
    await made.run("Go")
    assert was_read(turns(api)[0]) == bill.usage.cache_creation_input_tokens > 0
    assert (await made.warm(empty)).usage.cache_creation_input_tokens == 0
    assert not empty.entries


async def test_warming_gives_none_where_it_is_impossible(api, agent):
    assert await agent(system="", tools=[]).warm() is None
    assert await agent(model="claude-sonnet-4-6", thinking={"type": "enabled", "budget_tokens": 2_000}).warm() is None
    assert not refreshes(api)


async def test_warming_that_fails_says_so(api, agent):
    api.expect = {"refusals": 1}
    with pytest.raises(ModelError, match="404"):
        await agent(model="claude-nowhere", delivery="eager").warm()


async def start_many(agent, count):
    async with anyio.create_task_group() as tasks:
        for number in range(count):
            tasks.start_soon(agent.run, f"Question {number}")


def prefix_writes(api):
    return sum(was_written(each) > len(SYSTEM) / 2.5 for each in turns(api) if each.status == 200)


async def test_fifty_conversations_started_at_once_write_the_prefix_once(api, agent):
    api.script, api.latency = [Say("Hello")], 0.1
    async with agent(delivery="reference") as made:
        await start_many(made, 50)
        assert (len(turns(api)), prefix_writes(api)) == (50, 1)
        api.clock.advance(301)
        await start_many(made, 10)
        assert prefix_writes(api) == 2


async def test_runs_outside_an_open_agent_share_the_write_too(api, agent):
    api.script, api.latency = [Say("Hello")], 0.1
    await start_many(agent(), 5)
    assert prefix_writes(api) == 1


async def test_when_the_writer_fails_one_other_takes_over(api, agent):
    api.script, api.latency = lambda turn: Fail(401) if len(api.requests) == 1 else Say("Hello"), 0.1
    made, failures = agent(), []

    async def ask():
        try:
            await made.run("Go")
        except ModelError as error:
            failures.append(error.status)

    async with made, anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(ask)
    assert (failures, prefix_writes(api)) == ([401], 1)


async def test_nobody_waits_for_a_slow_writer_past_the_deadline(api, agent, monkeypatch):
    monkeypatch.setattr(shared_prefix, "_WAIT_FOR_WRITER", 0.05)
    api.script = lambda turn: Reply(Say("Hello"), latency=60 if turn.prompt == "First" else 0)
    async with agent() as made, anyio.create_task_group() as tasks:
        tasks.start_soon(made.run, "First")
        while not api.requests:  # noqa: ASYNC110
            await anyio.sleep(0.005)
        with anyio.fail_after(20):
            assert (await made.run("Second")).text == "Hello"
        tasks.cancel_scope.cancel()
