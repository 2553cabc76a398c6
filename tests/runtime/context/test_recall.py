"""What is left of the history after a summary: the user's words, and `search_history`."""

import json
import random
import re
import runpy
from pathlib import Path

import anyio
import pytest
from long_kit import DELIVERIES, SYSTEM, filler, logged, said, turns, was_read

from warmloop import Compaction, Content, Conversation, ModelError, Tool, events
from warmloop.conversation.blocks import text_of
from warmloop.conversation.entries import Summary, Withdrawal
from warmloop.testing import Call, Fail, Reply, Say, Use
from warmloop.tools.search.passages import Passages

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


class Chat:
    """A conversation that is reloaded before each run, with an endpoint that rejects what is `banned`."""

    def __init__(self, api, agent):
        self.api, self.agent, self.conversation, self.banned = api, agent, Conversation(), None
        api.expect, api.summary = {"rewrites": None}, Say("<summary>Things were done.</summary>")

    async def say(self, prompt, *steps):
        """The text of each result."""

        def reply(turn):
            if self.banned and self.banned in json.dumps(turn.body["messages"]):
                return Fail(400, message="Blocked by policy")
            return [*steps, Say("Done")][min(turn.step, len(steps))]

        self.api.script, heard = reply, []
        self.conversation = Conversation.from_json(self.conversation.to_json())
        await self.agent.run(prompt, self.conversation, on_event=heard.append)
        return [text_of(each.content) for each in heard if isinstance(each, events.CallFinished)]

    async def compact(self):
        await self.say("Talk", Say(filler(2_000)))
        await self.say("Stop")
        assert await self.agent.compact(self.conversation)

    async def search(self, query):
        return (await self.say("Look it up", Call("search_history", {"query": query})))[-1]

    async def read(self, key, **more):
        return (await self.say("Open it", Call("read_result", {"id": key, **more})))[-1]

    @property
    def quotes(self):
        return logged(self.conversation, Summary)[-1].quotes


def file(arguments):
    return Content([{"type": "text", "text": FILES[name]} for name in arguments["names"]])


FILES = {
    "long": f"{filler(3_000)} The vault's code is QX-20-31. {filler(500)}",
    "other": "Invoices QX-31-20 and QX-20-310 were paid. 倉庫の鍵は青い箱の中。",
    "bad": "The card is 4111.",
}


def fetch(*names, **more):
    return Use("file", {"names": list(names), **more})


@pytest.fixture
def chat(api, make_agent):
    def make(**settings):
        tools = [Tool("file", "Read files.", {"type": "object"}, file)]
        return Chat(api, make_agent(**{"system": SYSTEM, "tools": tools, "max_result_tokens": 1_500} | settings))

    return make


@pytest.mark.parametrize("delivery", DELIVERIES)
async def test_the_model_finds_what_a_summary_lost_and_opens_it(api, chat, delivery):
    chat = chat(delivery=delivery)
    await chat.say("Go", fetch("long"), fetch("other", why="first line\nzebra crossing"), Say("The auditor is Ngozi."))
    await chat.compact()
    start = len(turns(api))

    first = (await chat.search("QX-20-31 vault")).splitlines()[0]
    key, offset = re.match(r'\[id "(\w+)", offset (\d+), from file\]', first).groups()
    assert "code is QX-20-31." in first
    assert "code is QX-20-31." in await chat.read(key, offset=int(offset))
    assert "search_history searches the whole conversation" in said(turns(api)[start])
    assert was_read(turns(api)[start]) > len(SYSTEM) / 2.5
    assert "Ngozi" in await chat.search("who are the auditors?")
    assert "zebra crossing" in await chat.search("zebra")
    assert "青い箱" in await chat.search("倉庫の鍵")


@pytest.mark.parametrize("delivery", ["reference", "eager"])
async def test_the_apis_own_compaction_brings_the_search_too(api, chat, delivery):
    chat = chat(delivery=delivery, compaction=Compaction(trigger_tokens=50_000, server=True))
    await chat.say("Go", fetch("other"), Say(filler(55_000)))
    assert "were paid" in await chat.search("invoices")
    assert "were paid" not in said(turns(api)[-2])


async def test_an_imported_history_can_be_searched_and_keeps_the_users_words(chat):
    chat = chat()
    messages = [{"role": "user", "content": "Call me Ada"}, {"role": "assistant", "content": "Your seat is 14C."}]
    chat.conversation = Conversation.from_messages(messages)
    await chat.compact()
    assert chat.quotes[0] == "Call me Ada"
    assert "14C" in await chat.search("seat")


async def test_an_agent_without_tools_gets_the_search_only_once_it_is_needed(api, chat):
    chat = chat(tools=[], compaction=None)
    await chat.say("My locker is number 88", Say("Noted, the blue locker."))
    assert "tools" not in turns(api)[-1].body
    await chat.compact()
    assert "blue locker" in await chat.search("locker")


async def test_a_search_sees_only_its_own_conversation_and_takes_any_query(chat):
    one = chat()
    await one.say("Go", fetch("other"))
    await one.search("invoices")
    other = Chat(one.api, one.agent)
    await other.say("Hello")
    for query in ("invoices", "", "?*(", "x" * 50_000):
        assert await other.search(query) == "Nothing in this conversation matches."


async def test_the_first_and_the_latest_messages_stay_word_for_word_through_summaries(api, chat):
    chat = chat(compaction=Compaction(prompt_tokens=300))
    rules = [f"Rule {number}: {filler(40)}" for number in range(6)]
    for rule in (*rules[:3], filler(400)):
        await chat.say(rule)
    await chat.compact()
    for rule in rules[3:]:
        await chat.say(rule)
    await chat.compact()
    await chat.say("Next")
    assert [each for each in chat.quotes if each.startswith("Rule")] == [rules[0], *rules[4:]]
    assert [said(turns(api)[-1]).count(each) for each in rules] == [1, 0, 0, 0, 1, 1]
    assert "not new requests" in said(turns(api)[-1])


async def test_a_cancelled_request_is_never_quoted_and_is_found_as_cancelled(api, chat):
    async def cancel(arguments):
        scope.cancel()
        await anyio.sleep_forever()

    chat = chat(tools=[Tool("wipe", "Wipe.", {"type": "object"}, cancel)])
    with anyio.CancelScope() as scope:
        await chat.say("Delete the archive", Call("wipe"))
    await chat.compact()
    await chat.say("Next")
    assert "Delete the archive" not in said(turns(api)[-1])
    key = re.match(r'\[id "(\w+)", offset 0, from the user, who then cancelled it', await chat.search("archive"))[1]
    assert "cancelled" in await chat.read(key)


async def test_what_was_withdrawn_never_comes_back(api, chat):
    chat = chat()
    chat.banned = "4111"
    with pytest.raises(ModelError):
        await chat.say("Charge my card 4111")
    await chat.say("Go", fetch("bad", "other"), fetch("other", card="4111"))
    chat.banned, start = None, len(api.requests)
    await chat.compact()
    assert await chat.search("card") == "Nothing in this conversation matches."
    for key in list(chat.conversation.state.archive.records):
        await chat.read(key)
    assert "Invoices" in said(turns(api)[-1])
    assert not any(re.search(r"\b4111\b", said(each)) for each in api.requests[start:])


@pytest.mark.parametrize("by", ["search", "read"])
async def test_a_rejected_excerpt_or_page_takes_its_source_out_of_reach(chat, by):
    chat = chat()
    await chat.say("Go", fetch("long"), fetch("other"))
    key = next(key for key, each in chat.conversation.state.archive.records.items() if each.shown)
    chat.banned = "code is QX"
    await (chat.search("vault invoices") if by == "search" else chat.read(key, find="vault"))
    assert "QX-20-31." not in await chat.search("vault")
    assert "Invoices" in await chat.search("invoices")
    for key in list(chat.conversation.state.archive.records):
        assert "code is QX" not in await chat.read(key)


async def test_a_quote_that_is_rejected_later_is_withdrawn_alone_and_for_good(api, chat):
    chat = chat()
    for prompt in ("Be brief", "My card is 4111"):
        await chat.say(prompt)
    await chat.compact()
    chat.banned = "card is 4111"
    await chat.say("Next")
    assert all(each in said(turns(api)[-1]) for each in ("Be brief", "Things were done"))
    await chat.compact()
    assert chat.quotes[:2] == ("Be brief", "Talk")
    assert "4111" not in await chat.search("card")


@pytest.mark.parametrize("earlier", [["long"], ["long", "bad"]])
async def test_a_rejected_long_result_takes_its_earlier_copy_with_it(chat, earlier):
    chat = chat()
    await chat.say("Go", fetch(*earlier), fetch("other"))
    await chat.compact()
    chat.banned = FILES["long"][:2_000]
    await chat.say("Again", fetch("long"))
    chat.banned = None
    assert await chat.search("vault") == "Nothing in this conversation matches."
    assert "Invoices" in await chat.search("invoices")


async def test_what_was_declined_leaves_once_and_before_a_summary(api, chat):
    chat = chat()
    await chat.say("Hello", Say(filler(2_000)))
    await chat.say("Read my file", fetch("bad"), Reply(stop_reason="refusal"))
    start = len(api.requests)
    assert await chat.agent.compact(chat.conversation)
    assert await chat.search("card") == "Nothing in this conversation matches."
    assert "from the user] Read my file" in await chat.search("Read my file")
    assert len(logged(chat.conversation, Withdrawal)) == 1
    assert not any("card is 4111" in said(each) for each in api.requests[start:])


@pytest.mark.parametrize("query", ["order", "never email"])
async def test_a_refusal_after_a_search_costs_none_of_its_hits(chat, query):
    chat = chat()
    await chat.say("Never email about an order", Say("The order is 77."))
    await chat.compact()
    await chat.say("Find it", Call("search_history", {"query": query}), Reply(stop_reason="refusal"))
    await chat.compact()
    assert chat.quotes[0] == "Never email about an order"
    assert "is 77" in await chat.search("order")


async def test_a_declined_page_takes_its_long_result_out_of_reach(chat):
    chat = chat()
    await chat.say("Go", fetch("long"))
    key = next(key for key, each in chat.conversation.state.archive.records.items() if each.shown)
    await chat.say("Open it", Call("read_result", {"id": key, "find": "vault"}), Reply(stop_reason="refusal"))
    assert "nothing to read" in await chat.read(key)


@pytest.mark.parametrize("fate", ["rejected", "declined"])
async def test_a_withdrawn_prompt_leaves_an_answered_one_with_the_same_words(chat, fate):
    chat = chat()
    await chat.say("In euros only")
    prompt = [{"type": "text", "text": text} for text in ("In euros only", "Card 4111")]
    if fate == "rejected":
        chat.banned = "Card 4111"
        with pytest.raises(ModelError):
            await chat.say(prompt)
    else:
        await chat.say(prompt, Reply(stop_reason="refusal"))
    await chat.compact()
    assert chat.quotes == ("In euros only", "Talk")


async def test_an_unread_steer_is_cancelled_with_its_run(api, chat):
    async def cancel(arguments):
        await stream.steer("And the backups")
        scope.cancel()
        await anyio.sleep_forever()

    chat, api.script = chat(tools=[Tool("wipe", "Wipe.", {"type": "object"}, cancel)]), [Call("wipe")]
    with anyio.CancelScope() as scope:
        async with chat.agent.stream("Delete the archive", chat.conversation) as stream:
            async for _ in stream:
                pass
    await chat.compact()
    assert chat.quotes == ("Talk",)
    assert "who then cancelled it] And the backups" in await chat.search("backups")


def test_a_literal_leads_however_many_passages_score_higher():
    passages = Passages()
    passages.extend(["blocked 10.3.7.2 today", "10.3.7.20 10.3.7.21", *["10.2.7.3 10.7.3.2 10.3.2.7"] * 600])
    assert passages.search("10.3.7.2")[:2] == [0, 1]


async def test_planted_facts_are_found_among_lines_with_the_same_words(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    benchmark = runpy.run_path(str(BENCHMARKS / "long_recall.py"))
    facts = benchmark["facts"](random.Random(5), 40)
    conversation = await benchmark["plant"](facts, summaries=4, calls=2)
    answers = await benchmark["ask"](conversation, [each.query for each in facts] + [each.value for each in facts])
    found = [f"{fact.value}." in answer for fact, answer in zip(facts * 2, answers, strict=True)]
    assert sum(found[:40]) >= 38
    assert all(found[40:])
