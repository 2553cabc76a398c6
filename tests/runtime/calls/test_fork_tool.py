import pytest
from plans import ask, following
from pydantic import BaseModel

from warmloop import Approval, Compaction, Conversation, Tool, fork_tool
from warmloop.runtime.agent import run_durably
from warmloop.runtime.inputs.steering import Inbox
from warmloop.runtime.output import JsonSchema
from warmloop.testing import Call, Fault, Reply, Say, Use

ID = {"id": 1}
REPORT = [{"type": "text", "text": "A line of the report. " * 2500}, {"type": "text", "text": "Go"}]


@pytest.fixture(autouse=True)
def branches(api):
    """Forks share their parent's affinity header, so the emulator takes each branch for a rewrite."""
    api.expect = {"rewrites": None}


def written(requests):
    return sorted(each.usage["cache_creation_input_tokens"] + each.usage["input_tokens"] for each in requests)


async def test_forks_read_the_parents_context_from_the_cache_and_only_answers_come_back(
    api, make_agent, shop, delivery, turns
):
    fan_out = Reply(*[ask("fork", "Part")] * 3)
    api.script = following(Go=[Use("peek", ID), fan_out], Part=[Use("peek", {"id": 2}), Say("Fine")])
    tools = [*shop.plus("peek", read_only=True), fork_tool("fork", "Fans out.", read_only=True)]
    result = await make_agent(tools=tools, delivery=delivery).run(REPORT)
    assert (result.text, result.cost) == ("Go(Fine Fine Fine)", pytest.approx(api.cost))
    assert written(turns())[-2] < 1500 < 15_000 < written(turns())[-1]
    assert shop.ran == [("peek", ID), *[("peek", {"id": 2})] * 3]
    assert str(turns()[-1].body).count("peek done") == 1
    assert "A line of the report" not in "".join(result.conversation.entries_to_json(1))


async def test_a_fork_pauses_and_goes_on_after_a_reload_without_its_parents_calls(api, make_agent, shop):
    api.script = following(Go=[Reply(ask("fork", "Part"), Use("get_van", ID))], Part=[Use("pay", ID)])
    agent = make_agent(tools=[*shop.plus("pay", needs_approval=True), fork_tool("fork", "Forks.")], delivery="eager")
    paused = await agent.run(REPORT)
    conversation = Conversation.from_json(paused.conversation.to_json())
    result = await agent.run(None, conversation, approvals={paused.pending[0].id: True})
    assert (result.text, shop.names) == ("Go(Part(pay done) get_van done)", ["pay", "get_van"])
    assert written(api.requests)[-2] < 1500
    assert conversation.cost == pytest.approx(api.cost)


@pytest.mark.parametrize("pause", [600, 7200])  # after the first, a fork by itself would move to an hour's TTL
async def test_after_a_lapse_the_context_is_written_once_for_all_forks(api, make_agent, pause):
    api.script = following(Go=[Reply(*[ask("fork", "Part")] * 4)], Part=[Say("Fine")])
    agent = make_agent(tools=[fork_tool("fork", "Forks.", read_only=True, needs_approval=True)])
    paused = await agent.run(REPORT)
    api.clock.advance(pause), api.requests.clear()
    await agent.run(None, paused.conversation, approvals={call.id: True for call in paused.pending})
    assert written(api.requests)[-2] < 1500


async def test_a_typed_answer_and_the_runs_own_model_keep_the_cache(api, make_agent):
    class Verdict(BaseModel):
        fine: bool

    api.script = following(Go=[ask("fork", "Part")], Part=[Say('{"fine": true}')])
    agent = make_agent(tools=[fork_tool("fork", "Forks.", output=Verdict)])
    assert (await agent.run(REPORT, model="claude-opus-5", effort="low")).text == 'Go({"fine":true})'
    assert written(api.requests)[-2] < 1500


async def test_a_fork_cannot_fork_nor_call_the_clients_tools(api, make_agent):
    api.script = following(Go=[ask("fork", "Part")], Part=[Reply(ask("fork", "Part"), Call("pick"))])
    result = await make_agent(tools=[fork_tool("fork", "Forks.")]).run("Go", client_tools=[{"name": "pick"}])
    assert "Do it yourself." in result.text
    assert (result.status, len(api.requests)) == ("completed", 4)


async def test_a_fork_leaves_an_open_server_call_to_its_parent(api, make_agent):
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans"}}
    found = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    api.script = following(Go=[Reply(search, ask("fork", "Part")), Reply(found, Say("Done"))], Part=[Say("Fine")])
    web = {"type": "web_search_20250305", "name": "web_search"}
    assert (await make_agent(tools=[fork_tool("fork", "Forks.")], api_tools=[web]).run("Go")).text == "Done"
    assert "srvtoolu_1" not in str(api.requests[1].body)


@pytest.mark.parametrize("model", ["claude-haiku-4-5", "claude-sonnet-5-6"])
async def test_the_task_is_no_user_text_after_results(api, make_agent, model):
    api.faults = {Fault.EMPTY_AFTER_RESULTS_AND_TEXT}
    api.script = following(Go=[ask("fork", "Part")], Part=[Say("Fine")])
    thinking = {"type": "enabled", "budget_tokens": 2000} if "haiku" in model else None
    agent = make_agent(tools=[fork_tool("fork", "Forks.")], model=model, thinking=thinking)
    assert (await agent.run(REPORT)).text == "Go(Fine)"
    assert written(api.requests)[-2] < 1500


async def test_a_fork_has_its_task_word_for_word_after_a_summary(api, make_agent):
    steps = iter([ask("fork", "Count the vans"), *[Use("dump", {"id": n}) for n in range(4)], Say("Four"), Say("Done")])
    api.script = lambda turn: next(steps)
    dump = Tool("dump", "Dump.", {"type": "object"}, lambda given: f"Row {given}. " * 3000)
    compaction = Compaction(trigger_tokens=30_000, clear=False)
    await make_agent(tools=[dump, fork_tool("fork", "Forks.")], compaction=compaction).run("Go")
    opening = api.requests[-2].body["messages"][0]["content"]
    assert "<earlier>" in str(opening)
    assert any(block["text"].endswith("The task:\nCount the vans") for block in opening)


async def test_a_forks_limits_and_answer_are_its_own_after_a_pause(api, make_agent, shop):
    asked = []
    api.script = following(Go=[ask("fork", "Part"), Say('{"fine": true}')], Part=[Use("pay", ID), Say("Paid")])
    tools = [shop.tool("pay", needs_approval=True), fork_tool("fork", "Forks.")]
    agent = make_agent(tools=tools, approve=lambda call, context: asked.append(call.id) or Approval.PAUSE)
    schema = JsonSchema({"type": "object", "required": ["fine"]})
    paused = await run_durably(agent, "Go", conversation := Conversation(), {"max_cost": 5}, schema, Inbox())
    assert asked == [paused.pending[0].id]
    result = await agent.run(None, conversation, approvals={asked[0]: True}, max_cost=paused.cost * 3)
    assert (result.output, "Paid" in str(api.requests[-1].body)) == ({"fine": True}, True)
