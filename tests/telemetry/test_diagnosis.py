import random

import httpx2
import pytest
from anthropic import AsyncAnthropic
from telemetry_shop import DELIVERIES, SYSTEM, TASK, TOOLS, answer, shop_tool

from warmloop import Compaction, Conversation, Prices
from warmloop.conversation.events import SideRequestFinished, TurnFinished
from warmloop.policies.models import model_named
from warmloop.testing import Fail, Fault, Reply, Say, Search, Use

PRICES = model_named("claude-sonnet-5-6").prices()
PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="


def verdicts(result):
    return [(each.outcome, each.cause) for each in result.cache if each.cause != "one_off"]


@pytest.fixture
async def begun(api, shop):
    api.script = answer
    return (await shop().run("Where is my order? " * 50)).conversation


@pytest.mark.parametrize("ttl", ["5m", "1h"])
@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_healthy_conversation_raises_no_alarm(api, shop, delivery, ttl):
    agent = shop(delivery=delivery, cache_ttl=ttl)
    api.script = TASK
    first = await agent.run("Refund it")
    api.clock.advance(200)
    searches = [] if delivery == "eager" else [Search("xylophone"), Search("shipping")]
    api.script = [*searches, Use("post_message", {}, query="post"), Say("Done")]
    second = await agent.run("Tell billing", first.conversation)
    other = await agent.run("Tell sales")

    assert verdicts(first)[0] == ("cold", "first_use")
    assert {*verdicts(first)[1:], *verdicts(second), *verdicts(other)} == {("hit", None)}
    assert {each.lost for each in (*first.cache, *second.cache, *other.cache)} == {0}


@pytest.mark.parametrize("seed", [*range(10), 74, 84, 93])
async def test_random_healthy_conversations_raise_no_alarm(api, shop, seed):
    chance = random.Random(seed)
    delivery, api.thinking = DELIVERIES[seed % 5], chance.random() < 0.5
    sizes = [chance.choice([1, 40, 900]) for _ in range(24)]
    tools = [
        shop_tool(f"kind{n}", f"topic{n % 8} " + "and so on " * sizes[n], lambda _, n=n: "row " * sizes[~n])
        for n in range(24)
    ]
    agent = shop(
        tools=tools, system=chance.choice(["", SYSTEM]), delivery=delivery, cache_ttl=chance.choice(["5m", "1h"])
    )
    conversation, causes = Conversation(), set()
    for _ in range(3):
        searches = [Search(f"topic{chance.randrange(10)}") for _ in range(0 if delivery == "eager" else 3)]
        steps = [*searches, *(Use(f"kind{chance.randrange(24)}", {}) for _ in range(3))]
        api.script = [*chance.sample(steps, chance.randint(0, len(steps))), Say("Done")]
        result = await agent.run("Please. " * chance.choice([1, 500]), conversation)
        causes |= {each.cause for each in result.cache if each.is_miss}
        api.clock.advance(chance.randrange(290))
    assert not causes


async def test_a_search_whose_result_comes_in_the_next_response_raises_no_alarm(api, shop):
    api.script = [Reply(Search("refund"), stop_reason="pause_turn"), Use("refund_order", {}), Say("Done")]
    assert set(verdicts(await shop(delivery="server_bm25").run("Go"))[1:]) == {("hit", None)}


async def test_a_short_prompt_is_below_the_minimum(api, make_agent):
    api.script = answer
    first = await make_agent().run("Hi")
    second = await make_agent().run("Hi again", first.conversation)
    assert verdicts(first) == verdicts(second) == [("cold", "below_minimum")]


async def test_an_expiry_loses_exactly_the_difference_from_a_hit(api, shop, begun):
    await shop().run("And now?", begun.copy())
    in_time = api.requests[-1]
    api.clock.advance(301)
    api.expect = {"rewrites": None}
    [late] = (await shop().run("And now?", begun)).cache

    assert (late.outcome, late.cause, late.read_tokens) == ("miss", "ttl_expired", 0)
    assert late.expected_tokens == in_time.usage["cache_read_input_tokens"]
    assert late.lost == pytest.approx(api.requests[-1].cost - in_time.cost, abs=1e-4)
    assert late.lost == pytest.approx(late.expected_tokens * (PRICES.cache_write_5m - PRICES.cache_read) / 1e6)


async def test_an_expiry_shows_through_the_summed_usage_of_a_server_search(api, shop):
    agent = shop(delivery="server_bm25")
    api.script = TASK
    conversation = (await agent.run("Refund it")).conversation
    api.clock.advance(301)
    api.script = [Use("post_message", {}, query="post"), Say("Done")]
    assert verdicts(await agent.run("Tell billing", conversation)) == [("miss", "ttl_expired"), ("hit", None)]


async def test_a_refresh_starts_the_lifetime_again(api, shop, begun):
    api.clock.advance(200)
    assert (await shop().warm(begun)).cache.outcome == "hit"
    api.clock.advance(310)
    [late] = (await shop().run("Still there?", begun)).cache
    assert "310 s earlier" in late.detail


@pytest.mark.parametrize(
    ("change", "outcome", "cause", "words"),
    [
        ({"system": SYSTEM.replace("Be brief", "Be terse", 1)}, "miss", "system_changed", "line 2, column 4"),
        ({"tools": [*TOOLS, shop_tool("ping", pinned=True)]}, "miss", "tools_changed", "tools"),
        ({"model": "claude-opus-5-6"}, "miss", "model_changed", "claude-opus-5-6"),
        ({"delivery": "dispatch"}, "miss", "delivery_changed", "from reference to dispatch"),
        ({"thinking": {"type": "adaptive"}, "effort": "low"}, "partial", "settings_changed", "`thinking`"),
        ({"extra_body": {"tool_choice": {"type": "none"}}}, "partial", "settings_changed", "`tool_choice`"),
        ({"cache_ttl": "1h"}, "miss", "ttl_changed", "1h"),
    ],
)
async def test_a_change_to_the_agent_is_named(api, shop, begun, change, outcome, cause, words):
    api.expect = {"rewrites": None}
    changed = (await shop(**change).run("And now?", begun)).cache[-1]
    assert (changed.outcome, changed.cause) == (outcome, cause)
    assert words in changed.detail
    assert changed.lost > 0
    assert verdicts(await shop(**change).run("Thanks", begun)) == [("hit", None)]


async def test_a_step_down_is_a_change_of_delivery(api, shop, begun):
    api.faults.add(Fault.REJECT_DEFERRAL)
    api.expect = {"rewrites": None}
    assert verdicts(await shop().run("And now?", begun)) == [("miss", "delivery_changed")]


async def test_a_compaction_keeps_the_prefix_and_loses_the_rest(api, shop, begun):
    api.expect = {"rewrites": 1}
    await shop().run("Tell me more. " * 900, begun)
    result = await shop(compaction=Compaction(trigger_tokens=3_000)).run("And now?", begun)
    assert verdicts(result) == [("hit", None), ("partial", "compaction")]


async def test_an_expiry_is_not_blamed_on_a_compaction_that_would_have_kept_the_prefix(api, shop, begun):
    api.expect = {"rewrites": 1}
    await shop().run("Tell me more. " * 900, begun)
    assert await shop().compact(begun)
    api.clock.advance(301)
    assert verdicts(await shop().run("And now?", begun)) == [("miss", "ttl_expired")]


async def test_the_apis_own_compaction_is_named(api, shop):
    api.script, api.expect = answer, {"rewrites": None}
    agent = shop(compaction=Compaction(trigger_tokens=50_000, server=True))
    conversation = (await agent.run("Tell me more. " * 8_000)).conversation
    result = await agent.run("Tell me more. " * 2_000, conversation)
    assert verdicts(result) == [("hit", None), ("partial", "compaction")]


async def test_a_first_image_is_not_blamed_on_the_endpoint(shop, begun):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PIXEL}}
    assert verdicts(await shop().run([image], begun)) == [("partial", "history_changed")]


async def test_an_endpoint_that_loses_an_unchanged_prefix_is_blamed(api, shop):
    api.script = TASK
    agent = shop(delivery="reference")
    conversation = (await agent.run("Refund it")).conversation
    api.faults.add(Fault.EMULATED_DEFERRAL)
    api.script = answer
    assert verdicts(await agent.run("And now?", conversation)) == [("miss", "endpoint_lost")]


async def test_an_endpoint_that_caches_nothing_is_found_out(api, shop):
    api.script = TASK
    api.faults.add(Fault.DROP_CACHE_MARKERS)
    result = await shop(delivery="eager").run("Refund it")
    assert verdicts(result) == [("cold", "caching_off"), ("miss", "caching_off"), ("miss", "caching_off")]
    assert result.cache[1].lost == pytest.approx(
        result.cache[1].expected_tokens * (PRICES.input - PRICES.cache_read) / 1e6
    )


@pytest.mark.parametrize("fault", [Fault.NO_USAGE, Fault.NO_CACHE_USAGE, Fault.ZERO_USAGE])
async def test_without_counts_the_outcome_is_unknown(api, shop, fault):
    api.script = TASK
    api.faults.add(fault)
    result = await shop(delivery="eager").run("Refund it")
    assert {(each.outcome, each.lost) for each in result.cache} == {("unknown", None)}


@pytest.mark.parametrize(
    ("name", "nonsense"), [("output_tokens", 0), ("input_tokens", "40"), ("input_tokens", -1), ("output_tokens", True)]
)
async def test_a_count_that_cannot_be_true_is_unknown(shop, name, nonsense):
    usage = {"input_tokens": 40, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": 2}
    reply = {"content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": usage | {name: nonsense}}
    gateway = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: httpx2.Response(200, json=reply)))
    client = AsyncAnthropic(api_key="dummy", base_url="http://127.0.0.1", http_client=gateway)
    result = await shop(client=client, tools=[], system="").run("Hello")
    assert (result.text, getattr(result.usage, name), result.cost) == ("Hi", None, None)


@pytest.mark.parametrize(("prices", "is_priced"), [(None, False), (Prices(2, 10, 0.2, 2.5, 4), True)])
async def test_without_prices_the_loss_is_unknown(api, shop, prices, is_priced):
    api.script, api.aliases = answer, {"prod": "claude-sonnet-5-6"}
    agent = shop(model="prod", real_model="house-model", prices=prices, delivery="eager")
    conversation = (await agent.run("Hello")).conversation
    api.clock.advance(301)
    [late] = (await agent.run("Hello", conversation)).cache
    assert (late.cause, late.lost is not None) == ("ttl_expired", is_priced)


async def test_a_timestamp_in_the_system_prompt_is_located(api, shop):
    api.script = answer
    results = [await shop(system=f"{SYSTEM}\nIt is 09:4{minute}.").run("Hello") for minute in range(3)]
    assert [verdicts(each) for each in results] == [[("cold", "first_use")], *[[("miss", "system_unstable")]] * 2]
    last = results[-1].cache[-1]
    assert "line 3, column 11" in last.detail
    assert last.expected_tokens == pytest.approx(last.written_tokens, rel=0.05)
    assert last.lost > 0


async def test_a_name_in_the_system_prompt_takes_three_conversations_to_notice(api, shop):
    api.script = answer
    causes = [(await shop(system=f"For {name}. {SYSTEM}").run("Hello")).cache[-1].cause for name in ("Al", "Bo", "Cy")]
    assert causes == ["first_use", "first_use", "system_unstable"]


async def test_different_agents_and_a_new_day_are_no_unstable_prompt(api, shop):
    api.script = answer
    systems = ["You plan the work. " * 200, "Write code that passes. " * 200, *[f"{SYSTEM} v1"] * 2, f"{SYSTEM} v2"]
    results = [await shop(system=system).run("Hello") for system in systems]
    api.clock.advance(86_400)
    results += [await shop(system=f"{SYSTEM} v3").run("Hello")]
    assert not any(each.is_miss for result in results for each in result.cache)


async def test_the_events_the_result_and_the_saved_log_agree(api, shop):
    api.script = [Fail("drop"), *TASK]
    async with shop().stream("Refund it") as events:
        streamed = [event.cache async for event in events if isinstance(event, TurnFinished | SideRequestFinished)]
    saved = Conversation.from_json(events.conversation.to_json())
    assert streamed == list(events.result.cache) == [e.bill.cache for e in saved.entries if hasattr(e, "bill")]
    assert len(streamed) == len(api.requests)
    assert not any(each.is_miss for each in streamed)


def as_anthropic(api, edit=lambda body: body):
    """A client that takes the emulator for Anthropic's own host. Nothing leaves loopback."""

    class ToEmulator(httpx2.AsyncHTTPTransport):
        async def handle_async_request(self, request):
            headers = {name: value for name, value in request.headers.items() if name not in ("host", "content-length")}
            moved = httpx2.Request("POST", api.url + request.url.path, headers=headers, content=edit(request.content))
            return await super().handle_async_request(moved)

    return AsyncAnthropic(api_key="dummy", http_client=httpx2.AsyncClient(transport=ToEmulator()))


async def test_the_apis_diagnostics_expose_a_change_that_the_log_does_not_show(api, shop):
    api.script, api.thinking, api.expect = answer, False, {"rewrites": 1}
    first = await shop(client=as_anthropic(api)).run("Hello")
    editing = as_anthropic(api, lambda body: body.replace(b"You run support", b"You run sales"))
    second = await shop(client=editing).run("And now?", first.conversation)
    sent = [request.body["diagnostics"]["previous_message_id"] for request in api.requests]
    assert sent == [None, api.requests[0].response["id"]]
    assert verdicts(second) == [("miss", "system_changed")]


@pytest.mark.parametrize("platform", ["anthropic", "foundry", "bedrock", "vertex"])
async def test_no_other_endpoint_is_sent_the_diagnostics_field(api, shop, platform):
    api.script = answer
    await shop(client=api.client(platform)).run("Hello")
    assert not any("diagnostics" in request.body for request in api.requests)


async def test_a_refusal_of_the_diagnostics_field_costs_one_request_once(api, shop):
    api.script, api.expect = TASK, {"refusals": 1}
    result = await shop(client=api.client("foundry"), delivery="eager", extra_body={"diagnostics": {}}).run("Go")
    assert result.text == "Done"
    assert ["diagnostics" in request.body for request in api.requests] == [True, False, False, False]


async def test_a_paused_turn_that_ends_in_a_refusal_is_not_blamed_on_the_endpoint(api, shop):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "word " * 500}}
    api.script = [Reply(search, stop_reason="pause_turn"), Reply(stop_reason="refusal"), Say("Yes")]
    api.expect, agent = {"rewrites": 1}, shop(delivery="eager")
    refused = await agent.run("Look it up")
    assert (await agent.run("Still there?", refused.conversation)).cache[0].cause in (None, "history_changed")
