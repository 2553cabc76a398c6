"""Each sample was written by the release that introduced its format version. Add samples, and never edit one."""

import json
from pathlib import Path
from typing import get_args

import pytest

from warmloop import Agent, Conversation, FileStore, Tool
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


async def test_a_file_of_version_1_is_migrated_whole_by_its_first_write_and_not_before(api, tmp_path):
    (path := tmp_path / "chat.jsonl").write_bytes(old := (SAMPLES / "1.jsonl").read_bytes())
    conversation = (store := FileStore(path)).load()
    before = list(conversation.entries)
    await store.save(conversation)
    assert path.read_bytes() == old

    api.script = [Say("Bye.")]
    await Agent(**SETTINGS, client=api.client(), clock=api.clock).run("Goodbye", conversation, store=store)
    assert json.loads(path.read_text().partition("\n")[0])["version"] == VERSION
    assert FileStore(path).load().entries == conversation.entries
    assert conversation.entries[: len(before)] == before


async def test_a_run_that_version_1_paused_goes_on(api):
    head, *lines = (SAMPLES / "1.jsonl").read_text().splitlines()
    asked = next(number for number, line in enumerate(lines) if '"approval_request"' in line)
    conversation, api.script = Conversation.from_json(head, lines[: asked + 1]), [Say("Refunded.")]
    agent = Agent(**SETTINGS, client=api.client(), clock=api.clock)
    [call] = (await agent.run(conversation=conversation)).pending
    assert (await agent.run(conversation=conversation, approvals={call.id: True})).text == "Refunded."


@pytest.mark.parametrize("was_run", [False, True])
async def test_a_call_that_version_1_kept_before_a_fallback_is_not_run_and_ends_nothing(api, was_run):
    head, *lines = (SAMPLES / "1.jsonl").read_text().splitlines()
    asked = next(number for number, line in enumerate(lines) if '"approval_request"' in line)
    reply = json.loads(lines[asked - 1])
    reply["message"]["content"].append({"type": "fallback", "from": {"model": "a"}, "to": {"model": "b"}})
    lines[asked - 1] = json.dumps(reply)
    conversation, api.script = Conversation.from_json(head, lines[: asked + (4 if was_run else 2)]), [Say("Yes.")]
    assert (await Agent(**SETTINGS, client=api.client(), clock=api.clock).run(None, conversation)).text == "Yes."
    assert ("Refunded" in conversation.transcript()) == was_run
