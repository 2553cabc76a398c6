"""Streams that gateways really send, through the SDK and an agent."""

import json

import anthropic
import anyio
import httpx2
import pytest

from warmloop import Agent, Conversation, ModelError, events
from warmloop.conversation.entries import Reply as Logged
from warmloop.runtime.api.stream import StreamReader
from warmloop.testing import Call, Fail, Reply, Say

USAGE = {"input_tokens": 50, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0, "output_tokens": 1}
START = {"type": "message_start", "message": {"id": "msg_1", "content": [], "stop_reason": None, "usage": USAGE}}
STOP = {"type": "message_stop"}


def text(words=""):
    return {"type": "text", "text": words}


def thinking(words="", signature=""):
    return {"type": "thinking", "thinking": words, "signature": signature}


def call(call_id="a", arguments=None, name="stock"):
    return {"type": "tool_use", "id": call_id, "name": name, "input": {} if arguments is None else arguments}


def start(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def delta(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}


def say(index, words):
    return delta(index, "text", text=words)


def arguments(index, *pieces):
    return [delta(index, "input_json", partial_json=piece) for piece in pieces]


def stop(index):
    return {"type": "content_block_stop", "index": index}


def end(reason="end_turn"):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 9}}


def called(index, call_id, *pieces):
    return [start(index, call(call_id)), *arguments(index, *pieces), stop(index)]


def without(key, stream):
    return [{name: value for name, value in event.items() if name != key} for event in stream]


def read(*stream, heard=None):
    reader = StreamReader(None if heard is None else heard.append)
    for event in json.loads(json.dumps(stream)):
        reader.feed(event)
    reader.close()
    return reader


HELLO = [start(0, text()), say(0, "Hel"), say(0, "lo"), stop(0)]
WHOLE = [START, *HELLO, end(), STOP]
PENS, INK = call("a", {"item": "pens"}), call("b", {"item": "ink"})
ASKS_PENS, ASKS_INK = ('{"item": ', '"pens"}'), ('{"item": ', '"ink"}')
RESULT = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
THOUGHT = [delta(0, "thinking", thinking="Hm"), delta(0, "signature", signature="s")]

BLOCKS = {
    "an index reused by text": ([start(0, RESULT), stop(0), *HELLO], [RESULT, text("Hello")]),
    "an index reused by calls": ([*called(0, "a", *ASKS_PENS), *called(0, "b", *ASKS_INK)], [PENS, INK]),
    "no indexes": (without("index", [*HELLO, *called(1, "a", *ASKS_PENS)]), [text("Hello"), PENS]),
    "no stops": ([*called(0, "a", *ASKS_PENS)[:-1], *called(0, "b", *ASKS_INK)[:-1]], [PENS, INK]),
    "starts out of order": ([*called(1, "a", *ASKS_PENS), *HELLO], [text("Hello"), PENS]),
    "deltas that all say 0": (
        [*called(0, "a", *ASKS_PENS), start(1, call("b")), *arguments(0, *ASKS_INK)],
        [PENS, INK],
    ),
    "deltas after their stop": (
        [*called(0, "a", ASKS_PENS[0]), start(1, call("b")), *arguments(0, ASKS_PENS[1]), *arguments(1, *ASKS_INK)],
        [PENS, INK],
    ),
    "deltas with no start": (HELLO[1:], [text("Hello")]),
    "deltas before their start": ([*arguments(0, ASKS_PENS[0]), *called(0, "a", ASKS_PENS[1])], [PENS]),
    "text in a thinking block": ([start(0, thinking()), *THOUGHT, *HELLO[1:]], [thinking("Hm", "s"), text("Hello")]),
    "thinking in a text block": ([start(0, text()), *THOUGHT, *HELLO[1:]], [thinking("Hm", "s"), text("Hello")]),
    "a signature in the start too": ([start(0, thinking("", "s")), *THOUGHT], [thinking("Hm", "s")]),
    "a start for each chunk of text": ([*HELLO[:2], HELLO[0], *HELLO[2:]], [text("Hello")]),
    "a start for each chunk of a call": ([*called(0, "a", ASKS_PENS[0]), *called(1, "a", ASKS_PENS[1])], [PENS]),
    "a nameless start that continues a call": (
        [*called(0, "a", ASKS_PENS[0]), start(1, call("z", name="")), *arguments(1, ASKS_PENS[1])],
        [PENS],
    ),
    "a call that is sent twice": (called(0, "a", *ASKS_PENS) * 2, [PENS]),
    "bare start blocks": (
        [start(0, {"type": "text"}), say(0, "Hi"), start(1, {"id": "a", "name": "stock"})],
        [text("Hi"), call()],
    ),
    "untyped and null deltas": ([HELLO[0], say(0, None), say(0, "") | {"delta": {"text": "Hi"}}], [text("Hi")]),
    "a character split in two": ([say(0, "\ud83d"), say(0, "\ude00")], [text("😀")]),
    "the whole input in the start": ([start(0, PENS), *arguments(0, "", "{}")], [PENS]),
    "the input in both": ([start(0, PENS), *arguments(0, *ASKS_PENS)], [PENS]),
    "string input": ([start(0, call("a", '{"item": "pens"}')), start(1, call("b", ""))], [PENS, call("b")]),
    "string input that goes on": ([start(0, call("a", ASKS_PENS[0])), *arguments(0, ASKS_PENS[1])], [PENS]),
    "input encoded twice": (called(0, "a", json.dumps('{"item": "pens"}')), [PENS]),
    "input as an object": (called(0, "a", {"item": "pens"}), [PENS]),
    "a placeholder before the input": (called(0, "a", "{}", *ASKS_PENS), [PENS]),
    "the input again at its end": (called(0, "a", *ASKS_PENS, '{"item":"pens"}'), [PENS]),
    "input that repeats all before it": (called(0, "a", '{"it', '{"item": "pens"}'), [PENS]),
    "control characters": (called(0, "a", '{"item": "a\nb\t\x01"}'), [call("a", {"item": "a\nb\t\x01"})]),
    "a second message_start": ([START, *HELLO[:2], START, *HELLO[2:]], [text("Hello")]),
    "a reply that starts again": ([*HELLO, *called(1, "z", "{"), START, *HELLO], [text("Hello")]),
    "a stop that comes too early": ([*HELLO, end(), STOP, *called(1, "a", *ASKS_PENS)], [text("Hello"), PENS]),
}


@pytest.mark.parametrize(("stream", "content"), BLOCKS.values(), ids=BLOCKS)
def test_a_stream_with_one_reading_is_read_and_heard(stream, content):
    reader = read(START, *stream, end(), STOP, heard=(heard := []))
    assert (reader.is_complete, reader.unfinished, reader.message["content"]) == (True, (), content)
    shown = ""
    for event in heard:
        shown = "" if isinstance(event, events.Retrying) else shown + event.text * isinstance(event, events.TextDelta)
    assert shown.encode("utf-16", "surrogatepass") == "".join(b.get("text", "") for b in content).encode("utf-16")


@pytest.mark.parametrize(
    ("stream", "stop_reason"),
    [
        ([START, *HELLO, end()], "end_turn"),
        ([*HELLO, end(), STOP], "end_turn"),
        ([START, *HELLO, STOP], "end_turn"),
        ([START, *called(0, "a", *ASKS_PENS), end(None), STOP], "tool_use"),
        ([START, *HELLO, end("length"), STOP], "max_tokens"),
        ([START, *HELLO, end("max_tokens"), end(None), STOP, STOP], "max_tokens"),
    ],
)
def test_either_a_stop_reason_or_message_stop_ends_a_message(stream, stop_reason):
    reader = read(*stream)
    assert (reader.is_complete, reader.message["stop_reason"]) == (True, stop_reason)


@pytest.mark.parametrize(
    "stream",
    [
        *(WHOLE[:length] for length in range(len(WHOLE) - 1)),
        [STOP],
        [START | {"message": {"stop_reason": "end_turn"}}, *HELLO],
        [START, *HELLO, end("error"), STOP],
        [START, *HELLO[:2], end(), HELLO[2]],
        [START, *called(0, "a", ASKS_PENS[0]), STOP],
        [START, *HELLO, *arguments(1, *ASKS_PENS), end("tool_use"), STOP],
        [*WHOLE, START, *HELLO[:2]],
    ],
)
def test_a_stream_that_may_have_broken_off_is_not_complete(stream):
    assert not read(*stream).is_complete


@pytest.mark.parametrize(
    ("pieces", "words"),
    [
        (['{"item": "pens" "n": 1}'], 'Expecting \',\' delimiter at character 16, near `{"item": "pens" "n": 1}`'),
        (['{"item": "pens"}', '{"item": "ink"}'], "Extra data"),
        (['["pens"]'], "not an object"),
    ],
)
def test_what_was_wrong_with_an_input_is_kept(pieces, words):
    reader = read(START, *HELLO, *called(1, "a", *pieces), end("tool_use"), STOP)
    assert (reader.unfinished, reader.message["content"][1]) == ((1,), call())
    assert words in reader.input_errors[1]


def test_thinking_is_announced_even_if_it_stays_hidden():
    read(START, start(0, thinking()), THOUGHT[1], stop(0), end(), heard=(heard := []))
    assert heard == [events.ThinkingDelta("")]


def test_placeholder_counts_give_way():
    zeros = end() | {"usage": {"input_tokens": 0, "output_tokens": 9}}
    assert read(START, *HELLO, zeros, STOP).message["usage"] == USAGE | {"output_tokens": 9}
    assert read(START, say(0, "x" * 250), STOP).message["usage"] == USAGE | {"output_tokens": 100}


def framed(stream, name="event: {}\n"):
    return "".join(f"{name.format(event['type'])}data: {json.dumps(event)}\n\n" for event in stream)


async def answer(content, then=None):
    """An agent's result where the endpoint sends this body, and then does `then`."""

    async def body():
        yield content.encode()
        if then:
            await then()

    transport = httpx2.MockTransport(
        lambda _: httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())
    )
    client = anthropic.AsyncAnthropic(api_key="dummy", http_client=httpx2.AsyncClient(transport=transport))
    return await Agent(client=client, max_retries=0).run("Hi")


async def drop():
    raise httpx2.ReadError("reset")


ERROR = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
FRAMINGS = {
    "no event lines": framed(WHOLE, name=""),
    "every event called message": framed(WHOLE, name="event: message\n"),
    "no types in the data": "".join(
        f"event: {event['type']}\ndata: {json.dumps(*without('type', [event]))}\n\n" for event in WHOLE
    ),
    "[DONE]": framed(WHOLE[:-1]) + "data: [DONE]\n\nevent: done\ndata: [DONE]\n\n",
    "keep-alives": ": busy\n\nevent: heartbeat\ndata: alive\n\nid: 1\n\n" + framed(WHOLE),
    "no last blank line": framed(WHOLE).rstrip(),
    "the message as one event": framed([{"type": "message", "content": [text("Hello")], "usage": USAGE}]),
    "an error after the end": framed([*WHOLE, ERROR]),
    "garbage after the end": framed(WHOLE) + "event: message_delta\ndata: {\n\n",
}


@pytest.mark.parametrize("content", FRAMINGS.values(), ids=FRAMINGS)
async def test_any_framing_is_read(content):
    assert (await answer(content)).text == "Hello"


async def test_a_whole_reply_survives_a_connection_that_drops_or_never_closes(monkeypatch):
    assert (await answer(framed(WHOLE[:-1]), then=drop)).text == "Hello"
    monkeypatch.setattr("warmloop.runtime.api.sse.LINGER_SECONDS", 0)
    assert (await answer(framed(WHOLE), then=anyio.sleep_forever)).text == "Hello"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (framed(WHOLE[:-2]) + "data: [DONE]\n\n", "ended before"),
        (framed([*WHOLE[:-1], ERROR]), "Overloaded"),
        (framed(WHOLE[:3]) + 'data: {"error": {"message": "Upstream died"}}\n\n' + framed(WHOLE[4:]), "Upstream died"),
        (framed(WHOLE[:2]) + "event: content_block_delta\ndata: Hel\n\n" + framed(WHOLE[3:]), "malformed"),
    ],
)
async def test_a_broken_stream_is_a_failure_that_is_worth_retrying(content, words):
    with pytest.raises(ModelError, match=words) as caught:
        await answer(content)
    assert caught.value.failure.is_transient


@pytest.mark.parametrize("how", ["drop", "close", "error"])
@pytest.mark.parametrize(
    "during",
    [
        Say("word " * 2000),
        Say("数据" * 2000),
        Reply(Say("Saving."), Call("save", {f"k{n}": [n, n] for n in range(500)}, blind=True)),
        Reply(thinking("Hm. " * 2000, "s"), Say("Yes.")),
    ],
    ids=["text", "chinese", "call", "thinking"],
)
async def test_the_output_of_a_stream_that_broke_off_is_estimated(api, make_agent, how, during):
    api.script, conversation = [Fail(how, during=during)], Conversation()
    with pytest.raises(ModelError):
        await make_agent(max_retries=0).run("Go", conversation)
    assert not any(isinstance(entry, Logged) for entry in conversation.entries)
    assert conversation.cost == pytest.approx(api.cost, rel=0.1)
