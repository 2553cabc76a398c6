from types import SimpleNamespace

import pydantic
import pytest
from anthropic import beta_async_tool, beta_tool
from anthropic.lib.tools import BetaRunnableToolset, ToolError
from anthropic.tools.memory import BetaAsyncLocalFilesystemMemoryTool, BetaLocalFilesystemMemoryTool
from media import image, opened

from warmloop import Agent, Catalog, ConfigError, tool
from warmloop.testing import Call, Say, Use


@beta_tool(cache_control={"type": "ephemeral"})
def refund(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}"


@beta_async_tool(defer_loading=False, strict=True, input_examples=[{"order": 1}])
async def cancel(order: int):
    """Cancel an order."""
    raise ToolError([{"type": "text", "text": "It has shipped."}])


async def test_decorated_functions_are_found_and_called(api, make_agent, shop, results, delivery):
    api.script = [Use("refund", {"order": "7"}), Use("cancel", {"order": 7}), Say("Done")]
    await make_agent(tools=[*shop.tools, refund, cancel], delivery=delivery).run("Go")
    assert results()[-2:] == [("Refunded 7", False), ("It has shipped.", True)]


def test_their_options_carry_over_and_ours_can_be_added():
    made = Catalog([cancel]).get("cancel")
    assert (made.pinned, made.strict, made.input_examples) == (True, True, [{"order": 1}])
    guarded = tool(refund, needs_approval=True)
    assert (guarded.needs_approval, guarded.handler({"order": 1})) == (True, "Refunded 1")


async def test_a_list_of_blocks_is_content_and_a_list_of_rows_is_data(api, make_agent, tmp_path):
    opened(image()).save(path := tmp_path / "a.png")

    @beta_tool
    def look():
        """Look."""
        yield {"type": "text", "text": "Here"}
        yield {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": path}}

    rows = beta_tool(lambda: [{"type": "image", "id": 1}], name="rows")
    api.script = [Call("look"), Call("rows"), Say("Done")]
    await make_agent(tools=[look, rows]).run("Go")
    blocks, data = (api.requests[-1].body["messages"][at]["content"][0]["content"] for at in (2, 4))
    assert (blocks[0]["text"], opened(blocks[1]).size) == ("Here", (32, 32))
    assert data[0]["text"] == '[{"type":"image","id":1}]'


async def test_the_model_hears_of_its_own_invalid_arguments_but_not_of_the_tools_data(api, make_agent, results):
    @beta_tool
    def fetch(url: pydantic.HttpUrl):
        """Fetch."""
        return pydantic.TypeAdapter(int).validate_python("hunter2")

    api.script = [Call("fetch", {"url": "nowhere"}), Call("fetch", {"url": "https://a.example"}), Say("Done")]
    await make_agent(tools=[fetch]).run("Go")
    assert "url: Input should be a valid URL" in results()[0][0]
    assert results()[1] == ("The tool failed with ValidationError.", True)


@pytest.mark.parametrize("kind", [BetaLocalFilesystemMemoryTool, BetaAsyncLocalFilesystemMemoryTool])
async def test_the_memory_tool_needs_no_entry_in_api_tools(api, make_agent, shop, results, tmp_path, kind):
    create = Call("memory", {"command": "create", "path": "/memories/a.txt", "file_text": "tea"})
    api.script = [create, Call("memory", {"command": "view", "path": "/memories/b.txt"}), Say("Done")]
    await make_agent(tools=[*shop.tools, kind(str(tmp_path))]).run("Go")
    sent = [each for each in api.requests[-1].body["tools"] if each["name"] == "memory"]
    assert [each["type"] for each in sent] == ["memory_20250818"]
    assert (tmp_path / "memories" / "a.txt").read_text() == "tea"
    assert "does not exist" in results()[1][0]


@pytest.mark.parametrize(
    ("stranger", "advice"),
    [
        (SimpleNamespace(name="search", description="Search."), "Wrap another library's tool"),
        ({"type": "web_search_20250305", "name": "web_search"}, "api_tools"),
        ([refund], "Unpack"),
        (type("Desktop", (BetaRunnableToolset,), {"call": None, "to_dict": None})(), "Desktop is a toolset"),
        (len, "@tool"),
    ],
)
def test_a_stranger_among_the_tools_is_refused(stranger, advice):
    with pytest.raises(ConfigError, match=advice):
        Agent(tools=[stranger])
