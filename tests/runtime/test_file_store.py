import asyncio
import errno
import json
import os
import threading

import pytest

from warmloop import Conversation, ConversationError, FileStore
from warmloop.conversation.entries import Note


@pytest.fixture
def path(tmp_path):
    return tmp_path / "chat.json"


async def add(store, *texts, conversation=None):
    conversation = conversation or store.load()
    for text in texts:
        conversation.append(Note(text))
        await store.save(conversation)
    return conversation


def notes(path):
    return [entry.text for entry in FileStore(path).load().entries]


async def test_a_file_is_private_and_only_ever_appended_to(path):
    await add(FileStore(path), "one")
    before = path.read_bytes()
    await add(FileStore(path), "two\nlines \u2028", "三")
    assert path.read_bytes().startswith(before)
    assert notes(path) == ["one", "two\nlines \u2028", "三"]
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.glob("*chat*")) == [path]


async def test_a_crash_at_any_byte_of_an_append_costs_only_that_entry(path):
    await add(FileStore(path), "one")
    acknowledged = path.stat().st_size
    await add(FileStore(path), "三")
    whole = path.read_bytes()
    for end in range(acknowledged, len(whole)):
        path.write_bytes(whole[:end])
        await add(FileStore(path), "next")
        assert notes(path) == ["one", "next"]


@pytest.mark.parametrize("saved", [(), ("one",)])
async def test_a_write_that_fails_leaves_a_readable_file_and_can_be_repeated(path, monkeypatch, saved):
    def full(descriptor):
        os.truncate(descriptor, os.fstat(descriptor).st_size - 5)
        raise OSError(errno.ENOSPC, "No space left on device")

    store = FileStore(path)
    conversation = await add(store, *saved)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space"):
            await add(store, "two", conversation=conversation)
    assert notes(path) == [*saved]
    await store.save(conversation)
    assert notes(path) == [*saved, "two"]


@pytest.mark.parametrize("saved", [(), ("one",)])
async def test_a_save_that_follows_a_cancelled_one_writes_each_entry_once(path, monkeypatch, saved):
    store, writing, go_on = FileStore(path), threading.Event(), threading.Event()
    conversation = await add(store, *saved)
    monkeypatch.setattr(os, "fsync", lambda _: (writing.set(), go_on.wait(10)))
    first = asyncio.create_task(add(store, "two", conversation=conversation))
    await asyncio.to_thread(writing.wait, 10)
    first.cancel()
    second = asyncio.create_task(add(store, "three", conversation=conversation))
    await asyncio.sleep(0.05)
    go_on.set()
    await second
    assert notes(path) == [*saved, "two", "three"]


@pytest.mark.parametrize(
    "resave",
    [
        pytest.param(lambda data: b"\xef\xbb\xbf" + data, id="BOM"),
        pytest.param(lambda data: data.replace(b"\n", b"\r\n") + b"\r\n", id="CRLF"),
        pytest.param(lambda data: data + b"\n\n", id="blank lines"),
    ],
)
async def test_a_file_that_an_editor_has_saved_is_the_same_conversation(path, resave):
    await add(FileStore(path), "one", "two")
    path.write_bytes(resave(path.read_bytes()))
    await add(FileStore(path), "three")
    assert notes(path) == ["one", "two", "three"]


async def test_the_output_of_to_json_is_such_a_file_even_when_indented(path):
    conversation = Conversation()
    conversation.append(Note("one"))
    path.write_text(json.dumps(json.loads(conversation.to_json()), indent=2))
    await add(FileStore(path), "two")
    assert notes(path) == ["one", "two"]


async def test_an_empty_file_or_a_link_to_none_begins_a_conversation(path):
    link = path.with_name("link.json")
    link.symlink_to(path)
    await add(FileStore(link), "one", "two")
    assert (notes(path), link.is_symlink()) == (["one", "two"], True)
    path.write_text("\n")
    await add(FileStore(path), "anew")
    assert notes(path) == ["anew"]


HEAD = '{"format":"warmloop.conversation","version":1,"id":"a","entries":[]}'


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("Dear diary", "Expecting value"),
        ('{"mcpServers": {}}', "not a warmloop conversation"),
        (HEAD[:-9], "Unterminated string"),
        (HEAD.replace('"version":1', '"version":3'), "format version 3"),
        (HEAD + '\n{"type":"note"\n{"type":"note","text":"b"}', "entry 0"),
        (HEAD + '\n{"type":"note","text":1}', "entry 0 .* text"),
        (HEAD + '\n{"type":"poem"}', "unknown type 'poem'"),
        pytest.param("[" * 200_000, "recursion|Stack overflow", id="deep"),
    ],
)
def test_a_file_that_is_no_conversation_is_refused_by_name_and_cause(path, text, why):
    path.write_text(text)
    with pytest.raises(ConversationError, match=rf"chat\.json.*({why})"):
        FileStore(path).load()


async def test_a_file_that_was_not_loaded_is_not_overwritten(path):
    path.write_text("Dear diary")
    with pytest.raises(ConversationError, match="load it first"):
        await add(FileStore(path), "one", conversation=Conversation())
    assert path.read_text() == "Dear diary"


async def test_of_two_writers_the_second_is_refused(path):
    await add(FileStore(path), "one")
    late = FileStore(path)
    conversation = late.load()
    await add(FileStore(path), "two")
    with pytest.raises(ConversationError, match="load it first"):
        await add(late, "other", conversation=conversation)
    assert notes(path) == ["one", "two"]


async def test_another_conversation_or_another_course_of_this_one_is_refused(path):
    store = FileStore(path)
    conversation = await add(store, "one")
    fork = conversation.copy()
    await add(store, "two", conversation=conversation)
    for other in (Conversation(), fork):
        with pytest.raises(ConversationError, match="another"):
            await add(store, "other", "more", conversation=other)
    assert notes(path) == ["one", "two"]


def test_an_unfinished_last_line_is_left_out_with_a_warning(tmp_path, caplog):
    path = tmp_path / "cut.json"
    path.write_text(Conversation().to_json() + "\n")
    FileStore(path).load()
    assert not caplog.records
    path.write_text(Conversation().to_json() + '\n{"type":"pro')
    assert not FileStore(path).load().entries
    assert "cut.json ends in an unfinished line" in caplog.text


async def test_a_run_that_is_refused_at_once_creates_no_file(make_agent, tmp_path):
    with pytest.raises(ConversationError, match="needs a prompt"):
        await make_agent().run(None, store=FileStore(tmp_path / "mistyped.jsonl"))
    assert not (tmp_path / "mistyped.jsonl").exists()


@pytest.mark.parametrize("conversation", [None, Conversation()])
async def test_warming_the_prefix_alone_saves_nothing(make_agent, path, conversation):
    assert await make_agent(system="A rule. " * 1_000).warm(conversation, store=FileStore(path))
    assert not path.exists()


async def test_zeros_in_the_place_of_any_end_of_a_write_cost_only_that_entry(path):
    await add(FileStore(path), "one")
    acknowledged = path.stat().st_size
    await add(FileStore(path), "三")
    whole = path.read_bytes()
    for start in range(acknowledged, len(whole)):
        for rest in (b"", whole[start + 1 :], b"}\n{\0\0"):  # a later block of the write may have reached the disk
            path.write_bytes(whole[:start] + b"\0" * 150 + rest)
            await add(FileStore(path), "next")
            assert notes(path) == ["one", "next"]


async def test_zeros_among_acknowledged_entries_are_an_error_and_nothing_is_cut_off(path):
    await add(FileStore(path), "one", "two", "three")
    path.write_bytes(damaged := path.read_bytes().replace(b"one", b"\0\0\0"))
    with pytest.raises(ConversationError, match="entry 0"):
        FileStore(path).load()
    assert path.read_bytes() == damaged
