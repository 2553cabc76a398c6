import subprocess
import sys
import threading

import pytest

from warmloop.conversation.errors import ConfigError
from warmloop.testing import Call, Say, Search
from warmloop.tools.cache import cache_dir
from warmloop.tools.catalog import Catalog
from warmloop.tools.search import embeddings, worth_showing
from warmloop.tools.search.embeddings import Embeddings
from warmloop.tools.tool import Tool

SUBJECTS = [("rain", "umbrella"), ("money", "broke"), ("cat", "kitten")]


class Subjects:
    """An embedder with one dimension for each subject."""

    def __init__(self, name="subjects"):
        self.name = name
        self.seen = []
        self.fault = None
        self.may_run = threading.Event()
        self.may_run.set()

    def embed(self, texts):
        assert self.may_run.wait(10)
        if self.fault:
            raise self.fault
        self.seen += texts
        return [[sum(word in text for word in words) for words in SUBJECTS] for text in texts]


def tools():
    return [
        Tool("get_forecast", "Say whether it will rain.", {}, str),
        Tool("get_balance", "Say how much money is in an account.", {}, str),
    ]


def ready(embedder):
    catalog = Catalog(tools(), semantic=embedder)
    catalog.wait()
    return catalog


def shown(catalog, query):
    return [hit.tool.name for hit in worth_showing(catalog.rank(query))]


def test_keywords_serve_until_the_vectors_are_ready():
    embedder = Subjects()
    embedder.may_run.clear()
    catalog = Catalog(tools(), semantic=embedder)
    assert (shown(catalog, "rain"), shown(catalog, "umbrella")) == (["get_forecast"], [])
    embedder.may_run.set()
    catalog.wait()
    assert shown(catalog, "umbrella") == ["get_forecast"]
    assert catalog.search("xylophone") == []


async def test_an_agent_takes_an_embedder_and_its_first_search_waits_for_the_vectors(api, make_agent, monkeypatch):
    embedder, wait_briefly = Subjects(), Embeddings.wait_briefly
    embedder.may_run.clear()
    monkeypatch.setattr(Embeddings, "wait_briefly", lambda self: (embedder.may_run.set(), wait_briefly(self)))
    monkeypatch.setattr(embeddings, "BRIEF_WAIT_SECONDS", 600)
    api.script = [Search("umbrella"), Call("get_forecast"), Say("Take one")]
    result = await make_agent(tools=tools(), semantic=embedder, delivery="reference").run("Go")
    assert result.text == "Take one"


async def test_a_search_goes_on_by_keywords_when_the_vectors_are_long_in_coming(api, make_agent, monkeypatch):
    embedder = Subjects()
    embedder.may_run.clear()
    monkeypatch.setattr(embeddings, "BRIEF_WAIT_SECONDS", 0)
    api.script = [Search("rain"), Call("get_forecast"), Say("Take one")]
    await make_agent(tools=tools(), semantic=embedder, delivery="reference").run("Go")
    assert embedder.seen == []
    embedder.may_run.set()


def test_an_agent_does_not_change_the_ranking_of_a_catalog(make_agent):
    with pytest.raises(ConfigError, match="give `semantic` to it"):
        make_agent(tools=Catalog(tools()), semantic=Subjects())


def test_a_servers_tools_are_embedded_in_the_background():
    catalog = ready(Subjects())
    catalog.replace("pets", [Tool("adopt", "Take a cat home.", {}, str, server="pets")])
    for thread in threading.enumerate():
        if thread.name == "warmloop-embeddings":
            thread.join()
    assert shown(catalog, "kitten") == ["adopt"]


def test_vectors_are_kept_on_disk_for_each_model():
    first, again, other = Subjects(), Subjects(), Subjects("other")
    catalogs = [ready(embedder) for embedder in (first, again, other)]
    assert [len(embedder.seen) for embedder in (first, again, other)] == [2, 0, 2]
    assert shown(catalogs[1], "umbrella") == ["get_forecast"]


def test_a_damaged_cache_costs_only_a_warning(caplog):
    cache_dir().mkdir()
    (cache_dir() / "vectors.sqlite").write_text("not a database")
    assert shown(ready(Subjects()), "umbrella") == ["get_forecast"]
    assert "vectors.sqlite" in caplog.text


def test_a_failing_embedder_leaves_keywords_and_can_recover():
    embedder = Subjects()
    embedder.fault = OSError("no route")
    catalog = Catalog(tools(), semantic=embedder)
    with pytest.raises(ConfigError, match="subjects failed: no route"):
        catalog.wait()
    assert shown(catalog, "rain") == ["get_forecast"]
    embedder.fault = None
    catalog.wait()
    assert shown(catalog, "umbrella") == ["get_forecast"]


def test_a_failure_on_a_query_falls_back_and_logs_none_of_it(caplog):
    embedder = Subjects()
    catalog = ready(embedder)
    embedder.fault = ValueError("can't embed 'rain'")
    assert shown(catalog, "rain") == ["get_forecast"]
    assert "ValueError" in caplog.text
    assert "rain" not in caplog.text


def test_an_embedder_must_return_a_vector_for_each_text():
    embedder = Subjects()
    embedder.embed = lambda texts: [[1.0, 0.0]]
    with pytest.raises(ConfigError, match="one vector"):
        ready(embedder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"semantic": "a-model"}, "must be True, False or"),
        ({"semantic": Subjects(), "ranker": max}, "ranker"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        Catalog(**options)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[semantic\]"'):
        Catalog(semantic=True)


@pytest.mark.integration
def test_the_model_finds_tools_that_share_no_word_with_the_query():
    catalog = Catalog([*tools(), Tool("odd", "A lone \ud800 surrogate", {}, str)], semantic=True)
    catalog.wait()
    assert Catalog(tools()).search("take an umbrella tomorrow?") == []
    assert shown(catalog, "take an umbrella tomorrow?") == ["get_forecast"]
    assert shown(catalog, "compile a kernel") == []


@pytest.mark.integration
def test_a_program_exits_cleanly_in_the_middle_of_embedding():
    script = """
import time
from warmloop.tools.cache import cache_dir
from warmloop.tools.catalog import Catalog, Tool

catalog = Catalog([Tool(f"t{n}", "word " * 100, {}, str) for n in range(50_000)], semantic=True)
while not any(path.stat().st_size > 50_000 for path in cache_dir().glob("vectors.sqlite")):
    time.sleep(0.05)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0
