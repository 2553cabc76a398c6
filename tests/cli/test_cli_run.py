import io
import json
import shlex
import sys
from pathlib import Path

import pytest

from warmloop import FileStore
from warmloop.testing import Call, Fail, Reply, Say, Search, Use

AGENT = ("--agent", "application:agent")
HOSTILE = "\x1b]0;title\x07\x9b2J\r[red]x[/red]\u202e"
SPELLED_OUT = r"\x1b]0;title\x07\x9b2J\r[red]x[/red]\u202e"
UNPRINTABLE = """
from warmloop import Agent, Tool
class Odd(Exception):
    __str__ = None
def fail(arguments):
    raise Odd
agent = Agent(tools=[Tool("fail", "Fail.", {"type": "object"}, fail)])
"""


@pytest.fixture
def stdin(monkeypatch):
    return lambda data: monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


def test_stdout_has_only_the_answer_and_stderr_the_rest(api, cli):
    api.script = [Search("add numbers"), Reply(Say("Let me add."), Call("add", {"a": 1, "b": 2})), Say("It is 3.")]
    code, out, err = cli("run", "Add 1 and 2", *AGENT, "--verbose")
    assert (code, out) == (0, "It is 3.\n")
    assert err.splitlines()[:-1] == [
        "printed on import",
        "think   the model is thinking",
        'search  "add numbers" found add',
        "think   the model is thinking",
        "says    Let me add.",
        'call    add {"a":1,"b":2}',
        "printed by a tool",
        "think   the model is thinking",
    ]
    read = sum(request.usage["cache_read_input_tokens"] for request in api.requests)
    assert err.splitlines()[-1].startswith(f"tokens  {read:,} read, ")
    assert err.endswith(f"cost ${api.cost:.4f}\n")


def test_off_a_terminal_stderr_quotes_nothing_of_the_conversation(api, cli):
    api.script = [
        Search("add\nhunter2"),
        Reply(Say("hunter2"), Call("add", {"a": "hunter2"})),
        Use("crash"),
        Use("pay", {"to": "hunter2"}),
    ]
    code, _, err = cli("run", "hunter2", *AGENT)
    assert code == 3
    assert {"search  found add", "call    crash", "failed  crash: OSError"} <= set(err.splitlines())
    assert "approval needed: pay" in err
    assert "hunter2" not in err
    assert "full" not in err


def test_an_exception_that_cannot_be_printed_fails_only_its_call(api, cli):
    Path("odd.py").write_text(UNPRINTABLE)
    api.script = [Use("fail"), Say("Done.")]
    assert cli("run", "Go", "--agent", "odd:agent", "--verbose")[:2] == (0, "Done.\n")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_named(api, cli, monkeypatch):
    api.script = [Say("Hello.")]
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        code, _, err = cli("run", "Go")
    assert code == 1
    assert err.endswith("No space left on device\n")


def test_a_reply_that_broke_off_never_reaches_a_pipe(api, cli):
    api.script = [Fail("drop", during=Say("A wrong start that goes on for a while")), Say("Right.")]
    code, out, err = cli("run", "Hello")
    assert (code, out) == (0, "Right.\n")
    assert err.startswith("retry ")


def test_control_characters_are_spelled_out_and_markup_stays_text(api, cli):
    api.script = [Search(HOSTILE), Use("crash"), Say(HOSTILE)]
    _, out, err = cli("run", "Go", *AGENT, "--verbose")
    assert out == SPELLED_OUT + "\n"
    assert r"failed  crash: OSError: disk \x1b[2J [bold]full" in err
    assert err.replace("\n", "").isprintable()


def test_an_answer_is_not_lost_to_a_narrow_encoding(api, cli, monkeypatch):
    api.script = [Say("5 €")]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding="ascii"))
    assert cli("run", "Go").code == 0
    assert written.getvalue() == b"5 \\u20ac\n"


def test_a_closed_stdin_is_an_empty_one(api, cli, monkeypatch):
    api.script = [Say("Hello.")]
    monkeypatch.setattr(sys, "stdin", None)
    assert cli("run", "Go")[:2] == (0, "Hello.\n")
    assert cli("run").code == 2


def test_json_has_the_exact_text_and_is_safe_to_print(api, cli):
    api.script = [Say(HOSTILE)]
    code, out, _ = cli("run", "Go", "--json")
    result = json.loads(out)
    assert (code, result["status"], result["text"], result["pending"]) == (0, "completed", HOSTILE, [])
    assert result["cost"] == pytest.approx(api.cost)
    assert out.rstrip("\n").isprintable()


@pytest.mark.parametrize(
    ("arguments", "prompt"),
    [((), "a\né"), (("-",), "a\né"), (("Read", "--stdin"), "Read\n\na\né"), (("Read",), "Read")],
)
def test_stdin_is_read_in_place_of_a_prompt_or_on_request(api, cli, stdin, arguments, prompt):
    api.script = lambda turn: Say(json.dumps(turn.prompt))
    stdin("\ufeffa\r\né\r\n".encode())
    assert json.loads(cli("run", *arguments).out) == prompt


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b" \n", "there is no prompt"), (b"caf\xe9", "not UTF-8"), (b"x" * 32_000_001, "over the limit")],
    ids=["blank", "not text", "too long"],
)
def test_unusable_stdin_is_refused(cli, stdin, data, cause):
    stdin(data)
    code, _, err = cli("run")
    assert code == 2
    assert cause in err


@pytest.mark.parametrize(
    ("script", "flags", "code", "out", "why"),
    [
        ([Reply(Say("Looking."), Search("add"))], ("--max-turns", "1"), 4, "", "--max-turns"),
        ([Search("add")], ("--max-cost", "0.000001"), 4, "", "--max-cost"),
        ([Reply(Say("Half"), stop_reason="max_tokens")], (), 4, "Half\n", "--max-tokens"),
        ([Reply(Say("Half"), stop_reason="refusal")], (), 5, "", "the model declined"),
        ([Fail(401, message="invalid x-api-key")], (), 1, "", "invalid x-api-key"),
    ],
)
def test_the_exit_code_says_how_a_run_ended(api, cli, script, flags, code, out, why):
    api.script = script
    ended = cli("run", "Go", *AGENT, *flags)
    assert (ended.code, ended.out) == (code, out)
    assert why in ended.err


@pytest.mark.parametrize("name", ["write", "it's $(touch owned); ok"])
def test_the_printed_flag_survives_a_shell_and_permits_just_that_tool(api, cli, servers, rough, name):
    config = servers(files=rough(name, "erase"))
    api.script = lambda turn: (
        Use("mcp__files__erase")
        if turn.step > 1
        else Call(turn.results[0].found[0])
        if turn.results
        else Search(f"mcp__files__{name}", limit=1)
    )
    code, out, err = cli("run", "Go", *config)
    flag = shlex.split(err.partition("add: ")[2].splitlines()[0])
    assert (code, out, flag) == (3, "", ["--allow", f"mcp__files__{name}"])

    code, out, err = cli("run", "Go", "--json", *config, *flag)
    assert f"call    mcp__files__{name}" in err
    assert [(call["tool"], call["allow"]) for call in json.loads(out)["pending"]] == [("mcp__files__erase",) * 2]


@pytest.mark.parametrize("names", [["read*"], ["a_b", "a.b"], ["bell\x07"], ["padded "]], ids=repr)
def test_no_flag_is_offered_that_would_permit_other_tools(api, cli, servers, rough, names):
    def model(turn):
        return Call(turn.results[0].found[0]) if turn.results else Search(f"mcp__files__{names[0]}", server="files")

    api.script = model
    code, _, err = cli("run", "Go", *servers(files=rough(*names)))
    assert code == 3
    assert "no --allow rule permits just this" in err


def test_a_call_that_awaits_approval_is_shown_with_its_invisible_characters(api, cli):
    api.script = [Use("pay", {"to": "Zoë\u200b\U000e0041"})]
    assert r'pay {"to": "Zoë\u200b\U000e0041"}' in cli("run", "Pay", *AGENT, "--verbose").err


def test_a_saved_call_is_approved_or_refused_by_its_id(api, cli, stdin):
    stdin(b"")
    api.script = [Use("pay", {"to": "a"}), Use("pay", {"to": "b"}), Say("Done.")]
    saved = ("run", *AGENT, "--conversation", "c.json")
    code, _, err = cli(*saved, "Pay")
    assert code == 3
    assert "no --allow rule" in err
    approval = shlex.split(err.partition("add: ")[2].splitlines()[0])
    stdin(b"the rest of a `while read` loop")
    [waiting] = json.loads(cli(*saved, "--json", *approval).out)["pending"]
    assert cli(*saved, "--refuse", waiting["id"])[:2] == (0, "Done.\n")
    assert sys.stdin.read() == "the rest of a `while read` loop"
    assert Path("payments").read_text() == "a\n"

    requests = len(api.requests)
    assert cli(*saved)[:2] == (0, "Done.\n")
    assert len(api.requests) == requests


def test_a_fault_loses_nothing_that_came_before_it(api, cli, stdin):
    stdin(b"")
    api.script = [Use("add", {"a": 1, "b": 2}), Fail(401), Say("3")]
    saved = ("run", *AGENT, "--conversation", "c.json")
    code, _, err = cli(*saved, "Add")
    assert code == 1
    assert f"cost ${FileStore('c.json').load().cost:.4f}" in err
    assert "The prompt is kept" in err.splitlines()[-1]
    code, out, err = cli(*saved)
    assert (code, out) == (0, "3\n")
    assert "call" not in err


def test_flags_change_a_loaded_agent_and_leave_the_rest(api, cli, servers, rough):
    api.script = [Search("add"), Use("mcp__files__read"), Say("Done.")]
    flags = ("--model", "claude-opus-5", "--deny", "add", "--allow", "mcp__files", "--max-tokens", "99")
    code, _, err = cli("run", "Go", *AGENT, *flags, *servers(files=rough("read")))
    body = api.requests[-1].body
    assert (code, body["model"], body["max_tokens"]) == (0, "claude-opus-5", 99)
    assert body["system"][0]["text"] == "You do sums."
    assert "search  found nothing" in err


@pytest.mark.parametrize(
    ("flags", "is_loaded", "notice"),
    [((), True, "every tool is loaded"), (("--delivery", "reference"), False, "--delivery overrides it")],
)
def test_enable_tool_search_applies_and_says_so(api, cli, monkeypatch, flags, is_loaded, notice):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "false")
    api.script = lambda turn: Say(str("add" in turn.shown))
    _, out, err = cli("run", "Go", *AGENT, *flags)
    assert out == f"{is_loaded}\n"
    assert notice in err


def test_the_environment_picks_the_platform(api, cli, monkeypatch):
    monkeypatch.setenv("CLAUDE_CODE_USE_FOUNDRY", "1")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_BASE_URL", f"{api.url}/anthropic")
    monkeypatch.setenv("ANTHROPIC_FOUNDRY_API_KEY", "emulator")
    api.script = [Say("Hello.")]
    assert cli("run", "Go").out == "Hello.\n"
    assert api.requests[-1].path == "/anthropic/v1/messages"
