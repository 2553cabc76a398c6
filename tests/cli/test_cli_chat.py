"""Each test is one sitting at a real pseudo-terminal, since starting the command takes most of its time."""

import io
import re
import signal
import stat
import sys
from pathlib import Path

import pexpect
import psutil
import pytest
from plans import ask, following
from web_server import WebServer, text, tool

from warmloop import FileStore
from warmloop.testing import Fail, Say, Use

AGENT = ("--agent", "application:agent")
UP, LEFT = "\x1b[A", "\x1b[D"
EDITOR_IS_READING = "\x1b[?2004h"  # it turns on bracketed paste


class Terminal(pexpect.spawn):
    def enter(self, keys):
        self.expect_exact(EDITOR_IS_READING)
        self.send(f"{keys}\r")

    def exit_code(self):
        self.expect(pexpect.EOF)
        self.close()
        assert "Traceback" not in self.logfile_read.getvalue()
        return self.exitstatus


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")  # nothing here answers a query for the cursor's place
    opened = []

    def open_terminal(*arguments):
        opened.append(child := Terminal(sys.executable, ["-m", "warmloop", *arguments], encoding="utf-8", timeout=60))
        child.logfile_read, child.delaybeforesend = io.StringIO(), None
        return child

    yield open_terminal
    for child in opened:
        child.close(force=True)


def model(turn):
    if turn.results and turn.body["messages"][-1]["content"][-1]["type"] == "tool_result":
        return Say(f"<{turn.results[0].text}>")
    match turn.prompt.split():
        case ["pay", whom]:
            return Use("pay", {"to": whom})
        case ["stall"] if not turn.attempt:
            return Fail("stall", during=Say("Thinking about it at some length"))
        case ["fail"]:
            return Fail(401, message="invalid x-api-key")
        case ["shout"]:
            return Say("\x1b]0;owned\x07")
    return Say(f"<{turn.prompt}>")


def test_a_chat_keeps_its_conversation_through_ctrl_c_faults_and_a_restart(api, terminal, tmp_path):
    api.script, api.expect = model, {"rewrites": 1}
    chat = terminal("chat", *AGENT)
    chat.enter(f"helo{LEFT}l")
    chat.expect_exact("<hello>")
    for name in ("~nobody-at-all/c.json", "x" * 300):
        chat.enter(f"/save {name}")
        chat.expect_exact("error: ")
    chat.enter("/save c.json")
    chat.enter("shout")
    chat.expect_exact(r"\x1b]0;owned\x07")

    chat.enter("stall")
    chat.expect_exact("Thinking")
    chat.sendintr()
    chat.expect_exact("Stopped.")
    chat.enter("/continue")
    chat.expect_exact("<stall>")
    chat.enter("fail")
    chat.expect_exact("invalid x-api-key")
    chat.expect_exact("The prompt is kept")
    chat.enter("never sent\x03")
    chat.enter("/nonsense")
    chat.expect_exact("There is no command /nonsense")

    chat.enter("pay a")
    chat.expect_exact('"to": "a"')
    chat.enter("y")
    chat.expect_exact("<paid>")
    chat.enter("/tools")
    chat.expect(r"Loaded: 1\s+pay\s+Searchable: 4\s+add")
    chat.enter("/context")
    chat.expect(r"About (.+) of (.+) tokens(.*)keeps out 4 tools")
    used, window, *parts = (int(n.replace(",", "")) for n in re.findall(r"(?<= )\d[\d,]*(?= )", chat.after)[:7])
    assert (sum(parts[:4]), sum(parts)) == (used, window)
    assert all(parts)
    chat.enter("/cost")
    chat.expect_exact(f"cost ${FileStore('c.json').load().cost:.4f}")
    chat.enter("/compact")
    chat.expect_exact("Compacted from")
    chat.enter("onward")
    chat.expect_exact("tokens")
    chat.enter("goodbye")
    chat.expect_exact("<goodbye>")
    chat.enter("\x04")
    assert chat.exit_code() == 0
    assert "\x1b]0;" not in chat.logfile_read.getvalue()
    assert "never sent" not in FileStore("c.json").load().transcript()
    assert stat.S_IMODE((tmp_path / "cache" / "chat-history").stat().st_mode) == 0o600

    chat = terminal("chat", *AGENT, "--conversation", "c.json")
    chat.expect_exact("<goodbye>")
    chat.expect_exact(EDITOR_IS_READING)
    chat.expect_exact(">")
    chat.send(f"{UP} again\r")
    chat.expect_exact("<goodbye again>")
    chat.enter("/exit")
    assert chat.exit_code() == 0
    assert len({request.conversation for request in api.requests if not request.is_probe}) == 1


def test_only_a_yes_to_the_question_runs_a_call(api, terminal, servers, rough, alive):
    api.script = model
    chat = terminal("chat", *AGENT, *servers(files=rough("read")))
    chat.enter("pay early\ry")  # typed before the question
    chat.expect_exact('"to": "early"')
    chat.enter("")
    chat.expect_exact("<The user refused this call.>")
    chat.enter("pay dear")
    chat.enter("too much")
    chat.expect_exact("refused this call. too much>")
    chat.enter("pay interrupted")
    chat.expect_exact('"to": "interrupted"')
    chat.enter("\x03")
    chat.expect_exact("Stopped.")
    chat.enter("pay first")
    chat.expect_exact('"to": "first"')
    chat.enter("a")
    chat.expect_exact("<paid>")
    chat.enter("pay second")
    chat.expect_exact("<paid>")
    assert Path("payments").read_text() == "first\nsecond\n"

    chat.expect_exact(EDITOR_IS_READING)
    children = psutil.Process(chat.pid).children(recursive=True)
    chat.kill(signal.SIGTERM)
    assert chat.exit_code() == 143
    assert children
    assert not alive(children)


def test_run_asks_and_streams_on_a_terminal(api, terminal):
    api.script = [Use("pay", {"to": "a"}), Fail("drop", during=Say("A wrong start that goes on")), Say("Paid.")]
    run = terminal("run", "Pay", *AGENT)
    run.enter("y")
    run.expect_exact('call    pay {"to":"a"}')
    run.expect_exact("A wrong")
    run.expect_exact("ignore the reply above")
    assert run.exit_code() == 0
    assert run.before.count("Paid.") == 1
    assert Path("payments").read_text() == "a\n"


def test_always_does_not_cover_a_sub_agents_tool_of_the_same_name(api, terminal):
    lead = 'from application import *\nagent = Agent(tools=[pay, agent.as_tool("clerk", "Pays.")])'
    Path("lead.py").write_text(lead)
    api.script = following(Go=[Use("pay", {"to": "a"}), ask("clerk", "Settle")], Settle=[Use("pay", {"to": "b"})])
    run = terminal("run", "Go", "--agent", "lead:agent")
    run.enter("a")
    run.expect_exact("approve pay, for a sub-agent")
    run.enter("n")
    run.expect_exact("failed  clerk > pay")
    assert run.exit_code() == 0
    assert Path("payments").read_text() == "a\n"


def test_a_servers_form_is_filled_in_and_consent_is_asked_each_time(api, terminal, servers):
    fields = {
        "seats": {"type": "integer", "minimum": 1},
        "room": {"type": "string", "oneOf": [{"const": "n", "title": "North"}, {"const": "s", "title": "South"}]},
        "snacks": {"type": "array", "items": {"type": "string", "enum": ["tea", "cake"]}},
        "quiet": {"type": "boolean", "default": True},
        "note": {"type": "string"},
    }
    form = {
        "message": "Book \x1b[2J",
        "requestedSchema": {"type": "object", "properties": fields, "required": ["seats"]},
    }
    asks = {"resultType": "input_required", "inputRequests": {"q": {"method": "elicitation/create", "params": form}}}
    api.script = [Use("mcp__web__book", {}), Use("mcp__web__book", {}), Say("Booked")]
    with WebServer() as web:
        web.answers["tools/list"] = {"tools": [tool("book", _meta={"anthropic/requiresUserInteraction": True})]}
        web.answers["tools/call"] = lambda params: text("ok") if "inputResponses" in params else asks
        run = terminal("run", "Go", "--allow", "mcp__web", *servers(web={"url": web.url}))
        run.expect_exact("the model is thinking")
        run.enter("a")
        run.expect_exact("MCP server web asks: Book \\x1b[2J")
        for keys in ("y", "", "many", "0", "3", "2", "tea, 2", "", ""):
            run.enter(keys)
        run.expect_exact("approve mcp__web__book")
        run.enter("y")
        run.enter("n")
        assert run.exit_code() == 0
    assert [each["inputResponses"]["q"] for each in web.params_of("tools/call")[1::2]] == [
        {"action": "accept", "content": {"seats": 3, "room": "s", "snacks": ["tea", "cake"], "quiet": True}},
        {"action": "decline"},
    ]


def test_chats_are_saved_in_private_and_can_be_resumed_and_undone(api, terminal, tmp_path):
    def sit(flags, *lines):
        chat = terminal("chat", *AGENT, *flags)
        for line in (*lines, "/exit"):
            chat.enter(line)
        assert chat.exit_code() == 0
        return [text["text"] for each in api.requests[-1].body["messages"][::2] for text in each["content"]]

    api.script, api.expect = model, {"rewrites": None}
    assert sit([], "/undo", "one", "wrong", "/undo", "two") == ["one", "two"]
    assert FileStore(next((tmp_path / "data").rglob("*.jsonl"))).load().cost == pytest.approx(api.cost)
    assert sit(["--continue", "--no-save"], "secret") == ["one", "two", "secret"]
    assert sit(["--resume"], "9", "1", "three") == ["one", "two", "three"]
    [file] = (tmp_path / "data").rglob("*.jsonl")
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    assert "secret" not in file.read_text() + (tmp_path / "cache" / "chat-history").read_text()
