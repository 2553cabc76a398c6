import anthropic
import anyio
import httpx2
import pytest
from emulator_bodies import assistant, body, call, result, user
from emulator_client import DELIVERIES, Chat, post

from warmloop.testing import Call, Emulator, Fail, Reply, Say, Search, Use

TASK = [Use("refund", {"order": 1}, query="refund an order"), Use("notify", query="tell them"), Say("Done")]
SUMMARISE = "Write the summary inside <summary></summary> tags."
sessions = pytest.mark.parametrize("session", ["one", None])


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_one_script_runs_in_every_delivery(delivery):
    with Emulator(TASK, thinking=True) as api:
        chat = Chat(api.client(), delivery)
        assert await chat.say("Go") == "Done"
    assert chat.calls == [("refund", {"order": 1}), ("notify", {})]
    assert len(api.requests) == (6 if delivery in ("reference", "dispatch") else 3)
    assert all(reply.content[0].type == "thinking" for reply in chat.replies)
    assert api.requests[-1].tool_tokens > 550
    api.assert_healthy()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ([Call("refund")], "has not shown 'refund'"),
        ([Use("absent")], "did not show 'absent'"),
        ([], "all 0 steps have been played"),
        (lambda turn: 1 / 0, "ZeroDivisionError"),
        (["Done"], "is not a step"),
    ],
)
async def test_a_script_that_cannot_be_played_fails_the_request_and_the_health_check(script, message):
    with Emulator(script) as api, pytest.raises(anthropic.APIStatusError, match=message):
        await Chat(api.client(), "reference").say("Go")
    with pytest.raises(AssertionError, match=message):
        api.assert_healthy()


@pytest.mark.parametrize(("delivery", "name"), [("reference", "refund"), ("dispatch", "call_tool")])
async def test_a_blind_call_guesses(delivery, name):
    with Emulator([Call("refund", blind=True), Say("Done")]) as api:
        chat = Chat(api.client(), delivery)
        await chat.say("Go")
    assert chat.replies[0].content[0].name == name


@pytest.mark.parametrize("named", [True, False])
async def test_conversations_at_once_each_play_the_whole_script(named):
    with Emulator(TASK, latency=0.005) as api:
        client = api.client()
        chats = [Chat(client, "dispatch", str(i) if named else None) for i in range(8)]
        async with anyio.create_task_group() as group:
            for chat in chats:
                group.start_soon(chat.say, "Go")
    assert all(len(chat.calls) == 2 for chat in chats)
    api.assert_healthy()


@sessions
async def test_a_reply_that_the_client_never_kept_is_played_again(session):
    with Emulator([Say("ok"), Say("ok"), Say("third")]) as api:
        chat = Chat(api.client(), session=session)
        await chat.say("1")
        chat.messages.append(user("2"))
        await chat.send()
        assert [await chat.say("never mind"), await chat.say("3")] == ["ok", "third"]
    api.assert_healthy()


@sessions
@pytest.mark.parametrize("kept", [0, 2])
async def test_a_summary_consumes_no_step_and_the_script_goes_on_behind_it(session, kept):
    with Emulator([Say("ok")] * 4 + [Say("fifth")]) as api:
        chat = Chat(api.client(), session=session)
        for prompt in "123":
            await chat.say(prompt)
        recent = chat.messages[6 - kept :]
        summary = (await chat.say(SUMMARISE)).removeprefix("<summary>").removesuffix("</summary>")
        chat.messages = [user(f"So far: {summary}"), *recent]
        assert [await chat.say("4"), await chat.say("5")] == ["ok", "fifth"]
    api.assert_healthy(rewrites=1)


async def test_a_test_can_override_the_summary():
    with Emulator(summary=lambda turn: Say("Gave up") if turn.attempt else Fail(500, retry_after=0.001)) as api:
        assert await Chat(api.client()).say(SUMMARISE) == "Gave up"
    assert [(r.status, r.is_summary) for r in api.requests] == [(500, True), (200, True)]


@sessions
async def test_the_script_goes_on_in_a_history_rendered_anew(session):
    with Emulator([Call("refund"), Say("First"), Say("Second")]) as api:
        chat = Chat(api.client(), session=session)
        await chat.say("Go")
        chat.delivery = "dispatch"
        chat.messages[1]["content"][0] |= {"name": "call_tool", "input": {"name": "refund"}}
        chat.messages += [user("More"), assistant(call("toolu_own")), user(result("toolu_own"))]
        assert await chat.say() == "Second"
    api.assert_healthy(rewrites=1)


async def test_a_new_script_or_a_new_emulator_takes_over_a_conversation():
    with Emulator(TASK, thinking=True) as api:
        chat = Chat(api.client(), "reference", "one")
        await chat.say("Go")
        api.script = TASK
        assert await chat.say("Again") == "Done"
    with Emulator(TASK, thinking=True) as other:
        chat.client = other.client()
        assert await chat.say("Once more") == "Done"
    assert len(chat.calls) == 6
    api.assert_healthy()
    other.assert_healthy()


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_a_function_sees_the_prompt_and_the_results_under_their_real_names(delivery):
    def script(turn):
        if not turn.results:
            return Reply(Use(turn.prompt, {"order": 7}), Use("notify"))
        return Say(str([(r.name, r.arguments, r.text) for r in turn.results]))

    with Emulator(script) as api:
        answer = await Chat(api.client(), delivery).say("refund")
    assert answer == "[('refund', {'order': 7}, 'ok'), ('notify', {}, 'ok')]"


async def test_probes_and_refreshes_consume_no_step():
    with Emulator([Say("Hello")]) as api:
        replies = [await post(api.client(), body(max_tokens=limit)) for limit in (0, 1, 100)]
    assert [len(reply["content"]) for reply in replies] == [0, 1, 1]
    assert [reply["stop_reason"] for reply in replies] == ["max_tokens", "max_tokens", "end_turn"]
    assert [(r.is_refresh, r.is_probe) for r in api.requests] == [(True, False), (False, True), (False, False)]


async def test_a_status_fails_once_with_its_headers_and_code():
    with Emulator([Fail(429, retry_after=7, code="slow_down"), Say("Hello")]) as api:
        chat = Chat(api.client(max_retries=0))
        with pytest.raises(anthropic.RateLimitError) as caught:
            await chat.say("Go")
        assert await chat.say() == "Hello"
    assert (caught.value.response.headers["retry-after"], caught.value.error_code) == ("7", "slow_down")
    assert api.requests[0].cost == 0
    api.assert_healthy()


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("drop", (httpx2.RemoteProtocolError, anthropic.APIConnectionError)),
        ("stall", (httpx2.ReadTimeout, anthropic.APITimeoutError)),
        ("error", anthropic.APIStatusError),
    ],
)
async def test_a_stream_breaks_once_after_its_200(how, error, caplog):
    with Emulator([Fail(how), Say("Hello")]) as api:
        chat = Chat(api.client(max_retries=0, timeout=httpx2.Timeout(60, read=0.5 if how == "stall" else 60)))
        with pytest.raises(error):
            await chat.say("Go")
        chat.client = api.client(max_retries=0)
        assert await chat.say() == "Hello"
    assert not caplog.records


async def test_a_stream_closed_early_has_text_and_no_stop_reason():
    with Emulator([Fail("close")]) as api:
        chat = Chat(api.client())
        assert await chat.say("Go")
    assert chat.replies[0].stop_reason is None


async def test_a_call_cut_off_streams_half_its_json_and_is_not_played_again():
    with Emulator([Reply(Call("x", {"note": "long " * 9}, blind=True), stop_reason="max_tokens"), Say("Hi")]) as api:
        events = [event async for event in await api.client().messages.create(**body(), stream=True)]
        assert (await post(api.client(), body()))["stop_reason"] == "end_turn"
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert "".join(pieces) == '{"note": "long long long lon'


async def test_a_reply_stops_at_max_tokens():
    with Emulator([Say("word " * 100)]) as api:
        reply = await post(api.client(), body(max_tokens=10))
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("word " * 5, "max_tokens")


async def test_unknown_blocks_and_fields_that_it_sent_are_taken_back():
    blocks = [{"type": "hologram", "depth": 3}, {"type": "text", "text": "Look", "tone": "warm"}]
    with Emulator([Reply(*blocks), Say("Good")]) as api:
        reply = await post(api.client(), body())
        await post(api.client(), body(user("Hi"), assistant(*reply["content"]), user("And?")))
    assert reply["content"] == blocks
    api.assert_healthy()


async def test_search_passes_its_further_arguments():
    with Emulator([Search("refund", limit=2), Call("refund"), Say("Done")]) as api:
        chat = Chat(api.client(), "reference")
        await chat.say("Go")
    assert chat.replies[0].content[0].input == {"query": "refund", "limit": 2}


def test_it_serves_a_blocking_client_and_frees_its_port():
    with Emulator([Say("Hello")]) as api, anthropic.Anthropic(base_url=api.url, api_key="none") as client:
        assert client.messages.create(**body()).content[0].text == "Hello"
    with Emulator(port=client.base_url.port) as other:
        assert other.url == str(client.base_url).rstrip("/")


async def test_the_same_opening_later_starts_a_new_conversation_without_a_session_header():
    with Emulator([Fail(500, retry_after=0.001), Call("refund"), Say("Done")]) as api:
        for _ in range(2):
            await Chat(api.client()).say("Go")
    assert [request.status for request in api.requests] == [500, 200, 200] * 2
    assert len({request.conversation for request in api.requests}) == 2
