import pytest

from warmloop.testing import Say, Search
from warmloop.tools.search.minilm import MiniLM


@pytest.mark.parametrize(("flag", "is_found"), [(["--semantic"], True), ([], False)])
def test_semantic_finds_a_servers_tool_by_meaning(flag, is_found, api, cli, servers, rough, monkeypatch):
    def embed(self, texts):
        return [[1, 0] if "forecast" in text or "umbrella" in text else [0, 1] for text in texts]

    monkeypatch.setattr(MiniLM, "__init__", lambda self: None)
    monkeypatch.setattr(MiniLM, "embed", embed)
    monkeypatch.setattr("warmloop.tools.search.embeddings.PATIENCE_SECONDS", 600)
    api.script = [Search("umbrella"), Say("Done")]
    assert cli("run", "Go", "--agent", "application:agent", *servers(sky=rough("forecast")), *flag).code == 0
    assert ("mcp__sky__forecast" in [tool["name"] for tool in api.requests[-1].body["tools"]]) == is_found
