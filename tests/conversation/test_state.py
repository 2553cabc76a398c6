"""The state, driven directly: what may come next, what the context becomes, and what counts as a rewrite."""

import pickle
from dataclasses import replace

import pytest

from warmloop import Bill, Conversation, ConversationError, Usage
from warmloop.conversation.blocks import text_block
from warmloop.conversation.context import Round
from warmloop.conversation.entries import (
    Answer,
    ApprovalRequest,
    Decision,
    Note,
    Prefix,
    Prompt,
    Repair,
    Reply,
    Start,
    Summary,
)

PREFIX = Prefix("model", "system", "", "eager", (), {}, {}, "eager", "digest")
PROMPT = Prompt((text_block("Go"),))
SERVER_CALL = {"type": "server_tool_use", "id": "srv", "name": "web_search", "input": {}}


def reply(*blocks, stop="end_turn"):
    return Reply({"content": list(blocks), "stop_reason": stop}, Bill(0, Usage(1), 0.5, 1))


def calls(*ids):
    return reply(*({"type": "tool_use", "id": each, "name": "t", "input": {}} for each in ids), stop="tool_use")


def log_of(*entries):
    conversation = Conversation()
    for entry in entries:
        conversation.append(entry)
    return conversation


OPEN = (PROMPT, PREFIX, calls("a", "b"))


@pytest.mark.parametrize(
    ("before", "entry", "why"),
    [
        ((), {"role": "user", "content": "Hi"}, "not a dict"),
        ((), "Hi", "not a str"),
        ((PROMPT,), reply(), "needs a prefix"),
        ((PROMPT,), Summary("s", None), "needs a prefix"),
        ((PROMPT, PREFIX), Answer("a", ()), "no open call"),
        ((PROMPT, PREFIX), Summary("s", 7), "isn't in it"),
        (OPEN, Answer("c", ()), "no open call"),
        (OPEN, Start("a.1", "t", {}), "no open call"),
        (OPEN, Decision("a", True), "nobody was asked"),
        (OPEN, reply(), "unanswered"),
        (OPEN, Summary("s", None), "unanswered"),
        (OPEN, Repair("why"), "unanswered"),
        (OPEN, PREFIX, "unanswered"),
        ((*OPEN, Answer("a", ())), Answer("a", ()), "its answer already"),
        ((*OPEN, Answer("a", ())), Start("a", "t", {}), "its answer already"),
        ((*OPEN, ApprovalRequest("a", "t", {}), Decision("a", False)), Start("a", "t", {}), "was denied"),
    ],
)
def test_an_illegal_move_is_refused_and_changes_nothing(before, entry, why):
    conversation = log_of(*before)
    with pytest.raises(ConversationError, match=why):
        conversation.append(entry)
    assert list(conversation.entries) == list(before)
    assert conversation.state == log_of(*before).state


def test_answers_enter_the_context_together_in_the_order_of_the_calls_and_before_other_input():
    state = log_of(*OPEN, Answer("b", ()), Note("later"), Answer("a", ())).state
    assert [item.entry for item in state.context[2:]] == [
        Round((Answer("a", ()), Answer("b", ())), False),
        Note("later"),
    ]


def test_calls_from_a_script_are_logged_but_stay_out_of_the_context():
    state = log_of(*OPEN, Start("a", "run_code", {}), Start("a.1", "t", {}), Answer("a.1", ())).state
    assert (len(state.context), [call.id for call in state.pending]) == (2, ["a", "b"])


@pytest.mark.parametrize(
    ("entries", "reasons"),
    [
        ([reply(text_block("Hi")), PROMPT], []),
        ([reply(stop="refusal"), PROMPT], []),
        ([replace(PREFIX, system="other", reason="system")], ["prefix"]),
        ([reply(text_block("Hi")), Summary("s", None)], ["compaction"]),
        ([reply({"type": "compaction", "content": "s"}, text_block("Hi"))], ["compaction"]),
        ([reply({"type": "compaction", "content": None}, stop="compaction")], []),
        ([Repair("why"), Repair("why", set_aside=("t",))], ["thinking_rejected", "tool_rejected"]),
        ([reply(SERVER_CALL, stop="pause_turn"), reply(stop="refusal")], ["turn_abandoned"]),
    ],
)
def test_each_rewrite_is_stated_with_its_reason(entries, reasons):
    rewrites = log_of(PROMPT, PREFIX, *entries).state.rewrites
    assert [(each.reason, each.prefix) for each in rewrites] == [(reason, PREFIX) for reason in reasons]


def test_a_pickle_taken_during_a_run_is_whole_and_free():
    conversation = log_of(*OPEN)
    with conversation.claimed(), (copy := pickle.loads(pickle.dumps(conversation))).claimed():
        assert (copy.id, copy.entries, copy.cost) == (conversation.id, conversation.entries, 0.5)
