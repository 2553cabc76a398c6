"""What a chat product needs of the worker: histories, forks, steering and a run's own settings."""

import threading

import anyio
import pytest
from worker_kit import Client, query, until

from warmloop import ConversationError
from warmloop.testing import Call, Say
from warmloop.worker import Worker, stored_conversations
from warmloop.worker.attempt import Attempt
from warmloop.worker.server import serving

PAST = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


async def kinds(client, name):
    messages = (await client.get(f"/v1/conversations/{name}")).json()["messages"]
    return [block.get("text") or block.get("name") or block["type"] for each in messages for block in each["content"]]


async def test_a_conversation_begins_from_a_history_and_forks(served, shop, api, database):
    api.expect = {"rewrites": None}
    async with served() as client:

        async def put(name, messages):
            return await client.put(f"/v1/conversations/{name}", json={"messages": messages})

        async def fork(**body):
            return (await client.post("/v1/conversations/c/forks", json=body)).status_code

        assert [(await put("c", PAST)).status_code for _ in range(2)] == [201, 409]
        assert "messages[2]" in (await put("d", [*PAST, {"role": "user"}])).json()["detail"]
        file = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
        assert (await put("d", [{"role": "user", "content": [file]}])).status_code == 422
        first = await client.ending(await client.say("c", "charge"))
        assert await kinds(client, "c") == ["Hi", "Hello", "charge", "charge", "tool_result", "charge done"]

        assert [await fork(id="f", before=-1), await fork(id="f"), await fork(id="g", before=2)] == [201, 409, 422]
        second = await client.ending(await client.say("f", "edited"))
        assert await kinds(client, "f") == ["Hi", "Hello", "edited", "You said: edited"]
    assert sum(each.cost for each in stored_conversations(database)) == pytest.approx(first["cost"] + second["cost"])
    assert shop.tools == ["charge"]


async def test_only_the_application_imports_for_a_principal(make_agent, database, shop):
    worker = Worker(make_agent(), database=database, authenticate=lambda request: request.headers["authorization"])
    async with serving(worker, "127.0.0.1", 0) as url, Client(url, "ann") as ann, Client(url, "bob") as bob:
        assert (await ann.put("/v1/conversations/c", json={"messages": PAST})).status_code == 403
        await worker.import_conversation("Bearer ann", "c", PAST)
        with pytest.raises(ConversationError, match="exists"):
            await worker.import_conversation("Bearer ann", "c", PAST)
        assert await kinds(ann, "c") == ["Hi", "Hello"]
        assert (await bob.post("/v1/conversations/c/forks", json={"id": "f"})).status_code == 404


async def steer(client, run_id, content, **headers):
    return (await client.post(f"/v1/runs/{run_id}/steer", json={"content": content}, headers=headers)).status_code


async def test_a_run_is_steered_once_whether_it_is_running_or_paused(served, shop, database):
    async with served() as client:
        shop.hold("charge")
        run_id, key = await client.say("c", "charge fetch"), {"Idempotency-Key": "k"}
        await until(lambda: shop.tools)
        assert [await steer(client, run_id, text, **key) for text in ("enough", "enough", "other")] == [202, 202, 409]
        shop.release("charge")
        assert [each.data for each in await client.events(run_id) if each.name == "steered"] == [{"text": "enough"}]
        assert [await steer(client, run_id, "late"), await steer(client, run_id, "enough", **key)] == [409, 202]

        paused = await client.ending(await client.say("d", "wire"))
        assert await steer(client, paused["id"], "no") == 202
        assert (await client.ending(paused["id"]))["text"] == "You said: no"
        await client.delete("/v1/conversations/d")
    assert (shop.tools, len(query(database, "SELECT 1 FROM warmloop_steers"))) == (["charge"], 1)


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_a_message_that_comes_as_its_run_ends_is_not_lost(served, api, monkeypatch, ending):
    def reply(turn):
        asked.set()
        may_reply.wait(60)
        return Say("Done")

    api.script, asked, may_reply = reply, threading.Event(), threading.Event()
    monkeypatch.setattr(Attempt, "_pass_steers", lambda *_: anyio.sleep_forever())
    async with served() as client:
        run_id = await client.say("c", "first")
        await until(asked.is_set)
        await steer(client, run_id, "mind this")
        if ending == "cancelled":
            await client.post(f"/v1/runs/{run_id}/cancel")
            await client.ending(run_id)
        may_reply.set()
        assert (await client.ending(run_id))["status"] == ending
        await client.ending(await client.say("c", "next"))
        assert (await kinds(client, "c")).count("mind this") == 1


async def test_a_run_has_its_own_settings_background_and_output(served, api):
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 5}}, "required": ["n"]}
    api.script = [Call("wire", {"plan": "p", "step": 0}), Say('{"n": 1}'), Say('{"n": 7}')]
    async with served(run_options=lambda _: {"effort": "low", "background": "Ours"}) as client:

        async def send(**more):
            return await client.post("/v1/conversations/c/messages", json={"content": "Go", **more})

        assert (await send(output_schema={"type": "string"})).status_code == 422
        paused = await client.ending((await send(background="Theirs", output_schema=schema)).json()["run_id"])
        await client.decide(paused, True)
        assert (await client.ending(paused["id"]))["output"] == {"n": 7}
    body = api.requests[-1].body
    assert (body["output_config"]["effort"], body["messages"][0]["content"][0]["text"]) == ("low", "Ours\nTheirs")


async def test_an_ag_ui_client_is_not_asked_about_the_calls_of_a_cancelled_run(served):
    async def last_event():
        return (await client.post("/v1/ag-ui", json={"threadId": "c", "runId": "r", "messages": []})).text.split(
            "data:"
        )[-1]

    async with served() as client:
        paused = await client.ending(await client.say("c", "wire"))
        assert '"interrupts"' in await last_event()
        await client.post(f"/v1/runs/{paused['id']}/cancel")
        assert '"success"' in await last_event()
