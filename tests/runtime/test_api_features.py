import base64
import json
from datetime import date

import pytest
from pydantic import BaseModel, Field

from warmloop import Content, Tool, tool
from warmloop.testing import Call, Fail, Fault, Replay, Reply, Say, Use

PNG = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(b"\x89PNG" * 50_000).decode()}
IMAGE = {"type": "image", "source": PNG}
DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Terms"}}


class Refund(BaseModel):
    order: int = Field(gt=0)
    due: date


GOOD, BAD = '{"order": 7, "due": "2027-01-05"}', '{"order": -7, "due": "2027-01-05"}'


async def test_images_and_documents_pass_through_prompts_and_results(api, make_agent, shop, delivery):
    api.script = [Use("scan", {"id": 1}), Say("Seen")]
    agent = make_agent(tools=shop.plus("scan", lambda arguments: Content([IMAGE, DOCUMENT])), delivery=delivery)
    await agent.run([IMAGE, DOCUMENT, "What are these?"])
    messages = api.requests[-1].body["messages"]
    assert messages[0]["content"][:2] == messages[-1]["content"][0]["content"] == [IMAGE, DOCUMENT]


async def test_settings_reach_the_request(api, make_agent):
    api.script = [Say("Done")]
    agent = make_agent(
        client=api.client(default_headers={"anthropic-beta": "context-management-2025-06-27"}),
        thinking={"type": "adaptive"},
        effort="low",
        max_tokens=900,
        metadata={"user_id": "u1"},
        betas=["thinking-binding-controls-2026-08-01"],
        extra_headers={"X-Team": "a", "X-Run": "none"},
        extra_body={"stop_sequences": ["END"]},
    )
    await agent.run("Go", extra_headers={"x-run": "7"})
    [request] = api.requests
    assert {key: request.body[key] for key in ("thinking", "output_config", "max_tokens", "metadata")} == {
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low"},
        "max_tokens": 900,
        "metadata": {"user_id": "u1"},
    }
    assert (request.body["stop_sequences"], request.headers["x-team"], request.headers["x-run"]) == (["END"], "a", "7")
    assert set(request.betas) == {"context-management-2025-06-27", "thinking-binding-controls-2026-08-01"}


async def test_anthropics_own_tools_run_on_either_side(api, make_agent, shop, delivery):
    memory, web = {"type": "memory_20250818", "name": "memory"}, {"type": "web_search_20250305", "name": "web_search"}
    commands = []
    searched = (
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
    )
    api.script = [Reply(*searched, Call("memory", {"command": "view"})), Say("Done")]
    tools = [*shop.tools, Tool("memory", "", {"type": "object"}, commands.append)]
    await make_agent(tools=tools, api_tools=[memory, web], delivery=delivery).run("Go")

    assert commands == [{"command": "view"}]
    sent = [{k: v for k, v in each.items() if k != "cache_control"} for each in api.requests[-1].body["tools"]]
    assert [each for each in sent if each["name"] in ("memory", "web_search")] == [memory, web]


async def test_a_prompt_waits_while_a_server_call_is_open(api, make_agent, shop, turns):
    opened = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "vans"}}
    closed = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
    api.script = [Reply(opened, Call("pay", {"id": 1})), Reply(closed, Say("Searched")), Say("Stopping")]
    web = {"type": "web_search_20250305", "name": "web_search"}
    agent = make_agent(tools=[shop.tool("pay", needs_approval=True)], api_tools=[web])
    stopped = await agent.run("Go")
    assert (await agent.run("Stop that", stopped.conversation)).text == "Stopping"
    assert ["Stop that" in json.dumps(request.body) for request in turns()] == [False, False, True]


async def test_typed_output_uses_the_apis_format_and_is_still_validated(api, make_agent, shop, delivery, turns):
    api.script = [Use("get_order", {"id": 7}), Say(BAD), Say(GOOD), Say("You're welcome")]
    agent = make_agent(tools=shop.tools, delivery=delivery, effort="low")
    result = await agent.run("Go", output=Refund)
    assert result.output == Refund(order=7, due=date(2027, 1, 5))
    assert set(api.requests[-1].body["output_config"]) == {"effort", "format"}
    assert "order: Input should be greater than 0" in api.requests[-1].body["messages"][-1]["content"][0]["text"]

    assert (await agent.run("Thanks", result.conversation)).output is None
    assert api.requests[-1].body["output_config"] == {"effort": "low"}


async def test_typed_output_is_asked_for_in_words_where_the_endpoint_lacks_it(api, make_agent):
    api.faults.add(Fault.REJECT_STRUCTURED_OUTPUT)
    api.script = [Say("Sure!"), Say(f"Here:\n```json\n{GOOD}\n```")]
    assert (await make_agent().run("Go", output=Refund)).output.order == 7
    assert json.dumps(api.requests[-1].body).count("as JSON alone, to this schema") == 1


@pytest.mark.parametrize(("kind", "text"), [(dict[str, int], '{"a": 1}'), (list[int], "[1]")])
async def test_a_type_that_the_apis_grammar_would_distort_is_asked_for_in_words(api, make_agent, kind, text):
    api.script = [Say(text)]
    assert (await make_agent().run("Go", output=kind)).output == json.loads(text)
    assert "output_config" not in api.requests[-1].body


async def test_an_answer_that_never_fits_ends_the_run(api, make_agent):
    api.script = lambda turn: Say(BAD)
    result = await make_agent().run("Go", output=Refund)
    assert (result.status, result.output, len(api.requests)) == ("invalid_output", None, 3)


async def test_only_tools_in_the_prefix_are_strict_and_only_as_many_as_the_api_takes(api, make_agent, shop):
    pinned = [shop.tool(f"pinned_{number}", strict=True, pinned=True) for number in range(22)]
    found = shop.tool("found", strict=True, input_examples=[{"id": 424242}])
    api.script = [Use("found", {"id": 1}), Say("Done")]
    await make_agent(tools=[*pinned, found], delivery="reference").run("Go")
    sent = api.requests[-1].body["tools"]
    assert [each["name"] for each in sent if each.get("strict")] == [each.name for each in pinned[:20]]
    assert sent[-1]["input_examples"] == [{"id": 424242}]


async def test_the_recorded_programmatic_calls_replay_through_the_loop(api, make_agent, dataset, turns):
    [recording] = [row for row in dataset("recordings/streams") if row["name"] == "programmatic-tool-calling"]
    rolls = []

    @tool(name="rollDie", allowed_callers=["code_execution_20250825"])
    def roll_die(player: str) -> int:
        rolls.append(player)
        return 4

    api.thinking, api.script = False, Replay.each(recording["events"])
    execution = {"type": "code_execution_20250825", "name": "code_execution"}
    result = await make_agent(tools=[roll_die], api_tools=[execution]).run("Play")

    assert (result.status, rolls) == ("completed", ["player1", "player2"] * 7)
    assert [request.body.get("container") for request in turns()] == [None] + [
        "container_011CWHPPTDTn1XufeRB9uHeH"
    ] * 14


SCRIPT = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {"code": "pay(1)"}}
EXECUTION = {"type": "code_execution_20260120", "name": "code_execution"}


async def test_a_refusal_in_the_middle_of_the_apis_turn_leaves_a_conversation_that_can_go_on(api, make_agent):
    api.script = [Reply(SCRIPT, stop_reason="pause_turn"), Reply(stop_reason="refusal")]
    api.expect = {"rewrites": 1}
    agent = make_agent(api_tools=[EXECUTION])
    refused = await agent.run("Go")
    api.script = lambda turn: Say(turn.prompt)
    assert (refused.status, (await agent.run("Other", refused.conversation)).text) == ("refusal", "Other")


async def test_a_script_whose_container_expired_during_an_approval_is_given_up(api, make_agent, shop):
    caller = {"type": EXECUTION["type"], "tool_id": "srvtoolu_1"}
    call = {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {"id": 1}, "caller": caller}
    api.script = [Reply(SCRIPT, call, container={"id": "container_1", "expires_at": "2027-01-01T00:00:00Z"})]
    pay = shop.tool("pay", needs_approval=True, allowed_callers=[EXECUTION["type"]])
    agent = make_agent(tools=[pay], api_tools=[EXECUTION])
    stopped = await agent.run("Go")

    api.expect = {"rewrites": 1}
    api.script = lambda turn: Fail(400, message="container: expired") if "container" in turn.body else Say("Paid")
    result = await agent.run(conversation=stopped.conversation, approvals={"toolu_1": True})
    assert (result.text, shop.names) == ("Paid", ["pay"])


async def test_a_paused_turn_sends_its_container_beside_the_applications_skills(api, make_agent):
    started, skills = {"id": "container_1"}, [{"type": "anthropic", "skill_id": "xlsx", "version": "latest"}]
    api.script = [Reply(SCRIPT, container=started, stop_reason="pause_turn"), Say("Done")]
    await make_agent(api_tools=[EXECUTION], extra_body={"container": {"skills": skills}}).run("Go")
    assert [each.body["container"] for each in api.requests] == [{"skills": skills}, {"skills": skills, **started}]
