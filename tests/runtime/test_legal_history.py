"""A history that any model wrote can be sent to Claude, and each of its calls runs once."""

import json

import httpx2
import pytest

from warmloop import Agent, CallContext, Conversation, tool
from warmloop.conversation.entries import Reply
from warmloop.testing import Say

USAGE = {"input_tokens": 9, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": 9}
DONE = [{"type": "text", "text": "Done"}]
THOUGHT = {"type": "thinking", "thinking": "Hm", "signature": "foreign"}


def call(call_id, item="pens", **fields):
    return {"type": "tool_use", "id": call_id, "name": "stock", "input": {"item": item}, **fields}


def lacking(key):
    return {name: value for name, value in call("a").items() if name != key}


@pytest.fixture
def foreign(api):
    """Plays replies from another maker's model, and gives the result, the calls that ran and the last request."""

    async def play(*replies):
        ran, sent, remaining = [], [], [*replies, DONE, DONE, DONE]

        @tool
        def stock(item: str, call: CallContext) -> int:
            """Count an item."""
            ran.append((item, call.call_id))
            return 4

        def answer(request):
            if "count_tokens" in request.url.path:
                return httpx2.Response(404)
            sent.append(json.loads(request.content))
            content = remaining.pop(0)
            stop = "tool_use" if any(block["type"] == "tool_use" for block in content) else "end_turn"
            return httpx2.Response(
                200, json={"type": "message", "content": content, "stop_reason": stop, "usage": USAGE}
            )

        client = api.client(http_client=httpx2.AsyncClient(transport=httpx2.MockTransport(answer)))
        return await Agent(client=client, model="other", tools=[stock]).run("Count"), ran, sent[-1]

    return play


@pytest.mark.parametrize(
    ("replies", "items"),
    [
        ([[call("functions.stock:0")], [call("functions_stock_0", "ink")]], ["pens", "ink"]),
        ([[call("call_0")], [call("call_0", "ink")]], ["pens", "ink"]),
        ([[call("call_0"), call("call_0", "ink")]], ["pens", "ink"]),
        ([[call("call_0"), call("call_0")]], ["pens"]),
        ([[call(""), call(None, "ink")]], ["pens", "ink"]),
        ([[lacking("id")]], ["pens"]),
        ([[lacking("name")]], []),
        ([[lacking("input")]], []),
        ([[call("a", name="wc -l " + "report.csv " * 30)]], []),
        ([[call("a", caller="direct")]], ["pens"]),
        ([[{"type": "server_tool_use", "id": None, "name": "web_search", "input": {}}, call("a")]], ["pens"]),
        ([[{"type": "server_tool_use", "id": "srvtoolu_1", "input": {}}, call("a")]], ["pens"]),
        ([[THOUGHT]], []),
        ([[*DONE, THOUGHT]], []),
        (
            [
                [
                    THOUGHT,
                    call("a"),
                    {"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}},
                    call("b", "ink"),
                ]
            ],
            ["ink"],
        ),
    ],
)
async def test_an_odd_reply_runs_each_call_once_and_can_be_sent_to_claude(api, make_agent, foreign, replies, items):
    result, ran, _ = await foreign(*replies)
    assert (result.text, [item for item, _ in ran]) == ("Done", items)
    assert len({key for _, key in ran}) == len(ran), "ids serve as idempotency keys"

    api.script, conversation = [Say("Welcome")], Conversation.from_json(result.conversation.to_json())
    assert (await make_agent().run("Thanks", conversation)).text == "Welcome"
    assert len(api.requests) == 1


async def test_the_log_keeps_a_reply_as_it_came(foreign):
    result, _, _ = await foreign([call("x.1"), call("x.1", "ink")])
    first = next(each for each in result.conversation.entries if isinstance(each, Reply))
    assert [block["id"] for block in first.message["content"]] == ["x.1", "x.1"]


async def test_a_result_repeats_the_toolset_of_its_call(foreign):
    _, _, sent = await foreign([call("a", toolset_name="computer")])
    assert sent["messages"][-1]["content"][0]["toolset_name"] == "computer"


async def test_the_text_of_a_result_keeps_its_spaces(foreign):
    result, _, _ = await foreign([{"type": "text", "text": words} for words in ("Hourly.", " ", "From $9.")])
    assert result.text == "Hourly. From $9."
