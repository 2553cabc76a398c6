import gc
import logging
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from warmloop.conversation.errors import ConfigError
from warmloop.tools.catalog import Catalog
from warmloop.tools.search.lexicon import Lexicon
from warmloop.tools.tool import Tool, ToolServer


@dataclass
class Server(ToolServer):
    name: str
    description: str | None = None


def own(name, description="", server=None):
    return Tool(name, description, {"type": "object"}, str, server=server)


def listed(server, name, description=""):
    return Tool(name, description, {"type": "object"}, str, server=server, third_party=True)


def test_a_tool_is_found_by_id_or_wire_name():
    tool = own("send money!", server="bank")
    catalog = Catalog([tool])
    assert tool.wire_name != tool.id
    assert catalog.get(tool.id) is catalog.get(tool.wire_name) is tool
    assert catalog.get("send money!") is None


def test_two_of_the_applications_tools_cannot_share_an_id():
    with pytest.raises(ConfigError, match="mcp__shop__refund"):
        Catalog([own("refund", server="shop"), own("refund", server="shop")])


def test_two_servers_cannot_share_a_name():
    with pytest.raises(ConfigError, match="Two servers are named 'git'"):
        Catalog([Server("git"), Server("git")])


def test_a_plain_function_is_refused_with_advice():
    def refund(): ...

    with pytest.raises(ConfigError, match=r"not refund.*@tool"):
        Catalog([refund])


def test_a_third_party_duplicate_is_set_aside_by_name(caplog):
    first = listed("git", "log")
    catalog = Catalog()
    catalog.replace("git", [first, listed("git", "log")])
    assert list(catalog) == [first]
    assert "mcp__git__log" in caplog.text


def test_the_applications_tool_wins_over_a_third_partys_wherever_it_stands():
    mine = own("log", server="git")
    catalog = Catalog([listed("git", "log"), mine])
    catalog.replace("git", [listed("git", "log")])
    assert list(catalog) == [mine]
    catalog.replace("git", [])
    assert catalog.get(mine.id) is mine


def test_the_directory_is_what_was_configured_whatever_connects():
    git = Server("git", "Repositories")
    catalog = Catalog([own("refund", server="shop"), own("now"), git, Server("db")], descriptions={"db": "Rows"})
    catalog.replace("late", [listed("late", "ping")], "Hello")
    assert list(catalog.directory.items()) == [("db", "Rows"), ("git", "Repositories"), ("shop", None)]
    assert catalog.servers == (git, Server("db"))


def test_a_search_reflects_each_replacement():
    catalog = Catalog()
    assert catalog.search("commit") == []
    old, new = listed("git", "commit"), listed("git", "commit_all")
    catalog.replace("git", [old])
    assert (catalog.search("commit"), catalog.version) == ([old], 1)
    catalog.replace("git", [new])
    assert (catalog.search("commit"), catalog.version, len(catalog)) == ([new], 2, 1)
    assert catalog.get(old.id) is None


def test_order_does_not_depend_on_which_server_connected_first():
    tools = {name: [listed(name, "ping")] for name in "ab"}
    for order in ("ab", "ba"):
        catalog = Catalog([own("zap")])
        for name in order:
            catalog.replace(name, tools[name])
        assert [tool.id for tool in catalog] == ["zap", "mcp__a__ping", "mcp__b__ping"]


def test_what_is_said_of_a_server_is_searched():
    catalog = Catalog([Server("hr", "Payroll and holidays")])
    catalog.replace("hr", [listed("hr", "rows")])
    catalog.replace("ops", [listed("ops", "rows")], "Use this for pager rotations.")
    assert [tool.server for tool in catalog.search("pager rotation")] == ["ops"]
    assert [tool.server for tool in catalog.search("payroll")] == ["hr"]
    assert catalog.instructions("ops") == "Use this for pager rotations."
    assert catalog.instructions("hr") is None


def test_forks_share_own_tools_and_nothing_from_servers():
    mine, theirs = own("refund"), listed("git", "commit")
    catalog = Catalog([mine, Server("git")])
    fork = catalog.fork()
    fork.replace("git", [theirs], "Commit often.")
    assert fork.search("refund commit", limit=2) in ([mine, theirs], [theirs, mine])
    for other in (catalog, fork.fork()):
        assert other.search("refund commit") == [mine]
        assert other.get(theirs.id) is other.instructions("git") is None
        assert other.directory == fork.directory


def test_a_tool_is_read_once_and_only_when_search_needs_it():
    reads = []

    class Schema(dict):
        def items(self):
            reads.append(1)
            return super().items()

    tool = Tool("refund", "", Schema(), str)
    catalog = Catalog([tool])
    catalog.replace("noisy", [])
    assert not reads
    for number, each in enumerate([catalog.fork(), catalog, catalog]):
        each.replace("noisy", [listed("noisy", f"tool{number}")])
        assert each.search("refunds") == [tool]
    assert len(reads) == 1
    assert "wire" not in vars(tool)


def test_scores_do_not_depend_on_tools_that_are_gone():
    tools = [own("send_mail", "Send a message."), own("workspace")]
    catalog = Catalog(tools)
    for number in range(10):
        catalog.replace("noisy", [listed("noisy", f"work{letter}{'x' * number}") for letter in "abcdefghijklmnopqr"])
        catalog.wait()
        catalog.replace("noisy", [])
        assert catalog.rank("send work") == Catalog(tools).rank("send work")
    assert set(catalog.search("send work")) == set(tools)


def test_the_terms_of_tools_that_are_gone_do_not_pile_up():
    lexicon = Lexicon()
    sizes = [len(lexicon.read([own("job", str(number))])[1]) for number in range(100)]
    assert max(sizes) < 10


def test_indexing_again_leaves_the_garbage_collector_nothing_for_each_tool():
    catalog = Catalog([own(f"job_{number}", "Run a job.", "jobs") for number in range(2_000)])
    catalog.wait()
    catalog.replace("noisy", [])
    collections = []
    gc.collect()
    gc.callbacks.append(lambda phase, _: collections.append(phase == "start"))
    try:
        catalog.wait()
    finally:
        gc.callbacks.pop()
    assert sum(collections) <= 1


@pytest.mark.parametrize("size", range(253, 258))
def test_the_last_tool_and_term_are_found_where_their_numbers_outgrow_a_byte(size):
    tools = [own(str(number)) for number in range(size)]
    assert Catalog(tools).search(f"the {size - 1}") == [tools[-1]]


def test_threads_each_see_their_own_replacements():
    catalog = Catalog([own("refund")])

    def churn(server):
        for number in range(15):
            tool = listed(server, f"job_{number}")
            catalog.replace(server, [tool])
            assert catalog.search("job", server=server) == [tool]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(churn, "abcd"))
    assert (len(catalog), catalog.version) == (5, 60)


def test_indexing_writes_nothing_into_the_hosts_log(caplog):
    with caplog.at_level(logging.DEBUG):
        Catalog([own("refund")]).wait()
    assert not caplog.records


def test_a_library_is_loaded_only_when_it_is_needed():
    script = (
        "import sys; from warmloop import Catalog, Tool; catalog = Catalog([Tool('a', '', {}, str)]);"
        "assert 'numpy' not in sys.modules; catalog.search('a'); assert not {'re2', 'sqlite3'} & {*sys.modules}"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
