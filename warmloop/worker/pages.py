"""Reading rows in pages that are bounded in size, so that a slow client holds little of what it asked for."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from warmloop.worker.schema import Row
from warmloop.worker.statements import Statement

PAGE_CHARACTERS = 64 * 1024
_PAGE_ROWS = 100
_SHORT = 4096


class Page(NamedTuple):
    rows: list[tuple[Row, str]]
    """Each with its text. Only the last can take the page past `PAGE_CHARACTERS`."""
    is_full: bool


class PagedQuery:
    """The rows of a query in the order of `key`, each with a `text` that may be of any length."""

    def __init__(self, query: sa.Select[*tuple[Any, ...]], key: sa.Column[Any], text: sa.Column[str]) -> None:
        # A driver fetches all the rows of a result at once, so this query takes only the start of each text.
        starts = query.add_columns(key.label("key"), sa.func.substr(text, 1, _SHORT).label("start"))
        self._starts = Statement(starts.where(key > sa.bindparam("after")).order_by(key).limit(sa.bindparam("rows")))
        self._whole = Statement(query.with_only_columns(text).where(key == sa.bindparam("at")))

    def page(self, connection: sa.Connection, parameters: dict[str, str], after: int | str) -> Page:
        rows, size = list[tuple[Row, str]](), 0
        starts = self._starts.all(connection, {**parameters, "after": after, "rows": _PAGE_ROWS})
        for row in starts:
            is_whole = len(row.start) < _SHORT
            text = row.start if is_whole else self._whole.scalar(connection, {**parameters, "at": row.key})
            if text is None:  # deleted or changed in the meantime
                continue
            rows.append((row, text))
            if (size := size + len(text)) >= PAGE_CHARACTERS:
                return Page(rows, is_full=True)
        return Page(rows, is_full=len(starts) == _PAGE_ROWS and bool(rows))
