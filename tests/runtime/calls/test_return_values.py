import itertools
import json
import os
import sqlite3
import threading

import anyio
import pytest
from anthropic import beta_tool
from anthropic.lib.tools import ToolError

from warmloop import Content, tool
from warmloop.testing import Call, Say


def cyclic():
    order = {"id": 1}
    order["lines"] = [{"order": order}]
    return order


def broken_blocks():
    yield {"type": "text", "text": "a"}
    raise KeyError


def exits():
    yield 1
    raise SystemExit


class Unbound:
    @property
    def __class__(self):
        raise RuntimeError


AWKWARD = {
    "a generator that exits": exits,
    "a proxy for nothing": Unbound,
    "cycle": cyclic,
    "surrogate": lambda: {os.fsdecode(b"caf\xe9"): 3},
    "huge number": lambda: [10**5_000],
    "blocks that are not JSON": lambda: Content([{"type": "text", "text": "a", "citations": [object()]}]),
    "no blocks": lambda: Content(None),
    "blocks that break": lambda: Content(broken_blocks()),
}


@pytest.mark.parametrize("make", AWKWARD.values(), ids=AWKWARD)
@pytest.mark.parametrize("route", ["tool", "hook", "script"])
async def test_a_tool_that_returned_has_not_failed(api, make_agent, shop, results, make, route):
    pay = shop.tool("pay", lambda _: "ok" if route == "hook" else make())
    options = {"tool": {}, "hook": {"after_call": lambda *_: make()}, "script": {"code": True}}[route]
    script = Call("run_code", {"code": "await pay(id=1)\n'went on'"})
    api.script = [script if route == "script" else Call("pay", {"id": 1}), Say("Done")]
    result = await make_agent(tools=[pay], **options).run("Go")
    [(text, is_error)] = results()
    assert (result.status, is_error) == ("completed", False)
    assert "failed" not in text
    assert (text == "went on") == (route == "script")


async def test_a_cursor_is_read_in_the_thread_that_made_it(api, make_agent, shop, results, caplog):
    def query(_):
        database = sqlite3.connect(":memory:")
        database.row_factory = sqlite3.Row
        return database.execute("select 7 as total")

    api.script = [Call("query", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("query", query)]).run("Go")
    assert results() == [('[{"total":7}]', False)]
    assert not caplog.records


async def test_an_endless_async_generator_ends_with_a_warning(api, make_agent, shop, results, caplog, monkeypatch):
    async def numbers(_):
        for number in itertools.count():
            yield number

    monkeypatch.setattr("warmloop.tools.values.MAX_ITEMS", 2)
    api.script = [Call("numbers", {"id": 1}), Say("Done")]
    await make_agent(tools=[shop.tool("numbers", numbers)]).run("Go")
    assert json.loads(results()[0][0]) == [0, 1, "<more items, not read after the first 2>"]
    assert "Part of what 'numbers' returned can't be shown" in caplog.text


async def test_a_script_gets_rows_as_data(api, make_agent, shop, results):
    rows = shop.tool("rows", lambda _: ({"n": n} for n in range(4)))
    api.script = [Call("run_code", {"code": "sum(row['n'] for row in await rows(id='1'))"}), Say("Done")]
    await make_agent(tools=[rows], code=True).run("Go")
    assert results() == [("6", False)]


async def test_a_crash_logs_its_stack_and_no_message(api, make_agent, shop, caplog):
    def connect():
        raise OSError("hunter2")

    def crash(_):
        try:
            connect()
        except OSError as error:
            raise KeyError("hunter2") from error

    api.script = [Call("crash", {"id": 1}), Say("Sorry")]
    await make_agent(tools=[shop.tool("crash", crash)]).run("Go")
    assert f'File "{__file__}", line {connect.__code__.co_firstlineno + 1}, in connect\nOSError' in caplog.text
    assert "in crash\nKeyError" in caplog.text
    assert "hunter2" not in repr([vars(record) for record in caplog.records])


CHARGED = {"type": "text", "text": "Charged"}


@pytest.mark.parametrize("kind", ["plain", "async", "blocks", "sdk"])
async def test_a_generator_that_stalls_keeps_the_items_that_came(api, make_agent, results, skip_ahead, kind):
    stalled, released = threading.Event(), threading.Event()

    def items():
        yield CHARGED
        stalled.set()
        released.wait()

    async def async_items():
        yield CHARGED
        stalled.set()
        await anyio.sleep_forever()

    def pay():
        return async_items() if kind == "async" else Content(items()) if kind == "blocks" else items()

    api.script = [Call("pay"), Say("Done")]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(make_agent(tools=[tool(beta_tool(pay) if kind == "sdk" else pay, timeout=100)]).run, "Go")
        await anyio.to_thread.run_sync(stalled.wait, 60)
        skip_ahead(101)
    released.set()
    [(text, is_error)] = results()
    assert ("Charged" in text, "in time" in text, is_error) == (True, True, False)


@pytest.mark.parametrize(
    ("items", "error", "words", "is_error"),
    [
        ([CHARGED], OSError("hunter2"), "Charged", False),
        ([{"id": 7}], OSError("hunter2"), '{"id":7}', False),
        ([], OSError("hunter2"), "failed with OSError", True),
        ([CHARGED], ToolError("Declined"), "Declined", True),
    ],
)
async def test_an_sdk_generator_that_raises_keeps_its_items(api, make_agent, results, items, error, words, is_error):
    @beta_tool
    def pay():
        """Pay."""
        yield from items
        raise error

    api.script = [Call("pay"), Say("Done")]
    await make_agent(tools=[pay]).run("Go")
    [(text, was_error)] = results()
    assert (words in text, "hunter2" in text, was_error) == (True, False, is_error)
