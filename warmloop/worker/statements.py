"""The statements that every run needs, compiled once and then given straight to the driver.

SQLAlchemy takes several times as long to execute one of these as SQLite does. Its conversions of types are left out
too, which our columns of text and numbers don't need; a boolean comes from SQLite as 0 or 1.
"""

import sqlite3
from collections import namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import psycopg
import sqlalchemy as sa

from warmloop.worker.schema import Row

Parameters: TypeAlias = Mapping[str, object]


class _Compiled(NamedTuple):
    sql: str
    constants: dict[str, object]
    order: list[str] | None
    """Of the parameters, for a driver that doesn't take them by name."""


class Statement:
    """An insert or an update sets the columns that its parameters name."""

    def __init__(self, clause: sa.ClauseElement, *, on_postgres: sa.ClauseElement | None = None) -> None:
        self._clauses = {"sqlite": clause, "postgresql": clause if on_postgres is None else on_postgres}
        self._compiled: dict[tuple[str, ...], _Compiled] = {}

    def all(self, connection: sa.Connection, parameters: Parameters) -> list[Row]:
        cursor = self._execute(connection, [parameters])
        make = _row_type(_column_names(cursor))._make
        return list(map(make, cursor.fetchall()))

    def first(self, connection: sa.Connection, parameters: Parameters) -> Row | None:
        return next(iter(self.all(connection, parameters)), None)

    def values(self, connection: sa.Connection, parameters: Parameters) -> tuple[Any, ...]:
        """Of a query that always has one row."""
        [row] = self._execute(connection, [parameters]).fetchall()
        return tuple(row)

    def scalars(self, connection: sa.Connection, parameters: Parameters) -> list[Any]:
        return [row[0] for row in self._execute(connection, [parameters]).fetchall()]

    def scalar(self, connection: sa.Connection, parameters: Parameters) -> Any:
        return next(iter(self.scalars(connection, parameters)), None)

    def run(self, connection: sa.Connection, *each: Parameters) -> int:
        """Execute it once for each set of parameters, and return the number of rows changed."""
        return int(self._execute(connection, each).rowcount) if each else 0

    def _execute(self, connection: sa.Connection, each: Sequence[Parameters]) -> Any:
        dialect = connection.dialect
        if (compiled := self._compiled.get(key := (dialect.name, *each[0]))) is None:
            compiled = self._compiled[key] = _compile(self._clauses[dialect.name], dialect, list(each[0]))
        sql, constants, order = compiled
        named = [{**constants, **parameters} for parameters in each]
        arranged = named if order is None else [[values[name] for name in order] for values in named]
        try:
            cursor: Any = connection.connection.cursor()
            if len(arranged) == 1:
                cursor.execute(sql, arranged[0])
            else:
                cursor.executemany(sql, arranged)
        except (sqlite3.Error, psycopg.Error) as error:
            raise sa.exc.DBAPIError.instance(sql, None, error, dialect.loaded_dbapi.Error) from error
        return cursor


def _compile(clause: sa.ClauseElement, dialect: sa.Dialect, names: list[str]) -> _Compiled:
    compiled: Any = clause.compile(dialect=dialect, column_keys=names)
    defaults = {column.key: column.default.arg for column in compiled.insert_prefetch}
    required = {name for bind, name in compiled.bind_names.items() if bind.required}
    constants = {name: value for name, value in compiled.params.items() if name not in required}
    return _Compiled(compiled.string, constants | defaults, compiled.positiontup)


def _column_names(cursor: Any) -> tuple[str, ...]:
    if isinstance(cursor, sqlite3.Cursor):
        return tuple(map(itemgetter(0), cursor.description))
    # psycopg's `description` looks up each column's type.
    return tuple(cursor.pgresult.fname(n).decode() for n in range(cursor.pgresult.nfields))


@cache
def _row_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Row", names, rename=True)
