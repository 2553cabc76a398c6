import anthropic
import pytest
from emulator_bodies import assistant, body, call, result, text, user
from emulator_client import Chat, events, post

from warmloop.testing import Call, Emulator, Replay, Reply, Say, Search, Use
from warmloop.testing.api.stream import from_events

RESULT = "tool_search_tool_result"


def types(reply):
    return [block.type for block in reply.content]


async def play(*script, delivery="bm25", **fields):
    with Emulator(script) as api:
        chat = Chat(api.client(), delivery, **fields)
        assert await chat.say("Go") == "Done"
    api.assert_healthy()
    return chat.replies


@pytest.mark.parametrize("delivery", ["bm25", "regex"])
async def test_one_response_holds_the_search_its_result_and_the_call(delivery):
    first, _ = await play(Search("refund an order"), Call("refund"), Say("Done"), delivery=delivery)
    assert types(first) == ["server_tool_use", RESULT, "tool_use"]
    assert first.content[1].content.tool_references[0].tool_name == "refund"
    assert first.usage.cache_read_input_tokens > 0  # The second iteration reads the first.


async def test_a_search_beside_a_client_call_is_answered_in_the_next_response():
    replies = await play(Use("refund"), Reply(Search("notify"), Call("refund")), Call("notify"), Say("Done"))
    assert [types(reply) for reply in replies[1:3]] == [["server_tool_use", "tool_use"], [RESULT, "tool_use"]]


async def test_a_search_can_find_nothing_or_fail():
    steps = Search("zebra"), Search("refund", error="unavailable"), Search("(", regex=True), Say("Done")
    (reply,) = await play(*steps, delivery="regex")
    empty, failed, invalid = (block.content for block in reply.content if block.type == RESULT)
    assert (empty.tool_references, failed.error_code, invalid.error_code) == ([], "unavailable", "invalid_tool_input")


@pytest.mark.parametrize("steps", [[Reply(Search("refund"), stop_reason="pause_turn")], [Search("refund")] * 10])
async def test_a_paused_turn_goes_on_when_it_is_sent_back(steps):
    replies = await play(*steps, Call("refund"), Say("Done"))
    assert [reply.stop_reason for reply in replies] == ["pause_turn", "tool_use", "end_turn"]


@pytest.mark.parametrize("pause", [False, True])
async def test_threshold_compaction_hides_the_history_and_is_billed_as_an_iteration(pause):
    edit = {"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}
    fields = {"context_management": {"edits": [edit | {"pause_after_compaction": pause}]}}
    with Emulator([Use("refund"), Say("One"), Use("refund"), Say("Two")], thinking=True) as api:
        chat = Chat(api.client(), "reference", betas=["compact-2026-01-12"], **fields)
        assert [await chat.say("Go"), await chat.say("word " * 30_000)] == ["One", "Two"]
    compacted = chat.replies[3]
    assert (compacted.stop_reason, types(compacted)[0]) == ("compaction" if pause else "tool_use", "compaction")
    assert compacted.content[0].content
    assert compacted.usage.iterations[0].cache_creation_input_tokens > 60_000
    assert compacted.usage.cache_creation_input_tokens == 0
    assert api.requests[3].cost > 60_000 * 2.5 / 1e6
    assert chat.replies[3 + pause].content[-1].name == "search_tools"
    assert chat.replies[-1].usage.cache_read_input_tokens < 4000
    api.assert_healthy()


async def test_structured_output_passes_through():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "additionalProperties": False}
    with Emulator([Say('{"n": 1}')]) as api:
        reply = await post(api.client(), body(output_config={"format": {"type": "json_schema", "schema": schema}}))
    assert reply["content"] == [text('{"n": 1}')]


async def test_calls_from_code_need_their_container_and_cost_no_tokens():
    script = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "..."}}
    inner = call(name="refund") | {"caller": {"type": "code_execution_20260120", "tool_id": "srvtoolu_1"}}
    with Emulator([Reply(script, inner, container={"id": "container_1"}), Say("Done")]) as api:
        reply = await post(api.client(), body())
        request = body(user("Hi"), assistant(*reply["content"]), user(result(content="row " * 10_000)))
        with pytest.raises(anthropic.BadRequestError, match="container_id is required"):
            await post(api.client(), request)
        reply = await post(api.client(), request | {"container": reply["container"]["id"]})
    assert reply["usage"]["input_tokens"] < 50


async def test_a_recorded_run_of_programmatic_calls_replays_as_a_conversation(dataset):
    (recorded,) = (row["events"] for row in dataset("recordings/streams") if row["name"].startswith("programmatic"))
    request = body(stream=True)
    with Emulator(Replay.each(recorded)) as api:
        client = api.client()
        for _ in api.script:
            reply = from_events(await events(client, request))
            calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
            request["messages"] += [assistant(*reply["content"]), user(*map(result, calls))]
            request["container"] = reply.get("container", {}).get("id")
    assert (len(api.requests), reply["stop_reason"]) == (15, "end_turn")
    api.assert_healthy()
