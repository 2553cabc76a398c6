import pytest
from emulator_bodies import body
from emulator_client import post

from warmloop.testing import Emulator, Reply, Say

HELLO = Say("Hello")


async def billed(step=HELLO, settings=None, **fields):
    with Emulator([step], **settings or {}) as api:
        reply = await post(api.client(), body(**{"model": "claude-opus-5-5"} | fields))
    return api.cost, reply["usage"]


@pytest.mark.parametrize(
    ("fields", "settings", "factor", "reported"),
    [
        ({"speed": "fast"}, {}, 2, {"speed": "fast"}),
        ({"model": "claude-opus-5-5-fast"}, {}, 2, {"speed": "fast"}),
        ({"inference_geo": "us"}, {}, 1.1, {"inference_geo": "us"}),
        ({"speed": "fast"}, {"inference_geo": "us"}, 2.2, {"speed": "fast", "inference_geo": "us"}),
        ({"inference_geo": "global"}, {"inference_geo": "us"}, 1, {"inference_geo": "global"}),
    ],
)
async def test_fast_mode_and_us_inference_multiply_the_bill(fields, settings, factor, reported):
    (plain, usage), (cost, modified) = await billed(), await billed(settings=settings, **fields)
    assert cost == pytest.approx(plain * factor)
    assert modified == usage | reported


async def test_an_iteration_is_billed_at_the_prices_of_its_own_model():
    advice = {"model": "claude-fable-5", "input_tokens": 2000, "output_tokens": 200}
    (plain, usage), (cost, advised) = await billed(), await billed(Reply(HELLO, iterations=[advice]))
    assert cost == pytest.approx(plain + 0.03)
    assert [each["type"] for each in advised.pop("iterations")] == ["advisor_message", "message"]
    assert advised == usage


async def test_each_web_search_costs_a_cent():
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {}}
    cost, usage = await billed(Reply(search, search | {"id": "srvtoolu_2"}))
    assert usage["server_tool_use"]["web_search_requests"] == 2
    assert 0.02 < cost < 0.021


@pytest.mark.parametrize(
    ("parts", "category", "is_billed"),
    [([], None, False), ([], "cyber", False), ([], "bio", True), ([HELLO], None, True)],
)
async def test_a_refusal_before_any_output_is_billed_only_in_some_categories(parts, category, is_billed):
    cost, usage = await billed(Reply(*parts, stop_reason="refusal", stop_details={"category": category}))
    assert usage["input_tokens"] > 0
    assert (cost > 0) == is_billed
