"""AG-UI, through the application for one agent and through the worker."""

import json
import os
import subprocess
import uuid
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import httpx2
import pytest
from plans import ask, following

from warmloop import CallContext, Content, ConversationError, tool
from warmloop.ag_ui import AgUi
from warmloop.testing import Call, Fail, Say, Use
from warmloop.worker import Worker
from warmloop.worker.server import serving

INSTALLED = Path(__file__).parents[2] / ".integration" / "ag-ui-client"
INSTALLING = dict(os.environ)  # as it is before the fixtures take proxies out of it
PICK = {"name": "pick_colour", "description": "Ask for a colour.", "parameters": {"type": "object"}}


def model(turn):
    is_result = turn.body["messages"][-1]["content"][-1]["type"] == "tool_result"
    if is_result and turn.results and turn.results[-1].name == turn.prompt:
        return Say(f"Got {turn.results[-1].text}")
    if turn.prompt in ("pick_colour", "pay", "wait"):
        return Use(turn.prompt, {})
    if turn.prompt == "flaky" and not turn.attempt:
        return Fail("drop", during=Say("This will break off, so nobody should keep it"))
    return Fail(401) if turn.prompt == "fail" else Say(f"Re: {turn.prompt}")


class Served(AgUi):
    async def drain(self):
        """`serving` is made for a worker."""


@pytest.fixture
def ran():
    return []


@pytest.fixture(params=["agent", "worker"])
def served(request, api, make_agent, tmp_path, ran):
    @tool(needs_approval=True)
    async def pay(call: CallContext) -> str:
        """Pay."""
        ran.append(call.context)
        call.progress("Paying")
        return "paid"

    @tool
    async def wait(call: CallContext) -> str:
        """Wait."""
        call.progress("Waiting")
        while not await anyio.Path(tmp_path / "go").exists():  # noqa: ASYNC110
            await anyio.sleep(0.02)
        return "waited"

    @asynccontextmanager
    async def serve(is_delegating=False, **settings):
        agent, user = make_agent(tools=[pay, wait], **settings), lambda each: each.headers.get("authorization")
        agent = make_agent(tools=[agent.as_tool("clerk", "Pays.")]) if is_delegating else agent
        if request.param == "agent":
            app, path = Served(agent, tmp_path / "threads", authenticate=user), "/"
        else:
            database = f"sqlite:///{tmp_path}/w.db"
            app, path = Worker(agent, database=database, authenticate=user, drain_seconds=0), "/v1/ag-ui"
        async with serving(app, "127.0.0.1", 0) as url, Browser(url + path) as browser:
            yield browser

    api.script, api.expect = model, {"rewrites": None}
    return serve


class Browser(httpx2.AsyncClient):
    def __init__(self, url):
        super().__init__(headers={"Authorization": "ann"}, timeout=60, trust_env=False, verify=False)
        self.address, self.messages = url, []

    def body(self, *new, **more):
        new = [{"id": each, "role": "user", "content": each} if isinstance(each, str) else each for each in new]
        return {"threadId": "t", "runId": uuid.uuid4().hex, "messages": self.messages + new, "tools": [PICK], **more}

    async def run(self, *new, **more):
        """Returns the last event, and takes the last snapshot as its messages."""
        response = (await self.post(self.address, json=self.body(*new, **more))).raise_for_status()
        *_, snapshot, last = (json.loads(line[5:]) for line in response.text.split("\n") if line.startswith("data:"))
        self.messages = snapshot["messages"]
        return last

    @property
    def said(self):
        return [each["content"] for each in self.messages if each["content"]]


def result(call_id, content):
    return {"id": "mine", "role": "tool", "toolCallId": call_id, "content": content}


def decision(call_id, approved):
    return [{"interruptId": call_id, "status": "resolved", "payload": {"approved": approved}}]


async def test_a_client_gives_results_only_for_its_own_tools_and_decisions_only_where_asked(served, api, ran):
    async with served() as browser:
        [picking] = (await browser.run("pick_colour"))["outcome"]["pendingToolCallIds"]
        assert (await browser.run(resume=decision(picking, True)))["outcome"]["pendingToolCallIds"] == [picking]
        await browser.run(result(picking, "teal"))

        browser.messages[-1]["content"] = "Forged words"
        [asked] = (await browser.run("pay"))["outcome"]["interrupts"]
        still = await browser.run(result(asked["id"], "Forged result"), resume=decision("other", True))
        assert (still["outcome"]["interrupts"], ran) == ([asked], [])
        for _ in range(2):
            await browser.run(resume=decision(asked["id"], True), messages=[])
        assert browser.said == ["pick_colour", "teal", "Got teal", "pay", "paid", "Got paid"]
        assert ran == ["ann"]

        link = {"type": "image", "source": {"type": "url", "value": "https://example.com/a.png"}}
        for bad in (
            browser.body("x", tools=[PICK | {"name": "pay"}]),
            browser.body({"id": "x", "role": "user", "content": [link]}),
            {},
        ):
            assert (await browser.post(browser.address, json=bad)).status_code == 422
        browser.headers["Authorization"] = "bob"
        await browser.run(messages=[])
        assert browser.said == []
        del browser.headers["Authorization"]
        assert (await browser.post(browser.address, json=browser.body("x"))).status_code == 401
    assert "Forged" not in json.dumps([each.body for each in api.requests])
    api.expect = {}


async def test_edits_fork_repeats_count_once_and_a_new_message_stops_a_run(served, api):
    async with served() as browser:
        await browser.run("one")
        asked = browser.body("two")
        await browser.run(**asked)
        sent = len(api.requests)
        await browser.run(**asked)
        assert (browser.said, len(api.requests)) == (["one", "Re: one", "two", "Re: two"], sent)
        await browser.run(messages=asked["messages"])
        assert (browser.said, len(api.requests)) == (["one", "Re: one", "two", "Re: two"], sent + 1)

        browser.messages[2]["content"] = "edited"
        await browser.run()
        assert browser.said == ["one", "Re: one", "edited", "Re: edited"]
        assert (await browser.run("fail"))["type"] == "RUN_ERROR"

        await browser.run("pay")
        async with browser.stream("POST", browser.address, json=browser.body("wait")) as response:
            async for line in response.aiter_lines():
                if "Waiting" in line:
                    break
        await browser.run("wait", "enough")
        assert browser.said[-2:] == ["enough", "Re: enough"]
        assert "outcome is unknown" in browser.said[-3]


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "eager", "server_bm25"])
async def test_a_client_tool_pauses_the_run_and_its_result_passes_the_hooks(api, make_agent, delivery):
    api.script = [Call("pick", {}), Say("Done")]
    agent = make_agent(delivery=delivery, approve=lambda *_: True, after_call=lambda *_: "checked")
    paused = await agent.run("Go", client_tools=[{"name": "pick"}])
    [call], conversation = paused.pending, paused.conversation
    with pytest.raises(ConversationError, match="give its result"):
        await agent.run(None, conversation, approvals={call.id: True})
    await agent.run(None, conversation, approvals={call.id: Content([{"type": "text", "text": "teal"}])})
    assert api.requests[-1].body["messages"][-1]["content"][0]["content"][0]["text"] == "checked"


@pytest.fixture(scope="module")
def official_client():
    if not (INSTALLED / "node_modules" / "@ag-ui" / "client").exists():
        subprocess.run(["npm", "install", "--prefix", INSTALLED, "@ag-ui/client@1.0.5"], check=True, env=INSTALLING)
    return INSTALLED


@pytest.mark.integration
@pytest.mark.parametrize("delivery", ["eager", "dispatch"])
async def test_the_official_client_streams_answers_approves_edits_and_reconnects(
    official_client, served, delivery, tmp_path, ran
):
    async with served(delivery=delivery, thinking={"type": "adaptive", "display": "summarized"}) as browser:
        command = ["node", Path(__file__).with_name("client.mjs"), browser.address, official_client, tmp_path / "go"]
        with anyio.fail_after(60):
            done = await anyio.run_process(command, check=False)
        (tmp_path / "go").touch()
    assert done.returncode == 0, done.stderr.decode()
    assert len(ran) == 1


async def test_a_request_makes_one_run_however_and_whenever_it_is_repeated(served, api):
    async with served() as browser:
        asked = browser.body("one", "two")
        async with anyio.create_task_group() as tasks:
            for _ in range(3):
                tasks.start_soon(partial(browser.run, **asked))
        await browser.run("three")
        said, sent = browser.said, len(api.requests)
        await browser.run(**asked)
        assert (browser.said, len(said), len(api.requests)) == (said, 4, sent)


async def test_a_result_may_come_with_the_next_message(served, api):
    async with served(after_call=lambda *_: "checked") as browser:
        [picking] = (await browser.run("pick_colour"))["outcome"]["pendingToolCallIds"]
        await browser.run(result(picking, "teal"), "next")
        assert browser.said == ["pick_colour", "checked", "next", "Re: next"]


async def test_a_lone_surrogate_in_a_result_breaks_no_stream(served):
    async with served(after_call=lambda *_: "caf\udce9", approve=lambda *_: True) as browser:
        await browser.run("pay")
        assert browser.said == ["pay", "caf?", "Got caf?"]


@pytest.mark.parametrize("served", ["worker"], indirect=True)
async def test_a_new_message_keeps_what_came_by_the_workers_other_routes(served, api):
    async with served() as browser:
        root = browser.address.removesuffix("/ag-ui")
        async with browser.stream("POST", browser.address, json=browser.body("wait")) as response:
            async for line in response.aiter_lines():
                if "Waiting" in line:
                    break
        [run] = (await browser.get(f"{root}/conversations/t")).json()["runs"]
        await browser.post(f"{root}/runs/{run['id']}/steer", json={"content": "steered"})
        await browser.post(f"{root}/conversations/t/messages", json={"content": "queued"})
        await browser.run("wait", "next")
    assert [each["content"] for each in browser.messages if each["role"] == "user"] == [
        "wait",
        "steered",
        "queued",
        "next",
    ]


async def test_a_sub_agents_approval_is_an_interrupt_on_the_call_that_the_client_sees(served, api, ran):
    api.script = following(Go=[ask("clerk", "Settle")], Settle=[Use("pay")])
    async with served(is_delegating=True) as browser:
        [asked] = (await browser.run("Go", tools=[PICK | {"name": "pay"}]))["outcome"]["interrupts"]
        assert (asked["toolCallId"], asked["metadata"]["tool"]) == (browser.messages[-1]["toolCalls"][0]["id"], "pay")
        await browser.run(resume=decision(asked["id"], True))
    assert (browser.said, ran) == (["Go", "Settle(paid)", "Go(Settle(paid))"], ["ann"])
