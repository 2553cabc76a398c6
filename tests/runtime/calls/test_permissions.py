import json
import re

import anyio
import pytest

from warmloop import CallContext, Conversation, ConversationError, Tool, ToolCall, tool
from warmloop.policies.permissions import Permissions
from warmloop.testing import Call, Reply, Say, Search, Use


def third_party(server, name):
    return Tool(name, "", {}, print, server=server, third_party=True)


@pytest.mark.parametrize(
    ("rule", "server", "name", "allowed"),
    [
        ("mcp__git", "git", "log", True),
        ("mcp__git__*", "git", "log", True),
        ("mcp__git__log", "git", "log", True),
        ("mcp__git__get_*", "git", "get_log", True),
        ("mcp__git__get_*", "git", "push", False),
        ("mcp__git", "github", "log", False),
        ("mcp__git__*", "git__evil", "log", False),
        ("mcp__git__log", "git", "log_and_push", False),
        ("mcp__git__l.g", "git", "log", False),
        ("mcp__my_drive__*", "my drive", "log", True),
        ("log", "git", "log", False),
    ],
)
def test_allow_rules(rule, server, name, allowed):
    assert Permissions(allowed=(rule,)).allows(third_party(server, name)) is allowed


@pytest.mark.parametrize("rule", ["*", "mcp__*", "mcp__my drive", "mcp__my_drive", "mcp__*__delete_*", "delete.all"])
def test_deny_rules_beat_allow_rules(rule):
    assert Permissions(("mcp__my drive",), (rule,)).denies(third_party("my drive", "delete.all"))


async def test_a_third_party_tool_without_a_rule_stops_the_run(api, make_agent, shop, delivery):
    tools = shop.plus("push", server="git", third_party=True)
    api.script = [Use("mcp__git__push", {"id": 1}), Say("Pushed")]
    stopped = await make_agent(tools=tools, delivery=delivery).run("Go")
    assert (stopped.status, shop.ran) == ("approval_required", [])
    assert [(call.tool, call.arguments) for call in stopped.pending] == [("mcp__git__push", {"id": 1})]

    trusting = make_agent(tools=tools, delivery=delivery, allowed_tools="mcp__git__*")
    assert (await trusting.run(conversation=stopped.conversation)).text == "Pushed"
    assert shop.names == ["push"]


@pytest.mark.parametrize("narrowed", [False, True])
async def test_a_denied_tool_cannot_be_found_or_reached_by_any_route(
    api, make_agent, shop, results, delivery, narrowed
):
    tools = shop.plus("drop.tables", server="db")
    alias, real = tools[-1].wire_name, tools[-1].id
    wrapped = {"type": "tool_use", "id": "toolu_1", "name": "call_tool", "input": {"name": alias, "id": 1}}
    script = Call("run_code", {"code": f"await call_tool({real!r}, {{'id': 1}})"})
    api.script = [
        *([] if delivery == "eager" else [Search(f"drop tables {alias}")]),
        Reply(Call(alias, {"id": 1}, blind=True), Call(real, {"id": 1}, blind=True), wrapped, script),
        Say("I can't"),
    ]
    agent = make_agent(tools=tools, delivery=delivery, code=True, denied_tools=[] if narrowed else [real])
    await agent.run("Go", **({"only_tools": ["get_*"]} if narrowed else {}))

    assert shop.ran == []
    assert [is_error and "No tool named" in text for text, is_error in results()[-4:]] == [True] * 4
    shares_the_prefix = narrowed and delivery == "eager"
    assert ("Drop.tables" in json.dumps(api.requests[-1].body)) is shares_the_prefix


async def test_a_conversation_saved_with_an_approval_cannot_reach_a_tool_denied_since(api, make_agent, shop, delivery):
    tools = shop.plus("pay", needs_approval=True)
    api.script = [Use("pay", {"id": 1}), Use("get_van", {"id": 1}), Say("Done")]
    stopped = await make_agent(tools=tools, delivery=delivery).run("Go")
    api.expect = {"rewrites": int(delivery == "eager")}

    saved = Conversation.from_json(stopped.conversation.to_json())
    stricter = make_agent(tools=tools, delivery=delivery, denied_tools=["pay"])
    await stricter.run(conversation=saved, approvals={stopped.pending[0].id: True})
    assert shop.names == ["get_van"]


async def test_approvals_are_asked_together_and_each_covers_one_call(api, make_agent, shop, results):
    tools = shop.plus("pay", needs_approval=lambda arguments: arguments["id"] > 10)
    calls = [Call("pay", {"id": 1}), Call("pay", {"id": 20}), Call("get_van", {"id": 1}), Call("pay", {"id": 30})]
    api.script = [Reply(*calls), Call("pay", {"id": 20}), Say("Done")]
    stopped = await make_agent(tools=tools, delivery="eager").run("Go")
    assert [call.arguments["id"] for call in stopped.pending] == [20, 30]
    assert shop.ran == [("pay", {"id": 1})]

    first, second = stopped.pending
    elsewhere, saved = make_agent(tools=tools, delivery="eager"), Conversation.from_json(stopped.conversation.to_json())
    again = await elsewhere.run(conversation=saved, approvals={first.id: True, second.id: "Too much"})
    assert shop.ran[1:] == [("pay", {"id": 20}), ("get_van", {"id": 1})]
    assert results()[3] == ("The user refused this call. Too much", True)
    assert (again.status, again.pending[0].arguments) == ("approval_required", {"id": 20})
    with pytest.raises(ConversationError, match=first.id):
        await elsewhere.run(conversation=saved, approvals={first.id: True})


async def test_an_approval_does_not_cover_arguments_that_a_hook_has_since_changed(api, make_agent, shop):
    tools = [shop.tool("pay", needs_approval=True)]
    api.script = [Call("pay", {"id": 1}), Say("Done")]
    stopped = await make_agent(tools=tools).run("Go")
    meddling = make_agent(tools=tools, before_call=lambda call, context: {"id": 1_000})
    again = await meddling.run(conversation=stopped.conversation, approvals={stopped.pending[0].id: True})
    assert (again.pending, shop.ran) == ((ToolCall(stopped.pending[0].id, "pay", {"id": 1_000}),), [])


async def test_a_new_prompt_refuses_the_waiting_calls(api, make_agent, shop, results, delivery):
    api.script = [Use("pay", {"id": 1}), Say("As you wish")]
    agent = make_agent(tools=shop.plus("pay", needs_approval=True), delivery=delivery)
    stopped = await agent.run("Go")
    api.script = [Say("As you wish")]
    assert (await agent.run("No, don't", stopped.conversation)).text == "As you wish"
    assert (shop.ran, results()[-1]) == ([], ("The user refused this call.", True))


@pytest.mark.parametrize(("verdict", "runs"), [(True, 1), (False, 0), ("yes", 0), (1, 0), (None, 0)])
async def test_a_callback_approves_only_with_true(api, make_agent, shop, verdict, runs):
    async def approve(call, context):
        assert (call.tool, call.arguments, context) == ("pay", {"id": 1}, "ann")
        return verdict

    api.script = [Use("pay", {"id": 1}), Say("Done")]
    agent = make_agent(tools=shop.plus("pay", needs_approval=True), delivery="dispatch", approve=approve)
    assert (await agent.run("Go", context="ann")).status == "completed"
    assert len(shop.ran) == runs


async def test_two_hundred_tenants_share_one_prefix_and_nothing_else(api, make_agent, shop, turns):
    @tool(read_only=True)
    async def whoami(call: CallContext[dict]) -> str:
        """Say who the user is."""
        await anyio.sleep(0.01)
        return f"tenant-{call.context['number']}-"

    def model(turn):
        steps = [Use("whoami", {}), Call("cancel_order", {"id": 1}, blind=True)]
        return steps[turn.step] if turn.step < 2 else Say(turn.results[0].text)

    api.script, texts = model, {}

    async def serve(number):
        result = await agent.run(
            "Go",
            context={"number": number, "password": "hunter2"},
            background=f"You serve tenant-{number}-.",
            only_tools=["whoami", "cancel_*"] if number % 2 else ["whoami"],
            extra_headers={"X-Tenant": f"tenant-{number}-"},
        )
        texts[number] = result.text

    agent = make_agent(system="Be brief. " * 200, tools=[whoami, *shop.tools])
    async with agent, anyio.create_task_group() as tasks:
        for number in range(200):
            tasks.start_soon(serve, number)

    assert [number for number in range(200) if texts[number] == "cancel_order done"] == list(range(1, 200, 2))
    for request in turns():
        body = json.dumps(request.body)
        assert set(re.findall(r"tenant-\d+-", body)) == {request.headers["x-tenant"]}
        assert "hunter2" not in body
    assert sum(request.usage["cache_read_input_tokens"] == 0 for request in turns()) == 1


async def test_leaving_out_an_argument_is_no_way_round_an_approval(api, make_agent):
    @tool(needs_approval=lambda arguments: arguments["amount"] > 100)
    def refund(amount: int = 500) -> None:
        pass

    api.script = [Call("refund", {})]
    assert (await make_agent(tools=[refund]).run("Go")).status == "approval_required"
