import json
from pathlib import Path

import pytest

from warmloop import Agent, Tool
from warmloop.testing import Call, Say, Search, Use
from warmloop.tools.search.minilm import MiniLM


@pytest.mark.parametrize(("flag", "is_found"), [(["--semantic"], True), ([], False)])
def test_semantic_finds_a_servers_tool_by_meaning(flag, is_found, api, cli, servers, rough, monkeypatch):
    def embed(self, texts):
        return [[1, 0] if "forecast" in text or "umbrella" in text else [0, 1] for text in texts]

    monkeypatch.setattr(MiniLM, "__init__", lambda self: None)
    monkeypatch.setattr(MiniLM, "embed", embed)
    monkeypatch.setattr("warmloop.tools.search.embeddings.BRIEF_WAIT_SECONDS", 600)
    api.script = [Search("umbrella"), Say("Done")]
    assert cli("run", "Go", "--agent", "application:agent", *servers(sky=rough("forecast")), *flag).code == 0
    assert ("mcp__sky__forecast" in [tool["name"] for tool in api.requests[-1].body["tools"]]) == is_found


@pytest.fixture
def saved(api):
    """A folder of ten conversations, each of which searched for `add` and called it."""
    add = Tool("add", "Add two numbers.", {"type": "object"}, str)
    agent = Agent(tools=[add], delivery="reference", client=api.client())
    Path("saved").mkdir()
    api.script = [Use("add", query="add numbers"), Say("Done")]
    for number in range(10):
        Path(f"saved/{number}.json").write_text(agent.run_sync(f"What is {number} plus six?").conversation.to_json())
    agent.close()
    return "saved"


def test_a_learned_profile_saves_the_search_that_it_said_it_would(api, cli, saved):
    held_out = json.loads(cli("tools", "learn", saved, "--json").out)["held_out"]
    assert [held_out[key] for key in ("conversations", "searches", "searches_with_profile")] == [2, 2, 0]
    assert "2 of 2 preloaded tools were used" in cli("tools", "learn", saved).out

    api.script = [Call("add", {"a": 40, "b": 6}), Say("46")]
    ended = cli("run", "What is 40 plus six?", "--agent", "application:agent", "--profile", "warmloop-profile.json")
    assert (ended.code, ended.out) == (0, "46\n")


def test_learning_never_writes_over_another_kind_of_file(cli, saved):
    before = Path("saved/0.json").read_bytes()
    assert "is not a profile" in cli("tools", "learn", saved, "-o", "saved/0.json").err
    assert Path("saved/0.json").read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["tools", "learn"], "give conversation files"),
        (["tools", "learn", "."], "found no conversation"),
        (["run", "Go", "--profile", "nowhere"], "can't be read"),
        (["serve", "--profile", "application.py"], "not valid JSON"),
    ],
)
def test_bad_input_names_its_cause(arguments, cause, cli):
    ended = cli(*arguments)
    assert (ended.code, cause in ended.err) == (2, True)
