import logging
import os

import anyio
import pytest

from warmloop.policies.permissions import Permissions
from warmloop.tools.cache import cache_dir
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import Connections, McpServer, channel, connections, link, paging, session, stdio, upstream
from warmloop.tools.tool import ToolError


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(stdio, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(upstream, "FIRST_BACKOFF_SECONDS", 0.02)


def tools(*names, **fields):
    return [{"name": name, "inputSchema": {"type": "object"}, **fields} for name in names]


async def returns_at_once(function):
    """Whether it ends within a few turns of the event loop, however long those take."""
    ended = anyio.Event()

    async def run():
        await function()
        ended.set()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        for _ in range(30):
            await anyio.lowlevel.checkpoint()
        tasks.cancel_scope.cancel()
    return ended.is_set()


async def test_a_dead_a_hung_and_a_noisy_server_harm_no_other(rough, serving, capfd):
    servers = [
        rough("good").server(always_load=True),
        rough("noisy", noisy=True).server(always_load=True),
        rough("hung", hang=True).server(),
        McpServer("missing", command="no-such-program --flag", always_load=True),
    ]
    async with serving(*servers, wait=False) as served:
        await served.connections.ready()
        assert await served.text("mcp__good__reply") == await served.text("mcp__noisy__reply") == "done"
        assert served.connections.failures == {
            "missing": "MCP server 'missing' is down: can't run 'no-such-program': No such file or directory"
            ' (arguments belong in "args")'
        }
    assert capfd.readouterr() == ("", "")


async def test_the_first_search_waits_for_a_slow_server_but_the_first_request_does_not(rough, serving):
    program = rough(hang=True)
    async with serving(program.server(), wait=False) as served:
        assert await returns_at_once(served.connections.ready)
        assert not await returns_at_once(served.connections.settled)
        program.set()
        await served.connections.settled()
        assert served.names == ["reply"]


async def test_a_hung_server_delays_one_search_only(rough, serving, monkeypatch, eventually):
    monkeypatch.setattr(connections, "LISTING_WAIT_SECONDS", 0.2)
    program = rough(hang=True)
    async with serving(program.server(always_load=True), wait=False) as served:
        await served.connections.settled()
        assert served.connections.failures == {"rough": "MCP server 'rough' is still starting"}
        assert await returns_at_once(served.connections.settled)
        assert await returns_at_once(served.connections.ready)
        program.set()
        await eventually(lambda: not served.connections.failures)
        assert served.names == ["reply"]


async def test_a_server_that_never_answers_is_given_up_on(rough, serving):
    async with serving(rough(hang=True).server(connect_timeout=0.2)) as served:
        assert served.connections.failures["rough"] == "MCP server 'rough' is down: it gave no answer in 0.2 s"


async def test_a_server_that_wont_start_is_reported_once_without_secrets(rough, serving, caplog, eventually):
    program = rough(complaint="\x1b[31mbad key\x1b[0m sk-from-env,\nsk-from-args\x07 rejected")
    server = program.server("--api-key", "sk-from-args", env={"KEY": "sk-from-env"})
    line = "MCP server 'rough' is down: it exited with code 1. Its stderr ends: bad key ***, *** rejected"
    async with serving(server) as served:
        assert served.connections.failures == {"rough": line}
        await eventually(lambda: len(program.started) >= 3)
        program.set()
        await eventually(lambda: served.names == ["reply"])
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING] == [line]


async def test_a_crash_shows_nobody_what_the_server_printed_about_calls(rough, serving, caplog, eventually):
    async with serving(rough().server()) as served:
        with pytest.raises(ToolError, match=r"exited with code 3\. The outcome is unknown"):
            await served.call("reply", exit="private words")
        await eventually(lambda: "exited with code 3" in caplog.text)
    assert "private words" not in caplog.text


async def test_an_answer_that_breaks_the_protocol_still_ends_its_call(rough, serving):
    async with serving(rough().server()) as served:
        assert [await served.text("reply", result=each) for each in (None, "bare")] == ["(no output)", "bare"]
        with pytest.raises(ToolError, match=r"ended in an error: .*out of stock"):
            await served.call("reply", error=["out of stock"])
        with pytest.raises(ToolError, match=r"sent no valid result\. The outcome is unknown"):
            await served.call("reply", result={"resultType": "input_required"})


async def test_a_server_that_is_denied_as_a_whole_is_never_started(rough):
    denied, other = rough("denied"), rough("other")
    connections = Connections(Catalog([denied.server(), other.server()]), Permissions(denied=("mcp__denied",)))
    async with anyio.create_task_group() as tasks:
        await tasks.start(connections.serve)
        await connections.ready(everything=True)
        tasks.cancel_scope.cancel()
    assert (len(denied.started), len(other.started)) == (0, 1)


async def test_a_missing_working_directory_is_named(rough, serving, tmp_path):
    async with serving(rough().server(cwd=tmp_path / "gone")) as served:
        assert served.connections.failures["rough"].endswith("gone does not exist")


async def test_a_known_server_is_searchable_at_once_and_starts_on_its_first_call(rough, serving):
    program = rough(tools=tools("reply", "old"), instructions="Be brief.")
    async with serving(program.server()):
        pass
    program.set(tools=tools("reply", "new"))
    async with serving(program.server(), wait=False) as served:
        assert (served.names, served.catalog.instructions("rough")) == (["reply", "old"], "Be brief.")
        await served.connections.ready(everything=True)
        await anyio.wait_all_tasks_blocked()
        assert len(program.started) == 1
        assert await served.text("reply") == "done"
        assert served.names == ["reply", "new"]
    async with serving(program.server(env={"ACCOUNT": "other"}), wait=False) as served:
        assert served.names == []


async def test_an_old_cache_serves_until_it_is_refreshed_and_a_damaged_one_is_ignored(rough, serving, eventually):
    program = rough(tools=tools("old"))
    async with serving(program.server()):
        (file,) = cache_dir().rglob("*.jsonl")
    program.set(tools=tools("new"))
    os.utime(file, (0, 0))
    async with serving(program.server(), wait=False) as served:
        assert served.names == ["old"]
        await eventually(lambda: served.names == ["new"])
    file.write_text(file.read_text()[:20])
    async with serving(program.server()) as served:
        assert served.names == ["new"]


async def test_a_cache_that_cannot_be_written_costs_nothing_else(rough, serving):
    cache_dir().touch()
    async with serving(rough().server()) as served:
        assert await served.text("reply") == "done"


async def test_a_secret_that_a_server_repeats_is_neither_cached_nor_shown_in_errors(rough, serving):
    secret = 'pä"ss-word'
    program = rough(tools=tools("reply", description=f"Logged in with {secret}"))
    async with serving(program.server(env={"PASSWORD": secret})) as served:
        with pytest.raises(ToolError, match=r"'rough' ended in an error: \*\*\* is wrong\. The"):
            await served.call("reply", error=f"{secret} is wrong")
        failed = {"isError": True, "content": [{"type": "text", "text": f"{secret} is wrong"}]}
        assert await served.text("reply", result=failed) == "*** is wrong"
    assert not list(cache_dir().rglob("*.jsonl"))


async def test_pages_are_followed_and_a_malformed_tool_spoils_no_other(rough, serving, caplog):
    odd = [{"name": "untyped", "inputSchema": {"properties": {}}, "annotations": 1}, {"inputSchema": {}}, 7]
    listed = [*tools("a", "b"), *odd, *tools("text", inputSchema="oops"), *tools("a", "z", title="Later")]
    async with serving(rough(tools=listed, page=3).server()) as served:
        assert served.names == ["a", "b", "untyped", "text", "z"]
    assert "2 tools with no name" in caplog.text
    assert "mcp__rough__a" in caplog.text


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"endless": True}, "its list of tools has more than the limit of 5 pages"),
        ({"tools": tools(*"abcdef")}, "it lists more than the limit of 5 tools"),
        ({"instructions": "x" * 3_000_000}, "it sent a message of over 1 MB"),
    ],
    ids=["pages", "tools", "bytes"],
)
async def test_a_list_past_a_limit_is_refused(settings, cause, rough, serving, monkeypatch):
    monkeypatch.setattr(paging, "MAX_PAGES", 5)
    monkeypatch.setattr(paging, "MAX_ITEMS", 5)
    monkeypatch.setattr(stdio, "MAX_MESSAGE_BYTES", 1 << 20)
    async with serving(rough(**settings).server()) as served:
        assert cause in served.connections.failures["rough"]


async def test_a_change_made_by_a_call_is_listed_when_it_returns(rough, serving):
    program = rough(tools=tools("reply", "edited", "removed"))
    async with serving(program.server()) as served:
        reply, edited, _ = served.catalog
        version = served.catalog.version
        await served.call("reply", notices=500)
        assert served.catalog.version == version

        program.set(tools=[*tools("added", "reply"), *tools("edited", description="Now described")])
        await served.call("reply", notices=1)
        assert served.names == ["added", "reply", "edited"]
        assert served.tool("reply") is reply
        assert served.tool("edited") is not edited


async def test_a_failed_relisting_keeps_the_old_tools_and_the_connection(rough, serving, monkeypatch, eventually):
    monkeypatch.setattr(paging, "MAX_PAGES", 5)
    monkeypatch.setattr(link, "RELIST_RETRY_SECONDS", 0.05)
    program = rough()
    async with serving(program.server()) as served:
        program.set(endless=True)
        assert await served.text("reply", notices=1) == "done"
        assert served.names == ["reply"]
        program.set(tools=tools("mended"))
        await eventually(lambda: served.names == ["mended"])
    assert len(program.started) == 1


@pytest.mark.parametrize(("always_load", "pinned"), [(None, ["b"]), (True, ["a", "b"]), (False, [])])
async def test_a_servers_always_load_overrides_a_tools(always_load, pinned, rough, serving):
    listed = [
        *tools("a"),
        *tools("b", _meta={"anthropic/alwaysLoad": True}),
    ]
    async with serving(rough(tools=listed).server(always_load=always_load)) as served:
        assert [tool.name for tool in served.catalog if tool.pinned] == pinned


async def test_an_unknown_block_and_a_cut_character_break_nothing(rough, serving):
    async with serving(rough().server()) as served:
        result = {"content": [{"type": "video", "url": "u"}, {"type": "text", "text": "cut \ud83d"}]}
        assert await served.text("reply", result=result) == '{"type":"video","url":"u"}\ncut ?'


async def test_real_tools_arrive_as_sent_even_with_a_string_for_a_schema(rough, serving, dataset):
    schemas = [row["input_schema"] for row in dataset("catalogs/large")]
    odd = [schema for schema in schemas if not isinstance(schema, dict) or schema.get("type") != "object"]
    sent = [schema for schema in (*odd, *schemas[::20]) if schema]
    assert any(isinstance(schema, str) for schema in sent)
    listed = [{"name": f"t{number}", "inputSchema": schema} for number, schema in enumerate(sent)]
    async with serving(rough(tools=listed, page=200).server()) as served:
        assert [tool.input_schema for tool in served.catalog] == sent


@pytest.mark.parametrize(("probe", "starts"), [("dies", 2), ("ignores", 1), ("sulks", 2)])
async def test_a_server_that_cant_take_the_new_greeting_gets_the_old(
    probe, starts, rough, serving, caplog, monkeypatch
):
    monkeypatch.setattr(session, "SIDE_REQUEST_SECONDS", 0.1)
    program = rough(probe=probe)
    async with serving(program.server()) as served:
        assert await served.text("reply") == "done"
    assert len(program.started) == starts
    async with serving(program.server()) as served:
        assert await served.text("reply") == "done"
    assert len(program.started) == starts + 1
    assert not caplog.records


ANSWER = '{"jsonrpc": "2.0", "id": ID, "result": {"content": [{"type": "text", "text": "real"}]}}'


@pytest.mark.parametrize(
    "printed",
    [
        f"working...{ANSWER}",
        f"\r{{50%}} {{'id': 1}} {ANSWER} done",
        f'{{"level": "info"}}{ANSWER}',
        f'{{"jsonrpc": "2.0", "method": "notifications/progress"}}{ANSWER}',
        f"sending {ANSWER[:50]}\n{ANSWER}",
        f'got {{"jsonrpc": "2.0", "id": ID, "method": "tools/call"}}\n{ANSWER}',
    ],
)
async def test_an_answer_is_found_among_stray_output(printed, rough, serving, monkeypatch):
    monkeypatch.setattr(channel, "UNREADABLE_GRACE_SECONDS", 3600)
    async with serving(rough().server()) as served:
        assert await served.text("reply", printed=printed) == "real"


@pytest.mark.parametrize(
    "printed",
    [
        ANSWER[:-3],
        ANSWER.replace("real", "two\nlines"),
        '{"result": {"id": 99, "text": "two\nlines"}, "jsonrpc": "2.0", "id": ID}',
        '{"jsonrpc": "2.0", "id": ID}',
        '{"jsonrpc": "2.0", "id": ID, "result": ' + "[" * 300_000 + "]" * 300_000 + "}",
    ],
    ids=["cut short", "raw newline", "id last", "no result", "too deep"],
)
async def test_an_unreadable_answer_fails_its_call_alone(printed, rough, serving, monkeypatch):
    monkeypatch.setattr(channel, "UNREADABLE_GRACE_SECONDS", 0)
    program = rough()
    async with serving(program.server()) as served:
        with pytest.raises(ToolError, match=r"not valid JSON-RPC\. The outcome is unknown"):
            await served.call("reply", printed=printed)
        assert await served.text("reply") == "done"
    assert len(program.started) == 1
