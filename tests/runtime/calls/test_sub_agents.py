import anyio
import pytest
from plans import ask, following
from pydantic import BaseModel

from warmloop import (
    Agent,
    Approval,
    CallContext,
    Catalog,
    ConfigError,
    Conversation,
    ConversationError,
    FileStore,
    ModelError,
    WarmloopError,
    events,
    fork_tool,
    tool,
)
from warmloop.conversation.entries import Nested, Note
from warmloop.runtime.calls.children import MAX_DEPTH
from warmloop.testing import Call, Fail, Reply, Say, Use
from warmloop.tools import Connector

ID = {"id": 1}


@pytest.fixture
def family(api, make_agent, shop):
    """A lead, whose child asks a grandchild to look at an order and pay for it."""

    def make(*, child=None, grandchild=None, **settings):
        api.script = following(
            Go=[ask("clerk", "Settle"), Use("list_order", ID)],
            Settle=[ask("cashier", "Pay")],
            Pay=[Use("get_order", ID), Use("pay", ID)],
            Stop=[],
        )
        common = {"delivery": settings.get("delivery", "auto")}
        cashier = make_agent(tools=shop.plus("pay", needs_approval=True), system="Pay.", **common | (grandchild or {}))
        clerk = make_agent(tools=[cashier.as_tool("cashier", "Pays.")], system="File.", **common | (child or {}))
        return make_agent(tools=[*shop.tools, clerk.as_tool("clerk", "Settles orders.")], **settings)

    return make


def reloaded(result):
    return Conversation.from_json(result.conversation.to_json())


def yes(call, context):
    return True


async def test_a_grandchilds_approval_is_decided_after_a_reload_and_nothing_is_repeated(api, family, shop, delivery):
    paused = await family(delivery=delivery).run("Go")
    [call] = paused.pending
    assert (paused.status, call.tool, call.id.count("/"), shop.names) == ("approval_required", "pay", 2, ["get_order"])

    sent = len(api.requests)
    assert (await family(delivery=delivery).run(None, reloaded(paused))).pending == (call,)
    assert len(api.requests) == sent

    result = await family(delivery=delivery).run(None, reloaded(paused), approvals={call.id: True})
    assert (result.status, shop.names) == ("completed", ["get_order", "pay", "list_order"])
    assert paused.cost + result.cost == pytest.approx(api.cost) == result.conversation.cost
    assert "Settle(Pay(pay done))" in str(api.requests[-1].body)
    assert "get_order done" not in str(api.requests[-1].body)


async def test_a_run_goes_on_from_every_save_and_repeats_no_call(api, family, shop):
    class Snapshots(list):
        async def save(self, conversation):
            self.append((conversation.to_json(), shop.names))

    await family(approve=yes).run("Go", store=(saves := Snapshots()))
    for saved, before in dict(saves).items():
        shop.ran.clear()
        conversation = Conversation.from_json(saved)
        cost, bill = conversation.cost, api.cost
        assert (await family(approve=yes).run(None, conversation)).status == "completed"
        assert len({*before, *shop.names}) == len(before) + len(shop.names)
        assert conversation.cost - cost == pytest.approx(api.cost - bill)
    api.expect = {"rewrites": None}  # one conversation has had many futures


async def test_the_childs_conversation_is_stored_with_its_parents(family, tmp_path):
    result = await family(approve=yes).run("Go", store=FileStore(path := tmp_path / "chat.jsonl"))
    conversation = FileStore(path).load()
    child = conversation.child(result.calls[0].id)
    assert [message["role"] for message in child.messages()] == ["user", "assistant", "user", "assistant"]
    assert child.messages()[-1]["content"][0]["text"] == "Settle(Pay(pay done))"
    assert 0 < child.cost < conversation.cost
    assert "get_order" in conversation.transcript()
    assert "get_order" not in str(conversation.messages())
    with pytest.raises(ConversationError, match="no sub-agent"):
        conversation.child(result.calls[1].id)
    with pytest.raises(ConversationError, match="no open call"):
        conversation.append(Nested(result.calls[0].id, Note("Late.")))


async def test_an_approver_can_change_a_grandchilds_call(family, shop):
    paused = await family().run("Go")
    await family().run(None, reloaded(paused), approvals={paused.pending[0].id: Approval(True, arguments={"id": 2})})
    assert ("pay", {"id": 2}) in shop.ran


async def test_callbacks_are_asked_from_the_child_upwards(family, shop):
    asked = []

    def saying(verdict):
        return lambda call, context: asked.append((call.id.count("/"), context)) or verdict

    agent = family(grandchild={"approve": saying(Approval.PAUSE)}, approve=saying("Not today."))
    assert (await agent.run("Go", context="ann")).status == "completed"
    assert (asked, "pay" in shop.names) == ([(0, "ann"), (2, "ann")], False)


@pytest.mark.parametrize("how", ["denied_tools", "only_tools"])
@pytest.mark.parametrize("is_late", [False, True])
async def test_what_the_parent_denies_cannot_be_reached_through_a_child(api, family, shop, caplog, how, is_late):
    paused = await family().run("Go") if is_late else None
    agent = family(approve=yes, denied_tools=["pay"] if how == "denied_tools" else [])
    api.script = following(
        Go=[ask("clerk", "Settle")], Settle=[ask("cashier", "Pay")], Pay=[Call("pay", ID, blind=True)]
    )
    options = {"only_tools": ["clerk", "cashier"]} if how == "only_tools" else {}
    if paused:
        result = await agent.run(None, reloaded(paused), approvals={paused.pending[0].id: True}, **options)
    else:
        result = await agent.run("Go", **options)
    assert "no tool" in result.text.lower()
    assert "pay" not in shop.names


async def test_a_deny_rule_reaches_the_tools_that_the_api_runs_for_a_child(api, make_agent):
    child = make_agent(api_tools=[{"type": "web_search_20250305", "name": "web_search"}], system="Browse.")
    api.script = following(Go=[ask("browse", "Look")], Look=[])
    await make_agent(tools=[child.as_tool("browse", "Browses.")], denied_tools="web_search").run("Go")
    assert len(api.requests) == 3
    assert not any("web_search" in str(request.body) for request in api.requests)


async def test_a_child_with_no_client_uses_its_parents_and_gets_the_runs_context(api, make_agent):
    @tool
    def whoami(call: CallContext) -> str:
        """Name the user."""
        return call.context

    api.script = following(Go=[ask("child", "Who")], Who=[Use("whoami")])
    agent = make_agent(
        tools=[Agent(tools=[whoami], clock=api.clock).as_tool("child", "Helps.")], extra_headers={"x-key": "k"}
    )
    assert (await agent.run("Go", context="ann", extra_headers={"x-tenant": "7"})).text == "Go(Who(ann))"
    assert {(each.headers["x-tenant"], each.headers["x-key"]) for each in api.requests} == {("7", "k")}


async def test_the_parents_budget_pauses_a_child_and_a_resume_goes_on_inside_it(api, family, shop):
    agent = family(approve=yes, delivery="eager")
    await agent.run("Go")
    budget = sum(request.cost for request in api.requests[:2]) * 1.001
    api.clock.advance(7200), api.requests.clear(), shop.ran.clear()

    stopped = await agent.run("Go", max_cost=budget)
    assert (stopped.status, len(api.requests), shop.names) == ("max_cost", 3, ["get_order"])
    result = await agent.run(None, reloaded(stopped), max_cost=10)
    assert (result.status, shop.names) == ("completed", ["get_order", "pay", "list_order"])


@pytest.mark.parametrize(("own", "parents"), [(2, 100), (100, 2)])
async def test_a_child_that_stops_early_says_what_it_did(api, make_agent, shop, own, parents):
    api.script = following(
        Go=[ask("child", "Work")], Work=[Use(name, ID) for name in ("get_van", "create_van", "get_van")]
    )
    child = make_agent(tools=shop.tools, delivery="eager", max_turns=own)
    result = await make_agent(tools=[child.as_tool("child", "Works.")]).run("Go", max_turns=parents)
    assert result.text.startswith("Go(The sub-agent stopped early: max_turns. It had called get_van, create_van.")


async def test_a_cancellation_reaches_the_child_and_a_resume_goes_on_inside_it(api, make_agent, shop):
    async def slow(arguments):
        scope.cancel()
        await anyio.sleep_forever()

    api.script = following(Go=[ask("child", "Work")], Work=[Use("get_van", ID), Use("slow", ID)])
    agent = make_agent(tools=[make_agent(tools=shop.plus("slow", slow)).as_tool("child", "Works.")])
    with anyio.CancelScope() as scope:
        await agent.run("Go", conversation := Conversation())
    assert conversation.cost == pytest.approx(api.cost)
    assert "Work(This call was interrupted" in (await agent.run(None, conversation)).text
    assert shop.names == ["get_van"]


async def test_the_parents_tool_timeout_does_not_cut_a_child_short(api, make_agent, shop, skip_ahead):
    async def slow(arguments):
        skip_ahead(500)
        await anyio.sleep(0.01)
        return "done"

    api.script = following(Go=[ask("child", "Work")], Work=[Use("slow", ID), Use("slow", {"id": 2})])
    agent = make_agent(tools=[make_agent(tools=shop.plus("slow", slow)).as_tool("child", "Works.")])
    assert (await agent.run("Go")).text == "Go(Work(done))"


async def test_a_new_prompt_ends_a_paused_child_and_the_model_learns_what_it_did(api, family, shop):
    paused = await family().run("Go")
    result = await family().run("Stop", reloaded(paused))
    assert (result.status, result.pending, shop.names) == ("completed", (), ["get_order"])
    assert "the user spoke first. It had called cashier, get_order." in str(api.requests[-1].body)


async def test_a_steer_stops_a_childs_next_call(api, make_agent, shop):
    async def look(arguments):
        await stream.steer("Stop")

    api.script = following(Go=[ask("child", "Work")], Work=[Use("look", ID), Use("cancel_order", ID)], Stop=[])
    agent = make_agent(tools=[make_agent(tools=shop.plus("look", look)).as_tool("child", "Works.")])
    async with agent.stream("Go") as stream:
        _ = [event async for event in stream]
    assert (stream.result.status, shop.names) == ("completed", [])
    assert "It had called look." in str(api.requests[-1].body)


async def test_an_outage_fails_the_run_and_a_resume_goes_on_inside_the_child(api, make_agent, shop):
    agent = make_agent(tools=[make_agent(tools=shop.tools, max_retries=0).as_tool("child", "Works.")])
    api.script = following(Go=[ask("child", "Work")], Work=[Use("get_van", ID), Fail(529)])
    with pytest.raises(ModelError) as raised:
        await agent.run("Go", conversation := Conversation())
    assert raised.value.conversation is conversation
    api.script = following(Go=[ask("child", "Work")], Work=[Use("get_van", ID)])
    assert (await agent.run(None, conversation)).text == "Go(Work(get_van done))"
    assert shop.names == ["get_van"]


async def test_a_rejection_of_the_childs_request_is_an_error_for_the_model(api, make_agent):
    api.script = following(Go=[ask("child", "Work")], Work=[Fail(403)])
    result = await make_agent(tools=[make_agent().as_tool("child", "Works.")]).run("Go")
    assert result.text == "Go(The sub-agent stopped early: the endpoint rejected its request. It had made no call.)"


async def test_read_only_children_run_together_and_write_their_prefix_once(api, make_agent, shop):
    arrived, everyone = [], anyio.Event()

    async def meet(arguments):
        arrived.append(arguments)
        if len(arrived) == 4:
            everyone.set()
        await everyone.wait()
        return "met"

    child = make_agent(tools=[shop.tool("meet", meet, read_only=True)], system="Be exact. " * 1000, tool_timeout=20)
    api.script = following(Go=[Reply(*[ask("child", "Meet")] * 4)], Meet=[Use("meet", ID)])
    result = await make_agent(tools=[child.as_tool("child", "Reads.")]).run("Go")
    assert result.text == f"Go({' '.join(['Meet(met)'] * 4)})"
    assert sum(request.usage["cache_creation_input_tokens"] > 2000 for request in api.requests) == 1
    assert result.cost == pytest.approx(api.cost)


async def test_one_childs_pause_lets_its_siblings_finish_and_holds_later_calls(api, make_agent, shop):
    child = make_agent(tools=[shop.tool("peek", read_only=True, needs_approval=lambda given: given["id"] == 1)])
    agent = make_agent(tools=[child.as_tool("child", "Reads."), shop.tool("save")])
    first = Reply(ask("child", "One"), ask("child", "Two"), ask("child", "One"), Use("save", ID))
    api.script = following(Go=[first], One=[Use("peek", ID)], Two=[Use("peek", {"id": 2})])
    paused = await agent.run("Go")
    assert (len({call.id for call in paused.pending}), shop.ran) == (2, [("peek", {"id": 2})])
    half = await agent.run(None, reloaded(paused), approvals={paused.pending[1].id: True})
    assert half.pending == paused.pending[:1]
    await agent.run(None, reloaded(half), approvals={half.pending[0].id: False})
    assert shop.names == ["peek", "peek", "save"]


async def test_a_child_that_is_called_read_only_is_kept_to_it(api, make_agent, shop):
    child = make_agent(tools=shop.plus("peek", read_only=True))
    assert not child.as_tool("child", "Works.").read_only
    api.script = following(Go=[ask("child", "Work")], Work=[Use("peek", ID), Call("cancel_order", ID, blind=True)])
    await make_agent(tools=[child.as_tool("child", "Reads.", read_only=True)]).run("Go")
    assert shop.names == ["peek"]


async def test_a_typed_answer_is_checked_and_passes_the_parents_hook(api, make_agent):
    class Stock(BaseModel):
        units: int

    seen = []
    api.script = following(Go=[ask("child", "Count")], Count=[Say('{"units": 3}')])
    counter = make_agent().as_tool("child", "Counts.", output=Stock)
    result = await make_agent(tools=[counter], after_call=lambda call, content, _: seen.append(call.tool)).run("Go")
    assert (result.text, seen) == ('Go({"units":3})', ["child"])


async def test_events_nest_and_those_at_the_top_add_up_to_the_cost(api, family, events_of):
    seen = await events_of(family(approve=yes), "Go")
    grandchilds = [e.event for e in seen if isinstance(e, events.ChildEvent) and isinstance(e.event, events.ChildEvent)]
    calls = [(each.tool, each.event.call.tool) for each in grandchilds if isinstance(each.event, events.CallStarted)]
    assert calls == [("cashier", "get_order"), ("cashier", "pay")]
    assert "".join(each.text for each in seen if isinstance(each, events.TextDelta)) == "Go(list_order done)"
    bills = (each.cost for each in seen if isinstance(each, events.TurnFinished | events.SideRequestFinished))
    assert sum(bills) == pytest.approx(api.cost)


async def test_a_listeners_fault_stops_the_child(family, shop):
    def listen(event):
        if isinstance(event, events.ChildEvent):
            raise ZeroDivisionError

    with pytest.raises(WarmloopError, match="on_event raised"):
        await family(approve=yes).run("Go", on_event=listen)
    assert shop.names == []


async def test_depth_is_bounded(api, make_agent):
    agent = make_agent()
    for _ in range(MAX_DEPTH + 2):
        agent = make_agent(tools=Catalog([agent.as_tool("deeper", "Goes on.")]))
    api.script = following(Dig=[ask("deeper", "Dig")])
    text = (await agent.run("Dig")).text
    assert text.startswith("Dig(" * (MAX_DEPTH + 1) + "This task can't be passed on")


async def test_a_script_can_call_a_child_but_not_wait_for_it(api, make_agent, shop):
    child = make_agent(tools=shop.plus("pay", needs_approval=True)).as_tool("child", "Works.")
    code = "print(await child(prompt='Look'))\nawait child(prompt='Pay')"
    api.script = following(Go=[Call("run_code", {"code": code})], Look=[Use("get_van", ID)], Pay=[Use("pay", ID)])
    result = await make_agent(tools=[child], code=True).run("Go")
    assert "Look(get_van done)" in result.text
    assert "call it directly" in result.text
    assert (result.status, reloaded(result).cost) == ("completed", pytest.approx(api.cost))


@pytest.mark.parametrize("options", [{"outptu": int}, {"output": {"type": "object"}}, {"read_only": "yes"}])
def test_a_wrong_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ConfigError), match=r"outptu|output|read_only"):
        Agent().as_tool("child", "Works.", **options)


async def test_the_same_prompt_after_an_outage_goes_on_inside_the_child(api, make_agent, shop):
    agent = make_agent(tools=[make_agent(tools=shop.tools, max_retries=0).as_tool("child", "Works.")])
    api.script = following(Go=[ask("child", "Work")], Work=[Use("create_van", ID), Fail(529)])
    with pytest.raises(ModelError):
        await agent.run("Go", conversation := Conversation())
    api.script = following(Go=[ask("child", "Work")], Work=[Use("create_van", ID)])
    assert (await agent.run("Go", conversation)).text == "Go(Work(create_van done))"
    assert shop.names == ["create_van"]


async def test_a_fan_out_passes_the_budget_by_ten_requests_at_most(api, make_agent):
    api.script = following(Go=[Reply(*[ask("child", "Work")] * 30)], Work=[Say("A long answer. " * 3000)])
    result = await make_agent(tools=[make_agent().as_tool("child", "Works.")]).run("Go", max_cost=0.1)
    assert (result.status, len(api.requests), result.cost) == ("max_cost", 11, pytest.approx(api.cost))


async def test_rules_that_a_child_cannot_keep_are_refused_before_anything_runs(api, make_agent):
    browser = make_agent(api_tools=[{"type": "web_search_20250305", "name": "web_search"}]).as_tool(
        "browse", "Browses."
    )
    with pytest.raises(ConfigError, match="web_search"):
        await make_agent(tools=[browser]).run("Go", only_tools=["browse"])
    assert not api.requests

    connectors = [Connector("crm", "https://crm.example/mcp")]
    child = Agent(connectors=connectors, allowed_tools="mcp__crm")
    with pytest.raises(ConfigError, match="read-only"):
        Agent(tools=[child.as_tool("crm", "Reads.", read_only=True)])
    with pytest.raises(ConfigError, match="read-only"):
        Agent(tools=[fork_tool("fork", "Forks.", read_only=True)], connectors=connectors, allowed_tools="mcp__crm")


async def test_what_the_api_ran_for_a_child_is_among_its_calls(api, make_agent):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    api.script = following(Go=[ask("child", "Work")], Work=[Reply(search, found, Say("So"), stop_reason="max_tokens")])
    child = make_agent(api_tools=[{"type": "web_search_20250305", "name": "web_search"}])
    assert "It had called web_search." in (await make_agent(tools=[child.as_tool("child", "Works.")]).run("Go")).text


async def test_no_write_races_a_call_that_a_childs_time_limit_cut_off(api, make_agent, shop, skip_ahead):
    async def slow(arguments):
        skip_ahead(200)
        await anyio.sleep_forever()

    child = make_agent(tools=[shop.tool("slow", slow)], max_seconds=100).as_tool("child", "Works.")
    api.script = following(Go=[Reply(ask("child", "Work"), Use("save", ID))], Work=[Use("slow", ID)])
    assert "may still be running" in (await make_agent(tools=[child, shop.tool("save")]).run("Go")).text
    assert shop.names == []


async def test_a_child_goes_on_when_its_tool_no_longer_has_an_output_type(api, make_agent, shop):
    child = make_agent(tools=[shop.tool("pay", needs_approval=True)])
    api.script = following(Go=[ask("child", "Work")], Work=[Use("pay", ID)])
    paused = await make_agent(tools=[child.as_tool("child", "Works.", output=int)]).run("Go")
    agent = make_agent(tools=[child.as_tool("child", "Works.")])
    assert (await agent.run(None, reloaded(paused), approvals={paused.pending[0].id: True})).status == "completed"
