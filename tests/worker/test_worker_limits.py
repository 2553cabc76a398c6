"""A run's limits cover all its attempts, and nothing of the runs before it."""

import pytest
from worker_agent import TOOLS
from worker_kit import query, until


@pytest.mark.parametrize("limit", ["max_turns", "max_cost"])
async def test_turns_and_cost_carry_over_to_the_next_worker(limit, served, make_agent, shop, api):
    shop.hold("fetch")
    async with served() as client:
        run_id = await client.say("c", "charge fetch charge")
        await until(lambda: "fetch" in shop.tools)
        so_far = {"max_turns": 2, "max_cost": 0.99 * (await client.run(run_id))["cost"]}
    shop.release("fetch")
    requests = len(api.requests)

    async with served(make_agent(system="You run a shop.", tools=TOOLS, **{limit: so_far[limit]})) as client:
        run = await client.ending(run_id)
        assert (run["status"], run["attempts"], len(api.requests)) == (limit, 2, requests)
        assert (await client.ending(await client.say("c", "charge")))["status"] == "completed"


async def test_time_adds_up_over_attempts_and_cuts_a_call_short(served, make_agent, shop, database):
    async with served(make_agent(tools=TOOLS, max_seconds=1000)) as client:
        run = await client.ending(await client.say("c", "wire wire"))
        query(database, "UPDATE warmloop_runs SET seconds = 500")
        await client.decide(run, True)
        run = await client.ending(run["id"])
        assert run["status"] == "approval_required"
        assert 500 < query(database, "SELECT seconds FROM warmloop_runs")[0][0] < 1000

        query(database, "UPDATE warmloop_runs SET seconds = 999.9")
        shop.hold("wire")
        await client.decide(run, True)
        assert (await client.ending(run["id"]))["status"] == "max_seconds"
