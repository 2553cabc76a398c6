import collections
import dataclasses
import email.message
import enum
import ipaddress
import itertools
import json
import sqlite3
import types
from datetime import date
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any
from unittest.mock import Mock

import httpx2
import numpy as np
import pydantic
import pytest
import sqlalchemy

from warmloop import ToolError
from warmloop.tools import values
from warmloop.tools.values import Encoder


def encoded(value, **options):
    encoder = Encoder(**options)
    return json.loads(encoder.encode(value)), list(encoder.omissions)


class Colour(enum.StrEnum):
    RED = "red"


@dataclasses.dataclass
class Node:
    name: str
    links: list


class Account(pydantic.BaseModel):
    total: Any
    password: pydantic.SecretStr
    salt: str = pydantic.Field(exclude=True)


class Table:
    """Like a data frame, it iterates over less than it holds."""

    def __iter__(self):
        return iter([[1, 2]])

    def to_dict(self):
        return {"n": range(1, 3)}


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (types.MappingProxyType({"a": 1}), {"a": 1}),
        (collections.ChainMap({"a": 1}, {"b": 2}), {"a": 1, "b": 2}),
        ({"a": 1}.items(), [["a", 1]]),
        ([{"a": 1}.keys(), range(2), map(str, [1]), collections.deque([3])], [["a"], [0, 1], ["1"], [3]]),
        (collections.namedtuple("Row", "id name")(1, "a"), {"id": 1, "name": "a"}),
        (types.SimpleNamespace(a=Colour.RED), {"a": "red"}),
        (Node("a", [date(2026, 1, 2), Decimal("1.10")]), {"name": "a", "links": ["2026-01-02", "1.10"]}),
        (Account(total=np.int64(3), password="p", salt="s"), {"total": 3, "password": "**********"}),
        ([PurePosixPath("a/b"), collections.UserString("ab"), memoryview(b"hi")], ["a/b", "ab", "aGk="]),
        (ipaddress.ip_network("10.0.0.0/8"), "10.0.0.0/8"),
        ({1: "a", "1": "b", None: "c", (1, 2): "d"}, {"1": "a", "1 (2)": "b", "null": "c", "[1,2]": "d"}),
        ([float("nan"), np.float32("inf")], ["NaN", "Infinity"]),
        ([np.ma.masked, Decimal("NaN"), pydantic.RootModel[float](-np.inf)], [None, "NaN", "-Infinity"]),
        (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ({np.int8(1): [np.bool_(True), np.longdouble(0.5), np.str_("a")]}, {"1": [True, 0.5, "a"]}),
        (np.array(["2026-01-02"], "datetime64[ns]"), ["2026-01-02T00:00:00.000000000"]),
        (np.array([(1, 2.5)], [("id", int), ("price", float)]), [{"id": 1, "price": 2.5}]),
        (Table(), {"n": [1, 2]}),
        ([shared := {"a": 1}, shared], [{"a": 1}, {"a": 1}]),
    ],
)
def test_data_is_shown_whole(value, data):
    assert encoded(value) == (data, [])


def test_rows_keep_their_names_and_every_column_of_a_join():
    query, rows = "select 1 as id, 2 as id", ([{"id": 1, "id (2)": 2}], [])
    database = sqlite3.connect(":memory:")
    database.row_factory = sqlite3.Row
    assert encoded(database.execute(query)) == rows
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        assert encoded(connection.execute(sqlalchemy.text(query))) == rows


@pytest.mark.parametrize("stranger", [KeyError("secret"), object(), Mock(), Node, print])
def test_an_object_that_is_not_data_is_shown_by_its_type(stranger):
    marker = f"<{type(stranger).__name__}>"
    assert encoded({"ok": 1, "other": stranger}) == ({"ok": 1, "other": marker}, [marker])


def test_a_graph_shows_each_node_once():
    nodes = [Node(f"node {number}", []) for number in range(30)]
    for node in nodes:
        node.links += nodes
    data, omissions = encoded(nodes[0])
    assert omissions == ["<Node, repeated from above>"]
    assert [json.dumps(data).count(f'"{node.name}"') for node in nodes] == [1] * 30


def test_what_cannot_be_written_spares_the_rest():
    deep = []
    for _ in range(5_000):
        deep = [deep]
    closed = (database := sqlite3.connect(":memory:")).execute("select 1")
    database.close()
    data, omissions = encoded({"huge": 10**5_000, "deep": deep, "closed": closed, "id": 7})
    assert data["id"] == 7
    assert len(omissions) == 3


def test_endless_iterables_stop_and_say_so(monkeypatch):
    monkeypatch.setattr(values, "MAX_ITEMS", 5)
    monkeypatch.setattr(values, "MAX_CHARACTERS", 1_000)
    assert encoded(itertools.count())[0] == [0, 1, 2, 3, 4, "<more items, not read after the first 5>"]
    assert encoded(itertools.repeat("x" * 600))[0][2:] == ["<more items, not read after the first 2>"]
    assert encoded(itertools.count(), seconds=-1)[0] == ["<more items, not read after the first 0>"]
    assert encoded(np.broadcast_to(1, 10**12))[0][:2] == [1, 1]
    assert encoded([range(5), list(range(9))]) == ([list(range(5)), list(range(9))], [])


def test_a_generator_that_breaks_keeps_its_items_and_hides_the_message():
    def rows(error):
        yield 1
        raise error

    assert encoded(rows(KeyError("secret")))[0] == [1, "<no more items, as reading the next raised KeyError>"]
    with pytest.raises(ToolError, match="No such table"):
        encoded({"rows": rows(ToolError("No such table"))})


def test_a_models_cycle_spares_its_other_fields_and_reveals_none():
    account = Account(total=None, password="p", salt="s")
    account.total = account
    assert encoded(account)[0] == {"total": "<a field that can't be written as JSON>", "password": "**********"}


def test_a_mail_keeps_its_body_and_its_parts():
    plain = email.message_from_string("Subject: Hi\n\nThe body")
    assert encoded(plain) == ({"headers": [["Subject", "Hi"]], "body": "The body"}, [])
    mail = email.message.EmailMessage()
    mail.set_content("Café", cte="base64")
    mail.add_attachment(b"hi", "image", "png")
    assert [part["body"] for part in encoded(mail)[0]["body"]] == ["Café\n", "aGk="]


def test_a_response_gives_its_status_and_body_and_no_header():
    response = httpx2.Response(404, text="No such order", headers={"set-cookie": "secret"})
    assert encoded(response) == ({"status_code": 404, "body": "No such order"}, [])


@pytest.mark.parametrize("base", [object, list, dict])
def test_what_a_container_holds_beside_its_items_is_named_but_not_shown(base):
    class Page(base):
        total = 500

        def __iter__(self):
            return iter([1, 2])

    page = Page()
    page.token, page.client, page._offset = "secret", object(), 2
    data, omissions = encoded(page)
    assert all(name in json.dumps(data) and name in str(omissions) for name in ("token", "total"))
    assert not any(word in json.dumps(data) for word in ("secret", "client", "offset"))


def test_an_encoder_that_is_stopped_gives_all_that_it_has_read():
    encoder, stopped = Encoder(), []

    def rows():
        yield {"n": 1}
        stopped.append(encoder.stop())
        yield from itertools.count()

    encoder.encode({"id": [7], "pages": [[0], rows()]})
    assert json.loads(stopped[0]) == {"id": [7], "pages": [[0], [{"n": 1}, "<the rest, which did not come in time>"]]}
