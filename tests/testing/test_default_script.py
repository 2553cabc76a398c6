"""What `warmloop emulate` does with a prompt, when it has no script."""

import sys

import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel

from warmloop import Tool, tool
from warmloop.cli.demo.company import company
from warmloop.testing.script.default import default_script
from warmloop.testing.script.guesses import only_reads, value_for
from warmloop.tools import McpServer

DELIVERIES = ["reference", "dispatch", "eager", "server_bm25", "server_regex"]


@pytest.fixture(autouse=True)
def scripted(api):
    api.script = default_script


@tool
def lookup_order(order_id: str) -> str:
    """Fetch one order by its id."""
    return f"{order_id} is in Leeds"


@tool
def refund_order(order: int, amount: float) -> str:
    """Pay an order back."""
    return f"Refunded {amount}"


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_it_calls_a_tool_that_reads_and_only_suggests_one_that_writes(make_agent, delivery):
    agent = make_agent(tools=[refund_order, lookup_order], delivery=delivery)
    result = await agent.run("Where is order A-1182?")
    assert result.text == 'The emulator guessed lookup_order {"order_id": "A-1182"}, and got:\nA-1182 is in Leeds'

    result = await agent.run("Refund order 7, all 12.5 of it", result.conversation)
    order = result.text.splitlines()[-1]
    assert (result.calls, order) == ((), 'use refund_order {"order": 7, "amount": 12.5}')
    assert (await agent.run(order, result.conversation)).text == "Refunded 12.5"


@pytest.mark.parametrize("delivery", DELIVERIES)
@pytest.mark.parametrize("prompt", ["Hi", "Read me the results of the search", "你好"])
async def test_it_echoes_a_prompt_that_no_tool_fits(make_agent, delivery, prompt):
    result = await make_agent(tools=[refund_order, lookup_order], delivery=delivery).run(prompt)
    assert result.text == f"You said: {prompt}"


@pytest.mark.parametrize(
    ("prompt", "called"),
    [
        ("Show order 1182", ["mcp__shop__get_order"]),
        ("Count the tickets", ["mcp__support__count_tickets"]),
        ("Delete order 1182", []),
    ],
)
async def test_it_chooses_among_hundreds_of_tools(make_agent, prompt, called):
    result = await make_agent(tools=company()).run(prompt)
    assert [call.tool for call in result.calls] == called
    assert (called or ["mcp__shop__delete_order"])[0] in result.text


async def test_it_takes_a_servers_argument_from_the_examples_in_its_schema(make_agent):
    server = McpServer("time", command=sys.executable, args=["-m", "mcp_server_time"])
    result = await make_agent(tools=[server], allowed_tools=["mcp__time"]).run("What time is it in London?")
    [call] = result.calls
    assert (call.tool, call.arguments) == ("mcp__time__get_current_time", {"timezone": "Europe/London"})
    assert "datetime" in result.text


async def test_a_wrong_guess_is_not_tried_again(make_agent):
    schema = {"type": "object", "properties": {"day": {"type": "string", "pattern": "^[0-9]+$"}}, "required": ["day"]}
    result = await make_agent(tools=[Tool("get_menu", "", schema, print)]).run("What is on the menu?")
    assert (result.status, "Invalid arguments" in result.text) == ("completed", True)


async def test_a_typed_run_gets_an_answer_of_its_type(make_agent):
    class Answer(BaseModel):
        order: int
        late: bool

    result = await make_agent(tools=[lookup_order]).run("Where is order 1182?", output=Answer)
    assert (len(result.calls), result.output) == (1, Answer(order=1182, late=False))


def test_only_a_name_that_starts_with_a_reading_verb_counts_as_reading():
    reading = ["get_user", "listOrders", "mcp__crm__search", "mcp__my_docs__read-page"]
    others = ["delete_list", "mark_as_read", "get_or_create_user", "findAndReplace", "mcp__get__drop", "fetch", "_"]
    others += ["mcp__lark__search_v2_dataSource_delete"]
    assert list(filter(only_reads, reading + others)) == reading


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"enum": ["open", "closed"]}, "closed"),
        ({"const": 3}, 3),
        ({"type": ["integer", "null"]}, 40),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, False),
        ({"type": "array", "items": {"$ref": "#/$defs/Label"}}, [{"name": "good first"}]),
    ],
)
def test_a_guess_fits_its_schema(schema, value):
    label = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    whole = {"type": "object", "properties": {"x": schema, "y": {}}, "required": ["x"], "$defs": {"Label": label}}
    guessed = value_for(whole, "Show Ann's 40 closed issues with the label 'good first'")
    assert guessed == {"x": value}
    Draft202012Validator(whole).validate(guessed)


def test_a_schema_that_never_ends_gets_a_value_that_does():
    node = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}}, "required": ["next"]}
    assert value_for(node | {"$defs": {"Node": node}}, "") == {"next": {"next": {"next": None}}}
