"""The HTTP API, with the worker in this process. Starting one takes a while, so a test covers a whole topic."""

import asyncio
import json
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from worker_agent import TOOLS
from worker_kit import Client, query, until

from warmloop import CallContext, ConfigError, tool
from warmloop.testing import Fail, Reply, Say, Use
from warmloop.worker import Worker, runs, stored_conversations, watch

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


async def test_a_message_becomes_a_run_whose_events_can_be_resumed(served, api, database):
    async with served() as client:
        run_id = await client.say("c", "charge then leak")
        events = await client.events(run_id)
        run = await client.run(run_id)

        assert [each.id for each in events] == list(range(1, len(events) + 1))
        steps = [each.name for each in events if not each.name.endswith("delta")]
        call = ["turn_finished", "call_started", "call_finished"]
        assert steps == ["run_started", *call, *call, "turn_finished", "run_finished"]
        assert events[-1].data == run
        assert (run["status"], run["text"]) == ("completed", "The tool failed with RuntimeError.")
        assert "".join(each.data["text"] for each in events if each.name == "text_delta") == run["text"]
        assert "swordfish" not in json.dumps(events)
        assert run["cost"] == pytest.approx(api.cost)
        assert run["usage"]["output_tokens"] == sum(each.usage["output_tokens"] for each in api.requests)

        assert await client.events(run_id, after=3) == events[3:]
        at_end = await client.get(f"/v1/runs/{run_id}/events", headers={"Last-Event-ID": str(len(events))})
        assert at_end.status_code == 204

        odd = "nul \x00, line\u2028break\n\ndata: 😀"
        assert (await client.ending(await client.say("c", [{"type": "text", "text": odd}])))["text"].endswith(odd)
        shown = (await client.get("/v1/conversations/c")).json()
        assert [each["role"] for each in shown["messages"]] == ["user", "assistant"] * 4
        assert "You run a shop" not in json.dumps(shown)
        [stored] = stored_conversations(database)
        assert stored.id == shown["log_id"]
        assert stored.cost == pytest.approx(sum(each["cost"] for each in shown["runs"]))


async def test_runs_keep_their_order_and_a_key_makes_one_run(served, shop):
    async with served() as client:
        ids = [await client.say("c", f"charge {n}", idempotency_key=str(n)) for n in range(12)]
        repeats = []

        async def repeat():
            repeats.append(await client.say("c", "charge 12", idempotency_key="12"))

        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(repeat)
        await client.ending(repeats[0])

        assert len(set(repeats)) == 1
        assert await client.say("c", "charge 0", idempotency_key="0") == ids[0]
        assert (await client.offer("c", "something else", idempotency_key="0")).status_code == 409
        assert (await client.offer("other", "charge 0", idempotency_key="0")).status_code == 409
        assert (await client.get("/v1/conversations/other")).status_code == 404
    assert [call.plan for call in shop.calls] == [f"charge {n}" for n in range(13)]


async def test_a_run_that_awaits_approval_holds_no_slot_and_holds_back_later_messages(served, shop, api):
    async with served(concurrency=1) as client:
        first, second = await client.say("c", "wire"), await client.say("c", "wire again")
        paused = await client.events(first)
        assert (paused[-1].name, paused[-1].data["status"]) == ("run_paused", "approval_required")
        assert (await client.ending(await client.say("other", "hello")))["status"] == "completed"
        assert (await client.run(second))["status"] == "queued"

    async with served() as client:
        run = await client.run(first)
        assert run["pending"][0]["arguments"] == {"plan": "wire", "step": 0}
        assert (await client.decide({**run, "pending": [{"id": "nope"}]}, True)).status_code == 409
        assert (await client.decide(run, 1)).status_code == 422
        assert (await client.decide(run, True)).status_code == 202
        assert (await client.decide(run, True)).status_code == 409
        done = (await client.events(first, after=paused[-1].id))[-1].data
        assert (done["text"], done["pending"], done["attempts"]) == ("wire done", [], 2)
        assert done["cost"] > run["cost"] > 0

        await client.decide(await client.ending(second), "Too much.")
        assert (await client.ending(second))["text"] == "The user refused this call. Too much."
    assert shop.tools == ["wire"]


async def test_a_run_can_be_cancelled_in_any_state_and_the_next_goes_on(served, shop, api):
    shop.hold("charge")
    async with served() as client:
        running, queued, waiting, last = [await client.say("c", each) for each in ("charge", "fetch", "wire", "hello")]
        await until(lambda: shop.calls)
        for run_id in (queued, running):
            assert (await client.post(f"/v1/runs/{run_id}/cancel")).status_code == 202
            assert (await client.ending(run_id))["status"] == "cancelled"
        assert (await client.ending(waiting))["status"] == "approval_required"
        await client.post(f"/v1/runs/{waiting}/cancel")
        assert (await client.ending(last))["text"] == "You said: hello"
        await client.post(f"/v1/runs/{last}/cancel")
        assert [(await client.run(each))["status"] for each in (waiting, last)] == ["cancelled", "completed"]
    assert shop.tools == ["charge"]
    assert "outcome is unknown" in json.dumps(api.requests[-1].body)


async def test_a_resumed_run_that_has_not_spoken_does_not_give_the_last_runs_text(served, api, make_agent):
    async with served() as client:
        await client.ending(await client.say("c", "first"))
        api.latency = 3600
        run_id = await client.say("c", "second")
        await until(lambda: "second" in json.dumps(api.requests[-1].body))
    async with served(make_agent(system="You run a shop.", tools=TOOLS, max_seconds=0.05)) as client:
        run = await client.ending(run_id)
    assert (run["status"], run["text"], run["attempts"]) == ("max_seconds", "", 2)


async def test_a_fault_fails_its_run_only(served, api):
    api.script = [Fail(403, message="No credit."), Say("Back.")]
    secrets = iter(["swordfish"])

    def run_options(principal):
        for secret in secrets:
            raise KeyError(secret)
        return {}

    async with served(run_options=run_options) as client:
        endings = [await client.ending(await client.say("c", "hello")) for _ in range(3)]
    assert [each["status"] for each in endings] == ["failed", "failed", "completed"]
    assert endings[0]["error"] == "KeyError"
    assert "No credit." in endings[1]["error"]


async def test_conversations_are_paged_and_deleting_leaves_nothing(served, shop, database):
    shop.hold("charge")
    async with served() as client:
        for name in "cba":
            await client.ending(await client.say(name, "hello"))
        first = (await client.get("/v1/conversations", params={"limit": 2})).json()
        second = (await client.get("/v1/conversations", params={"limit": 2, "after": first["next"]})).json()
        assert [[each["id"] for each in page["conversations"]] for page in (first, second)] == [["a", "b"], ["c"]]
        assert second["next"] is None

        running, _ = await client.say("a", "charge fetch"), await client.say("a", "fetch")
        await until(lambda: shop.calls)
        async with client.stream("GET", f"/v1/runs/{running}/events") as stream:
            for name in "abc":
                assert (await client.delete(f"/v1/conversations/{name}")).status_code == 204
            assert b"run_finished" not in await stream.aread()
        shop.release("charge")
        assert (await client.delete("/v1/conversations/a")).status_code == 404
        assert (await client.get(f"/v1/runs/{running}")).status_code == 404
        ours = [f"warmloop_{name}" for name in ("conversations", "runs", "entries", "events")]
        for table in (*ours, "dbos.workflow_status", "dbos.workflow_input", "dbos.workflow_output"):
            assert query(database, f"SELECT * FROM {table}") == []
        assert (await client.ending(await client.say("a", "anew")))["text"] == "You said: anew"
    assert shop.tools == ["charge"]


async def test_limits_and_bad_input_are_refused_with_their_cause(served, shop, monkeypatch):
    monkeypatch.setattr(runs, "MAX_UNFINISHED_PER_CONVERSATION", 2)
    monkeypatch.setattr(watch, "KEEP_ALIVE_SECONDS", 0.01)
    shop.hold("fetch")

    async def chunks():
        for _ in range(3):
            yield b" " * 3000

    async with served(concurrency=1, max_queued=2, max_body_bytes=8000) as client:

        async def refusal(body, path="c", content_type="application/json"):
            url = f"/v1/conversations/{path}/messages"
            response = await client.post(url, content=body, headers={"Content-Type": content_type})
            return f"{response.status_code} {response.json()['detail']}"

        assert await refusal(b" " * 8001) == await refusal(chunks()) == "413 the body is over the limit of 8000 bytes"
        assert await refusal(b"{}") == "422 body.content: Field required"
        assert await refusal(b'{"content": " "}') == "422 body.content: Value error, the text is blank"
        assert "Extra inputs" in await refusal(b'{"content": "a", "system": "b"}')
        assert "'tool_result'" in await refusal(b'{"content": [{"type": "tool_result"}]}')
        assert "JSON decode error" in await refusal(b"{")
        assert "Content-Type" in await refusal(b'{"content": "a"}', content_type="text/plain")
        assert "path.id" in await refusal(b'{"content": "a"}', path="a%00b")
        for body in (b"\xff\xfe\xfd", b"[" * 7000, b'{"content": "\\ud800"}', b'{"\\ud800": NaN}'):
            assert (await refusal(body))[:3] in ("400", "422")

        running = await client.say("c", "fetch")
        await until(lambda: shop.calls)
        await client.say("c", "second")
        assert await refusal(b'{"content": "a"}') == "429 this conversation has 2 unfinished runs, which is the limit"
        await client.say("d", "third")
        assert await refusal(b'{"content": "a"}', path="e") == "429 your queue is full, at 2 runs"

        lines = (await client.get("/metrics")).text.splitlines()
        figures = {line.split()[0]: float(line.split()[1]) for line in lines if not line.startswith("#")}
        assert figures.pop("warmloop_worker_oldest_run_age_seconds") > 0
        assert figures == {"warmloop_worker_queued_runs": 2, "warmloop_worker_running_runs": 1}
        async with client.stream("GET", f"/v1/runs/{running}/events") as stream:
            async for line in stream.aiter_lines():
                if line == ": keep-alive":
                    break
            else:
                pytest.fail("an idle stream had no keep-alive")


@sqlite_only
async def test_every_route_but_the_health_checks_needs_the_generated_token(served, tmp_path, monkeypatch, make_agent):
    monkeypatch.delenv("WARMLOOP_TOKEN")
    async with served() as client, Client(client.base_url, (tmp_path / "warmloop.db.token").read_text()) as owner:
        paths = (await owner.get("/openapi.json")).json()["paths"] | {"/openapi.json": ["get"], "/metrics": ["get"]}
        for path, methods in paths.items():
            for method in methods:
                response = await client.request(method, path.format(id="x"), content=b"{")
                assert response.status_code == (200 if path.endswith("z") else 401), path
        await owner.ending(await owner.say("c", "hello"))
        modes = {each.name: stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob("warmloop.db*")}
        assert modes == {f"warmloop.db{suffix}": 0o600 for suffix in ("", "-wal", "-shm", ".lock", ".token")}

        with pytest.raises(ConfigError, match="another worker is using"):
            async with served():
                pass


async def test_a_host_mounts_it_and_principals_see_only_their_own(database, make_agent, api):
    users = {"ann's secret": {"user": "ann", "team": 1}, "bob's secret": {"team": 1, "user": "bob"}}
    rights = {"ann": ["whoami"], "bob": ["whoami"]}

    @tool(needs_approval=True)
    def whoami(call: CallContext) -> str:
        """Name the user."""
        return call.context

    async def run_options(principal):
        return {"context": principal["user"], "only_tools": rights[principal["user"]]}

    api.script = lambda turn: Say(turn.results[0].text) if turn.results else Reply(Use("whoami", {}))
    worker = Worker(
        make_agent(tools=[whoami, *TOOLS]),
        database=database,
        authenticate=lambda request: users.get(request.headers["authorization"].removeprefix("Bearer ")),
        run_options=run_options,
    )
    host = httpx2.ASGITransport(Starlette(routes=[Mount("/agent", worker)]))
    ann, bob, stranger = (Client("http://host/agent", token, transport=host) for token in (*users, "a guess"))

    assert (await ann.get("/readyz")).status_code == 503
    async with worker:
        hers = await ann.ending(await ann.say("c", "Who am I?", idempotency_key="k"))
        assert (await stranger.get("/v1/conversations")).status_code == 401
        assert (await bob.get("/v1/conversations")).json()["conversations"] == []
        assert (await bob.decide(hers, True)).status_code == 404
        for request in ("GET runs/{}", "GET runs/{}/events", "POST runs/{}/cancel", "GET conversations/c"):
            method, path = request.format(hers["id"]).split()
            assert (await bob.request(method, f"/v1/{path}")).status_code == 404
        assert (await bob.delete("/v1/conversations/c")).status_code == 404
        assert (await bob.get("/metrics")).status_code == 404
        assert (await bob.get("/openapi.json")).json()["servers"] == [{"url": "/agent"}]

        his = await bob.ending(await bob.say("c", "Who am I?", idempotency_key="k"))
        rights["bob"] = ["fetch"]
        await ann.decide(hers, True)
        await bob.decide(his, True)
        assert (await ann.ending(hers["id"]))["text"] == "ann"
        assert (await bob.ending(his["id"]))["text"].startswith("No tool named 'whoami' is available.")
    assert "secret" not in str(query(database, "SELECT * FROM warmloop_runs"))
    assert len({each.id for each in stored_conversations(database)}) == 2
    assert await anyio.getaddrinfo("127.0.0.1", 80)  # the host's default executor still works


async def test_storage_grows_linearly_and_finished_work_is_pruned(served, database):
    sizes = []
    async with served() as client:
        for _ in range(3):
            for _ in range(4):
                run = await client.ending(await client.say("c", "fetch " + "x" * 2000))
            sizes += query(database, "SELECT sum(length(entry)) FROM warmloop_entries")[0]
        query(database, "UPDATE warmloop_runs SET events_expire_at = 0")
        await until(lambda: not query(database, "SELECT 1 FROM dbos.workflow_status"))
        await until(lambda: len(query(database, "SELECT 1 FROM warmloop_events")) == 12)
        assert [each.data for each in await client.events(run["id"])] == [run]
        assert len((await client.get("/v1/conversations/c")).json()["messages"]) == 48
    assert sizes[2] - sizes[1] == pytest.approx(sizes[1] - sizes[0], rel=0.02)
    assert query(database, "SELECT input FROM warmloop_runs WHERE input IS NOT NULL") == []


@sqlite_only
async def test_a_hook_that_finds_nobody_or_fails_lets_nobody_in_and_logs_no_token(served, caplog):
    principals = {"blank": "", "no claims": {}, "no groups": [], "not json": {"user": object()}}

    async with served(authenticate=lambda request: principals[request.headers["x-token"]]) as client:
        answers = [await client.offer("c", "hello", x_token=token) for token in (*principals, "swordfish")]
    assert [each.status_code for each in answers] == [401, 401, 401, 503, 503]
    assert "KeyError" in caplog.text
    assert "swordfish" not in caplog.text + answers[-1].text


@sqlite_only
async def test_an_image_that_the_api_refuses_fails_its_own_run_only(served, api):
    refusal = Fail(400, message="messages.0.content.0.image.source.base64.data: Could not process image")
    api.script = lambda turn: refusal if "AAAA" in json.dumps(turn.body) else Say("Hello.")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    async with served() as client:
        refused, following = [await client.ending(await client.say("c", each)) for each in ([image], "hello")]
    assert (refused["status"], following["status"]) == ("failed", "completed")
    assert "Could not process image" in refused["error"]
    api.expect = {"rewrites": 1}


async def test_the_hosts_default_executor_outlives_the_worker(served):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(thread_name_prefix="host"))
    async with served() as client:
        await client.ending(await client.say("c", "charge"))
    assert (await asyncio.to_thread(threading.current_thread)).name.startswith("host")
