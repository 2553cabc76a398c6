"""What a chat product needs of the worker: histories, forks, steering and a run's own settings."""

import pytest
from worker_kit import Client

from warmloop import ConversationError
from warmloop.worker import Worker, stored_conversations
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
