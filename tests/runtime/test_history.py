"""Histories in and out, and forks."""

import json

import pytest
from anthropic.types import Message, TextBlock, ToolUseBlock

from warmloop import Conversation, ConversationError, Tool
from warmloop.telemetry.report.ledger import read_ledger
from warmloop.testing import Call, Reply, Say, Use

MARKER = {"cache_control": {"type": "ephemeral"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def assistant(*blocks):
    return {"role": "assistant", "content": list(blocks)}


def text(words):
    return {"type": "text", "text": words}


def call(name, call_id="a"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {"id": 1}}


def result(content, call_id="a"):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content}


def essence(messages):
    """The text, calls and results, in order."""
    for message in messages:
        for block in [text(message["content"])] if isinstance(message["content"], str) else message["content"]:
            if block["type"] == "text":
                yield message["role"], block["text"]
            elif block["type"].endswith("tool_use"):
                yield block["name"], block["input"]
            elif block["type"] == "tool_result":
                content = block["content"]
                yield [text(content)] if isinstance(content, str) else content, bool(block.get("is_error"))


async def test_a_stored_history_goes_on_and_runs_none_of_its_calls(api, make_agent, shop, delivery):
    sdk_call = ToolUseBlock(type="tool_use", id="a", name="gone.tool", input={"id": 1})
    stored = [
        {"role": "assistant", "content": "Welcome!"},
        {"role": "user", "content": "Where is it?"},
        assistant({"type": "thinking", "thinking": "Hm", "signature": "old"}, text(" "), sdk_call),
        user(result([text("In Leeds") | MARKER]) | MARKER, text("And the van?") | MARKER),
        Message.model_construct(role="assistant", content=[TextBlock(type="text", text="Looking.")]),
        assistant(call("get_van")),
    ]
    conversation = Conversation.from_json(Conversation.from_messages(stored).to_json())
    api.script = [Use("get_order", {"id": 2}), Say("Done")]
    ended = await make_agent(tools=shop.tools, delivery=delivery).run("Go on", conversation)

    assert shop.names == [each.tool for each in ended.calls] == ["get_order"]
    shown = list(essence(conversation.messages()))
    assert "outcome is unknown" in str(shown.pop(7))
    assert shown == [
        *[("assistant", "Welcome!"), ("user", "Where is it?"), ("gone.tool", {"id": 1}), ([text("In Leeds")], False)],
        *[("user", "And the van?"), ("assistant", "Looking."), ("get_van", {"id": 1}), ("user", "Go on")],
        *[("get_order", {"id": 2}), ([text("get_order done")], False), ("assistant", "Done")],
    ]
    assert Conversation.from_messages(conversation.messages()).messages() == conversation.messages()
    assert conversation.cost == ended.cost
    assert len(read_ledger(conversation).requests) == len(ended.cache)


async def test_every_recorded_history_imports_goes_on_and_exports(api, make_agent, shop, delivery, dataset):
    exchanges = [each for row in dataset("recordings/exchanges") for each in row["exchanges"] if each["status"] == 200]
    api.script, api.expect = lambda turn: Say("Done"), {"rewrites": None}  # histories share their starts
    async with make_agent(tools=shop.tools[:2], delivery=delivery) as agent:
        for number, exchange in enumerate(exchanges):
            conversation = Conversation.from_messages(stored := exchange["request"]["messages"])
            assert list(essence(conversation.messages())) == list(essence(stored))
            assert (await agent.run("Next" if number % 2 else None, conversation)).text == "Done"


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("Hello", "this is a str"),
        ({"role": "tool", "content": "x"}, "role"),
        ({"role": "user"}, "content must be"),
        ({"role": "assistant", "content": "", "tool_calls": [{}]}, "another API"),
        (user({"text": "x"}), "no type"),
        (user(call("x")), "belongs in a message of the assistant"),
        (user(result("x")), "answers no open call"),
        (user(result(7)), "content must be"),
        (assistant(call("x") | {"input": "{}"}), "`input`"),
        (user(text(object())), "neither JSON"),
    ],
)
def test_an_error_names_the_message(message, cause):
    with pytest.raises(ConversationError, match=rf"messages\[1\]: .*{cause}"):
        Conversation.from_messages([user(text("Hi")), message])


async def test_a_history_larger_than_the_window_is_compacted_before_it_is_sent(api, make_agent):
    stored = [each(text(f"{n} " + "word " * 2_000)) for n in range(60) for each in (user, assistant)]
    api.script, api.expect = lambda turn: Say("Done"), {"rewrites": None}
    conversation = Conversation.from_messages(stored)
    await make_agent(model="claude-haiku-4-5").run("Next", conversation)
    assert "<earlier>" in json.dumps(api.requests[-1].body)
    assert conversation.messages()[:-2] == stored


async def test_messages_have_real_names_and_whole_results(api, make_agent, shop, delivery):
    tool = Tool("rows.dump", "Dump rows.", {"type": "object"}, lambda _: "row " * 2_000)
    api.script = [Use(tool.wire_name, {}, query="dump rows"), Say("Done")]
    agent = make_agent(tools=[*shop.tools, tool], delivery=delivery, max_result_tokens=200)
    conversation = (await agent.run("Go", background="Private")).conversation
    expected = [("user", "Go"), ("rows.dump", {}), ([text("row " * 2_000)], False), ("assistant", "Done")]
    assert list(essence(conversation.messages())) == expected
    conversation.messages()[0]["content"][0]["text"] = "Changed"
    assert "Changed" not in conversation.to_json()


async def test_a_fork_reads_the_shared_part_from_the_cache_and_pays_for_its_own(api, make_agent, shop, delivery):
    agent, parent = make_agent(tools=shop.tools, delivery=delivery), Conversation()
    api.script = [Use("get_order", {"id": 1}), Say("One"), Say("Two"), Say("Other"), Say("Third")]
    api.expect = {"rewrites": None}
    await agent.run("First " * 3_000, parent)
    await agent.run("Second", parent)
    fork = parent.fork(before=-1)
    ended = await agent.run("Edited", fork)

    assert fork.messages()[:-2] == parent.messages()[:-2] == parent.fork(before=1).messages()
    assert [each.outcome for each in ended.cache] == ["hit"]
    assert ended.usage.cache_read_input_tokens > 3_000
    assert (fork.cost, len(read_ledger(fork).requests), shop.names) == (ended.cost, 1, ["get_order"])
    await agent.run("Again", fork.fork(before=0))
    assert {each.headers["x-litellm-session-id"] for each in api.requests if not each.is_probe} == {parent.id}
    with pytest.raises(ConversationError, match="no prompt at index 2"):
        parent.fork(before=2)


async def test_a_waiting_call_stays_its_parents(api, make_agent, shop):
    agent = make_agent(tools=[shop.tool("pay", needs_approval=True)])
    api.script = [Reply(Call("pay", {"id": 1})), Say("Forked"), Say("Paid")]
    api.expect = {"rewrites": None}
    parent = (await agent.run("Pay")).conversation
    [waiting], fork = parent.pending, parent.fork()
    assert ((await agent.run(None, fork)).text, fork.pending, shop.names) == ("Forked", (), [])
    await agent.run(None, parent, approvals={waiting.id: True})
    assert shop.names == ["pay"]


async def test_an_imported_history_can_be_measured_and_compacted_before_its_first_turn(api, make_agent):
    conversation = Conversation.from_messages(
        each for _ in range(20) for each in (user(text("Go on")), assistant(text("word " * 400)))
    )
    agent, before = make_agent(), len(conversation.entries)
    size = (await agent.overview(conversation)).messages
    assert len(conversation.entries) == before
    assert await agent.compact(conversation)
    assert 0 < (await agent.overview(conversation)).messages < size / 2
