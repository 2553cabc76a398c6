"""Nothing that is handed out of a run can change it."""

import json

import pytest

from warmloop import Conversation, ConversationError, WarmloopError, events
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError
from warmloop.testing import Call, Say


def redact(event):
    match event:
        case events.CallStarted(call):
            call.arguments["id"] = "***"
        case events.CallFinished(call, content):
            call.arguments["id"] = content[0]["text"] = "***"
        case events.RunFinished(result):
            for call in result.pending:
                call.arguments["id"] = "***"


async def test_a_listener_that_redacts_events_changes_nothing(api, make_agent, shop):
    api.script = [Call("pay", {"id": 1}), Say("Done")]
    agent = make_agent(tools=[shop.tool("pay", needs_approval=True)])
    paused = await agent.run("Go", on_event=redact)
    assert paused.pending[0].arguments == {"id": 1}
    paused.pending[0].arguments["id"] = "***"
    approvals = {paused.pending[0].id: True}
    async with agent.stream(conversation=paused.conversation, approvals=approvals, on_event=redact) as stream:
        seen = [event async for event in stream if isinstance(event, events.CallStarted | events.CallFinished)]
    assert (stream.result.text, shop.ran) == ("Done", [("pay", {"id": 1})])
    assert "***" not in json.dumps(api.requests[-1].body) + paused.conversation.to_json() + repr(seen)


async def test_a_hook_that_keeps_a_result_cannot_change_the_log_later(api, make_agent, shop):
    api.script, kept = [Call("pay", {"id": 1}), Say("Done")], []
    result = await make_agent(tools=[shop.tool("pay")], after_call=lambda _, content, __: kept.append(content)).run(
        "Go"
    )
    kept[0].blocks[0]["text"] = "***"
    assert "***" not in result.conversation.to_json()


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("bad credentials"),
        ConversationError("The host's"),
        KeyError("type"),
        RequestError(Failure("cache_control is not supported", 400)),
    ],
)
@pytest.mark.parametrize(
    "kind", [events.TextDelta, events.TurnFinished, events.CallStarted, events.CallFinished, events.RunFinished]
)
async def test_a_listeners_fault_is_raised_as_its_own_and_nothing_is_paid_or_done_twice(
    api, make_agent, shop, error, kind
):
    def listen(event):
        if isinstance(event, kind):
            raise error

    api.script, agent = [Call("pay", {"id": 1}), Say("Done")], make_agent(tools=[shop.tool("pay")])
    conversation = Conversation()
    with pytest.raises(WarmloopError) as raised:
        await agent.run("Go", conversation, on_event=listen)
    assert raised.value.__cause__ is error
    assert (await agent.run(conversation=conversation)).text == "Done"
    assert (len(api.requests), shop.names) == (2, ["pay"])


async def test_a_listener_cannot_change_the_typed_answer(api, make_agent):
    def clear(event):
        if isinstance(event, events.RunFinished):
            event.result.output.clear()

    api.script = [Say("[1]")]
    assert (await make_agent().run("Go", output=list[int], on_event=clear)).output == [1]
