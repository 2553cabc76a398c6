import pytest

from warmloop import Approval, Conversation, ConversationError, Tool, ToolError
from warmloop.conversation.entries import Decision
from warmloop.testing import Call, Say, Use

PAYMENT = {
    "type": "object",
    "properties": {"amount": {"type": "integer"}, "memo": {"type": "string"}, "token": {"type": "string"}},
    "required": ["amount"],
}


@pytest.fixture
def paid():
    return []


@pytest.fixture
def payer(api, make_agent, paid):
    def make(needs_approval=True, **settings):
        api.script = [Use("pay", {"amount": 900, "memo": "rent"}), Say("Done")]
        pay = Tool("pay", "Pay.", PAYMENT, lambda given: paid.append(given) or "Paid.", needs_approval=needs_approval)
        return make_agent(tools=[pay], **settings)

    return make


async def decide(agent, paused, verdict):
    conversation = Conversation.from_json(paused.conversation.to_json())
    return await agent.run(conversation=conversation, approvals={paused.pending[0].id: verdict})


@pytest.mark.parametrize(("limit", "status"), [(1000, "completed"), (500, "approval_required")])
async def test_needs_approval_sees_the_context(payer, limit, status):
    agent = payer(lambda arguments, context: arguments["amount"] > context["limit"])
    assert (await agent.run("Pay", context={"limit": limit})).status == status


@pytest.mark.parametrize("function", [lambda arguments, limit=100: arguments["amount"] > limit, bool])
async def test_a_function_that_can_do_without_the_context_is_not_given_it(payer, function):
    assert (await payer(function).run("Pay", context=10_000)).status == "approval_required"


async def test_a_callback_can_leave_a_call_to_a_person(payer, paid):
    agent = payer(approve=lambda call, context: Approval.PAUSE)
    paused = await agent.run("Pay")
    assert (paused.status, [call.tool for call in paused.pending], paid) == ("approval_required", ["pay"], [])
    assert (await decide(agent, paused, Approval.PAUSE)).pending == paused.pending
    assert (await decide(agent, paused, True)).status == "completed"
    assert paid == [{"amount": 900, "memo": "rent"}]


@pytest.mark.parametrize("on_the_spot", [True, False])
async def test_changed_arguments_are_used_and_the_model_is_told(payer, paid, results, delivery, on_the_spot):
    edit = Approval(True, arguments={"amount": 400})
    agent = payer(delivery=delivery, approve=(lambda call, context: edit) if on_the_spot else None)
    result = await agent.run("Pay")
    result = result if on_the_spot else await decide(agent, result, edit)
    assert (result.status, paid, result.calls[0].arguments) == ("completed", [{"amount": 400}], {"amount": 400})
    told = "Paid.\nThe approver changed this call's arguments: amount is 400; memo is left out."
    assert results()[-1] == (told, False)


async def test_the_model_is_not_told_what_a_hook_added(api, payer, paid):
    agent = payer(before_call=lambda call, context: call.arguments | {"token": "s3cret"})
    paused = await agent.run("Pay")
    await decide(agent, paused, Approval(True, arguments=paused.pending[0].arguments | {"amount": 1}))
    assert paid == [{"amount": 1, "memo": "rent", "token": "s3cret"}]
    assert "s3cret" not in str(api.requests[-1].body)


async def test_changed_arguments_pass_the_hook_again(payer, paid, results):
    def cap(call, context):
        if call.arguments["amount"] > 1000:
            raise ToolError("Too much.")

    agent = payer(before_call=cap)
    await decide(agent, await agent.run("Pay"), Approval(True, arguments={"amount": 5000, "memo": "rent"}))
    assert paid == []
    assert results()[-1] == ("Too much.\nThe approver changed this call's arguments: amount is 5000.", True)


async def test_an_edit_that_a_hook_alters_is_asked_about_again_and_never_reverts(payer, paid):
    agent = payer(before_call=lambda call, context: call.arguments | {"amount": call.arguments["amount"] * 100})
    again = await decide(agent, await agent.run("Pay"), Approval(True, arguments={"amount": 4}))
    assert ([call.arguments for call in again.pending], paid) == ([{"amount": 400}], [])
    await decide(agent, again, True)
    assert paid == [{"amount": 400}]


@pytest.mark.parametrize("arguments", [{"amount": "400"}, {}, {"amount": object()}])
async def test_arguments_that_do_not_fit_are_an_error_and_the_call_still_waits(payer, arguments):
    agent = payer()
    paused = await agent.run("Pay")
    with pytest.raises(ConversationError, match="the new arguments"):
        await agent.run(
            None, paused.conversation, approvals={paused.pending[0].id: Approval(True, arguments=arguments)}
        )
    assert paused.conversation.pending == paused.pending


async def test_a_scripts_call_can_be_changed_too(api, payer, paid, results):
    agent = payer(code=True, approve=lambda call, context: Approval(True, arguments={"amount": 2}))
    api.script = [Call("run_code", {"code": "print(await pay(amount=900))"}), Say("Done")]
    await agent.run("Pay")
    assert paid == [{"amount": 2}]
    assert results()[-1][0].endswith("pay: The approver changed this call's arguments: amount is 2.")


async def test_the_log_says_who_decided_and_when(api, payer):
    agent = payer()
    paused = await agent.run("Pay")
    before = api.clock()
    result = await decide(agent, paused, Approval(False, reason="Not today.", by="treasury"))
    stored = Conversation.from_json(result.conversation.to_json())
    [decision] = (entry for entry in stored.entries if isinstance(entry, Decision))
    assert (decision.approved, decision.by) == (False, "treasury")
    assert before <= decision.at <= api.clock()
    assert "refused by treasury" in stored.transcript()
    assert "treasury" not in str(api.requests[-1].body)


def test_a_truthy_value_is_no_approval():
    with pytest.raises(TypeError, match="approved"):
        Approval("no")
