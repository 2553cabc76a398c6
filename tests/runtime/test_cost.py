"""A run's cost is the endpoint's bill, whatever requests it took."""

import random

import anyio
import pytest
from long_kit import SYSTEM, TOOLS, filler, read, refreshes

from warmloop import Compaction, Conversation, events, tool
from warmloop.testing import Call, Fail, Say


@pytest.fixture
def tools(api, make_agent):
    inner = make_agent(model="claude-opus-5", system=filler(2_000))

    @tool(pinned=True)
    async def ask(n: int) -> str:
        """Ask a specialist."""
        return (await inner.run(f"Inner {n}")).status

    @tool(pinned=True)
    def ask_sync(n: int) -> str:
        """Ask a specialist, from a thread."""
        return inner.run_sync(f"Inner {n}").status

    @tool(pinned=True)
    async def wait(n: int) -> str:
        """Take long enough for a refresh."""
        before = len(refreshes(api))
        api.clock.advance(250)
        while len(refreshes(api)) == before:  # noqa: ASYNC110
            await anyio.sleep(0.002)
        return "At last"

    yield [*TOOLS, ask, ask_sync, wait]
    inner.close()


def by_prompt(steps):
    """Each step once for the outer conversation, and one long answer for any other."""
    remaining = iter(steps)
    return lambda turn: Say(filler(900)) if turn.prompt.startswith("Inner") else next(remaining)


@pytest.mark.parametrize("seed", range(24))
async def test_the_cost_is_the_bill(api, make_agent, tools, seed):
    rng, may_break = random.Random(seed), seed % 2
    makers = [
        lambda n: read("ledger", rng.randint(100, 4_000)),
        lambda n: Call(rng.choice(["ask", "ask_sync"]), {"n": n}),
        lambda n: Call("wait", {"n": n}),
        lambda n: Fail(rng.choice([429, 529]), retry_after=0),
        *[lambda n: Fail(rng.choice(["drop", "close", "error"]), during=Say(filler(rng.randint(10, 3_000))))]
        * may_break,
    ]
    steps = [rng.choice(makers)(n) for n in range(10)]
    api.script, api.expect = by_prompt([read("ledger", 10), *steps, Say("Done")]), {"rewrites": None}
    settings = {"compaction": Compaction(trigger_tokens=5_000), "cache_ttl": "5m", "max_retries": 10}
    result = await make_agent(system=SYSTEM, tools=tools, delivery="eager", **settings).run("Go")

    assert result.text == "Done"
    assert result.cost == result.conversation.cost == pytest.approx(api.cost, rel=0.1 if may_break else 1e-9)
    assert len(result.cache) == sum(each.status == 200 for each in api.requests)


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("warmloop.policies.retry.LONGEST_WAIT", 0.0)


@pytest.mark.parametrize("name", ["ask", "ask_sync"])
async def test_a_run_inside_a_tool_is_under_the_outer_limit(api, make_agent, tools, name):
    api.script, heard = by_prompt(Call(name, {"n": n}) for n in range(99)), []
    result = await make_agent(tools=tools, max_cost=0.05).run("Go", on_event=heard.append)
    assert (result.status, result.cost) == ("max_cost", pytest.approx(api.cost))
    assert result.cost - api.requests[-1].cost < 0.05
    assert {each.kind for each in heard if isinstance(each, events.SideRequestFinished)} == {"nested"}
    assert not any(each.is_miss for each in result.cache)


async def test_the_outer_limit_stops_an_inner_run_of_many_turns_at_any_depth(api, make_agent):
    @tool(pinned=True)
    async def deeper(depth: int) -> str:
        """Hand the work on."""
        return (await agent.run(str(depth))).status

    api.script = lambda turn: (
        Call("deeper", {"depth": int(turn.prompt) + 1}) if turn.prompt < "2" else read("menu", turn.step)
    )
    agent = make_agent(tools=[deeper, *TOOLS], system=SYSTEM)
    result = await make_agent(tools=[deeper], max_cost=0.02).run("0")
    assert (result.status, result.cost) == ("max_cost", pytest.approx(api.cost))
    assert result.cost - api.requests[-1].cost < 0.02


async def test_a_run_that_outlives_the_tool_that_started_it_is_its_own(api, make_agent):
    has_ended, results = anyio.Event(), []

    async def later():
        await has_ended.wait()
        results.append(await make_agent().run("Inner"))

    async with anyio.create_task_group() as tasks:

        @tool(pinned=True)
        async def start() -> None:
            """Start some work."""
            tasks.start_soon(later)

        api.script = by_prompt([Call("start")])
        outer = await make_agent(tools=[start], max_cost=1e-9).run("Go", Conversation())
        has_ended.set()
    assert (outer.status, results[0].status) == ("max_cost", "completed")


async def test_broken_streams_are_under_the_limit(api, make_agent):
    api.script = lambda turn: Fail("drop", during=Say(filler(3_000)))
    result = await make_agent(max_cost=0.05).run("Go")
    assert (result.status, len(api.requests)) == ("max_cost", 2)


async def test_a_refresh_that_is_cancelled_is_counted(api, make_agent, tools):
    api.script, conversation = [read("ledger", 5_000), Call("wait", {"n": 1})], Conversation()

    def slow_down(call, context):
        api.latency = 60 if call.tool == "wait" else 0

    with anyio.CancelScope() as scope:
        cancel = lambda call, *_: scope.cancel() if call.tool == "wait" else None  # noqa: E731
        await make_agent(tools=tools, delivery="eager", before_call=slow_down, after_call=cancel).run(
            "Go", conversation
        )
    assert (len(refreshes(api)), conversation.cost) == (1, pytest.approx(api.cost, rel=0.01))


async def test_a_request_that_is_cancelled_before_its_first_byte_is_counted(api, make_agent):
    api.script, agent = lambda turn: Say("Yes"), make_agent(system=filler(20_000), extra_body={"inference_geo": "us"})
    conversation, api.latency = (await agent.run("One")).conversation, 60
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(agent.run, filler(20_000), conversation)
        while len(api.requests) < 2 or not api.requests[-1].cost:  # noqa: ASYNC110
            await anyio.sleep(0.002)
        tasks.cancel_scope.cancel()
    assert conversation.cost == pytest.approx(api.cost, rel=0.01)
