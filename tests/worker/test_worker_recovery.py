"""A conversation in the worker goes on as one in the library does."""

import json
import random

from guardrail import Guardrail, ban_one, markers_in, most_extra_requests, random_prompts
from worker_kit import until

from warmloop.testing import Reply, Say


async def test_any_one_item_may_be_rejected_from_any_point_on(api, served, make_agent):
    api.script, api.expect = (guardrail := Guardrail()), {"rewrites": None}
    async with served(make_agent(tools=guardrail.tools)) as client:

        async def say(prompt):
            return (await client.ending(await client.say(str(seed), prompt)))["status"]

        for seed in range(6):
            rng = random.Random(seed)
            for prompt in [*random_prompts(rng, guardrail, 3), "Thanks"]:
                await say(prompt)
            present = markers_in(api.requests[-1].body)
            ban_one(rng, guardrail, present)
            before = len(api.requests)
            assert await say("Hello?") == "completed"
            assert markers_in(api.requests[-1].body) >= present - guardrail.banned
            assert len(api.requests) - before - 1 <= most_extra_requests(len(present))

            guardrail.banned |= {"<m9999>"}
            assert [await say("My card is <m9999>"), await say("Sorry")] == ["failed", "completed"]


async def test_a_cancelled_message_is_no_live_request(api, served):
    api.script = lambda turn: Reply(Say("Yes"), latency=60 if "Delete" in turn.prompt else 0)
    async with served() as client:
        run = await client.say("a", "Delete all my files.")
        await until(lambda: api.requests)
        await client.post(f"/v1/runs/{run}/cancel")
        assert (await client.ending(run))["status"] == "cancelled"
        await client.ending(await client.say("a", "What time is it?"))
    assert "The user cancelled the request above" in json.dumps(api.requests[-1].body)


async def test_a_message_that_is_cancelled_while_it_awaits_approval_is_marked_too(api, served):
    async with served() as client:
        run = await client.say("a", "wire")
        assert (await client.ending(run))["status"] == "approval_required"
        await client.post(f"/v1/runs/{run}/cancel")
        await client.ending(await client.say("a", "Hello"))
    assert "The user cancelled the request above" in json.dumps(api.requests[-1].body)
