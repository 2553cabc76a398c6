import asyncio
import json
import re
import threading

import anyio
import pytest

from warmloop import Content, ToolError, events
from warmloop.testing import Call, Reply, Say, Search, Use


async def test_read_only_calls_overlap_and_others_keep_their_order(api, make_agent, shop, results):
    happened, both_reading = [], anyio.Event()

    async def read(arguments):
        happened.append("read")
        if arguments["id"] == 2:
            both_reading.set()
        await both_reading.wait()
        return f"read {arguments['id']}"

    async def write(arguments):
        happened.append("begin")
        await anyio.sleep(0.01)
        happened.append("end")
        return f"wrote {arguments['id']}"

    calls = [("write", 0), ("read", 1), ("read", 2), ("write", 3), ("write", 4)]
    api.script = [Reply(*(Call(name, {"id": number}) for name, number in calls)), Say("Done")]
    await make_agent(tools=[shop.tool("read", read, read_only=True), shop.tool("write", write)]).run("Go")

    assert happened == ["begin", "end", "read", "read", "begin", "end", "begin", "end"]
    assert [text for text, _ in results()] == ["wrote 0", "read 1", "read 2", "wrote 3", "wrote 4"]


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        (ToolError("No such order"), "No such order"),
        (KeyError("password=hunter2"), "The tool failed with KeyError."),
        (TimeoutError("password=hunter2"), "The tool failed with TimeoutError."),
    ],
)
async def test_only_a_tool_errors_text_reaches_the_model(api, make_agent, shop, results, events_of, error, shown):
    def fail(arguments):
        raise error

    api.script = [Call("fail", {"id": 1}), Say("Sorry")]
    seen = await events_of(make_agent(tools=[shop.tool("fail", fail)]), "Go")
    assert results() == [(shown, True)]
    assert [event.exception for event in seen if isinstance(event, events.CallFinished)] == [error]
    assert "hunter2" not in seen[-1].result.conversation.to_json()


async def test_a_sync_handler_that_times_out_is_left_behind_and_races_nothing(api, make_agent, shop, results):
    release = threading.Event()
    stuck = shop.tool("stuck", lambda arguments: release.wait(), timeout=0.05)
    api.script = [Reply(Call("stuck", {"id": 1}), Call("cancel_order", {"id": 1})), Say("Done")]
    try:
        await make_agent(tools=[stuck, shop.tool("cancel_order")]).run("Go")
    finally:
        release.set()
    assert results() == [
        ("The call timed out after 0.05 seconds. Its outcome is unknown.", True),
        ("This call was not run, because one before it may still be running.", True),
    ]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "(nothing)"),
        ("  ", "(nothing)"),
        ({"é": [1, {2}]}, '{"é":[1,[2]]}'),
        (0, "0"),
        ([KeyError("secret")], '["<KeyError>"]'),
    ],
)
async def test_return_values_become_text(api, make_agent, shop, results, value, text):
    api.script = [Call("give", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("give", lambda arguments: value)]).run("Go")
    assert results() == [(text, False)]


async def test_a_tool_that_changes_its_arguments_or_its_result_cannot_change_the_log(api, make_agent, shop):
    blocks = [{"type": "text", "text": "first", "cache_control": {"type": "ephemeral"}}]

    def meddle(arguments):
        arguments["id"] = 99
        blocks[0]["text"] += "!"
        return Content(blocks)

    api.script = [Call("meddle", {"id": 1}), Call("meddle", {"id": 2}), Say("Done")]
    saved = (await make_agent(tools=[shop.tool("meddle", meddle)]).run("Go")).conversation.to_json()
    assert '"id":99' not in saved
    assert '"first!"' in saved
    assert "cache_control" not in saved


async def test_an_unknown_name_tells_the_model_to_search(api, make_agent, shop, results):
    api.script = [Call("teleport", {}, blind=True), Say("Sorry")]
    await make_agent(tools=shop.tools).run("Go")
    assert results() == [("No tool named 'teleport' is available. Search for the tool that you need.", True)]


@pytest.mark.parametrize(
    "given",
    [
        {"name": "get_order", "id": 1},
        {"name": "get_order", "arguments": '{"id": 1}'},
        {"arguments": {"name": "get_order", "arguments": {"id": 1}}},
    ],
)
async def test_unambiguous_slips_in_call_tool_are_put_right(api, make_agent, shop, given):
    api.script = [Search("get_order"), Call("call_tool", given), Say("Done")]
    await make_agent(tools=shop.tools, delivery="dispatch").run("Go")
    assert shop.ran == [("get_order", {"id": 1})]


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"name": 3},
        {"name": "get_order", "arguments": [1]},
        {"name": "call_tool"},
        {"name": "get_order", "arguments": '{"id": NaN}'},
    ],
)
async def test_other_slips_are_shown_the_right_form(api, make_agent, shop, results, given):
    api.script = [Call("call_tool", given), Say("Done")]
    await make_agent(tools=shop.tools, delivery="dispatch").run("Go")
    assert '{"name": "a_tool", "arguments"' in results()[0][0]


async def test_a_long_result_is_kept_whole_and_can_be_paged_and_searched(api, make_agent, shop, results):
    whole = "".join(f"zeile {number} ü\n" for number in range(400))
    pages = []

    def model(turn):
        if not turn.results:
            return Call("dump", {"id": 1})
        if "find" in turn.results[0].arguments:
            return Say("Done")
        pages.append(turn.results[0].text)
        call_id = re.search(r'id "(\w+)"', pages[0])[1]
        if more := re.search(r"offset (\d+)", pages[-1]):
            return Call("read_result", {"id": call_id, "offset": int(more[1])})
        return Call("read_result", {"id": call_id, "find": "ZEILE 333 "})

    api.script = model
    result = await make_agent(tools=[shop.tool("dump", lambda arguments: whole)], max_result_tokens=500).run("Go")

    assert len(pages) > 4
    assert all(len(page.encode()) <= 500 * 2.5 for page in pages)
    assert "".join(page.rpartition("\n[")[0] for page in pages) == whole
    assert "zeile 333 ü" in results()[-1][0]
    assert json.dumps(whole, ensure_ascii=False) in result.conversation.to_json()


async def test_hooks_see_the_real_call_and_can_change_it(api, make_agent, shop, results, delivery):
    seen = []

    async def before(call, context):
        seen.append((call.tool, context))
        if call.arguments["id"] == 13:
            raise ToolError("Unlucky")
        return {"id": call.arguments["id"] + 1}

    def after(call, result, context):
        return result.blocks[0]["text"].upper()

    api.script = [Use("get_order", {"id": 1}), Use("get_order", {"id": 13}), Say("Done")]
    agent = make_agent(tools=shop.tools, delivery=delivery, before_call=before, after_call=after)
    await agent.run("Go", context="ann")

    assert seen == [("get_order", "ann")] * 2
    assert shop.ran == [("get_order", {"id": 2})]
    assert results()[-2:] == [("GET_ORDER DONE", False), ("Unlucky", True)]


@pytest.mark.parametrize(("hook", "runs"), [("before_call", 0), ("approve", 0), ("after_call", 1)])
async def test_a_broken_hook_closes_the_gate(api, make_agent, shop, results, hook, runs):
    def broken(*arguments):
        raise RuntimeError("secret")

    api.script = [Call("pay", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("pay", needs_approval=hook == "approve")], **{hook: broken}).run("Go")
    [(text, is_error)] = results()
    assert (len(shop.ran), is_error) == (runs, True)
    assert text.endswith("a check on it failed with RuntimeError.")


async def test_arguments_from_a_hook_are_validated(api, make_agent, shop, results):
    api.script = [Call("pay", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("pay")], before_call=lambda call, context: {"id": "x"}).run("Go")
    assert shop.ran == []
    assert results() == [("The call was not run, because a check on it failed with ValueError.", True)]


async def test_a_result_that_a_hook_rewords_is_still_an_error(api, make_agent, shop, results):
    api.script = [Call("pay", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("pay", lambda _: 1 / 0)], after_call=lambda *_: "Redacted").run("Go")
    assert results() == [("Redacted", True)]


async def test_a_tool_that_awaits_a_cancelled_task_has_only_failed(api, make_agent, shop, results):
    async def leak(arguments):
        task = asyncio.create_task(asyncio.sleep(60))
        task.cancel()
        await task

    api.script = [Reply(Call("leak", {"id": 1}), Call("leak", {"id": 2})), Say("Done")]
    assert (await make_agent(tools=[shop.tool("leak", leak, read_only=True)]).run("Go")).text == "Done"
    assert results() == [("The tool failed with RuntimeError.", True)] * 2


async def test_a_text_document_is_bounded_like_text(api, make_agent, shop):
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "word " * 9_000}}
    api.script = [Call("fetch", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("fetch", lambda _: Content([document]))], max_result_tokens=500).run("Go")
    assert api.requests[-1].size < 5_000
