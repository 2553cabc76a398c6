import asyncio
import json
import subprocess
import sys
from dataclasses import replace

import anthropic
import anyio
import pytest

from warmloop import Agent, ConfigError, Conversation, ConversationError, ModelError, Tool, WarmloopError, events
from warmloop.conversation.rendering import render
from warmloop.policies import retry
from warmloop.testing import Call, Fail, Reply, Say, Search, Use


def markers(request):
    return json.dumps(request.body).count('"cache_control"')


async def test_a_task_runs_in_every_delivery_and_each_request_reads_all_of_the_last(
    api, make_agent, shop, delivery, turns
):
    api.script = [Use("get_order", {"id": 1}, query="get order"), Use("cancel_van", {"id": 2}), Say("Done")]
    result = await make_agent(system="Be brief. " * 200, tools=shop.tools, delivery=delivery).run("Go")

    assert (result.status, result.text) == ("completed", "Done")
    assert shop.ran == [("get_order", {"id": 1}), ("cancel_van", {"id": 2})]
    assert result.cost == pytest.approx(api.cost)
    assert [markers(request) for request in turns()] == [2] + [3] * (len(turns()) - 1)
    if delivery != "server_bm25":
        for before, after in zip(turns(), turns()[1:], strict=False):
            whole = before.usage["cache_read_input_tokens"] + before.usage["cache_creation_input_tokens"]
            assert (after.usage["cache_read_input_tokens"], after.usage["input_tokens"]) == (whole, 0)


async def test_a_second_conversation_reads_the_prefix(api, make_agent, shop, delivery, turns):
    api.script = [Say("Hello")]
    agent = make_agent(system="Be brief. " * 200, tools=shop.tools, delivery=delivery)
    await agent.run("One")
    await agent.run("Two")
    assert turns()[1].usage["cache_read_input_tokens"] > 800
    assert turns()[1].usage["cache_creation_input_tokens"] < 30


async def test_the_previous_tail_is_found_behind_many_blocks(api, make_agent, shop, turns):
    chatty = [part for number in range(25) for part in (Say("Next"), Call("get_order", {"id": number}))]
    api.script = [Reply(*chatty), Say("Done")]
    await make_agent(tools=shop.tools, delivery="eager").run("Go " * 500)
    first, second = turns()
    assert second.usage["cache_read_input_tokens"] == first.usage["cache_creation_input_tokens"]


@pytest.mark.parametrize(("count", "expected"), [(0, "eager"), (30, "eager"), (31, "reference")])
async def test_auto_searches_once_the_catalog_is_large(api, make_agent, shop, count, expected):
    api.script = [Say("Hello")]
    result = await make_agent(tools=shop.tools[:count]).run("Hi")
    assert result.conversation.state.prefix.delivery == expected


async def test_auto_counts_tokens_as_well_as_tools(api, make_agent):
    api.script = [Say("Hello")]
    wordy = Tool("wordy", "word " * 6_000, {"type": "object"}, print)
    assert (await make_agent(tools=[wordy]).run("Hi")).conversation.state.prefix.delivery == "reference"


@pytest.mark.parametrize(
    ("stop_reason", "status"),
    [
        ("end_turn", "completed"),
        ("stop_sequence", "completed"),
        ("max_tokens", "max_tokens"),
        ("model_context_window_exceeded", "context_window_exceeded"),
        ("server_timeout", "server_timeout"),
        ("refusal", "refusal"),
        ("schema_enforcement_failed", "invalid_output"),
        ("something_new", "incomplete"),
    ],
)
async def test_each_way_of_stopping_has_a_status_and_can_be_continued(api, make_agent, stop_reason, status):
    api.script = [Reply(Say("Part"), stop_reason=stop_reason)]
    agent = make_agent(compaction=None)
    result = await agent.run("Go")
    assert result.status == status
    api.script, api.expect = [Say("More")], {"rewrites": int(status == "refusal")}
    assert (await agent.run("And?", result.conversation)).text == "More"


async def test_a_paused_turn_is_sent_back_as_it_is(api, make_agent, shop):
    api.script = [Reply(Search("get order"), stop_reason="pause_turn"), Say("Done")]
    assert (await make_agent(tools=shop.tools, delivery="server_bm25").run("Go")).text == "Done"
    assert api.requests[-1].body["messages"][-1]["content"][-1]["type"] == "server_tool_use"


async def test_a_pause_for_a_compaction_that_came_to_nothing_goes_on(api, make_agent):
    api.script = [Reply({"type": "compaction", "content": None}, stop_reason="compaction"), Say("Done")]
    assert (await make_agent().run("Go")).text == "Done"


@pytest.mark.parametrize("stop_reason", ["max_tokens", "model_context_window_exceeded", "server_timeout"])
async def test_a_call_that_was_cut_off_is_not_run(api, make_agent, shop, results, stop_reason):
    cut = Reply(Call("get_order", {"id": 1}), Call("cancel_order", {"id": 12345}), stop_reason=stop_reason)
    api.script = [cut, Say("Done")]
    await make_agent(tools=shop.tools, delivery="eager").run("Go")
    assert shop.names == ["get_order"]
    assert "cut off" in results()[1][0]


@pytest.mark.parametrize("stop_reason", ["refusal", "schema_enforcement_failed"])
async def test_no_call_runs_from_a_reply_that_the_api_disowns(api, make_agent, shop, stop_reason):
    api.script = [Reply(Call("cancel_order", {"id": 1}), stop_reason=stop_reason), Say("Done")]
    agent = make_agent(tools=shop.tools, delivery="eager")
    conversation = (await agent.run("Go")).conversation
    api.script, api.expect = [Say("Fine")], {"rewrites": int(stop_reason == "refusal")}
    await agent.run("Never mind", conversation)
    assert shop.ran == []


async def test_thinking_and_unknown_blocks_are_replayed_as_received(api, make_agent, shop, turns):
    novel = {"type": "hologram", "z": 1, "a": [None, {"b": 2}]}
    api.script = [Reply(novel, Call("get_order", {"id": 1})), Say("Done")]
    await make_agent(tools=shop.tools, delivery="eager").run("Go")
    first, second = turns()
    assert [block["type"] for block in first.response["content"]] == ["thinking", "hologram", "tool_use"]
    assert json.dumps(second.body["messages"][1]["content"]) == json.dumps(first.response["content"])


async def test_the_turn_limit_stops_a_run_that_can_then_be_resumed(api, make_agent, shop):
    api.script = [*(Call("get_order", {"id": number}) for number in range(3)), Say("Done")]
    agent = make_agent(tools=shop.tools, delivery="eager", max_turns=2)
    result = await agent.run("Go")
    assert (result.status, len(shop.ran)) == ("max_turns", 2)
    assert (await agent.run(conversation=result.conversation)).text == "Done"
    assert len(shop.ran) == 3


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "LONGEST_WAIT", 0.01)


@pytest.mark.parametrize("fault", [429, 500, 503, 529, "drop", "close", "stall", "error"])
async def test_transient_faults_are_retried_and_the_partial_reply_is_disowned(
    api, make_agent, quick_retries, skip_ahead, fault
):
    def note(event):
        seen.append(event)
        if fault == "stall" and [each for each in seen if isinstance(each, events.TextDelta)] == [event]:
            asyncio.get_running_loop().call_later(0.02, skip_ahead, 20)

    api.script, seen = [Fail(fault), Say("Whole")], []
    await make_agent(client=api.client(timeout=20)).run("Go", on_event=note)

    [retrying] = [index for index, event in enumerate(seen) if isinstance(event, events.Retrying)]
    assert "".join(event.text for event in seen[retrying:] if isinstance(event, events.TextDelta)) == "Whole"
    assert (seen[-1].result.text, len(api.requests)) == ("Whole", 2)
    assert api.requests[0].body == api.requests[1].body


@pytest.mark.parametrize(("asked", "waited"), [(0.002, 0.002), (3_600, 0.01)])
async def test_retry_after_is_honoured_up_to_a_cap(api, make_agent, events_of, quick_retries, asked, waited):
    api.script = [Fail(429, retry_after=asked), Say("Done")]
    assert (await events_of(make_agent(), "Go"))[0].delay == waited


@pytest.mark.parametrize(
    ("fault", "requests"),
    [(Fail(401), 1), (Fail(429, code="enforced_spend_limit_reached"), 1), (Fail(529), 3)],
)
async def test_a_lasting_fault_raises_with_the_conversation(api, make_agent, quick_retries, fault, requests):
    api.script = lambda turn: fault
    agent = make_agent(max_retries=2)
    with pytest.raises(ModelError, match="answered") as raised:
        await agent.run("Go")
    assert len(api.requests) == requests
    assert isinstance(raised.value.__cause__, anthropic.APIStatusError)
    api.script = [Say("Back")]
    assert (await agent.run(conversation=raised.value.conversation)).text == "Back"


async def test_errors_leave_blocks_as_themselves(api, make_agent):
    api.script = [Fail(401)]
    agent = make_agent()

    async def fail_inside():
        async with agent, agent.stream("Go") as stream:
            async for _ in stream:
                pass

    async def raise_inside():
        async with agent, agent.stream("Go"):
            raise KeyError("mine")

    with pytest.raises(ModelError):
        await fail_inside()
    with pytest.raises(KeyError, match="mine"):
        await raise_inside()


@pytest.mark.parametrize(("idempotent", "runs"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("native", [False, True])
async def test_an_interrupted_call_runs_again_only_if_idempotent(
    api, make_agent, shop, results, idempotent, runs, native
):
    started, attempts = anyio.Event(), []

    async def pay(arguments):
        attempts.append(arguments)
        started.set()
        await anyio.sleep(60 if len(attempts) == 1 else 0)
        return "paid"

    api.script = [Reply(Call("pay", {"id": 1}), Call("get_order", {"id": 1})), Say("Done")]
    agent = make_agent(tools=shop.plus("pay", pay, idempotent=idempotent), delivery="eager")
    conversation = Conversation()
    if native:
        task = asyncio.create_task(agent.run("Go", conversation))
        await started.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    else:
        async with agent.stream("Go", conversation):
            await started.wait()

    result = await agent.run(conversation=Conversation.from_json(conversation.to_json()))
    assert (result.text, len(attempts), shop.names) == ("Done", runs, ["get_order"] * idempotent)
    assert ("paid" if idempotent else "outcome is unknown") in results()[0][0]


async def test_one_conversation_takes_one_run_at_a_time(api, make_agent):
    refused = anyio.Event()
    hold = Tool("hold", "Wait.", {"type": "object"}, lambda arguments: refused.wait())
    api.script = [Call("hold"), Say("First")]
    agent, conversation = make_agent(tools=[hold]), Conversation()
    async with agent.stream("Go", conversation) as stream:
        await anext(stream)
        with pytest.raises(ConversationError, match="another run"):
            await agent.run("Me too", conversation)
        refused.set()
        async for _ in stream:
            pass
    assert stream.result.text == "First"
    assert "Me too" not in conversation.to_json()


async def test_the_same_log_gives_the_same_bytes_in_another_process(api, make_agent, shop, delivery):
    api.script = [Use("get_order", {"id": 1}), Say("Dönë \N{SNOWMAN}")]
    result = await make_agent(tools=shop.tools, delivery=delivery).run("Go \ud83d")
    show = (
        "import sys; from warmloop import Conversation; from warmloop.conversation.rendering import render;"
        "sys.stdout.buffer.write(render(Conversation.from_json(sys.stdin.buffer.read()).state).body({}, '5m'))"
    )
    other = await anyio.run_process([sys.executable, "-c", show], input=result.conversation.to_json().encode())
    assert other.stdout == render(result.conversation.state).body({}, "5m")


def test_run_sync_keeps_one_loop(api, make_agent, shop):
    loops = []

    async def look(arguments):
        loops.append(asyncio.get_running_loop())

    api.script = [Use("look", {"id": 1}), Say("One"), Use("look", {"id": 2}), Say("Two")]
    agent = make_agent(tools=shop.plus("look", look))
    first = agent.run_sync("Go")
    second = agent.run_sync("Again", first.conversation)
    agent.close()
    assert (first.text, second.text, loops[0]) == ("One", "Two", loops[1])


def test_ctrl_c_in_run_sync_leaves_a_conversation_that_can_go_on(api):
    api.script = [Call("hang", {}), Say("Recovered")]
    program = f"""
import os, signal, anyio, anthropic, warmloop

@warmloop.tool
async def hang() -> None:
    os.kill(os.getpid(), signal.SIGINT)
    await anyio.sleep(60)

agent = warmloop.Agent(tools=[hang], client=anthropic.AsyncAnthropic(api_key="dummy", base_url="{api.url}"))
conversation = warmloop.Conversation()
try:
    agent.run_sync("Go", conversation)
except KeyboardInterrupt:
    print(agent.run_sync(conversation=conversation).text)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50, check=False)
    assert (finished.stdout, finished.stderr) == ("Recovered\n", "")


async def test_a_missing_key_is_named(api, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY") as raised:
        await Agent().run("Keep this")
    assert "Keep this" in raised.value.conversation.transcript()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"delivery": "lazy"}, "delivery must be one of auto"),
        ({"max_turns": 0}, "max_turns must be above zero"),
        ({"max_retries": -1}, "max_retries can't be below zero"),
        ({"denied_tools": ["refund, pay"]}, "one name or pattern to a rule"),
        ({"denied_tools": ["run_code"]}, "rules don't apply"),
        ({"client": "sk-key"}, "async client"),
        ({"extra_body": {"tools": []}}, "can't set 'tools'"),
        ({"allowed_tools": ["mcp__*"]}, "every server"),
        ({"tools": [Tool("twin", "", {}, print), Tool("twin", "", {}, print)]}, "Two tools are named 'twin'"),
        ({"tools": [Tool("search_tools", "", {}, print)]}, "warmloop's own"),
    ],
)
def test_wrong_settings_are_named_at_once(settings, message):
    with pytest.raises(ConfigError, match=message):
        Agent(**settings)


@pytest.mark.parametrize("prompt", [None, "", " \n", [], [{"no": "type"}], 7])
async def test_a_bad_prompt_is_refused_before_anything_is_logged(make_agent, prompt):
    conversation = Conversation()
    with pytest.raises(ConversationError, match="prompt"):
        await make_agent().run(prompt, conversation)
    assert not conversation.entries


def test_importing_the_package_imports_no_sdk():
    check = "import sys, warmloop, warmloop.tools; print({'anthropic', 'mcp', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "set()\n"


async def test_a_fault_in_a_listener_is_not_taken_for_the_endpoints(api, make_agent):
    api.script = [Say("Hello")]
    with pytest.raises(WarmloopError, match="on_event raised KeyError"):
        await make_agent().run("Go", on_event=lambda event: {}["oops"])
    assert len(api.requests) == 1


async def test_loosely_made_input_is_sent_as_the_api_takes_it(api, make_agent):
    api.script = [Say("Hello")]
    await make_agent().run({"type": "text", "text": "Go", "annotations": None, "meta": {}}, background=None)
    [block] = api.requests[0].body["messages"][0]["content"]
    assert block.keys() == {"type", "text", "cache_control"}


def test_a_variant_keeps_tools_and_rules_that_were_given_as_generators(shop):
    agent = replace(Agent(tools=iter(shop.tools), denied_tools=iter(["cancel_*"])), system="Other")
    assert len(agent.own_tools) == 30
