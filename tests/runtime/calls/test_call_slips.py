import pytest

from warmloop import Tool, tool
from warmloop.testing import Call, Say, Use


async def test_hooks_and_approval_see_mended_arguments(api, make_agent, delivery):
    seen = []

    @tool(needs_approval=lambda arguments: arguments["cents"] > 100)
    def refund(cents: int, tags: list[str], note: str = "none"):
        """Refund an order."""
        seen.append((cents, tags, note))

    api.script = [Use("refund", {"cents": "500", "tags": '["a"]', "note": None}), Say("Done")]
    agent = make_agent(tools=[refund], delivery=delivery, before_call=lambda call, _: seen.append(call.arguments))
    paused = await agent.run("Go")
    assert seen == [paused.pending[0].arguments] == [{"cents": 500, "tags": ["a"]}]

    await agent.run(None, paused.conversation, approvals={paused.pending[0].id: True})
    assert seen[-1] == (500, ["a"], "none")


async def test_the_runtimes_own_tools_are_mended_too(api, make_agent, shop, results):
    api.script = [Call("search_tools", {"query": "order", "limit": "2", "server": None}), Say("Done")]
    await make_agent(tools=shop.tools).run("Go")
    [(text, is_error)] = results()
    assert (len(text.partition("\nnote_")[0].splitlines()), is_error) == (2, False)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("create_issue", "'mcp__hub__create_issue' or 'mcp__lab__create_issue'"),
        ("hub_create_issue", "'mcp__hub__create_issue'"),
        ("mcp_Hub_createIssue", "'mcp__hub__create_issue'"),
        ("functions.mcp__lab__create-issue", "'mcp__lab__create_issue'"),
        ("mcp__github__close_issue", "'mcp__hub__close_issue'"),
        ("functions.search_tools", "'search_tools'"),
        ("DeleteRepo", None),
        ("mcp__hub__delete_repo", None),
        ("run-code", None),
    ],
)
async def test_a_nearly_right_name_is_corrected_and_not_run(api, make_agent, shop, results, name, advice):
    names = ("create_issue", "close_issue", "delete_repo")
    tools = [*shop.tools, *(shop.tool(each, server="hub") for each in names), shop.tool(names[0], server="lab")]
    api.script = [Call("call_tool", {"name": name, "arguments": {"id": 1}}), Say("Sorry")]
    await make_agent(tools=tools, denied_tools=["mcp__hub__delete_*"], delivery="dispatch").run("Go")
    question = f" Did you mean {advice}?" if advice else ""
    assert results() == [(f"No tool named {name!r} is available.{question} Search for the tool that you need.", True)]
    assert shop.ran == []


async def test_a_tool_outside_this_runs_rights_is_not_suggested(api, make_agent, results):
    tools = [Tool(name, "", {"type": "object"}, str) for name in ("read", "wipe")]
    api.script = [Call("Wipe", {}, blind=True), Say("Sorry")]
    await make_agent(tools=tools).run("Go", only_tools=["read"])
    assert results() == [("No tool named 'Wipe' is available.", True)]
