import anthropic
import anyio
import pytest
from emulator_bodies import MODEL, body, text, user
from emulator_client import BM25, MARKER, SYSTEM, events, hello, post

from warmloop.testing import Emulator, Fail, Reply, Say, Search, Use, assert_extends

BETA = "message-threads-2026-08-12"
HEADERS = {"anthropic-beta": BETA}
CREATE = {"type": "create"}


def create(*messages, **fields):
    return body(*messages, thread=CREATE, **fields)


def after(reply, *messages, **fields):
    return body(*messages, thread={"type": "continue", "previous_message_id": reply["id"]}, **fields)


def threaded_client(api):
    return api.client(default_headers=HEADERS, max_retries=0)


async def rejection(client, request, headers=None, **options):
    with pytest.raises(anthropic.APIStatusError) as caught:
        await post(client, request, headers, **options)
    return caught.value


def kinds(api):
    return [(request.body.get("thread", {}).get("type"), request.status) for request in api.requests]


async def run_tools(*script, seconds_per_call=0, **options):
    """The emulator, after the SDK's own runner has played a script on it."""

    @anthropic.beta_async_tool(description="Refund an order. " * 400, defer_loading=True)
    async def refund() -> str:
        api.clock.advance(seconds_per_call)
        return "Refunded"

    with Emulator([*script, Say("Done")], thinking=True) as api:
        request = body(system=SYSTEM, tools=[BM25, refund], cache_control=MARKER, **options)
        reply = await api.client().beta.messages.tool_runner(**request, stream=True).until_done()
    assert reply.content[-1].text == "Done"
    return api


async def test_a_thread_spares_the_upload_and_changes_no_count():
    script = Use("refund"), Use("refund")
    threaded, plain = await run_tools(*script), await run_tools(*script, thread=False)

    threaded.assert_healthy()
    assert_extends(*threaded.requests)
    assert kinds(threaded) == [("create", 200), ("continue", 200), ("continue", 200)]
    assert [request.usage for request in threaded.requests] == [request.usage for request in plain.requests]
    assert threaded.requests[-1].usage["cache_read_input_tokens"] > 3_000
    assert threaded.requests[-1].size < 500 < 9_000 < plain.requests[-1].size


async def test_a_thread_lapses_five_minutes_after_its_last_request_and_the_runner_replays_it():
    kept = await run_tools(Use("refund"), Use("refund"), seconds_per_call=299)
    lapsed = await run_tools(Use("refund"), seconds_per_call=300)

    assert kinds(kept) == [("create", 200), ("continue", 200), ("continue", 200)]
    assert kinds(lapsed) == [("create", 200), ("continue", 404), ("create", 200)]
    lapsed.assert_healthy()


async def test_a_paused_turn_is_resumed_with_no_messages():
    api = await run_tools(Reply(Search("refund"), stop_reason="pause_turn"), Use("refund"))

    api.assert_healthy()
    assert kinds(api) == [("create", 200), ("continue", 200), ("continue", 200)]
    assert api.requests[1].body["messages"][-1]["role"] == "assistant"


async def test_the_runner_gives_up_its_thread_for_compaction():
    edits = {"edits": [{"type": "compact_20260112"}]}
    api = await run_tools(Use("refund"), context_management=edits, betas=["compact-2026-01-12"])

    assert kinds(api) == [("create", 400), (None, 200), (None, 200)]


async def test_of_the_edits_only_keeping_all_thinking_goes_with_a_thread():
    def clearing(keep):
        return create(context_management={"edits": [{"type": "clear_thinking_20251015", "keep": keep}]})

    headers = {"anthropic-beta": f"{BETA},context-management-2025-06-27"}
    with Emulator(hello) as api:
        await post(api.client(), clearing("all"), headers)
        error = await rejection(api.client(), clearing({"type": "thinking_turns", "value": 1}), headers)

    details = {"error_code": "thread_unsupported_request", "unsupported": ["context_management"]}
    assert error.body["error"]["details"] == details


@pytest.mark.parametrize(
    ("fields", "betas", "named", "code"),
    [
        ({"system": "Be brief."}, BETA, "system", None),
        ({"tools": []}, BETA, "tools", None),
        ({"messages": []}, BETA, "prefill", None),
        ({"model": "claude-opus-5"}, BETA, "model", "thread_fingerprint_mismatch"),
        ({"cache_control": MARKER}, BETA, "cache_control", "thread_fingerprint_mismatch"),
        ({"output_config": {"effort": "low"}}, BETA, "output_config", "thread_fingerprint_mismatch"),
        ({}, f"{BETA},compact-2026-01-12", "anthropic-beta", "thread_fingerprint_mismatch"),
    ],
)
async def test_a_rejected_continue_names_its_fault_and_leaves_the_thread_open(fields, betas, named, code):
    with Emulator(hello) as api:
        client = threaded_client(api)
        first = await post(client, create(system="Be brief."))
        error = await rejection(client, after(first, **fields), {"anthropic-beta": betas})
        await post(client, after(first, user("More"), max_tokens=50))

    assert (error.status_code, error.error_code) == (400, code)
    assert named in error.api_message
    assert (api.requests[-1].body["system"], len(api.requests[-1].body["messages"])) == ("Be brief.", 3)


@pytest.mark.parametrize(
    ("thread", "headers", "path", "message"),
    [
        (CREATE, {}, "", "thread: Extra inputs"),
        (CREATE, HEADERS, "/count_tokens", "thread: Extra inputs"),
        ({}, HEADERS, "", "thread.type: Field required"),
        ({"type": "fork"}, HEADERS, "", "Input tag 'fork'"),
        ({"type": "continue"}, HEADERS, "", "previous_message_id: Field required"),
        (CREATE | {"previous_message_id": "msg_1"}, HEADERS, "", "previous_message_id: Extra inputs"),
    ],
)
async def test_a_malformed_or_misplaced_thread_is_rejected(thread, headers, path, message):
    request = {"model": MODEL, "messages": [user("Hi")]} if path else body()
    with Emulator(hello) as api:
        error = await rejection(api.client(), request | {"thread": thread}, headers, path=f"/v1/messages{path}")
    assert message in error.api_message


async def test_each_reply_is_continued_once_and_not_while_another_request_is_at_it():
    with Emulator(hello) as api:
        client = threaded_client(api)
        first = await post(client, create())
        second = await post(client, after(first))
        again = await rejection(client, after(first))
        api.latency = 3600
        async with anyio.create_task_group() as group:
            group.start_soon(post, client, after(second))
            while not api.requests[-1].response:  # noqa: ASYNC110
                await anyio.sleep(0.001)
            meanwhile = await rejection(client, after(second))
            group.cancel_scope.cancel()

    assert (again.error_code, meanwhile.error_code) == ("thread_already_continued", "thread_continue_in_flight")


@pytest.mark.parametrize("failure", [Fail(529), Fail("error")])
async def test_a_reply_that_fails_is_not_held_and_its_request_can_be_sent_again(failure):
    with Emulator([Say("One"), failure, Say("Two")]) as api:
        client = threaded_client(api)
        first = await post(client, create())
        with pytest.raises(anthropic.APIStatusError):
            await events(client, after(first, stream=True))
        second = await post(client, after(first))

    assert second["content"] == [text("Two")]
    api.assert_healthy()


@pytest.mark.parametrize(
    ("step", "opening"), [(Reply(Say("No"), stop_reason="refusal"), create()), (Say("Hello"), body())]
)
async def test_neither_a_refusal_nor_a_reply_outside_a_thread_can_be_continued(step, opening):
    with Emulator([step]) as api:
        client = threaded_client(api)
        error = await rejection(client, after(await post(client, opening)))
    assert (error.status_code, error.error_code) == (404, "thread_not_found")


async def test_markers_on_the_stored_system_prompt_count_and_those_on_stored_messages_do_not():
    def marked(count):
        return [text(f"Part {number}", cache_control=MARKER) for number in range(count)]

    with Emulator(hello) as api:
        client = threaded_client(api)
        first = await post(client, create(user(*marked(3)), system=marked(1)))
        second = await post(client, after(first, user(*marked(3))))
        error = await rejection(client, after(second, user(*marked(4))))
    assert "Found 5" in error.api_message
