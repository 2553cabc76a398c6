"""Steering, stopping and progress."""

import json
import sys

import anyio
import pytest

from warmloop import CallContext, Compaction, Content, Conversation, ConversationError, ModelError, events, tool
from warmloop.conversation.entries import Steer
from warmloop.conversation.events import ArgumentsDelta
from warmloop.runtime.request.arguments import RealNames
from warmloop.testing import Call, Fail, Reply, Say, Use
from warmloop.tools import McpServer

ONE = {"id": 1}
REPORTING_SERVER = """
from mcp.server.mcpserver import Context, MCPServer
server = MCPServer("s", log_level="CRITICAL")
@server.tool()
async def copy(context: Context) -> str:
    await context.report_progress(1, 2, "Halfway")
    return "copied"
server.run()
"""


def texts(messages):
    return [block["text"] for each in messages for block in each["content"] if block["type"] == "text"]


async def test_a_running_call_ends_and_the_next_waits_for_the_message(api, make_agent, shop, delivery, results):
    async def slow(arguments):
        await stream.steer("No, stop")
        assert "No, stop" in saved[-1]
        return "slow done"

    class Store:
        async def save(self, conversation):
            saved.append(conversation.to_json())

    saved, tools = [], [*shop.plus("slow", slow, pinned=True), shop.tool("restart", pinned=True)]
    api.script = [Reply(Call("slow", ONE), Call("restart", ONE)), Say("Stopped")]
    async with make_agent(tools=tools, delivery=delivery).stream("Go", store=Store()) as stream:
        seen = [event async for event in stream]

    assert results() == [("slow done", False), ("This call was not run, as the user spoke first.", True)]
    assert (shop.ran, seen.count(events.Steered("No, stop"))) == ([], 1)
    assert texts(stream.conversation.messages()) == ["Go", "No, stop", "Stopped"]
    assert texts(stream.conversation.fork(before=-1).messages()) == ["Go"]
    with pytest.raises(ConversationError, match="has ended"):
        await stream.steer("Late")
    assert "Late" not in stream.conversation.to_json()


async def test_a_message_refuses_an_approval_that_is_being_asked_for(api, make_agent, shop, results):
    async def approve(call, context):
        asked.set()
        await anyio.sleep_forever()

    asked, api.script = anyio.Event(), [Call("restart", ONE), Say("Left alone")]
    async with make_agent(tools=[shop.tool("restart", needs_approval=True)], approve=approve).stream("Go") as stream:
        await asked.wait()
        await stream.steer("No, don't restart")
        [_ async for _ in stream]
    assert (stream.result.text, shop.ran, results()) == ("Left alone", [], [("The user refused this call.", True)])


async def test_a_message_during_the_last_reply_gets_a_turn_of_its_own(api, make_agent):
    def model(turn):
        if turn.prompt == "Go":
            anyio.from_thread.run(stream.steer, "And more", token=token)
        return Say(f"Re: {turn.prompt}")

    api.script, token = model, anyio.lowlevel.current_token()
    async with make_agent().stream("Go") as stream:
        [_ async for _ in stream]
    assert texts(stream.conversation.messages()) == ["Go", "Re: Go", "And more", "Re: And more"]


@pytest.mark.parametrize("then", ["Shorter", None, "Go"])
async def test_a_stopped_reply_keeps_what_was_read_unless_it_is_asked_for_again(api, make_agent, then):
    api.script, agent = [Fail("stall", during=Say("Once upon a time there was a long tale")), Say("Done")], make_agent()
    async with agent.stream("Go") as stream:
        async for event in stream:
            if isinstance(event, events.TextDelta):
                break
    conversation = Conversation.from_json(stream.conversation.to_json())
    _, read = texts(conversation.messages())
    assert read.startswith(event.text)

    await agent.run(then, conversation)
    assert (read in texts(api.requests[-1].body["messages"])) == (then == "Shorter")
    assert texts(conversation.messages()) == (["Go", read, then, "Done"] if then == "Shorter" else ["Go", "Done"])


async def test_a_message_outlives_a_run_that_is_stopped_before_reading_it(api, make_agent):
    api.script, agent = [Fail("stall", during=Say("A long tale " * 9)), Say("Done")], make_agent()
    async with agent.stream("Go") as stream:
        await anext(stream)
        await stream.steer("Mind this")
    await agent.run("Next", Conversation.from_json(stream.conversation.to_json()))
    assert texts(api.requests[-1].body["messages"]).count("Mind this") == 1


async def test_arguments_and_progress_arrive_before_the_result(api, make_agent, shop, delivery, events_of):
    @tool
    def write_essay(text: str, call: CallContext) -> str:
        """Write an essay."""
        call.progress("Saving", done=1, total=float("inf"))
        return "saved"

    given = {"text": 'a "}" \\ é ' * 900}
    api.script = [Use("write_essay", given), Say("Done")]
    seen = await events_of(make_agent(tools=[*shop.tools, write_essay], delivery=delivery), "Go")
    deltas = [each for each in seen if isinstance(each, ArgumentsDelta)]
    at = next(at for at, each in enumerate(seen) if isinstance(each, events.CallProgress))
    assert len(deltas) > 1
    assert json.loads("".join(each.text for each in deltas)) == given
    assert {(each.call_id, each.tool) for each in deltas} == {(seen[at - 1].call.id, "write_essay")}
    assert seen[at] == events.CallProgress(deltas[0].call_id, "write_essay", "Saving", 1, None)
    assert isinstance(seen[at + 1], events.CallFinished)


@pytest.mark.parametrize("size", [1, 2, 3, 500])
def test_wrapped_arguments_come_out_whole_wherever_they_are_split(size):
    inner, seen = json.dumps({"a": {"b": '\\"}\\'}, "c": "{"}), []
    whole, emit = f'{{"name": "save", "arguments": {inner} }}', RealNames(seen.append, {})
    for start in range(0, len(whole), size):
        emit(ArgumentsDelta("id", "call_tool", whole[start : start + size]))
    assert "".join(each.text for each in seen) == inner


async def test_an_mcp_servers_progress_is_an_event(api, make_agent, events_of):
    server = McpServer("s", command=sys.executable, args=["-c", REPORTING_SERVER])
    api.script = [Use("mcp__s__copy", {}), Say("Done")]
    seen = await events_of(make_agent(tools=[server], allowed_tools="mcp__s"), "Go")
    [progress] = [each for each in seen if isinstance(each, events.CallProgress)]
    assert (progress.tool, progress.message, progress.done, progress.total) == ("mcp__s__copy", "Halfway", 1, 2)


async def test_the_prompt_of_a_steered_run_that_failed_is_seen_once_when_it_is_sent_again(api, make_agent):
    api.script, agent = [Fail(401), Say("Done")], make_agent()
    async with agent.stream("Go") as stream:
        await stream.steer("Mind this")
        with pytest.raises(ModelError):
            [_ async for _ in stream]
    await agent.run("Go", stream.conversation)
    assert texts(api.requests[-1].body["messages"]) == ["Go", "Mind this"]


async def test_steers_outlast_the_rejected_prompt_of_their_run(api, make_agent):
    def model(turn):
        if "Bad" not in json.dumps(turn.body["messages"]):
            return Say("Done")
        while waiting:
            anyio.from_thread.run(stream.steer, waiting.pop(0), token=token)
        return Fail(400)

    waiting, token = ["First", "Second"], anyio.lowlevel.current_token()
    api.script, api.expect, agent = model, {"rewrites": None}, make_agent()
    with pytest.raises(ModelError):
        async with agent.stream("Bad") as stream:
            _ = [event async for event in stream]
    await agent.run("Good", stream.conversation)
    assert texts(api.requests[-1].body["messages"])[-3:] == ["First", "Second", "Good"]


@pytest.mark.parametrize("server", [False, True])
async def test_a_compaction_keeps_the_task_and_its_steer(api, make_agent, shop, server):
    async def big(arguments):
        if not (rounds.append(1) or rounds[1:]):
            await stream.steer("Be brief")
        return f"page {len(rounds)} " * 4_000

    rounds, task = [], "Migrate " + "the accounts " * 1_500
    api.script, api.expect = (
        lambda turn: Say("Done") if rounds[7:] else Call("big", {"id": len(rounds)}),
        {"rewrites": None},
    )
    compaction = Compaction(trigger_tokens=50_000, server=server, clear=False)
    async with make_agent(tools=shop.plus("big", big, pinned=True), compaction=compaction).stream(task) as stream:
        _ = [event async for event in stream]
    assert stream.conversation.state.is_shortened
    said = [text for text in texts(api.requests[-1].body["messages"]) if text in (task, "Be brief")]
    assert said[server:] == [task, "Be brief"]  # the API ignores what comes before its own summary


@pytest.mark.parametrize("prompt", [None, "Next"])
async def test_a_steer_does_not_stop_a_clients_result(api, make_agent, prompt):
    api.script, agent, tools = [Call("pick", {}), Say("Done")], make_agent(), [{"name": "pick"}]
    paused = await agent.run("Go", client_tools=tools)
    paused.conversation.append(Steer(({"type": "text", "text": "Hurry"},)))
    approvals = {paused.pending[0].id: Content([{"type": "text", "text": "teal"}])}
    await agent.run(prompt, paused.conversation, approvals=approvals, client_tools=tools)
    result, *later = api.requests[-1].body["messages"][-1]["content"]
    assert [block["text"] for block in (*result["content"], *later)] == ["teal", "Hurry", *filter(None, [prompt])]
