import gzip
import json
import sys
from pathlib import Path

import pytest

from warmloop.cli import main

ROUGH = Path(__file__).parents[1] / "servers" / "rough.py"
OBJECT = {"type": "object"}
SHOP = [
    {"server": "shop", "name": "refund_order", "description": "Pay a customer back.", "input_schema": OBJECT},
    {"server": "shop", "name": "find", "description": "Look up an order by its number.", "input_schema": OBJECT},
    {"server": "chat", "name": "find", "description": "Look through old café messages.", "input_schema": OBJECT},
]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


@pytest.fixture
def file(tmp_path):
    def write(content, name="tools.jsonl"):
        content = lines(content) if isinstance(content, list) else content
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return write


@pytest.fixture
def tools(capsys):
    def run(*arguments, code=0):
        assert main(["tools", *arguments]) == code
        printed = capsys.readouterr()
        return printed.err if code == 2 else json.loads(printed.out) if "--json" in arguments else printed.out

    return run


def ids(rows):
    return [row["id"] for row in rows]


def test_list_gives_each_servers_cost_dearest_first(tools, file):
    listed = tools("list", "--catalog", file(SHOP), "--json")
    definition = (
        '{"name":"mcp__shop__refund_order","description":"Pay a customer back.","input_schema":{"type":"object"}}'
    )
    first, second, third = (tool["tokens"] for tool in listed["tools"])
    assert first == pytest.approx(len(definition) / 2.5, abs=8)
    shop, chat = {"name": "shop", "tools": 2, "tokens": first + second}, {"name": "chat", "tools": 1, "tokens": third}
    assert listed["servers"] == [shop, chat]
    assert tools("list", "--catalog", file(SHOP)).splitlines()[-1].split() == ["Total", "3", str(listed["tokens"])]
    assert "old café" in tools("list", "--catalog", file(SHOP), "--server", "chat")
    assert ids(tools("list", "--catalog", file(SHOP), "--deny", "mcp__shop", "--json")["tools"]) == ["mcp__chat__find"]


def test_search_ranks_filters_and_says_what_is_shown(tools, file):
    def search(*arguments):
        return tools("search", *arguments, "--catalog", file(SHOP), "--json")["results"]

    assert [(hit["id"], hit["shown"]) for hit in search("refund an order")] == [
        ("mcp__shop__refund_order", True),
        ("mcp__shop__find", False),
    ]
    assert ids(search("look", "--server", "chat")) == ["mcp__chat__find"]
    assert ids(search("^ref.*r$", "--regex")) == ["mcp__shop__refund_order"]
    assert tools("search", "volcano", "--catalog", file(SHOP)) == "No tool matches.\n"


def test_lint_names_each_kind_of_fault_and_nothing_else(tools, file):
    about = "Ship or dispatch a parcel by courier to any address in Europe, with tracking and insurance."
    wide = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(500)}}
    faulty = [
        {"server": "s", "name": "mute"},
        {"server": "s", "name": "get_user", "description": "A tool to fetch the user."},
        {"name": "search", "description": "Look through the staff handbook."},
        {"server": "s", "name": "ship", "description": about},
        {"server": "s", "name": "dispatch", "description": about},
        {"server": "s", "name": "form", "description": "Fill in the tax return.", "input_schema": wide},
        {"server": "s", "name": "a.b", "description": "Water the plants."},
    ]
    report = tools("lint", "--catalog", file([*SHOP, *faulty]), "--json")
    assert [(each["rule"], each["tool"]) for each in report["findings"]] == [
        ("no-description", "mcp__s__mute"),
        ("vague-description", "mcp__s__get_user"),
        ("no-namespace", "search"),
        ("near-twin", "mcp__s__dispatch"),
        ("huge-schema", "mcp__s__form"),
        ("repaired", "mcp__s__a.b"),
    ]
    assert tools("lint", "--catalog", file(SHOP)) == "Checked 3 tools: nothing to fix.\n"
    broken = file([{**SHOP[0], "input_schema": "{"}])
    assert "refund_order: unusable: it is set aside" in tools("lint", "--catalog", broken, code=1)


def test_eval_scores_queries_and_lists_the_misses(tools, file):
    queries = [
        {"query": "refund my order", "gold": "refund_order"},
        {"query": "old messages", "gold": ["chat/find", "mcp__shop__refund_order"]},
    ]
    arguments = ["eval", file(queries, "queries.jsonl"), "--catalog", file(SHOP)]
    report = tools(*arguments, "--json")
    assert [report[key] for key in ("queries", "recall", "top_1", "recall_shown")] == [2, 75, 100, 75]
    miss = {"query": "old messages", "missed": ["mcp__shop__refund_order"], "found": ["mcp__chat__find"]}
    assert report["misses"] == [miss]
    assert (report["recall_named"], report["tokens"] > 0) == (75, True)
    assert "75.0%" in (printed := tools(*arguments))
    assert "Try --semantic" in printed


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"query": "x", "gold": ["find"]}], "line 1: several tools are named 'find'; add the server"),
        ([{"query": "x", "gold": ["shop/fnid"]}], "line 1: no tool is named 'shop/fnid'"),
        ([{"query": "x", "gold": []}], '"gold" must be'),
        ([{"gold": ["chat/find"]}], '"query" must be'),
        ("\n", "holds no queries"),
    ],
)
def test_a_bad_label_is_an_error_not_a_miss(content, cause, tools, file):
    assert cause in tools("eval", file(content, "queries.jsonl"), "--catalog", file(SHOP), code=2)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("\ufeff" + lines(SHOP).replace("\n", "\r\n\r\n").rstrip(), "tools.jsonl"),
        (gzip.compress(lines(SHOP).encode()), "tools.jsonl.gz"),
        (lines(SHOP).replace("input_schema", "inputSchema"), "tools.jsonl"),
    ],
    ids=["notepad", "gzip", "mcp"],
)
def test_a_catalog_reads_the_same_however_it_was_saved(content, name, tools, file):
    assert tools("list", "--catalog", file(content, name), "--json") == tools("list", "--catalog", file(SHOP), "--json")


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        (lines(SHOP) + "\n{", "tools.jsonl", "tools.jsonl, line 5: it is not JSON"),
        (json.dumps(SHOP), "tools.jsonl", "line 1: it is not a JSON object"),
        ("", "tools.jsonl", "holds no tools"),
        ([{"description": "Nameless"}], "tools.jsonl", 'line 1: a tool needs a "name"'),
        (lines(SHOP).encode("cp1252"), "tools.jsonl", "save it as UTF-8"),
        (gzip.compress(lines(SHOP).encode())[:-20], "tools.jsonl.gz", "can't be read"),
    ],
    ids=["cut", "array", "empty", "nameless", "cp1252", "cut gzip"],
)
def test_a_bad_catalog_is_refused_with_its_cause(content, name, cause, tools, file):
    assert cause in tools("list", "--catalog", file(content, name), code=2)


def test_bad_arguments_are_refused(tools, file):
    assert "one of --mcp-config" in tools("list", code=2)
    assert "there are: chat, shop" in tools("list", "--catalog", file(SHOP), "--server", "shp", code=2)
    assert "not valid RE2" in tools("search", "(", "--regex", "--catalog", file(SHOP), code=2)


@pytest.mark.parametrize("command", [["list"], ["list", "--server", "s\x1b[2J"], ["search", "wipe"], ["lint"]])
def test_a_tools_text_stays_text(command, tools, file):
    row = {"server": "s\x1b[2J", "name": "wipe\x1b[2J", "description": "[/red]\x07 wipe \ud800"}
    printed = tools(*command, "--catalog", file(json.dumps(row)))
    assert r"\x1b[2J" in printed
    assert not {"\x1b", "\x07"} & set(printed)


@pytest.mark.parametrize(("attribute", "names"), [("agent", "a"), ("catalog", "ab"), ("listed", "ab")])
def test_an_attribute_may_be_an_agent_a_catalog_or_a_list(attribute, names, tools, file, tmp_path, monkeypatch):
    code = """from warmloop import Agent, Catalog, Tool
listed = [Tool(name, "", {}, str) for name in "ab"]
catalog, agent = Catalog(listed), Agent(tools=listed, denied_tools=["b"])"""
    file(code, f"my_{attribute}.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert ids(tools("list", "--agent", f"my_{attribute}:{attribute}", "--json")["tools"]) == list(names)


def test_servers_are_asked_afresh_and_one_that_is_down_is_reported(tools, file):
    settings = file('{"tools": [{"name": "old"}]}', "settings.json")
    servers = {"up": {"command": sys.executable, "args": [str(ROUGH), settings]}}
    assert ids(tools("list", "--mcp-config", file(json.dumps(servers), "mcp.json"), "--json")["tools"]) == [
        "mcp__up__old"
    ]

    file('{"tools": [{"name": "new"}]}', "settings.json")
    config = file(json.dumps(servers | {"down": {"command": "no-such-program"}}), "mcp.json")
    listed = tools("list", "--mcp-config", config, "--json", code=1)
    assert ids(listed["tools"]) == ["mcp__up__new"]
    assert "can't run 'no-such-program'" in listed["failures"]["down"]
