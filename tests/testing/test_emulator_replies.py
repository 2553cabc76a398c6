"""What the model's replies hold, and what must be sent back."""

import anthropic
import pytest
from emulator_bodies import assistant, body, call, define, result, user
from emulator_client import hello, post

from warmloop.testing import Call, Emulator, Fault, Reply, Say

FALLBACK = {"type": "fallback", "from": {"model": "claude-fable-5"}, "to": {"model": "claude-opus-5"}}
TOOLS = [define("a")]


@pytest.mark.parametrize(
    ("fields", "is_shown"),
    [
        ({}, False),
        ({"thinking": {"type": "adaptive", "display": "summarized"}}, True),
        ({"model": "claude-sonnet-4-6"}, True),
        ({"model": "claude-sonnet-4-6", "thinking": {"type": "adaptive", "display": "omitted"}}, False),
    ],
)
async def test_thinking_is_billed_whether_or_not_it_is_shown(fields, is_shown):
    with Emulator(hello, thinking=True) as api:
        reply = await post(api.client(), body(**fields))
        await post(api.client(), body(user("Hi"), assistant(*reply["content"]), user("And?"), **fields))
    assert bool(reply["content"][0]["thinking"]) == is_shown
    assert reply["usage"]["output_tokens"] == 15
    api.assert_healthy()


async def test_hidden_thinking_counts_against_max_tokens():
    with Emulator(hello, thinking=True) as api:
        reply = await post(api.client(), body(max_tokens=10))
    assert (reply["stop_reason"], [block["type"] for block in reply["content"]]) == ("max_tokens", ["thinking"])


async def test_a_reply_with_a_fallback_goes_back_without_the_calls_before_it():
    with Emulator([Reply(Say("Well"), Call("a"), FALLBACK, Call("a")), Say("Done")], thinking=True) as api:
        client = api.client()
        said, declined, *rest = (await post(client, body(tools=TOOLS)))["content"]
        answer = result(rest[-1]["id"])
        history = (user("Hi"), assistant(said, declined, *rest), user(result(declined["id"]), answer))
        with pytest.raises(anthropic.BadRequestError, match="before the last `fallback` block"):
            await post(client, body(*history, tools=TOOLS))
        reply = await post(client, body(user("Hi"), assistant(said, *rest), user(answer), tools=TOOLS))
    assert reply["content"][-1]["text"] == "Done"


async def test_text_after_results_can_be_made_to_get_an_empty_reply():
    with Emulator([Say("Done")], faults=[Fault.EMPTY_AFTER_RESULTS_AND_TEXT]) as api:
        called = (user("Hi"), assistant(call()))
        empty = await post(api.client(), body(*called, user(result(), "Note")))
        full = await post(api.client(), body(*called, user(result())))
    assert (empty["content"], empty["stop_reason"], full["content"][0]["text"]) == ([], "end_turn", "Done")


@pytest.mark.parametrize(
    "request_body",
    [
        body(thinking={"type": "between_tools"}, model="claude-sonnet-5-5"),
        body(output_config={"effort": "xhigh"}, model="claude-opus-4-7"),
        body(user("Hi"), assistant(call() | {"toolset_name": "computer"}), user(result(toolset_name="computer"))),
        body(user("Hi"), assistant(call(name="wc -l " * 33)), user(result())),
    ],
)
async def test_what_the_api_takes_is_answered(request_body):
    with Emulator(hello) as api:
        assert (await post(api.client(), request_body))["stop_reason"] == "end_turn"
