"""Real servers behind an agent. The `api` fixture fails any test in which a request doesn't extend the last."""

import base64
import io
import json
import threading
from dataclasses import replace

import anyio
import pytest
from PIL import Image
from plans import ask, following

from warmloop import Conversation, Profile
from warmloop.conversation.entries import Withdrawal
from warmloop.testing import Call, Fail, Say, Search, Use
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import connections, mcp_servers
from warmloop.tools.mcp.listing_file import ListingFile
from warmloop.tools.search.index import Index

REPLY = "mcp__rough__reply"


def listed(name, description="", **more):
    return {"name": name, "description": description, "inputSchema": {"type": "object"}, **more}


def last_result(api):
    blocks = [block for message in api.requests[-1].body["messages"] for block in message["content"]]
    return [block for block in blocks if block["type"] == "tool_result"][-1]


def last_text(api):
    return "\n".join(block["text"] for block in last_result(api)["content"])


def resident(request):
    return [tool["name"] for tool in request.body["tools"] if not tool.get("defer_loading")]


@pytest.fixture
def play(api):
    async def play(agent, *steps, after=None):
        api.script = [*steps, Say("Done")]
        result = await agent.run("Go on", after and after.conversation)
        assert result.text == "Done"
        return result

    return play


@pytest.mark.parametrize(("transport", "delivery"), [("stdio", "reference"), ("http", "dispatch"), ("sse", "eager")])
async def test_a_server_is_changed_and_killed_in_a_conversation(transport, delivery, start_shop, api, make_agent, play):
    shop = start_shop(transport)
    async with make_agent(tools=[shop.server()], allowed_tools=["mcp__shop"], delivery=delivery) as agent:
        so_far = await play(agent, Use("mcp__shop__stock", {"name": "refund"}))
        with anyio.fail_after(20):  # over HTTP the change notice has a stream of its own, and may trail the result
            while "refund" not in [tool.name for tool in await agent.list_tools()]:  # noqa: ASYNC110
                await anyio.sleep(0.01)
        await play(agent, Use("mcp__shop__refund"), after=so_far)
        assert last_text(api) == "refund"

        await play(agent, Use("mcp__shop__charge", {"then": "die"}), after=so_far)
        assert "The outcome is unknown" in last_text(api)
        shop.kill()
        shop.start()

        await play(agent, Call("mcp__shop__charge"), Call("mcp__shop__refund"), after=so_far)
        assert last_result(api)["is_error"]  # the new process has no such tool, though the model still sees it
    assert shop.charges == ["die", "answer"]
    turns = [request for request in api.requests if not request.is_probe]
    assert len({json.dumps([resident(each), each.body["system"]]) for each in turns}) == 1


@pytest.mark.parametrize("delivery", ["reference", "dispatch", "eager", "server_bm25"])
async def test_a_changed_definition_arrives_after_the_prefix(delivery, rough, api, make_agent, play):
    program = rough(tools=[listed("reply", "The first form")])
    async with make_agent(tools=[program.server()], allowed_tools=["mcp__rough"], delivery=delivery) as agent:
        so_far = await play(agent, Use(REPLY))
        program.set(tools=[listed("reply", "The second form")])
        await play(agent, Call(REPLY, {"notices": 1}), after=so_far)
        await play(agent, Call(REPLY), after=so_far)
    assert last_text(api) == "done"
    sent = json.dumps(api.requests[-1].body)
    assert sent.count("The first form") == 1
    assert "The second form" in sent


async def test_always_load_holds_up_the_first_request_and_a_hung_server_does_not(rough, api, make_agent, play):
    always, hung = rough("always"), rough("hung", hang=True)
    servers = [always.server(always_load=True), hung.server()]
    await play(make_agent(tools=servers, allowed_tools=["mcp__always"]), Call("mcp__always__reply"))
    assert "mcp__always__reply" in resident(api.requests[-1])
    assert last_text(api) == "done"
    assert not always.running + hung.running


@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
async def test_a_pinned_tool_that_comes_late_is_loaded_unasked(delivery, rough, api, make_agent, play):
    pinned = listed("reply", _meta={"anthropic/alwaysLoad": True})
    program = rough(hang=True)
    async with make_agent(tools=[program.server()], allowed_tools=["mcp__rough"], delivery=delivery) as agent:
        so_far = await play(agent)
        program.set(tools=[pinned])
        await play(agent, Use(REPLY))  # in another conversation, whose search waits for the server
        await play(agent, Call(REPLY), after=so_far)
    assert last_text(api) == "done"
    assert REPLY not in resident(api.requests[-1])


@pytest.mark.parametrize(
    ("delivery", "always_load"),
    [("reference", None), ("dispatch", None), ("server_bm25", None), ("eager", None), ("reference", True)],
)
async def test_instructions_are_shown_once_and_bounded(delivery, always_load, rough, api, make_agent, play):
    program = rough(tools=[listed("reply"), listed("other")], instructions="Mind the gap. " + "x" * 50_000)
    agent = make_agent(tools=[program.server(always_load=always_load)], allowed_tools=["mcp__rough"], delivery=delivery)
    await play(agent, Use(REPLY), Use("mcp__rough__other"), Search("reply"))
    body = api.requests[-1].body
    texts = [block for message in body["messages"] for block in message["content"] if block["type"] == "text"]
    assert (json.dumps(body).count("Mind the gap"), json.dumps(texts).count("Mind the gap")) == (1, 0)
    assert api.requests[-1].size < 10_000


@pytest.mark.parametrize("has_profile", [False, True])
async def test_rejected_instructions_are_withdrawn_once_and_fail_no_prompt(has_profile, rough, api, make_agent):
    def script(turn):
        if "Mind the gap" in json.dumps(turn.body):
            return Fail(400, message="Blocked by policy")
        return Say("Done") if turn.results or turn.body["max_tokens"] == 1 else Use(f"mcp__rough__{name}")

    names, lessons = ("reply", "other"), []
    program = rough(tools=list(map(listed, names)), instructions="Mind the gap.")
    agent = make_agent(tools=[program.server()], allowed_tools=["mcp__rough"], system="Be kind. " * 1_000)
    for name in names * 2 if has_profile else ():
        api.script = [Use(f"mcp__rough__{name}"), Say("Done")]
        lessons.append((await agent.run(name)).conversation)
    agent, conversation = replace(agent, profile=Profile.learn(lessons)), Conversation()
    api.script, api.expect = script, {"rewrites": None}
    for name in names:
        assert (await agent.run(name, conversation)).status == "completed"
    assert sum(isinstance(each, Withdrawal) for each in conversation.entries) == 1


async def test_a_predicted_tool_that_has_gone_waits_for_no_other_server(rough, api, make_agent, play, monkeypatch):
    teacher = make_agent(tools=[rough().server()], allowed_tools=["mcp__rough"])
    profile = Profile.learn([(await play(teacher, Use(REPLY))).conversation for _ in range(2)])
    assert REPLY in profile.tools_for_prompt("Go on")
    monkeypatch.setattr(connections, "LISTING_WAIT_SECONDS", 600)
    with anyio.fail_after(60):
        await play(make_agent(tools=[rough("slow", hang=True).server(connect_timeout=600)], profile=profile))


async def test_a_tool_is_found_by_its_servers_instructions(rough, api, make_agent, play):
    servers = [rough(instructions="Forecasts of avalanches.").server(), rough("plain").server()]
    await play(make_agent(tools=servers), Search("avalanche forecast"))
    assert last_result(api)["content"][0] == {"type": "tool_reference", "tool_name": REPLY}


@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
async def test_images_structured_content_and_errors_reach_the_model(delivery, rough, api, make_agent, play):
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    data = base64.b64encode(png.getvalue()).decode()
    content = [{"type": "text", "text": '{"n": 1}'}, {"type": "image", "data": data, "mimeType": "image/png"}]
    async with make_agent(tools=[rough().server()], allowed_tools=["mcp__rough"], delivery=delivery) as agent:
        await play(agent, Use(REPLY, {"result": {"content": content, "structuredContent": {"n": 1}}}))
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        assert last_result(api)["content"] == [content[0], image]

        await play(agent, Use(REPLY, {"result": {"content": content, "isError": True}}))
        assert last_result(api)["is_error"]
        assert "Image not shown" in last_text(api)


async def test_a_config_file_is_served_and_its_secret_goes_nowhere(rough, api, make_agent, play, tmp_path, caplog):
    secret = "tok-5f1d9c0b7e"
    good, dead = rough().server(), rough("dead", complaint=f"bad token {secret}").server()
    entries = {each.name: {"command": each.command, "args": each.args, "env": {"KEY": secret}} for each in (good, dead)}
    (config := tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": entries}))
    agent = make_agent(tools=mcp_servers(config), allowed_tools=["mcp__rough"])
    result = await play(agent, Use(REPLY), Search("launch a rocket"))
    assert "can't be reached now: dead" in last_text(api)
    assert "bad token ***" in caplog.text
    assert secret not in result.conversation.to_json() + caplog.text


async def test_a_known_server_is_searched_without_being_started(rough, api, make_agent, play):
    program = rough()
    agent = make_agent(tools=[program.server()], allowed_tools=["mcp__rough"])
    await play(agent, Search("reply"))
    await play(agent, Search("reply"))
    assert last_result(api)["content"] == [{"type": "tool_reference", "tool_name": REPLY}]
    assert len(program.started) == 1


async def test_loading_indexing_and_searching_stay_off_the_event_loop(rough, make_agent, play, monkeypatch):
    threads = {}

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*args, **options):
            threads.setdefault(name, set()).add(threading.current_thread())
            return method(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    slow = [(ListingFile, "read"), (ListingFile, "write"), (Catalog, "replace"), (Index, "__init__"), (Index, "rank")]
    for owner, name in slow:
        watch(owner, name)
    await play(make_agent(tools=[rough().server()]), Search("reply"))
    assert len(threads) == len(slow)
    assert threading.current_thread() not in set.union(*threads.values())


@pytest.mark.parametrize("delivery", ["reference", "eager", "server_bm25"])
async def test_a_tool_that_the_api_still_refuses_is_set_aside(delivery, rough, api, make_agent, caplog):
    def model(turn):
        names = [tool["name"] for tool in turn.body["tools"]]
        if "mcp__rough__odd" in names:
            return Fail(400, message=f"tools.{names.index('mcp__rough__odd')}.custom.input_schema: is invalid")
        return [Search("mcp__rough__odd"), Use(REPLY), Say("Done")][turn.step]

    api.script, api.expect = model, {"rewrites": None}
    server = rough(tools=[listed("reply"), listed("odd"), listed("broken", inputSchema="{"), listed(" ")]).server()
    result = await make_agent(tools=[server], allowed_tools=["mcp__rough"], delivery=delivery).run("Go")
    assert (result.text, last_text(api)) == ("Done", "done")
    assert caplog.text.count("Set aside the tool 'mcp__rough__odd'") == 1


@pytest.mark.parametrize(("limit", "kinds"), [(25_000, ["document"]), (200, ["text"])])
async def test_a_pdf_is_passed_on_if_it_fits(limit, kinds, api, web, make_agent):
    Image.new("RGB", (8, 8)).save(pdf := io.BytesIO(), "PDF")
    resource = {"uri": "file:///a.pdf", "blob": base64.b64encode(pdf.getvalue()).decode()}
    web.answers["tools/call"] = {"content": [{"type": "resource", "resource": resource}]}
    api.script = [Use("mcp__web__act", {}), Say("Done")]
    await make_agent(tools=[web.server()], allowed_tools=["mcp__web"], max_result_tokens=limit).run("Go")
    assert [block["type"] for block in last_result(api)["content"]] == kinds


async def test_a_sub_agents_server_stays_open_with_the_parent(rough, api, make_agent, caplog):
    program = rough()
    child = make_agent(tools=[program.server()], allowed_tools=["mcp__rough"]).as_tool("child", "Works.")
    api.script = following(Go=[ask("child", "Work")] * 2, Work=[Use(REPLY)])
    async with make_agent(tools=[child], denied_tools="mcp__rough__other") as agent:
        await agent.run("Go")
        await agent.run("Go")
        assert len(program.started) == len(program.running) == 1
    assert not program.running
    assert "deny rule" not in caplog.text
