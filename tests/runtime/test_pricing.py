"""The cost of a run is the emulator's bill, whatever changes the price."""

import pytest

from warmloop import Prices
from warmloop.policies.pricing import price_factor
from warmloop.telemetry.report.estimate import with_everything_loaded
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Reply, Say

OK = Say("Done")
SYSTEM = "You run the support desk of a shop. " * 200
OWN = Prices(input=1, output=1, cache_read=1, cache_write_5m=1, cache_write_1h=1)
ADVICE = {"model": "claude-fable-5", "input_tokens": 2000, "output_tokens": 200}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "pens"}}
SEARCHED = Reply(SEARCH, {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}, OK)
DEARER = {"extra_body": {"speed": "fast", "inference_geo": "us"}}


def fallback(category, output_tokens=0):
    block = {"type": "fallback", "from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5-5"}}
    declined = ADVICE | {"type": "message", "output_tokens": output_tokens}
    return Reply(block | {"trigger": {"type": "refusal", "category": category}}, OK, iterations=[declined])


STEPS = {
    "plain": OK,
    "advisor": Reply(OK, iterations=[ADVICE]),
    "web search": SEARCHED,
    "free fallback": fallback("cyber"),
    "billed fallback": fallback("bio"),
    "late fallback": fallback("cyber", 50),
    "free refusal": Reply(stop_reason="refusal"),
    "billed refusal": Reply(stop_reason="refusal", stop_details={"type": "refusal", "category": "bio"}),
}


@pytest.mark.parametrize("settings", [{}, DEARER, {"model": "claude-opus-5-5-fast"}], ids=["list", "dearer", "foundry"])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
async def test_the_cost_is_the_bill(api, make_agent, settings, step):
    api.script = [step]
    result = await make_agent(**{"model": "claude-opus-5-5", "system": SYSTEM} | settings).run("Go")
    assert result.cost == pytest.approx(api.cost)


async def test_a_workspaces_default_region_is_priced(api, make_agent):
    api.script, api.inference_geo = [OK], "us"
    assert (await make_agent().run("Go")).cost == pytest.approx(api.cost)


@pytest.mark.parametrize(
    ("settings", "factor"),
    [
        ({"model": "claude-opus-5-5-fast"}, 2),
        ({"model": "prod", "real_model": "claude-opus-5-5-fast"}, 2),
        ({"model": "prod-fast"}, 1),
    ],
)
async def test_a_fast_deployment_is_known_by_its_name_where_usage_is_silent(api, make_agent, settings, factor):
    api.script, api.aliases = [OK], {settings["model"]: "claude-opus-5-5"}
    assert (await make_agent(**settings).run("Go")).cost == pytest.approx(api.cost * factor)


@pytest.mark.parametrize(("settings", "factor"), [(DEARER, 2.2), ({"model": "claude-opus-5-5-fast"}, 1)])
async def test_own_prices_are_multiplied_unless_they_are_a_fast_models(api, make_agent, settings, factor):
    api.script = [OK]
    result = await make_agent(**{"model": "claude-opus-5-5", "prices": OWN} | settings).run("Go")
    assert result.cost == pytest.approx((result.usage.total_input_tokens + result.usage.output_tokens) * factor / 1e6)


async def test_a_pass_on_a_model_without_prices_makes_the_cost_unknown(api, make_agent):
    counts = {"input_tokens": 20, "output_tokens": 5, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    api.script = [Reply(OK, usage=counts | {"iterations": [counts | {"model": "claude-opus-9"}, counts]})]
    assert (await make_agent().run("Go")).cost is None


def test_the_tier_that_served_a_request_counts_and_not_the_one_asked_for():
    assert [price_factor({"service_tier": tier}) for tier in ("standard", "priority", "batch")] == [1, 1, 0.5]
    assert price_factor({"speed": "standard"}, is_fast_model=True) == 1


async def test_a_miss_and_the_reports_estimate_are_priced_as_the_bill_is(api, make_agent):
    async def figures(**settings):
        api.script = [OK, OK]
        agent = make_agent(model="claude-opus-5-5", system=SYSTEM, **settings)
        first = await agent.run("Go")
        api.clock.advance(4000)
        second = await agent.run("Again", first.conversation)
        api.clock.advance(4000)
        return second.cache[-1].lost, with_everything_loaded(read_ledger(second.conversation).requests).cost

    (lost, estimate), dearer = await figures(), await figures(**DEARER)
    assert lost > 0
    assert dearer == pytest.approx((lost * 2.2, estimate * 2.2), rel=0.01)
