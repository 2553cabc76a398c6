import json
import logging
import statistics

import pytest

from warmloop import Catalog, Tool, events
from warmloop.testing import Call, Reply, Say, Search, Use

local = pytest.mark.parametrize("delivery", ["reference", "dispatch"])


def copies(request, name):
    """How often the messages carry a tool's schema, as a reference or as text."""
    messages = json.dumps(request.body["messages"])
    return messages.count(f'"tool_name": "{name}"') + messages.count(f'{{\\"name\\":\\"{name}\\",\\"description')


@local
async def test_only_what_was_found_is_sent(api, make_agent, shop, delivery, turns):
    api.script = [Search("cancel_order"), Say("Done")]
    await make_agent(tools=shop.plus("help", pinned=True), delivery=delivery).run("Go")
    first, last = (json.dumps(request.body) for request in turns())
    assert [tool.name for tool in shop.tools if tool.name in first] == []
    assert [tool.name for tool in shop.tools if tool.name in last] == ["cancel_order"]
    assert '"help"' in first


@local
async def test_a_schema_in_the_context_is_not_sent_again(api, make_agent, shop, results, delivery):
    api.script = [Reply(Search("get_order"), Search("get_order")), Search("get_order help"), Say("Done")]
    await make_agent(tools=shop.plus("help", pinned=True), delivery=delivery).run("Go")
    assert (copies(api.requests[-1], "get_order"), copies(api.requests[-1], "help")) == (1, 0)
    assert results()[-1][0].startswith("Already loaded: get_order")


@local
async def test_each_line_of_a_query_is_a_need(api, make_agent, shop, events_of, delivery):
    api.script = [Search("cancel an order\nlist suppliers\nbake a soufflé"), Say("Done")]
    seen = await events_of(make_agent(tools=shop.tools, delivery=delivery), "Go")
    [found] = [event for event in seen if isinstance(event, events.ToolsFound)]
    assert {"cancel_order", "list_supplier"} <= set(found.loaded)
    assert "No tool matches 'bake a soufflé'" in json.dumps(api.requests[-1].body, ensure_ascii=False)


async def test_a_weak_match_says_what_can_be_searched_for(api, make_agent, shop, results, turns):
    tools = [shop.tool("refund", server="stripe"), shop.tool("post", server="slack"), shop.tool("nuke", server="ops")]
    catalog = Catalog(tools, descriptions={"stripe": "Payments\nand refunds"})
    api.script = [Search("bake a cake"), Say("I can't")]
    await make_agent(tools=catalog, delivery="reference", denied_tools=["mcp__ops"]).run("Go")

    directory = "There are tools for:\n- stripe: Payments and refunds\n- slack"
    assert results() == [(f"No tool matches 'bake a cake'. {directory}", False)]
    assert turns()[0].body["system"][0]["text"].endswith(directory)


async def test_the_directory_is_bounded(api, make_agent, shop, turns):
    tools = [shop.tool("ping", server=f"server{number}") for number in range(1_000)]
    api.script = [Say("Hi")]
    await make_agent(tools=Catalog(tools, descriptions={"server999": "long " * 999})).run("Go")
    directory = turns()[0].body["system"][0]["text"]
    assert len(directory) < 2_000
    assert "server999: long" in directory
    assert directory.endswith("and 940 more")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"query": "(", "regex": True}, "regular expression"),
        ({"limit": 3}, "Invalid arguments"),
    ],
)
async def test_a_bad_search_gets_an_error_to_act_on(api, make_agent, shop, results, arguments, expected):
    api.script = [Call("search_tools", arguments), Say("Sorry")]
    await make_agent(tools=shop.tools).run("Go")
    [(text, is_error)] = results()
    assert is_error
    assert expected in text


@local
async def test_a_tool_that_was_never_loaded_is_checked_and_quotes_its_schema_once(
    api, make_agent, shop, results, delivery
):
    wrong, right = Call("get_order", {"id": "one"}, blind=True), Call("get_van", {"id": 1}, blind=True)
    api.script = [right, wrong, wrong, Use("get_order", {"id": 1}), Say("Done")]
    await make_agent(tools=shop.tools, delivery=delivery).run("Go")

    assert shop.names == ["get_van", "get_order"]
    assert [(is_error, "input_schema" in text) for text, is_error in results()[:3]] == [
        (False, False),
        (True, True),
        (True, False),
    ]


async def test_a_tool_that_the_api_would_refuse_is_set_aside_by_name(api, make_agent, shop, delivery, caplog):
    broken = Tool("get_order_history", "Get an order.", "not a schema", print, server="old", third_party=True)
    api.script = [Use("get_order", {"id": 1}, query="get order"), Say("Done")]
    with caplog.at_level(logging.WARNING):
        result = await make_agent(tools=[broken, *shop.tools], delivery=delivery).run("Go")
    assert result.text == "Done"
    assert caplog.text.count("Set aside the tool 'mcp__old__get_order_history'") == 1


@local
async def test_three_discoveries_on_real_tools_carry_a_small_share_of_the_catalog(
    api, make_agent, dataset, delivery, turns
):
    tools = [
        Tool(row["name"], row["description"], row["input_schema"], print, server=row["server"])
        for row in dataset("catalogs/five-servers")
    ]
    api.script = [Say("Done")]
    await make_agent(tools=tools, delivery="eager").run("Go")
    everything, shares = api.requests[-1].tool_tokens, []

    agent = make_agent(tools=tools, delivery=delivery)
    for start in range(0, 105, 7):
        api.script = [*(Search(tool.name.replace("_", " ")) for tool in tools[start::108][:3]), Say("Done")]
        await agent.run("Go")
        shares.append(api.requests[-1].tool_tokens / everything)
    assert 0.005 < statistics.median(shares) <= 0.07


@local
async def test_a_runner_up_with_a_long_schema_is_only_named(api, make_agent, shop, events_of, delivery):
    long = {"type": "object", "properties": {"note": {"type": "string", "description": "word " * 800}}}
    tools = [shop.tool("refund_order"), Tool("refund_order_line", "Refund order line.", long, print), *shop.tools]
    api.script = [Search("refund an order"), Search("refund_order_line"), Say("Done")]
    seen = await events_of(make_agent(tools=tools, delivery=delivery), "Go")
    first, second = (event.loaded for event in seen if isinstance(event, events.ToolsFound))
    assert ("refund_order" in first, "refund_order_line" in first, second) == (True, False, ("refund_order_line",))
    assert "search for its name:\\nrefund_order_line" in json.dumps(api.requests[-1].body)


@local
async def test_a_tool_that_was_only_named_is_loaded_by_its_name(api, make_agent, shop, turns, delivery):
    cars = [shop.tool(name, server="car") for name in ("start_engine", "press_brake", "open_boot")]
    tools = [*cars, shop.tool("press_brake", server="bike"), *shop.tools]
    api.script = [Search("start the engine"), Search("car/press_brake"), Call("mcp__car__press_brake"), Say("Done")]
    await make_agent(tools=tools, delivery=delivery, denied_tools="mcp__car__open_boot").run("Go")

    _, named, loaded, _ = (json.dumps(request.body) for request in turns())
    assert ("car: press_brake" in named, "mcp__car__press_brake" in named) == (True, False)
    assert ("open_boot" in loaded, "mcp__bike__press_brake" in loaded, loaded.count("Others;")) == (False, False, 1)
    for message in turns()[-1].body["messages"][2::2]:
        assert {block["type"] for block in message["content"]} == {"tool_result"}
