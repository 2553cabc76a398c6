import re
import sys
from pathlib import Path

import pytest

from warmloop import ToolError
from warmloop.cli.demo import show
from warmloop.cli.demo.company import company
from warmloop.cli.demo.task import model
from warmloop.testing import Emulator, Say


def numbers(out, label):
    [line] = (line for line in out.splitlines() if line.startswith(label))
    return [float(each.replace(",", "")) for each in re.findall(r"\d[\d,.]*", line)]


def test_the_demo_prints_what_its_requests_were_billed(api, cli, monkeypatch):
    emulators = []
    monkeypatch.setattr(show, "Emulator", lambda script: emulators.append(Emulator(script)) or emulators[-1])
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    code, out, err = cli("demo")

    assert (code, err, api.requests) == (0, "", [])
    assert out.startswith("The model is scripted and the tokens are emulated")
    assert "Refunded $49.50 for order 1182" in out
    assert max(map(len, out.splitlines())) <= 80
    assert "emulated" in Path("warmloop-demo.html").read_text()

    ours, everything, edited = emulators
    ours.assert_healthy()
    everything.assert_healthy()
    edited.assert_healthy(rewrites=9)  # at each of three discoveries in three tasks
    tasks = [
        [request for request in each.requests if "1207" not in str(request.body["messages"][0])] for each in emulators
    ]
    kinds = ("cache_read_input_tokens", "cache_creation_input_tokens", "input_tokens")
    assert numbers(out, "total") == [sum(request.usage[kind] for request in task) for task in tasks for kind in kinds]
    costs = numbers(out, "this task")
    assert costs == [round(sum(request.cost for request in task), 4) for task in tasks]
    assert costs[0] < costs[2] < costs[1]


def test_live_runs_the_task_once_on_the_endpoint_of_the_environment(api, cli):
    api.script = model
    code, out, _ = cli("demo", "--live", "--report", "live.html")
    assert code == 0
    assert "Refunded $49.50" in out
    assert "emulated" not in out
    assert numbers(out, "this task") == [round(api.cost, 4)]
    assert Path("live.html").exists()


def test_a_report_that_cannot_be_written_is_named(api, cli):
    api.script = model
    code, _, err = cli("demo", "--live", "--report", "absent/page.html")
    assert code == 2
    assert "error: absent/page.html can't be written" in err


@pytest.mark.parametrize("library", ["jinja2", "plotly"])
def test_without_the_report_extra_all_but_the_page_works(api, cli, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    remedy = 'pip install ".[report]"'
    api.script = model
    code, out, _ = cli("demo", "--live")
    assert (code, "Refunded $49.50" in out, remedy in out) == (0, True, True)

    api.script = [Say("Hello")]
    cli("run", "Hi", "--conversation", "saved.jsonl")
    code, out, err = cli("report", "saved.jsonl")
    assert (code, "Conversations: 1" in out, remedy in err) == (0, True, True)
    code, _, err = cli("report", "saved.jsonl", "-o", "page.html")
    assert (code, remedy in err) == (2, True)
    assert not list(Path().glob("*.html"))


def test_every_tool_of_the_company_works():
    samples = {"string": "sample", "integer": 7, "number": 1.5}
    tools = list(company())
    assert len(tools) > 300
    for start in range(0, len(tools), 7):
        get, listing, count, search, create, update, delete = (
            lambda tool=tool, **arguments: tool.handler(tool.wire.check(arguments)) for tool in tools[start : start + 7]
        )
        values = {name: samples[each["type"]] for name, each in tools[start + 4].input_schema["properties"].items()}
        row = create(**values)
        assert row == get(id=row["id"]) == {"id": row["id"], **values}
        assert (listing(**values), count(**values)) == ([row], 1)
        name, value = next(iter(values.items()))
        changed = update(id=row["id"], **{name: value * 11})
        assert search(text=str(value * 11)) == [changed] != [row]
        delete(id=row["id"])
        with pytest.raises(ToolError, match="There is no"):
            get(id=row["id"])
