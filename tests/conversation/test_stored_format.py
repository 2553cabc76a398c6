"""Each sample was written by the release that introduced its format version. Add samples, and never edit one."""

import json
from pathlib import Path
from typing import get_args

import pytest

from warmloop import Agent, FileStore, Tool
from warmloop.conversation.entries import Entry
from warmloop.conversation.log import VERSION
from warmloop.testing import Call, Say

SAMPLES = Path(__file__).with_name("formats")
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}}
TOOLS = [
    Tool("lookup", "Look up an order.", ORDER, lambda arguments: "Paid"),
    Tool("refund", "Refund an order.", ORDER, lambda arguments: "Refunded", needs_approval=True),
]
SETTINGS = {"system": "You run support.", "tools": TOOLS, "delivery": "reference"}


@pytest.mark.parametrize("version", range(1, VERSION + 1))
async def test_a_stored_conversation_goes_on_with_the_same_bytes(api, version):
    conversation = FileStore(SAMPLES / f"{version}.jsonl").load()
    api.script = [Call("lookup", {"order": 8}), Say("Bye.")]
    result = await Agent(**SETTINGS, client=api.client(), clock=api.clock).run("Goodbye", conversation)

    first = next(each for each in api.requests if not each.is_probe)
    assert json.dumps(first.body) == (SAMPLES / f"{version}.request.json").read_text().strip()
    assert result.text == "Bye."
    assert "User: It is Monday.\n  Is order 7 paid?" in conversation.transcript()


def test_the_latest_sample_has_every_kind_of_entry():
    entries = FileStore(SAMPLES / f"{VERSION}.jsonl").load().entries
    assert {type(entry) for entry in entries} == set(get_args(Entry))
