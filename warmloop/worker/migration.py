"""Creating the worker's tables, and bringing those of an earlier version up to date, in one transaction."""

import sqlalchemy as sa
from sqlalchemy.schema import CreateColumn

from warmloop.worker import ledger
from warmloop.worker.schema import VERSION, conversations, metadata, runs, version, version_in

_LOCK = int.from_bytes(b"warmloop")


def migrate(connection: sa.Connection) -> None:
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK)))
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10min'")
    if (found := version_in(connection)) == VERSION:
        return
    metadata.create_all(connection)  # the tables that are missing
    if found == 1:
        _from_version_1(connection)
    connection.execute(version.delete())
    connection.execute(version.insert().values(version=VERSION))


def _from_version_1(connection: sa.Connection) -> None:
    for column in runs.c["owner", "priority"]:
        connection.exec_driver_sql(f"ALTER TABLE {runs.name} ADD COLUMN {CreateColumn(column).compile(connection)}")
    owner = sa.select(conversations.c.owner).where(conversations.c.id == runs.c.conversation)
    connection.execute(runs.update().values(owner=owner.scalar_subquery()))
    for index in runs.indexes:
        index.create(connection, checkfirst=True)
    ledger.record_earlier_runs(connection)
