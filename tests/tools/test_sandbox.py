import json
import re
import sys

import anyio
import pytest

from warmloop.conversation.errors import ConfigError
from warmloop.tools.sandbox import DEFINITION, CodeLimits, Sandbox
from warmloop.tools.schema.wire import WireTool
from warmloop.tools.tool import ToolError


class Gate:
    """Echoes arguments, fails as `fail`, and never answers as `hang`."""

    def __init__(self):
        self.calls = []
        self.hanging = anyio.Event()
        self.cancelled = 0

    async def __call__(self, name, arguments):
        self.calls.append((name, arguments))
        if name == "fail":
            raise ToolError("no such order")
        if name == "break":
            raise OSError("the store is down")
        if name == "once_hanging":
            await self.hanging.wait()
        if name == "hang":
            self.hanging.set()
            try:
                await anyio.sleep_forever()
            finally:
                self.cancelled += 1
        return arguments


@pytest.fixture
async def gate():
    return Gate()


async def run(code, gate, **limits):
    async with Sandbox(CodeLimits(**limits)) as sandbox:
        content = await sandbox.run(code, {"echo", "fail", "hang", "once_hanging"}, gate)
    (block,) = content.blocks
    return block["text"], content.is_error


async def test_only_what_is_printed_or_returned_comes_back(gate):
    code = "rows = (await echo(rows=list(range(2000))))['rows']\nprint(len(rows))\n{'last': rows[-1]}"
    assert await run(code, gate) == ('2000\n{"last":1999}', False)


async def test_a_silent_script_says_so(gate):
    assert await run("x = 1", gate) == ("The script printed and returned nothing.", False)


async def test_call_tool_takes_any_name_and_functions_take_any_key(gate):
    await run("await call_tool('a-b.c', {'x<': 1})\nawait call_tool('d')\nawait echo(name=1, self=2)", gate)
    assert gate.calls == [("a-b.c", {"x<": 1}), ("d", {}), ("echo", {"name": 1, "self": 2})]


async def test_a_name_that_was_not_offered_is_no_function(gate):
    text, failed = await run("await other(a=1)", gate)
    assert (failed, "NameError" in text, gate.calls) == (True, True, [])


async def test_gathered_calls_start_in_order_and_run_together():
    started, everyone = [], anyio.Event()

    async def meet(name, arguments):
        started.append(arguments["n"])
        if len(started) == 20:
            everyone.set()
        await everyone.wait()
        return arguments["n"]

    with anyio.fail_after(20):
        text, _ = await run("import asyncio\nawait asyncio.gather(*[echo(n=n) for n in range(20)])", meet)
    assert json.loads(text) == started == list(range(20))


@pytest.mark.parametrize("caught", ["ToolError", "Exception"])
async def test_a_script_can_catch_a_tool_error(gate, caught):
    code = f"try:\n    await fail()\nexcept {caught} as error:\n    print('caught', error)"
    assert await run(code, gate) == ("caught no such order", False)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("await fail()", "no such order"),
        ("1 / 0", "ZeroDivisionError"),
        ("await echo(1)", "by keyword"),
        ("await call_tool('echo', [1])", "a dict of arguments"),
        ("await echo(x=float('nan'))", "not JSON compliant"),
        ("raise ValueError('why ' + 'x' * 10**6)", "ValueError: why"),
        ("{(1, 2): 3}", "Print it instead"),
        ("10**5000", "Print it instead"),
        ("x = []\nfor _ in range(5000): x = [x]\nx", "Print it instead"),
        ("def f(): f()\nf()", "RecursionError"),
    ],
)
async def test_an_error_comes_back_short_with_the_output_so_far(gate, code, cause):
    text, failed = await run(f"print('so far')\n{code}", gate)
    assert failed
    assert text.startswith("so far\n")
    assert cause in text
    assert len(text) < 2100


async def test_a_syntax_error_shows_its_line(gate):
    text, failed = await run("x = 1\ndef (", gate)
    assert (failed, "line 2" in text, "SyntaxError" in text) == (True, True, True)


async def test_arguments_reach_the_gate_as_plain_json(gate):
    code = """
import dataclasses, datetime, decimal
@dataclasses.dataclass
class Point:
    x: int
await echo(a=(1, 2), b={3}, c=datetime.date(2027, 1, 2), d=decimal.Decimal('1.10'), e=Point(4))
"""
    await run(code, gate)
    assert gate.calls == [("echo", {"a": [1, 2], "b": [3], "c": "2027-01-02", "d": "1.10", "e": {"x": 4}})]


async def test_a_lone_surrogate_in_a_script_or_a_result_is_no_fault():
    async def broken(name, arguments):
        return {"text": "a\ud800b"}

    assert await run("(await echo())['text'] + '\ud800'", broken) == ("a?b?", False)


SHARED = "x = [1]\nfor _ in range(60): x = [x, x]\n"


@pytest.mark.parametrize(
    ("code", "limits", "cause"),
    [
        ("while True: pass", {"seconds": 0.2}, "TimeoutError"),
        ("while True:\n try:\n  while True: pass\n except BaseException: pass", {"seconds": 0.2}, "Timeout"),
        ("import asyncio\nawait asyncio.sleep(60)", {"seconds": 20}, "sleep limit"),
        ("x = 'a' * 10**8", {"memory_mb": 20}, "MemoryError"),
        ("while True: print('abc')", {"output_chars": 100}, "100 characters of output"),
        ("'a' * 1000", {"output_chars": 100}, "100 characters of output"),
        (SHARED + "x", {"output_chars": 100}, "100 characters of output"),
        (SHARED + "await echo(x=x)", {}, "characters of arguments"),
    ],
)
async def test_a_limit_ends_the_script(gate, code, limits, cause):
    text, failed = await run(f"print('so far')\n{code}", gate, **limits)
    assert failed
    assert text.startswith("so far\n")
    assert cause in text
    assert len(text) < 500
    assert gate.calls == []


async def test_the_call_limit_cannot_be_caught(gate):
    code = "while True:\n    try:\n        await echo()\n    except BaseException:\n        pass"
    assert await run(code, gate, calls=3) == ("Stopped at the limit of 3 tool calls.", True)
    assert len(gate.calls) == 3


async def test_a_raised_call_limit_is_the_only_one_on_calls(gate):
    assert await run("for n in range(1200): await echo()\nn", gate, calls=1200) == ("1199", False)


async def test_waiting_for_a_tool_does_not_use_up_the_time():
    async def slow(name, arguments):
        await anyio.sleep(0.7)
        return "done"

    assert await run("await echo()", slow, seconds=0.5) == ("done", False)


async def test_a_script_has_no_files_environment_or_sockets(gate, tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "hunter2")
    (tmp_path / "notes").write_text("hunter2")
    for code in (
        f"open({str(tmp_path / 'notes')!r}).read()",
        f"open({str(tmp_path / 'new')!r}, 'w')",
        "import os\nos.getenv('SHOP_TOKEN')",
        "import socket",
        "import subprocess",
    ):
        text, failed = await run(code, gate)
        assert failed
        assert "hunter2" not in text
    assert not (tmp_path / "new").exists()


async def test_calls_in_flight_end_with_the_script(gate):
    text, _ = await run("hang()\nawait once_hanging()\nprint('done')", gate)
    assert text == "done\nTool calls cancelled while running, with unknown outcome: 1."
    assert gate.cancelled == 1


async def test_cancelling_a_run_cancels_its_calls_and_frees_its_process(gate, monkeypatch):
    monkeypatch.setattr("warmloop.tools.sandbox.MAX_SCRIPTS", 1)
    async with Sandbox() as sandbox:
        async with anyio.create_task_group() as group:
            group.start_soon(sandbox.run, "await hang()", ["hang"], gate)
            await gate.hanging.wait()
            group.cancel_scope.cancel()
        assert gate.cancelled == 1
        with anyio.move_on_after(0.2):
            await sandbox.run("while True: pass", [], gate)
        with anyio.fail_after(20):
            assert (await sandbox.run("1 + 1", [], gate)).blocks[0]["text"] == "2"


async def test_a_script_that_finds_no_free_process_is_told_so(gate, monkeypatch):
    monkeypatch.setattr("warmloop.tools.sandbox.MAX_SCRIPTS", 1)
    monkeypatch.setattr("warmloop.tools.sandbox._QUEUE_SECONDS", 0.3)
    async with Sandbox() as sandbox, anyio.create_task_group() as group:
        group.start_soon(sandbox.run, "await hang()", ["hang"], gate)
        await gate.hanging.wait()
        content = await sandbox.run("1", [], gate)
        group.cancel_scope.cancel()
    assert content.is_error
    assert "Too many scripts" in content.blocks[0]["text"]


async def test_a_fault_of_the_host_ends_the_script_and_is_raised_as_itself(gate):
    with pytest.raises(OSError, match="the store is down"):
        await run("try:\n    await call_tool('break')\nexcept Exception:\n    await echo()", gate)
    assert gate.calls == [("break", {})]


async def test_concurrent_scripts_see_nothing_of_each_other():
    texts = {}

    async def one(sandbox, number):
        async def own(name, arguments):
            await anyio.sleep(0.01)
            return number

        content = await sandbox.run("mine = await who()\nawait who()\nmine", ["who"], own)
        texts[number] = content.blocks[0]["text"]

    async with Sandbox() as sandbox:
        async with anyio.create_task_group() as group:
            for number in range(50):
                group.start_soon(one, sandbox, number)
        assert "NameError" in (await sandbox.run("mine", [], Gate())).blocks[0]["text"]
    assert texts == {number: str(number) for number in range(50)}


async def test_a_sandbox_runs_only_while_open_and_can_be_opened_again(gate):
    sandbox = Sandbox()
    for _ in range(2):
        async with sandbox:
            assert not (await sandbox.run("1", [], gate)).is_error
    with pytest.raises(RuntimeError, match="async with"):
        await sandbox.run("1", [], gate)


async def test_the_definition_is_legal_and_names_only_modules_that_import(gate):
    assert WireTool(**DEFINITION).definition == DEFINITION
    modules = re.split(", | and ", DEFINITION["description"].partition("You can import ")[2].rstrip("."))
    assert await run(f"import {', '.join(modules)}\n'ok'", gate) == ("ok", False)


def test_a_missing_extra_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic_monty", None)
    with pytest.raises(ConfigError, match=re.escape('pip install ".[code]"')):
        Sandbox()


@pytest.mark.parametrize("value", [0, -1, None, float("inf")])
def test_a_limit_must_be_a_positive_number(value):
    with pytest.raises(ConfigError, match="seconds"):
        CodeLimits(seconds=value)
