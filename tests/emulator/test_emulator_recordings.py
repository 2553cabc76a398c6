import anthropic
import pytest
from emulator_client import body, post

from warmloop.testing import Emulator, Replay, Say

# The recordings kept no headers.
BETAS = {"anthropic-beta": "compact-2026-01-12,mid-conversation-tool-changes-2026-07-01"}


async def test_every_recorded_request_gets_its_recorded_status(dataset):
    exchanges = [exchange for row in dataset("recordings/exchanges") for exchange in row["exchanges"]]
    with Emulator(lambda turn: Say("Hello"), thinking=True) as api:
        client = api.client()
        for exchange in exchanges:
            if exchange["status"] == 200:
                await post(client, exchange["request"], BETAS, exchange["path"])
            else:
                with pytest.raises(anthropic.NotFoundError):
                    await post(client, exchange["request"], BETAS, exchange["path"])
    assert len(api.requests) + len(api.token_counts) == len(exchanges) == 110


async def test_recorded_events_are_replayed_untouched(dataset):
    with Emulator() as api:
        client = api.client()
        for row in dataset("recordings/streams"):
            received = []
            for step in Replay.each(row["events"]):
                api.script = [step]
                events = anthropic.AsyncStream[object]
                stream = await client.post(
                    "/v1/messages", body=body(stream=True), cast_to=object, stream=True, stream_cls=events
                )
                received += [event async for event in stream]
            assert received == [event for event in row["events"] if event["type"] != "ping"]
