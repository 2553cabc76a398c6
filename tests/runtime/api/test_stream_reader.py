import json
from copy import deepcopy

import pytest

from warmloop.runtime.api.stream import StreamReader


def read(events):
    reader = StreamReader()
    for event in deepcopy(events):
        reader.feed(event)
    reader.close()
    return reader


def stream(block, *deltas, stop_reason="end_turn", start_usage=None, end_usage=None):
    return [
        {"type": "message_start", "message": {"content": [], "usage": start_usage or {}}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": end_usage},
        {"type": "message_stop"},
    ]


def responses(events):
    starts = [index for index, event in enumerate(events) if event["type"] == "message_start"]
    return [events[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def assert_nothing_is_lost(events):
    message = read(events).message
    fields, usage, streamed = {}, {}, {}
    for event in events:
        if event["type"] == "message_start":
            fields |= event["message"]
            usage |= event["message"]["usage"]
            assert message["content"][: len(fields["content"])] == fields["content"]
        elif event["type"] == "message_delta":
            fields |= event["delta"] | {key: value for key, value in event.items() if key not in ("type", "delta")}
            usage |= event["usage"]
        elif event["type"] == "content_block_start":
            streamed[event["index"]] = (event["content_block"], [])
        elif event["type"] == "content_block_delta":
            streamed[event["index"]][1].append(event["delta"])

    assert message == fields | {"usage": usage, "content": message["content"]}
    for index, (block, deltas) in streamed.items():
        keys = {key for delta in deltas for key in delta} - {"type"}
        joined = {key: "".join(delta.get(key) or "" for delta in deltas) for key in keys}
        if text := joined.pop("partial_json", ""):
            joined["input"] = json.loads(text)
        assert message["content"][index] == block | joined


def test_every_recorded_stream_is_rebuilt_without_losing_a_field(dataset):
    recorded = [each for row in dataset("recordings/streams") for each in responses(row["events"])]
    for row in dataset("recordings/exchanges"):
        for text in (each["response"] for each in row["exchanges"] if isinstance(each["response"], str)):
            recorded.append([json.loads(line[5:]) for line in text.splitlines() if line.startswith("data:")])
    assert len(recorded) > 25
    for events in recorded:
        assert_nothing_is_lost(events)


def test_unknown_deltas_and_citations_are_kept():
    deltas = [
        {"type": "glow_delta", "glow": "a", "level": 1},
        {"type": "glow_delta", "glow": "b"},
        {"type": "citations_delta", "citation": {"cited_text": "x"}},
    ]
    assert read(stream({"type": "glow"}, *deltas)).message["content"] == [
        {"type": "glow", "level": 1, "citations": [{"cited_text": "x"}], "glow": "ab"}
    ]


def test_counts_in_both_ends_of_a_stream_are_not_added():
    start, end = {"input_tokens": 9, "cache_read_input_tokens": 5}, {"input_tokens": 9, "cache_read_input_tokens": None}
    assert read(stream({"type": "x"}, start_usage=start, end_usage=end)).message["usage"] == start


@pytest.mark.parametrize("text", ['{"a": ', "[1]", '{"a": NaN}', '{"a": 1e999}', "[" * 100_000], ids=range(5))
def test_input_that_is_not_a_json_object_is_marked_unfinished(text):
    call = {"type": "tool_use", "id": "1", "name": "a", "input": {}}
    reader = read(stream(call, {"type": "input_json_delta", "partial_json": text}, stop_reason="tool_use"))
    assert (reader.unfinished, reader.message["content"]) == ((0,), [call])
