"""Sub-agents in a worker that is killed."""

import pytest
from plans import ask, following
from worker_agent import TOOLS
from worker_kit import until

from warmloop.testing import Fail, Use

STEP = {"plan": "", "step": 0}


def paying(*steps):
    return following(Go=[ask("clerk", "Settle")], Settle=[ask("cashier", "Pay")], Pay=steps)


async def test_a_grandchilds_approval_is_decided_after_a_kill(spawn, shop, api):
    api.script = paying(Use("charge", STEP), Use("fetch", STEP), Use("wire", STEP))
    shop.hold("fetch")
    first = await spawn(target="worker_agent:lead").ready()
    run_id = await first.client.say("a", "Go")
    await until(lambda: "fetch" in shop.tools)
    await first.stop()

    shop.release("fetch")
    second = await spawn(target="worker_agent:lead").ready()
    paused = await second.client.ending(run_id)
    assert [call["tool"] for call in paused["pending"]] == ["wire"]
    await second.stop()

    third = await spawn(target="worker_agent:lead").ready()
    (await third.client.decide(paused, True)).raise_for_status()
    events = await third.client.events(run_id)
    assert events[-1].data["text"] == "Go(Settle(Pay(wire done)))"
    assert shop.tools == ["charge", "fetch", "fetch", "wire"]
    assert events[-1].data["cost"] == pytest.approx(api.cost)
    inner = (each.data["data"] for each in events if each.name == "child_event" and each.data["event"] == "child_event")
    assert [each["data"]["call"]["tool"] for each in inner if each["event"] == "call_started"] == shop.tools


async def test_a_reply_that_a_grandchild_had_in_flight_at_a_kill_is_in_the_cost(spawn, shop, api):
    api.script = paying(Fail("stall"))
    first = await spawn(target="worker_agent:lead").ready()
    run_id = await first.client.say("a", "Go")
    await until(lambda: len(api.requests) == 3 and api.requests[2].usage)

    async def is_counted():
        return (await first.client.run(run_id))["cost"] > sum(each.cost for each in api.requests[:2]) * 1.01

    await until(is_counted)
    cost = (await first.client.run(run_id))["cost"]
    await first.stop()

    api.script = paying()
    ending = await (await spawn(target="worker_agent:lead").ready()).client.ending(run_id)
    assert ending["cost"] == pytest.approx(cost + sum(each.cost for each in api.requests[3:]), rel=0.05)


async def test_a_thread_goes_on_after_a_run_that_waited_inside_a_child_is_cancelled(served, make_agent, shop, api):
    api.script = following(Go=[ask("cashier", "Pay")], Pay=[Use("wire", STEP)], Stop=[])
    async with served(make_agent(tools=[make_agent(tools=TOOLS).as_tool("cashier", "Pays.")])) as client:
        run = await client.ending(await client.say("a", "Go"))
        (await client.post(f"/v1/runs/{run['id']}/cancel")).raise_for_status()
        caught_up = await client.post("/v1/ag-ui", json={"threadId": "a", "runId": "1", "messages": []})
        assert "RUN_FINISHED" in caught_up.raise_for_status().text
        assert (await client.ending(await client.say("a", "Stop")))["status"] == "completed"
    assert shop.tools == []
