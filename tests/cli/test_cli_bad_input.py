from pathlib import Path

import pytest

from warmloop.testing import Say, Use

TWINS = """
from warmloop import Agent, Tool
agent = Agent(tools=[Tool("twin", "", {"type": "object"}, print) for _ in range(2)])
"""


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("run Go --mcp-config bad.json", 2, "bad.json: line 1 is not valid JSON"),
        ("run Go --mcp-config absent.json", 2, "absent.json: can't be read"),
        ("run Go --agent twins:agent", 2, "Two tools are named 'twin'"),
        ("run Go --agent broken:agent", 2, "broken.py, line 2"),
        ("run Go --agent absent:agent", 2, "No module named 'absent'"),
        ("run Go --agent application.py", 2, "is not module:attribute"),
        ("run Go --agent os:absent", 2, "has no attribute 'absent'"),
        ("run Go --agent os:sep", 2, "must be an Agent, not str"),
        ("run Go --conversation bad.json", 1, "bad.json can't be read as a conversation"),
        ("run Go --conversation absent/c.json", 1, "No such file or directory"),
        ("run Go --conversation c.jsonl --approve toolu_1", 2, "and no prompt"),
        ("run --refuse toolu_1", 2, "need --conversation"),
        ("run Go --allow *", 2, "would trust every server"),
        ("run Go --max-turns 0", 2, "must be above zero"),
        ("run Go --delivery post", 2, "post"),
        ("run Go --colour", 2, "--colour"),
        pytest.param(f"report {'x' * 300}", 2, "too long", id="long name"),
        ("rum", 2, "run"),
        ("chat", 2, "needs a terminal"),
        ("emulate --fault gremlins", 2, "late_reject"),
        ("emulate --alias prod", 2, "NAME=MODEL"),
        ("emulate --script os:sep", 2, "a list of steps"),
        ("emulate --port 70000", 2, "65535"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(api, cli, arguments, code, cause):
    Path("bad.json").write_text('{"mcpServers": ]')
    Path("twins.py").write_text(TWINS)
    Path("broken.py").write_text("\nraise ValueError('two\\nlines')")
    ended = cli(*arguments.split())
    [line] = ended.err.splitlines()
    assert (ended.code, ended.out, api.requests) == (code, "", [])
    assert line.startswith("error: ")
    assert cause in line
    assert Path("bad.json").read_text() == '{"mcpServers": ]'


@pytest.mark.parametrize("arguments", [("run", "Go"), ("demo", "--live")])
def test_a_missing_key_is_named(cli, monkeypatch, arguments):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    code, _, err = cli(*arguments)
    [line] = err.splitlines()
    assert code == 2
    assert "ANTHROPIC_API_KEY" in line
    assert "`warmloop emulate`" in line


def test_a_bad_enable_tool_search_lists_the_good_values(cli, monkeypatch):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "maybe")
    code, _, err = cli("run", "Go")
    assert code == 2
    assert "true, false, auto or auto:N" in err


def test_a_port_in_use_is_named(api, cli):
    code, _, err = cli("emulate", "--port", api.url.rpartition(":")[2])
    assert code == 2
    assert "already in use" in err


def test_each_server_that_wont_start_gets_one_message_even_if_the_model_never_needs_it(api, cli, servers, rough):
    api.script = [Say("Hello.")]
    config = servers(absent={"command": "./no-such-program"}, sulky=rough(complaint="no \x1b[2Jtoken"))
    code, out, err = cli("run", "Go", *config)
    absent, sulky = sorted(line for line in err.splitlines() if line.startswith("warning: "))
    assert (code, out) == (0, "Hello.\n")
    assert "'absent'" in absent
    assert "No such file" in absent
    assert "'sulky'" in sulky
    assert "token" in sulky
    assert "\x1b" not in err


def test_a_tool_that_is_listed_twice_is_set_aside_and_the_run_goes_on(api, cli, servers, rough):
    api.script = [Use("mcp__files__read"), Say("Done.")]
    code, _, err = cli("run", "Go", "--allow", "mcp__files", *servers(files=rough("read", "twin", "twin")))
    assert code == 0
    assert "warning: Set aside the tool 'mcp__files__twin'" in err
