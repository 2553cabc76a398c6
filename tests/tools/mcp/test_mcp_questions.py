"""A server's questions, as requests of its own and as results, reach the run whose call caused them."""

import json
import threading

import anyio
import pytest
from web_server import LEGACY, MODERN, error, text, tool

from warmloop.testing import Say, Use
from warmloop.tools import Question
from warmloop.tools.mcp import elicitation
from warmloop.tools.tool import CallContext, running_call

LINK = {"mode": "url", "elicitationId": "1", "url": "https://sign-in.test/a", "message": "Link your account"}


@pytest.fixture(scope="module", params=["http", "legacy-http", "sse"])
def shop(request, start_shop):
    return start_shop(request.param)


@pytest.fixture
def ordering(api):
    def model(turn):
        gift = turn.body["messages"][0]["content"][0]["text"]
        return Say(turn.results[0].text) if turn.results else Use("mcp__shop__wrap", {"gift": gift})

    api.script = model
    return {"allowed_tools": ["mcp__shop"], "delivery": "eager"}


async def test_runs_at_once_each_answer_their_own_question(shop, make_agent, ordering):
    answers = {"ann": {"paper": "red"}, "bob": {"paper": "blue", "bow": False}, "cy": False, "di": None, "ed": "yes"}
    asked, results = {}, {}

    async def elicit(question, user):
        asked[user] = question
        await anyio.sleep(0.01)
        return answers[user]

    async def run(user):
        results[user] = json.loads((await agent.run(user, context=user)).text)

    async with (
        make_agent(tools=[shop.server()], elicit=elicit, **ordering) as agent,
        anyio.create_task_group() as tasks,
    ):
        for user in answers:
            tasks.start_soon(run, user)

    assert {user: question.message for user, question in asked.items()} == {u: f"How to wrap {u}?" for u in answers}
    assert (asked["ann"].server, list(asked["ann"].schema["properties"])) == ("shop", ["paper", "bow"])
    assert results == {
        "ann": ["accept", {"paper": "red", "bow": True}],
        "bob": ["accept", {"paper": "blue", "bow": False}],
        "cy": ["decline", None],
        "di": ["cancel", None],
        "ed": ["cancel", None],
    }


async def test_a_question_ends_with_its_call(shop, make_agent, ordering):
    withdrawn = anyio.Event()

    async def elicit(*_):
        running.cancel()
        try:
            await anyio.sleep_forever()
        finally:
            withdrawn.set()

    async with make_agent(tools=[shop.server()], elicit=elicit, **ordering) as agent:
        with anyio.CancelScope() as running:
            await agent.run("ann")
        with anyio.fail_after(60):
            await withdrawn.wait()
    assert running.cancelled_caught


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize("elicit", [None, lambda *_: None])
async def test_the_capability_is_advertised_only_with_somebody_to_ask(revision, elicit, web, make_agent):
    web.revision = revision
    await make_agent(tools=[web.server()], elicit=elicit).list_tools()
    assert ("elicitation" in json.dumps(web.received)) == bool(elicit)


@pytest.mark.parametrize(("accepts", "told"), [(True, "linked"), (False, LINK["url"])])
async def test_a_call_that_needs_a_sign_in_is_sent_again_once_that_is_done(accepts, told, web, api, make_agent):
    answers, asked = iter([error(-32042, "Sign in", {"elicitations": [LINK]}), text("linked")]), []
    web.revision, web.answers["tools/call"] = LEGACY, lambda _: next(answers)
    api.script = [Use("mcp__web__act", {}), Say("Done")]
    agent = make_agent(tools=[web.server()], allowed_tools=["mcp__web"], elicit=lambda q, _: asked.append(q) or accepts)
    assert told in (await agent.run("Go")).conversation.transcript()
    assert asked == [Question("web", LINK["message"], url=LINK["url"])]


@pytest.mark.parametrize("waits_for", ["its turn", "a connection"])
async def test_a_call_that_times_out_unsent_is_not_of_unknown_outcome(
    waits_for, web, api, make_agent, skip_ahead, eventually
):
    called, released, told = [], threading.Event(), {}
    web.revision, web.answers["tools/call"] = LEGACY, lambda _: released.wait() and text("late")
    web.answers["tools/list"] = {"tools": [tool("slow"), tool("quick")]}

    def model(turn):
        name = turn.body["messages"][0]["content"][0]["text"]
        return Say(turn.results[0].text) if turn.results else Use(f"mcp__web__{name}", {})

    def headers(user):
        called.append(user)
        return {"X-User": user if waits_for == "a connection" else "all"}

    async def run(name):
        told[name] = (await agent.run(name, context=name)).text

    api.script = model
    timeouts = {"slow": {"timeout": 200}, "quick": {"timeout": 100}}
    server = web.server(headers=headers, list_as="lister", max_connections=2, tools=timeouts)
    options = {"allowed_tools": ["mcp__web"], "delivery": "eager", "elicit": lambda *_: True}
    async with make_agent(tools=[server], **options) as agent, anyio.create_task_group() as tasks:
        tasks.start_soon(run, "slow")
        await eventually(lambda: web.params_of("tools/call"))
        tasks.start_soon(run, "quick")
        await eventually(lambda: "quick" in called)
        skip_ahead(100)
        await eventually(lambda: told)
        skip_ahead(100)
        await eventually(lambda: "slow" in told)
        released.set()
    assert told["quick"].startswith("The call was not made. It timed out")
    assert told["slow"].endswith("Its outcome is unknown.")
    assert [call["name"] for call in web.params_of("tools/call")] == ["slow"]


async def test_a_call_whose_turn_comes_at_its_last_moment_is_not_sent(skip_ahead, monkeypatch):
    monkeypatch.setattr(elicitation, "LAST_MOMENT_SECONDS", 20)
    turns, sent = elicitation.Elicitation("web", lambda *_: True), []

    async def call(timeout):
        running_call.set(CallContext(timeout, "call", "conversation"))
        with anyio.move_on_after(timeout):
            async with turns.turn():
                sent.append(timeout)
                await anyio.sleep_forever()

    async with anyio.create_task_group() as tasks:
        for timeout in (100, 110, 200):
            tasks.start_soon(call, timeout)
        for seconds in (100, 10, 90):
            await anyio.wait_all_tasks_blocked()
            skip_ahead(seconds)
    assert sent == [100, 200]
