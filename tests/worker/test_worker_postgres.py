"""Postgres as it is deployed: behind a pooler, with other defaults, in other encodings."""

from contextlib import ExitStack

import anyio
import psycopg
import pytest
from worker_kit import query, until

from warmloop import ConfigError, WarmloopError
from warmloop.worker import database as databases
from warmloop.worker import stored_conversations

pytestmark = [pytest.mark.integration, pytest.mark.parametrize("database", ["postgres"], indirect=True)]

DEFAULTS = {
    "serializable": "default_transaction_isolation = 'serializable'",
    "a client encoding": "client_encoding = 'LATIN1'",
}


def set_default(database, setting):
    query(database, f"ALTER DATABASE {database.rpartition('/')[2]} SET {setting}")


async def converse_at_once(clients):
    """Twenty messages to five conversations, so that transactions meet on the same rows."""

    async def converse(n):
        client = clients[n % len(clients)]
        run = await client.ending(await client.say(f"c{n % 5}", f"wire 😀 {n}"))
        assert (await client.decide(run, True)).status_code == 202
        run = await client.ending(run["id"])
        assert (run["text"], run["attempts"]) == ("wire done", 2)

    async with anyio.create_task_group() as tasks:
        for n in range(20):
            tasks.start_soon(converse, n)
    assert len((await clients[0].get("/v1/conversations/c0")).json()["messages"]) == 16


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
@pytest.mark.parametrize("default", DEFAULTS)
async def test_the_servers_defaults_make_no_difference(default, pooled, served, postgres, database, caplog):
    set_default(database, DEFAULTS[default])
    with ExitStack() as stack:
        url = stack.enter_context(postgres.behind_pgbouncer(database)) if pooled else database
        async with served(database=url) as client:
            await converse_at_once([client])
            await until(lambda: not query(database, "SELECT 1 FROM dbos.workflow_status"))
        assert len(list(stored_conversations(url))) == 5
    assert [each.message for each in caplog.records if each.levelname in ("WARNING", "ERROR")] == []


async def test_workers_start_together_behind_a_pooler_and_leave_nothing_in_its_sessions(spawn, postgres, database):
    set_default(database, DEFAULTS["serializable"])
    with postgres.behind_pgbouncer(database, size=3) as url:
        workers = [await each.ready() for each in [spawn(WARMLOOP_DATABASE_URL=url) for _ in range(3)]]
        await converse_at_once([each.client for each in workers])
        assert not [each.log for each in workers if '"warning"' in each.log or '"error"' in each.log]

        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as other_program:
            for _ in range(6):
                assert other_program.execute("SHOW idle_in_transaction_session_timeout").fetchone() == ("0",)
                assert other_program.execute("SELECT name FROM pg_prepared_statements").fetchall() == []


async def test_a_frozen_workers_transaction_is_ended_behind_a_pooler_too(postgres, database):
    with postgres.behind_pgbouncer(database) as url:
        for each in (database, url):
            assert query(each, "SHOW idle_in_transaction_session_timeout") == [("5s",)]


@pytest.mark.parametrize(
    ("mode", "size", "cause"), [("statement", 4, "statement pooling"), ("transaction", 1, "allow three connections")]
)
async def test_a_pooler_that_cannot_serve_is_refused(mode, size, cause, served, postgres, database, monkeypatch):
    monkeypatch.setattr(databases, "_TIMEOUT_SECONDS", 1)
    with postgres.behind_pgbouncer(database, mode, size) as url, pytest.raises(WarmloopError, match=cause):
        async with served(database=url):
            pass


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
async def test_a_database_that_is_not_utf8_is_refused(encoding, served, postgres, database):
    url = postgres.new_database(f"--encoding={encoding}", "--locale=C", "--template=template0")
    with pytest.raises(ConfigError, match=f"encoding is {encoding}.*--encoding=UTF8"):
        async with served(database=url):
            pass
    assert query(url, "SELECT 1 FROM pg_tables WHERE tablename LIKE 'warmloop%'") == []


async def test_a_database_that_cannot_be_written_is_refused(served, database):
    role = f"reader_of_{database.rpartition('/')[2]}"
    query(database, f"CREATE ROLE {role} LOGIN")
    with pytest.raises(WarmloopError, match="permission denied"):
        async with served(database=database.replace("//test@", f"//{role}@")):
            pass
    set_default(database, "default_transaction_read_only = on")
    with pytest.raises(WarmloopError, match="read-only transaction"):
        async with served():
            pass
