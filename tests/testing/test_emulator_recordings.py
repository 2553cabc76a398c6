import anthropic
import pytest
from emulator_bodies import body
from emulator_client import events, hello, post

from warmloop.testing import Emulator, Replay

# The recordings kept no headers.
BETAS = {"anthropic-beta": "compact-2026-01-12,mid-conversation-tool-changes-2026-07-01"}


async def test_every_recorded_request_gets_its_recorded_status(dataset):
    exchanges = [exchange for row in dataset("recordings/exchanges") for exchange in row["exchanges"]]
    with Emulator(hello, thinking=True) as api:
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
                received += await events(client, body(stream=True))
            assert received == [event for event in row["events"] if event["type"] != "ping"]


def test_an_empty_recording_has_no_steps():
    assert Replay.each([]) == []
