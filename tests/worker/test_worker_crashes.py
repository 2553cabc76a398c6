"""Workers as real processes, which are killed, frozen, stopped and cut off from their database."""

import json
import random
import re
import signal
import time
from collections import Counter

import anyio
import httpx2
import pytest
from worker_kit import query, until

from warmloop.conversation.entries import Decision, Prompt, Reply, SideRequest
from warmloop.testing import Fail, Say
from warmloop.worker import stored_conversations
from warmloop.worker.runs import MAX_STALLS

integration = pytest.mark.integration
on_postgres = pytest.mark.parametrize("database", [pytest.param("postgres", marks=integration)], indirect=True)
on_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)

UNKNOWN = "This call was interrupted, and its outcome is unknown. Check before you repeat it."
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def count(conversation, kind):
    return sum(isinstance(entry, kind) for entry in conversation.entries)


def input_tokens(usage):
    return sum(usage[f"{kind}input_tokens"] for kind in ("", "cache_read_", "cache_creation_"))


async def test_after_a_kill_each_run_goes_on_from_its_last_entry(spawn, shop, api, database):
    shop.hold("charge"), shop.hold("fetch"), shop.hold("wire")
    first = await spawn().ready()
    plans = {"a": "leak charge", "b": "fetch", "c": "wire"}
    ids = {name: await first.client.say(name, plan) for name, plan in plans.items()}
    later = await first.client.say("a", "and later")
    await first.client.decide(await first.client.ending(ids["c"]), True)
    await until(lambda: len(shop.calls) == 3)
    api.latency = 3600
    thinking = await first.client.say("d", "hello")
    await until(lambda: any(each.conversation and each.conversation.startswith("d~") for each in api.requests))
    await first.stop()

    api.latency = 0
    shop.release("charge"), shop.release("fetch"), shop.release("wire")
    second = await spawn().ready()
    runs = [await second.client.ending(each) for each in (*ids.values(), later, thinking)]

    assert [run["text"] for run in runs] == [UNKNOWN, "fetch done", UNKNOWN, "You said: and later", "You said: hello"]
    assert Counter(shop.tools) == {"charge": 1, "fetch": 2, "wire": 1}
    a, b, c, d = stored_conversations(database)
    assert [count(each, Prompt) for each in (a, b, c, d)] == [2, 1, 1, 1]
    assert count(c, Decision) == 1
    assert runs[0]["cost"] + runs[3]["cost"] == pytest.approx(a.cost)
    assert runs[1]["usage"]["output_tokens"] == b.usage.output_tokens
    assert sum(each.conversation == a.id for each in api.requests) == count(a, Reply) == 4
    interrupted, repeated = (each for each in api.requests if each.conversation == d.id)
    assert (json.dumps(interrupted.body), interrupted.size) == (json.dumps(repeated.body), repeated.size)
    events = await second.client.events(ids["b"])
    assert [each.data["attempt"] for each in events if each.name == "run_started"] == [1, 2]

    assert await second.stop(signal.SIGTERM) == 0
    records = [json.loads(line) for line in (first.log + second.log).splitlines()]
    assert {record.get("run_id") for record in records} >= set(ids.values())
    assert not re.search("swordfish|and later|a-token", json.dumps(records))


async def test_a_reply_that_a_kill_cut_off_is_in_the_cost(spawn, api, database):
    api.script = [Fail("stall", during=Say("word " * 2000)), Say("Hello.")]
    first = await spawn().ready()
    run_id = await first.client.say("c", "hello")

    async def has_output():
        return (await first.client.run(run_id))["usage"]["output_tokens"] > 100

    await until(has_output)
    await first.stop()

    run = await (await spawn().ready()).client.ending(run_id)
    [log] = stored_conversations(database)
    bills = [entry.bill for entry in log.entries if isinstance(entry, Reply | SideRequest)]
    assert [bill.usage.total_input_tokens for bill in bills] == [input_tokens(each.usage) for each in api.requests]
    assert (run["text"], len(bills), run["cost"]) == ("Hello.", 2, pytest.approx(log.cost))


@integration
async def test_sigterm_drains_and_a_new_release_finishes_the_rest(spawn, shop, api, database):
    shop.hold("charge"), shop.hold("fetch")
    old = await spawn("--drain-seconds", "3").ready()
    quick, slow = await old.client.say("a", "charge"), await old.client.say("b", "fetch")
    await until(lambda: len(shop.calls) == 2)
    old.process.send_signal(signal.SIGTERM)
    await until(lambda: "Draining" in old.log)

    assert (await old.client.get("/readyz")).status_code == 503
    late = await old.client.say("c", "hello")
    shop.release("charge")
    assert (await old.client.ending(quick))["text"] == "charge done"
    assert (await old.client.events(slow))[-1].name == "call_started"
    await until(lambda: old.is_dead)
    assert old.process.returncode == 0
    assert set(query(database, "SELECT status, crashes FROM warmloop_runs")) == {("completed", 0), ("queued", 0)}
    assert set(query(database, "SELECT serialization FROM dbos.workflow_status")) == {("portable_json",)}

    shop.release("fetch")
    new = await spawn(target="worker_agent:next_release").ready()
    assert [(await new.client.ending(each))["status"] for each in (slow, late)] == ["completed"] * 2
    assert "larger shop" in json.dumps(api.requests[-1].body["system"])
    api.expect = {"rewrites": 1}


@integration
@on_sqlite
async def test_a_run_that_keeps_killing_its_worker_fails_alone(spawn, shop):
    shop.hold("fetch")
    worker = await spawn().ready()
    bystander = await worker.client.say("a", "fetch")
    await until(lambda: shop.calls)
    culprit, following = await worker.client.say("b", "crash"), await worker.client.say("b", "hello")
    for death in range(1, MAX_STALLS + 1):
        await until(lambda: worker.is_dead)  # noqa: B023
        if death == 3:
            shop.release("fetch")
        worker = spawn()
    await worker.ready()

    assert (await worker.client.ending(culprit))["error"] == f"its worker died {MAX_STALLS} times while running it"
    assert (await worker.client.ending(following))["text"] == "You said: hello"
    assert (await worker.client.ending(bystander))["text"] == "fetch done"


@on_postgres
async def test_of_three_workers_a_killed_ones_runs_move_and_keep_their_trace(spawn, shop):
    shop.hold("fetch")
    tracing = {"OTEL_TRACES_EXPORTER": "console", "OTEL_BSP_SCHEDULE_DELAY": "50"}
    workers = [await each.ready() for each in [spawn(**tracing) for _ in range(3)]]
    parent = f"00-{TRACE}-00f067aa0ba902b7-01"
    ids = [await workers[n % 3].client.say(f"c{n}", f"fetch {n}", traceparent=parent) for n in range(9)]
    await until(lambda: len(shop.calls) == 9)
    [victim] = [each for each in workers if each.pid == shop.calls[0].pid]
    lost = {call.plan for call in shop.calls if call.pid == victim.pid}
    await until(lambda: '"name": "chat' in victim.log)

    await victim.stop()
    killed_at = time.monotonic()
    await until(lambda: len(shop.calls) == 9 + len(lost))
    seconds = time.monotonic() - killed_at
    print(f"taken over after {seconds:.1f} s")
    assert seconds < 15
    assert {call.plan for call in shop.calls[9:]} == lost

    shop.release("fetch")
    workers.remove(victim)
    for run_id in ids:
        here, there = [await each.client.events(run_id) for each in workers]
        assert here == there
        assert here[-1].data["text"] == "fetch done"
    assert [await each.stop(signal.SIGTERM) for each in workers] == [0, 0]
    exported = "".join(each.log for each in (victim, *workers))
    spans = re.findall(
        r'"name": "(POST|invoke_agent|chat|execute_tool).*\s+"context": {\s+"trace_id": "0x(\w+)', exported
    )
    assert Counter(spans) >= Counter({("invoke_agent", TRACE): 9, ("execute_tool", TRACE): 9, ("chat", TRACE): 10})
    assert {trace for _, trace in spans} == {TRACE}


@on_postgres
async def test_a_frozen_worker_that_wakes_up_does_no_harm(spawn, shop, database, tmp_path):
    shop.hold("fetch")
    (home := tmp_path / "home").mkdir()
    frozen = await spawn(HOME=str(home), TMPDIR=str(home), WARMLOOP_CACHE_DIR=str(home)).ready()
    run_id = await frozen.client.say("c", "fetch charge")
    await until(lambda: shop.calls)
    frozen.process.send_signal(signal.SIGSTOP)
    shop.release("fetch"), shop.hold("charge")
    other = await spawn().ready()
    await until(lambda: "charge" in shop.tools)

    frozen.process.send_signal(signal.SIGCONT)
    await until(lambda: len(query(database, "SELECT 1 FROM warmloop_workers")) == 2)
    shop.release("charge")
    assert (await frozen.client.ending(run_id))["text"] == "charge done"
    assert [call[:2] for call in shop.calls] == [(frozen.pid, "fetch"), (other.pid, "fetch"), (other.pid, "charge")]

    shop.hold("wire")
    await other.client.decide(run := await other.client.ending(await other.client.say("c", "wire")), True)
    await until(lambda: "wire" in shop.tools)
    [idle] = [each for each in (frozen, other) if each.pid != shop.calls[-1].pid]
    await idle.client.post(f"/v1/runs/{run['id']}/cancel")
    assert (await idle.client.ending(run["id"]))["status"] == "cancelled"

    await other.stop(signal.SIGTERM)
    assert (await frozen.client.ending(await frozen.client.say("c", "hello")))["status"] == "completed"
    # On Postgres nothing is written to disk, so the filesystem may be read-only.
    assert not list(home.iterdir())
    assert {each.name for each in tmp_path.iterdir() if each.suffix != ".log"} == {"home", "calls", "hold-wire"}


@on_postgres
async def test_an_outage_gives_503_and_loses_no_work(spawn, shop, postgres):
    shop.hold("charge")
    worker = await spawn().ready()
    client = worker.client
    run_id = await client.say("c", "charge")
    await until(lambda: shop.calls)

    async def is_ready():
        return (await client.get("/readyz")).status_code == 200

    async with client.stream("GET", f"/v1/runs/{run_id}/events") as stream:
        postgres.crash()
        try:
            shop.release("charge")
            await until(lambda: "Runs are on hold" in worker.log)
            refused = await client.offer("c", "hello")
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            statuses = [(await client.get(path)).status_code for path in ("/healthz", "/readyz", f"/v1/runs/{run_id}")]
            assert statuses == [200, 503, 503]
        finally:
            postgres.start()
        assert b"event: run_finished" in await stream.aread()
    await until(is_ready)
    run = await client.run(run_id)
    assert (run["text"], run["attempts"], shop.tools) == ("charge done", 1, ["charge"])
    assert (await client.ending(await client.say("c", "hello")))["status"] == "completed"

    shop.hold("fetch")
    await worker.stop(signal.SIGTERM)
    worker = await spawn("--drain-seconds", "0").ready()
    run_id = await worker.client.say("c", "fetch")
    await until(lambda: "fetch" in shop.tools)
    postgres.crash()
    try:
        assert await worker.stop(signal.SIGTERM) == 0
    finally:
        postgres.start()
    shop.release("fetch")
    assert (await (await spawn().ready()).client.ending(run_id))["text"] == "fetch done"


@integration
async def test_200_runs_under_repeated_kills_all_finish_in_order(spawn, shop, api, database):
    chance = random.Random(8)
    plans = [f"charge fetch charge {n}" for n in range(200)]
    flags, slowly = ("--concurrency", "10"), {"TEST_TOOL_SECONDS": "0.02"}
    workers = [
        await each.ready() for each in [spawn(*flags, **slowly) for _ in range(1 if "sqlite" in database else 3)]
    ]
    ids, kills = [], 0

    async def send():
        for n, plan in enumerate(plans):
            while len(ids) == n:
                try:
                    ids.append(await workers[n % len(workers)].client.say(f"c{n % 20}", plan, idempotency_key=str(n)))
                except httpx2.TransportError:
                    await anyio.sleep(0.05)

    def completed():
        return query(database, "SELECT count(*) FROM warmloop_runs WHERE status IN ('completed', 'failed')")[0][0]

    # A kill follows a number of calls, not a time, so that a slow machine is tried as hard as a fast one.
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(send)
        while (done := len(shop.calls)) < 550:
            target = done + chance.randint(30, 70)
            await until(lambda: len(shop.calls) >= target or completed() == 200)  # noqa: B023
            if completed() == 200:
                break
            busiest = shop.calls[-1].pid
            index = next((n for n, each in enumerate(workers) if each.pid == busiest), 0)
            await workers[index].stop()
            workers[index], kills = await spawn(*flags, **slowly).ready(), kills + 1
    runs = [await workers[0].client.ending(each) for each in ids]

    resumed = sum(run["attempts"] > 1 for run in runs)
    print(f"{kills} kills, {resumed} runs resumed")
    assert kills >= 4
    assert resumed >= kills
    assert {run["status"] for run in runs} == {"completed"}
    charges = Counter((call.plan, call.step) for call in shop.calls if call.tool == "charge")
    assert max(charges.values()) == 1
    logs = {each.id.partition("~")[0]: each for each in stored_conversations(database)}
    for n in range(20):
        log, expected = logs[f"c{n}"], plans[n::20]
        assert [entry.content[0]["text"] for entry in log.entries if isinstance(entry, Prompt)] == expected
        acted = [plans.index(call.plan) for call in shop.calls if call.plan in expected]
        assert acted == sorted(acted)
        assert count(log, Reply) == 4 * len(expected)
        assert sum(run["cost"] for run in runs[n::20]) == pytest.approx(log.cost)
