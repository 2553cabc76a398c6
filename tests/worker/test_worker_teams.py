"""Several principals on one worker: who decides a call, whose turn it is, and what each has spent."""

import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import product

import anyio
import httpx2
import pytest
from worker_agent import TOOLS
from worker_kit import Client, query, until

from warmloop import Bill, ConfigError, Usage, WarmloopError, tool
from warmloop.conversation.entries import Decision, SideRequest
from warmloop.testing import Reply, Say, Use
from warmloop.worker import Worker, fairness, journal, ledger, stored_conversations
from warmloop.worker.access import Principal
from warmloop.worker.database import Database
from warmloop.worker.engine import Engine
from warmloop.worker.runs import Runs, Submission

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


@pytest.fixture
def team(database, make_agent, shop):
    """A worker whose principals are their own tokens, and a way to get a client for each."""

    def make(tools=TOOLS, **options):
        def authenticate(request):
            return request.headers["authorization"].removeprefix("Bearer ")

        agent = make_agent(system="You run a shop.", tools=tools)
        worker = Worker(agent, database=database, authenticate=authenticate, drain_seconds=0, **options)
        return worker, lambda name: Client("http://worker", name, transport=httpx2.ASGITransport(worker))

    return make


@pytest.fixture
def refund(api):
    """A tool that the model calls once for each number in the prompt, all in one reply."""

    @tool(needs_approval=True)
    def refund(amount: int) -> str:
        """Refund an order."""
        return f"Refunded {amount}."

    def model(turn):
        if turn.results:
            return Say(" ".join(each.text for each in turn.results))
        return Reply(*(Use("refund", {"amount": int(each)}) for each in turn.prompt.split()))

    api.script = model
    return refund


async def awaiting(client, **params):
    return (await client.get("/v1/approvals", params=params)).raise_for_status().json()


def amounts(page):
    return [[call["arguments"]["amount"] for call in run["pending"]] for run in page["runs"]]


async def within_limit(caller, owner, call):
    return caller != owner and call.arguments["amount"] <= {"lead": 100, "chief": 10_000}.get(caller, 0)


async def test_a_hook_says_who_sees_and_decides_each_call(team, refund, database):
    worker, client = team([refund], may_approve=within_limit)
    ann, bob, lead, chief = map(client, ("ann", "bob", "lead", "chief"))
    async with worker:
        run = await ann.ending(await ann.say("c", "50 5000"))
        small, large = ({**run, "pending": [call]} for call in run["pending"])
        assert [amounts(await awaiting(each)) for each in (ann, bob, lead, chief)] == [[], [], [[50]], [[50, 5000]]]
        [seen] = (await awaiting(lead))["runs"]
        assert seen == {key: small[key] for key in ("id", "conversation_id", "pending", "created_at")} | {
            "owner": "ann"
        }
        for path in (f"runs/{run['id']}", f"runs/{run['id']}/events", "conversations/c"):
            assert (await lead.get(f"/v1/{path}")).status_code == 404

        raised = {"approved": True, "arguments": {"amount": 101}}
        tries = [
            (ann, small, True),
            (bob, small, False),
            (lead, large, False),
            (lead, run, True),
            (lead, small, raised),
        ]
        assert [(await who.decide(*what)).status_code for who, *what in tries] == [403, 404, 409, 409, 403]

        began = time.time()
        assert (await lead.decide(small, {"approved": True, "arguments": {"amount": 40}})).status_code == 202
        assert (await ann.ending(run["id"]))["pending"] == large["pending"]
        assert [amounts(await awaiting(each)) for each in (lead, chief)] == [[], [[5000]]]
        assert (await ann.decide(large, "Never mind.")).status_code == 202
        text = (await ann.ending(run["id"]))["text"]
        assert "Refunded 40." in text
        assert "Never mind." in text
        assert (await client("lead").get("/v1/usage")).json()["cost"] == 0

    [log] = stored_conversations(database)
    decisions = [each for each in log.entries if isinstance(each, Decision)]
    assert [(each.by, each.approved, each.arguments) for each in decisions] == [
        ("lead", True, {"amount": 40}),
        ("ann", False, None),
    ]
    assert began <= decisions[0].at <= decisions[1].at <= time.time()


async def test_by_default_each_sees_their_own_calls_oldest_first(team, refund, monkeypatch):
    monkeypatch.setattr("warmloop.worker.pages._PAGE_ROWS", 2)
    worker, client = team([refund])
    ann, bob = client("ann"), client("bob")
    async with worker:
        for n in range(1, 7):
            who = bob if n == 2 else ann
            await who.ending(await who.say(f"c{n}", str(n)))
        first = await awaiting(ann, limit=3)
        second = await awaiting(ann, limit=2, after=first["next"])
        assert (amounts(first), amounts(second), second["next"]) == ([[1], [3], [4]], [[5], [6]], None)
        assert amounts(await awaiting(bob)) == [[2]]


async def test_of_two_approvers_at_once_one_decides(team, refund, database):
    arrived, both = [], anyio.Event()

    async def may_approve(caller, owner, call):
        arrived.append(caller)
        if len(arrived) == 2:
            both.set()
        await both.wait()
        return True

    worker, client = team([refund], may_approve=may_approve)
    ann, answers = client("ann"), {}

    async def decide(name):
        answers[(await client(name).decide(run, True)).status_code] = name

    async with worker:
        run = await ann.ending(await ann.say("c", "5"))
        async with anyio.create_task_group() as tasks:
            for name in ("lead", "chief"):
                tasks.start_soon(decide, name)
        assert (await ann.ending(run["id"]))["text"] == "Refunded 5."
    [log] = stored_conversations(database)
    assert answers.keys() == {202, 409}
    assert [each.by for each in log.entries if isinstance(each, Decision)] == [answers[202]]


@sqlite_only
async def test_a_bad_verdict_or_a_failing_hook_decides_nothing(team, refund, caplog):
    rights = {"ann": True, "vague": "no"}
    worker, client = team([refund], may_approve=lambda caller, owner, call: rights[caller])
    ann = client("ann")
    async with worker:
        run = await ann.ending(await ann.say("c", "5"))
        causes = {
            '{"approved": true, "by": "chief"}': "by: Extra inputs",
            '{"approved": true, "at": 0}': "at: Extra inputs",
            '{"arguments": {}}': "approved: Field required",
            '{"blocks": []}': "approved: Field required",
            '{"approved": false, "arguments": {}}': "refused takes no arguments",
            '{"approved": true, "arguments": {"amount": "5"}}': "can't be used",
            '{"approved": true, "arguments": [1]}': "arguments: Input should be a valid dictionary",
            '{"approved": true, "arguments": {"amount": NaN}}': "no such number",
            '{"approved": true, "arguments": {"a": ' + "[" * 300 + "]" * 300 + "}}": "nested more than 64 deep",
        }
        for verdict, cause in causes.items():
            body = f'{{"approvals": {{"{run["pending"][0]["id"]}": {verdict}}}}}'
            url, headers = f"/v1/runs/{run['id']}/approvals", {"Content-Type": "application/json"}
            response = await ann.post(url, content=body, headers=headers)
            assert (response.status_code, cause in response.text) == (422, True), response.text
        assert (await client("vague").decide(run, True)).status_code == 404
        assert (await client("swordfish").decide(run, True)).status_code == 503
        assert "`may_approve` raised KeyError" in caplog.text
        assert "swordfish" not in caplog.text
        assert await ann.run(run["id"]) == run


@sqlite_only
async def test_ag_ui_is_no_way_round_the_hook_and_an_approver_sees_no_client_tool(team, refund, api):
    pytest.importorskip("ag_ui")
    worker, client = team([refund], may_approve=lambda caller, owner, call: caller == "lead")
    ann, lead = client("ann"), client("lead")
    api.script = [Reply(Use("refund", {"amount": 5}), Use("pick", {}))]
    tools = [{"name": "pick", "description": "Ask for a colour.", "parameters": {"type": "object"}}]
    body = {"threadId": "t", "runId": "1", "messages": [{"id": "m", "role": "user", "content": "Go"}], "tools": tools}
    async with worker:
        (await ann.post("/v1/ag-ui", json=body)).raise_for_status()
        [run] = (await awaiting(lead))["runs"]
        [call] = run["pending"]
        resume = [{"interruptId": call["id"], "status": "resolved", "payload": {"approved": True}}]
        assert (await ann.post("/v1/ag-ui", json=body | {"runId": "2", "resume": resume})).status_code == 403
        whole = await ann.run(run["id"])
        assert [each["tool"] for each in whole["pending"]] == ["refund", "pick"]
        assert "result from its client" in (await ann.decide(whole | {"pending": whole["pending"][1:]}, True)).text


@pytest.mark.parametrize("backlog", [200, pytest.param(5000, marks=pytest.mark.integration)])
async def test_a_backlog_neither_fills_the_queue_for_another_nor_keeps_it_waiting(backlog, team, shop, database):
    shop.hold("charge")
    shop.hold("fetch")
    worker, client = team(concurrency=2, max_queued=backlog)
    ann, bob = client("ann"), client("bob")

    def flood():
        with closing(Database(database)) as other:
            runs = Runs(Engine(other), backlog)
            for start in range(0, backlog, 100):
                with other.transaction(writes=True) as connection:
                    for n in range(start, start + 100):
                        runs.submit(connection, Submission(Principal.of("ann"), f"c{n}", "fetch", None, {}))

    async with worker:
        await ann.say("first", "charge"), await ann.say("second", "fetch")
        await until(lambda: len(shop.calls) == 2)
        await anyio.to_thread.run_sync(flood)
        assert (await ann.offer("more", "hello")).status_code == 429
        await bob.say("c", "fetch for bob")
        shop.release("charge")
        await until(lambda: len(shop.calls) == 3)
    assert shop.calls[2].plan == "fetch for bob"


async def test_principals_with_backlogs_take_turns(team, shop, database):
    shop.hold("fetch")
    worker, client = team(concurrency=1)
    ann = client("ann")
    async with worker:
        paused = await ann.ending(await ann.say("paused", "wire"))
        await ann.say("first", "fetch")
        await until(lambda: shop.calls)
        for name, count in {"ann": 5, "bob": 3, "cy": 1}.items():
            for n in range(count):
                await client(name).say(f"c{n}", f"charge {name}{n}")
        await ann.decide(paused, True)
        shop.release("fetch")
        await until(lambda: len(shop.calls) == 11)
        assert query(database, "SELECT id FROM warmloop_runs WHERE priority IS NOT NULL") == []
    order = [call.plan.split()[-1] for call in shop.calls[1:]]
    rounds = [set(order[start:end]) for start, end in [(0, 2), (2, 3), (3, 6), (6, 8), (8, 10)]]
    assert rounds == [{"bob0", "cy0"}, {"ann0"}, {"ann1", "bob1", "wire"}, {"ann2", "bob2"}, {"ann3", "ann4"}]
    assert order[8:] == sorted(order[8:])


async def test_newcomers_do_not_pass_a_principal_who_has_no_slot(team, shop, database):
    shop.hold("fetch")
    worker, client = team(concurrency=1)
    async with worker:
        await client("bob").say("c", "fetch")
        await until(lambda: shop.calls)
        ids = [await client(name).say("c", "hello") for name in ("ann", "cy", "dee")]
        priorities = dict(query(database, "SELECT id, priority FROM warmloop_runs"))
    assert [priorities[each] - fairness._FIRST_ROUND for each in ids] == [0, 1, 1]


async def test_principals_who_queue_one_run_at_a_time_do_not_starve_a_backlog(team, shop, database):
    shop.hold("fetch")
    worker, client = team(concurrency=1)
    async with worker:
        await client("dee").say("c", "fetch")
        await until(lambda: shop.calls)
        for n in range(3):
            await client("ann").say(f"c{n}", f"charge ann{n}")
        for name, n in product(("bob", "cy"), range(5)):
            await client(name).say("c", f"charge {name}{n}")
        shop.release("fetch")
        await until(lambda: len(shop.calls) == 14)
    order = [call.plan.split()[-1] for call in shop.calls]
    assert order.index("ann2") < min(order.index("bob3"), order.index("cy3"))


@sqlite_only
async def test_a_call_on_which_the_hook_fails_hides_no_other(team, refund):
    worker, client = team([refund], may_approve=lambda caller, owner, call: 10 / call.arguments["amount"] > 1)
    ann = client("ann")
    async with worker:
        await ann.ending(await ann.say("a", "0"))
        assert (await client("lead").get("/v1/approvals")).status_code == 503
        run = await ann.ending(await ann.say("b", "5"))
        assert [each["id"] for each in (await awaiting(client("lead")))["runs"]] == [run["id"]]


async def test_a_provisional_bill_that_is_written_twice_is_counted_once(team, database):
    async with team()[0]:
        pass
    ann, entry = Principal.of("ann"), SideRequest("discarded", Bill(time.time(), Usage(), 0.25, 0))
    with closing(Database(database)) as other, other.transaction(writes=True) as connection:
        Runs(Engine(other), 9).submit(connection, Submission(ann, "c", "Hello", None, {}))
        job = connection.exec_driver_sql("SELECT job FROM warmloop_runs").scalar()
        before = journal.claim(connection, job, 9).progress
        for _ in range(2):
            journal.append(connection, before, [], [], [], 0.1, entry)
        assert ledger.spending(connection, ann, None, None).cost == 0.25


async def test_spending_outlives_deletion_and_is_not_copied_by_forks(team, api):
    worker, client = team()
    ann, bob = client("ann"), client("bob")
    began = datetime.fromtimestamp(api.clock(), UTC)
    async with worker:
        his = await bob.ending(await bob.say("c", "hello"))
        await ann.ending(await ann.say("c", "charge"))
        (await ann.post("/v1/conversations/c/forks", json={"id": "fork"})).raise_for_status()
        await ann.ending(await ann.say("fork", "hello"))
        for name in ("c", "fork"):
            (await ann.delete(f"/v1/conversations/{name}")).raise_for_status()

        spent = await worker.usage("ann", since=began, until=began + timedelta(seconds=1))
        assert (spent.cost, spent.unpriced_requests) == (pytest.approx(api.cost - his["cost"]), 0)
        assert spent.usage.output_tokens == sum(each.usage["output_tokens"] for each in api.requests[1:])
        assert (await ann.get("/v1/usage", params={"since": began.isoformat()})).json() == spent.model_dump()
        assert (await bob.get("/v1/usage")).json()["usage"] == his["usage"]

        hour = timedelta(hours=1)
        for period in ({"since": began + hour}, {"until": began - hour}):
            assert (await worker.usage("ann", **period)).cost == 0
        extremes = "since=0001-01-01T00:00:00%2B23:00&until=9999-12-31T23:59:59-23:00"
        assert (await ann.get(f"/v1/usage?{extremes}")).json()["cost"] == spent.cost
        for bad in ("since=soon", "since=2026-01-01T00:00", "since=2026-02-01T00:00Z&until=2026-01-01T00:00Z"):
            assert (await ann.get(f"/v1/usage?{bad}")).status_code == 422
        with pytest.raises(ConfigError, match="need a time zone"):
            await worker.usage("ann", since=began.replace(tzinfo=None))
    with pytest.raises(ConfigError, match="not running"):
        await worker.usage("ann")


@sqlite_only
async def test_run_options_holds_a_principal_to_a_budget(team, api):
    async def run_options(principal):
        if (left := 0.001 - (await worker.usage(principal)).cost) <= 0:
            raise WarmloopError("the budget is spent")
        return {"max_cost": left}

    worker, client = team(run_options=run_options)
    ann, bob = client("ann"), client("bob")
    async with worker:
        assert (await ann.ending(await ann.say("c", "charge " * 20)))["status"] == "max_cost"
        await ann.delete("/v1/conversations/c")
        sent = len(api.requests)
        assert (await ann.ending(await ann.say("c", "hello")))["error"] == "the budget is spent"
        assert len(api.requests) == sent
        assert (await bob.ending(await bob.say("c", "hello")))["status"] == "completed"


@sqlite_only
async def test_a_request_with_no_known_price_is_counted_apart(served, api):
    counts = {"input_tokens": 20, "output_tokens": 5, "cache_read_input_tokens": 0, "cache_creation_input_tokens": 0}
    api.script = [Reply(Say("Hello."), usage=counts | {"iterations": [counts | {"model": "claude-opus-9"}]})]
    async with served() as client:
        run = await client.ending(await client.say("c", "hello"))
        spent = (await client.get("/v1/usage")).json()
    assert run["cost"] is None
    assert (spent["cost"], spent["unpriced_requests"]) == (0, 1)


@sqlite_only
async def test_a_hook_can_use_the_worker_that_the_command_serves(spawn):
    worker = await spawn("--concurrency", "1", target="worker_metered:worker").ready()
    runs = [await worker.client.ending(await worker.client.say("c", "hello")) for _ in range(2)]
    assert [(run["status"], run["error"]) for run in runs] == [("completed", None), ("failed", "the budget is spent")]
