import pytest
from plans import ask, following
from pydantic import BaseModel

from warmloop import Conversation, fork_tool
from warmloop.testing import Call, Reply, Say, Use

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


async def test_after_a_lapse_the_context_is_written_once_for_all_forks(api, make_agent):
    api.script = following(Go=[Reply(*[ask("fork", "Part")] * 4)], Part=[Say("Fine")])
    agent = make_agent(tools=[fork_tool("fork", "Forks.", read_only=True, needs_approval=True)])
    paused = await agent.run(REPORT)
    api.clock.advance(7200), api.requests.clear()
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
