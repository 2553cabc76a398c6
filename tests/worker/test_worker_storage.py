"""Databases of every schema version, and writes that must be refused or may be repeated."""

import asyncio
import json
import re
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from worker_kit import query, until

from warmloop import ConfigError, WarmloopError, tool
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.log import VERSION as FORMAT_VERSION
from warmloop.conversation.log import Conversation
from warmloop.testing import Fail, Say
from warmloop.worker import database as databases
from warmloop.worker import journal, recent, schema, stored_conversations
from warmloop.worker.database import Database
from warmloop.worker.migration import migrate
from warmloop.worker.runs import Runs
from warmloop.worker.transactions import UnavailableError

SAMPLES = Path(__file__).with_name("samples")
sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


def restore(version, file):
    with closing(sqlite3.connect(file)) as connection:
        connection.executescript((SAMPLES / f"schema-{version}.sql").read_text())


def layout(file):
    with closing(sqlite3.connect(file)) as connection:
        found = connection.execute("SELECT name, sql FROM sqlite_master WHERE tbl_name LIKE 'warmloop%'")
        # A column that was added comes last.
        return {name: sorted(re.split(r"\s*[,()]\s*", sql or "")) for name, sql in found}


@sqlite_only
@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
async def test_the_runs_in_a_stored_sample_go_on(version, served, tmp_path, shop, api, database):
    """Each sample is a dump of a worker's file after a kill, with a run in each state."""
    restore(version, tmp_path / "warmloop.db")
    api.expect = {"rewrites": None}
    with closing(Database(f"sqlite:///{tmp_path}/new.db")) as new, new.transaction() as connection:
        migrate(connection)

    async with served() as client:

        async def endings(name):
            listed = (await client.get(f"/v1/conversations/{name}")).json()["runs"]
            return [await client.ending(run["id"]) for run in listed]

        assert [run["text"] for run in await endings("done")] == ["You said: hello"]
        assert [run["text"] for run in await endings("killed")] == [
            "fetch done" if version == 1 else "You said: steered",
            "You said: next",
        ]
        await client.decide(*await endings("waiting"), True)
        [(head,)] = query(database, "SELECT head FROM warmloop_conversations WHERE name = 'killed'")
        assert json.loads(head)["version"] == FORMAT_VERSION
        assert [run["text"] for run in await endings("waiting")] == ["wire done"]
    assert layout(tmp_path / "warmloop.db") == layout(tmp_path / "new.db"), "a changed schema needs a new version"


async def test_either_database_is_migrated_from_schema_1(served, shop, database):
    async with served() as client:
        waiting = await client.ending(await client.say("old", "wire"))
    for part in ("TABLE warmloop_steers", "TABLE warmloop_ledger", "INDEX warmloop_paused_runs"):
        query(database, f"DROP {part}")
    for column in ("owner", "priority"):
        query(database, f"DROP INDEX warmloop_runs_by_{column}")
        query(database, f"ALTER TABLE warmloop_runs DROP COLUMN {column}")
    query(database, "UPDATE warmloop_version SET version = 1")

    async with served() as client:
        assert [run["id"] for run in (await client.get("/v1/approvals")).json()["runs"]] == [waiting["id"]]
        await client.decide(waiting, True)
        done = await client.ending(waiting["id"])
        assert done["text"] == "wire done"
        spent = (await client.get("/v1/usage")).json()
        assert (spent["usage"], spent["cost"]) == (done["usage"], pytest.approx(done["cost"]))
    assert query(database, "SELECT version FROM warmloop_version") == [(schema.VERSION,)]
    assert query(database, "SELECT * FROM warmloop_steers") == []


async def test_a_write_whose_answer_was_lost_is_made_once_and_a_fault_strands_no_run(
    served, shop, monkeypatch, database
):
    write, end, lost, faults = Database.write, Runs.end, [], [RuntimeError()]

    async def lose_an_answer(self, change, *arguments):
        result = await write(self, change, *arguments)
        if change is journal.append and not lost:
            lost.append(result)
            raise UnavailableError("the connection broke after the commit")
        return result

    def fail_once(*arguments):
        if faults:
            raise faults.pop()
        return end(*arguments)

    monkeypatch.setattr(Database, "write", lose_an_answer)
    monkeypatch.setattr(Runs, "end", fail_once)
    async with served() as client:
        run = await client.ending(await client.say("c", "charge"))
        assert len((await client.get("/v1/conversations/c")).json()["messages"]) == 4
    assert lost
    assert (run["text"], run["attempts"], shop.tools) == ("charge done", 2, ["charge"])


@pytest.mark.parametrize("ending", ["cancel", "drain"])
async def test_a_provisional_bill_gives_way_to_the_real_one(ending, served, api, database, monkeypatch):
    write = Database.write

    async def twice(self, change, *arguments, **named):
        if change is journal.append:
            await write(self, change, *arguments)
        return await write(self, change, *arguments, **named)

    monkeypatch.setattr(Database, "write", twice)
    api.script = [Fail("stall", during=Say("word " * 200)), Say("Hello.")]
    async with served() as client:
        run_id = await client.say("c", "hello")
        await until(lambda: query(database, "SELECT 1 FROM warmloop_runs WHERE cost > 0"))
        if ending == "cancel":
            await client.post(f"/v1/runs/{run_id}/cancel")
            await client.ending(run_id)
    async with served() as client:
        run = await client.ending(run_id)
        spent = (await client.get("/v1/usage")).json()
        assert (spent["usage"], spent["cost"]) == (run["usage"], pytest.approx(run["cost"]))
    [log] = stored_conversations(database)
    assert [each.kind for each in log.entries if isinstance(each, SideRequest)] == ["discarded"]
    assert (run["status"], run["cost"]) == (
        {"cancel": "cancelled", "drain": "completed"}[ending],
        pytest.approx(log.cost),
    )


async def test_a_refused_write_undoes_none_of_those_that_share_its_commit(tmp_path):
    url, release, transactions = f"sqlite:///{tmp_path}/shared.db", threading.Event(), {}
    query(url, "CREATE TABLE numbers (n INTEGER)")

    def add(connection, n):
        connection.exec_driver_sql(f"INSERT INTO numbers VALUES ({n})")
        transactions[n] = connection
        if n == 3:
            raise KeyError(n)
        return n

    async def at_once(database, numbers):
        release.clear()
        first = asyncio.ensure_future(database.write(lambda _: release.wait()))
        writes = asyncio.gather(*(database.write(add, n) for n in numbers), return_exceptions=True)
        await asyncio.sleep(0)
        release.set()
        await first
        return await writes

    with closing(Database(url)) as database:
        assert repr(await at_once(database, range(1, 6))) == "[1, 2, KeyError(3), 4, 5]"
        assert await at_once(database, range(6, 30)) == list(range(6, 30))
    assert query(url, "SELECT n FROM numbers") == [(n,) for n in range(1, 30) if n != 3]
    assert len({transactions[n] for n in range(6, 30)}) <= 2


async def test_a_transaction_that_hangs_does_not_hold_up_later_ones(tmp_path, monkeypatch):
    release = threading.Event()
    with closing(Database(f"sqlite:///{tmp_path}/hung.db")) as database:
        with monkeypatch.context() as patch:
            patch.setattr(databases, "_TIMEOUT_SECONDS", 0.01)
            hung = [database.read(lambda _: release.wait()) for _ in range(20)]
            assert {type(each) for each in await asyncio.gather(*hung, return_exceptions=True)} == {UnavailableError}
        try:
            await database.check()
        finally:
            release.set()


async def test_a_log_is_read_again_only_if_the_stored_one_has_taken_another_course(served, api, database, monkeypatch):
    monkeypatch.setattr(recent, "_MIN_ENTRIES", 1)
    api.expect, parsed, from_json = {"rewrites": None}, [], Conversation.from_json
    monkeypatch.setattr(Conversation, "from_json", lambda *stored: parsed.append(1) or from_json(*stored))

    async def prompts_sent_with(text):
        assert (await client.ending(await client.say("c", text)))["status"] == "completed"
        return re.findall(
            r"prompt-(\w+)", json.dumps([m for m in api.requests[-1].body["messages"] if m["role"] == "user"])
        )

    def length():
        return len(query(database, "SELECT 1 FROM warmloop_entries"))

    async with served() as client:
        await prompts_sent_with("prompt-a")
        early = length()
        assert (await prompts_sent_with("prompt-b"), parsed) == (["a", "b"], [])

        with monkeypatch.context() as as_another_worker:
            as_another_worker.setattr(recent.RecentLogs, "take", lambda *_: (None, 0))
            as_another_worker.setattr(recent.RecentLogs, "keep", lambda *_: None)
            await prompts_sent_with("prompt-c")
        parsed.clear()
        assert (await prompts_sent_with("prompt-d"), parsed) == (["a", "b", "c", "d"], [])

        query(database, f"DELETE FROM warmloop_entries WHERE position >= {early}")  # as a failover may
        assert (await prompts_sent_with("prompt-e"), parsed) == (["a", "e"], [1])


async def test_the_logs_that_are_kept_are_bounded_in_size_and_age(monkeypatch):
    monkeypatch.setattr(recent, "_MIN_ENTRIES", 0)
    logs = recent.RecentLogs(None)
    for name, share in {"a": 0.4, "b": 0.4, "huge": 2, "c": 0.4}.items():
        logs.keep(Conversation(name), int(share * recent.MAX_CHARACTERS))
    assert [name for name in ("a", "b", "huge", "c") if logs.take(name)[0]] == ["b", "c"]
    monkeypatch.setattr(recent, "LIFETIME_SECONDS", 0)
    logs.keep(Conversation("old"), 1)
    assert logs.take("old") == (None, 0)


@sqlite_only
async def test_a_first_prompt_is_logged_even_if_no_request_follows(served, make_agent, database):
    async with served(make_agent(model="a-gateways-alias", max_cost=1)) as client:
        assert (await client.ending(await client.say("c", "hello")))["status"] == "failed"
        assert len((await client.get("/v1/conversations/c")).json()["messages"]) == 1


async def test_an_attempt_that_has_been_replaced_starts_no_tool(served, shop, database, monkeypatch):
    monkeypatch.setattr("warmloop.worker.watch._POLL_SECONDS", 3600)  # so that only the refused write stops it
    shop.hold("fetch")
    async with served() as client:
        await client.say("c", "fetch charge")
        await until(lambda: query(database, "SELECT 1 FROM warmloop_events WHERE name = 'call_started'"))
        query(database, "UPDATE warmloop_runs SET job = 'of another worker'")
        before = query(database, "SELECT * FROM warmloop_entries")
        shop.release("fetch")
        await until(lambda: not query(database, "SELECT 1 FROM dbos.workflow_status WHERE status = 'PENDING'"))
    assert query(database, "SELECT * FROM warmloop_entries") == before
    assert shop.tools == ["fetch"]


@sqlite_only
async def test_a_tool_that_raises_a_cancellation_strands_no_run(served, make_agent):
    @tool
    async def charge(plan: str, step: int) -> None:
        """Await something that another task has cancelled."""
        raise asyncio.CancelledError

    async with served(make_agent(tools=[charge])) as client:
        assert (await client.ending(await client.say("c", "charge")))["status"] == "completed"


def test_a_database_that_cannot_be_read_is_named(tmp_path):
    restore(1, tmp_path / "later.db")
    query(f"sqlite:///{tmp_path}/later.db", "UPDATE warmloop_version SET version = 99")
    (tmp_path / "empty.db").touch()
    (tmp_path / "text.db").write_text("This is no database. " * 20)
    causes = {
        "later": "schema version 99",
        "empty": "no worker has used",
        "text": "not a database",
        "no": "there is no",
    }
    for name, cause in causes.items():
        with pytest.raises(WarmloopError, match=cause):
            list(stored_conversations(f"sqlite:///{tmp_path}/{name}.db"))
    for url in ("warmloop.db", "sqlite://", "sqlite:///:memory:", "mysql://u:swordfish@h/d", "postgresql://u:p@h:x/d"):
        with pytest.raises(ConfigError, match=r"^a database URL is sqlite:///FILE or \S+$"):
            list(stored_conversations(url))


@pytest.mark.parametrize("password", ["sw@ordfish", "sw@ord/fish"])
def test_a_password_with_an_at_sign_is_not_taken_for_a_host(password):
    with pytest.raises(ConfigError, match=r"^the database URL has a second @; in a password, write it as %40$"):
        Database(f"postgresql://user:{password}@127.0.0.1/shop")


def test_report_reads_the_database_without_the_sdk_or_the_engine(tmp_path):
    restore(1, tmp_path / "warmloop.db")
    code = "import sys; from warmloop.cli import main; sys.exit(main() or bool({'anthropic', 'dbos'} & {*sys.modules}))"
    command = [sys.executable, "-c", code, "report", "--database", f"sqlite:///{tmp_path}/warmloop.db"]
    assert "Conversations: 3" in subprocess.check_output(command, text=True)


def test_a_missing_extra_is_named_with_its_install_command():
    code = "import sys; sys.modules['dbos'] = None; from warmloop.cli import main; sys.exit(main(['serve']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (2, 'error: this needs the worker extra: pip install ".[worker]"')
