import math
from functools import partial

import numpy as np
import pytest

from warmloop import Agent, Catalog, Compaction, ConfigError, Conversation, FileStore, Prices, Tool, WarmloopError
from warmloop.testing import Say
from warmloop.tools import CodeLimits, Connector, McpServer
from warmloop.worker import Worker

a_tool = partial(Tool, "t", "", {"type": "object"}, str)
MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("make", "wrong", "complaint"),
    [
        (Agent, {"betas": "a-beta"}, r"betas must be a list \(each item a string\), not a str"),
        (Agent, {"denied_tools": [a_tool()]}, "not a list of Tool"),
        (Agent, {"api_tools": {"name": "memory"}}, "api_tools must be a list"),
        (Agent, {"tools": a_tool()}, "tools must be a list"),
        (Agent, {"approve": True}, "approve must be a function or None, not True"),
        (Agent, {"compaction": False}, "compaction must be a Compaction or None"),
        (Agent, {"step_down": "false"}, "step_down must be a bool"),
        (Agent, {"max_cost": "5"}, "max_cost must be a number or None"),
        (Agent, {"max_turns": True}, "max_turns must be a whole number or None"),
        (Agent, {"extra_headers": {"x-key": b"hunter2"}}, r"not a dict of bytes$"),
        (Conversation, {"id": MESSAGES}, "id must be a string or None, not a list of dict"),
        (a_tool, {"needs_approval": "always"}, "Tool 't': needs_approval must be a bool or a function"),
        (a_tool, {"read_only": "no"}, "read_only must be a bool"),
        (Catalog, {"ranker": "bm25"}, "ranker must be a Ranker"),
        (Catalog().search, {"query": ["a"]}, "query must be a string"),
        (Compaction, {"trigger_tokens": 0.8}, "trigger_tokens must be a whole number or None, not 0.8"),
        (CodeLimits, {"calls": True}, "calls must be"),
        (Agent, {"context_window": math.inf}, "context_window can't be infinite"),
        (Agent, {"max_tokens": math.inf}, "max_tokens can't be infinite"),
        (Agent, {"denied_tools": iter([a_tool()])}, "a rule must be a string, not a Tool"),
        (Worker, {"agent": "app:agent"}, "agent must be an Agent, not a str"),
        (partial(Worker, Agent()), {"authenticate": "hunter2"}, "authenticate must be a function or None, not a str$"),
        (partial(Worker, Agent()), {"run_options": {"only_tools": []}}, "run_options must be a function"),
        (partial(Worker, Agent()), {"concurrency": math.inf}, "concurrency must be at least 1 and finite"),
        (partial(Prices, 1, 1, 1, 1), {"cache_write_1h": -1}, "Prices.cache_write_1h must be finite and not below"),
        (partial(Prices, 1, 1, 1, 1), {"cache_write_1h": math.nan}, "Prices.cache_write_1h must be finite"),
        (FileStore, {"path": None}, "path must be"),
        (partial(Prices, 1, 1, 1, 1, 1), {"web_search": "0.01"}, "web_search must be a number"),
        (partial(Connector, "c"), {"url": None}, "url must be a string"),
    ],
)
def test_a_wrong_type_is_refused_by_name(make, wrong, complaint):
    with pytest.raises(ConfigError, match=complaint):
        make(**wrong)


@pytest.mark.parametrize(
    "wrong",
    [
        {"background": ["a", "b"]},
        {"approvals": ["toolu_1"]},
        {"store": "chat.json"},
        {"store": FileStore},
        {"on_event": []},
        {"output": {"type": "object"}},
        {"only_tools": [1]},
        {"conversation": []},
        {"conversation": MESSAGES},
    ],
)
async def test_so_is_a_wrong_option_of_a_run(api, make_agent, wrong):
    with pytest.raises(ConfigError, match=f"^{min(wrong)} must be"):
        await make_agent().run("Go", **wrong)
    assert not api.requests


async def test_what_has_one_meaning_is_taken(api, make_agent):
    api.script = [Say("Hello")]
    numbers = {"max_turns": math.inf, "max_result_tokens": 1e4, "max_retries": np.int64(1), "max_cost": 1}
    agent = make_agent(tools=iter([a_tool()]), allowed_tools="t", denied_tools=(rule for rule in "ab"), **numbers)
    assert agent.denied_tools == ("a", "b")
    assert (await agent.run("Go", background=None, approvals=None, only_tools={"t"})).text == "Hello"


async def test_a_whole_number_may_be_written_as_a_float(api, make_agent):
    api.script = [Say("Hello")]
    await make_agent(max_tokens=16_000 / 2, context_window=2e5, compaction=Compaction(trigger_tokens=1e5)).run("Go")
    assert repr(api.requests[-1].body["max_tokens"]) == "8000"
    assert len(Catalog([a_tool()]).search("t", 5.0)) == 1


async def test_a_listener_that_would_never_be_awaited_is_refused(api, make_agent):
    class Listener:
        async def __call__(self, event): ...

    with pytest.raises(TypeError, match="on_event must be a plain function"):
        await make_agent().run("Go", on_event=Listener())
    assert not api.requests
    api.script = [Say("Hello")]
    with pytest.raises(WarmloopError, match="on_event must be a plain function"):
        await make_agent().run("Go", on_event=lambda event: Listener()(event))


def test_only_tools_may_leave_out_a_toolset_only_if_its_calls_come_here():
    assert Agent(api_tools=[{"type": "computer_toolset_20260801"}]).narrowed(["t"]).leaves_out("screenshot")
    with pytest.raises(ConfigError, match="leaves out 'mcp_toolset'"):
        Agent(api_tools=[{"type": "mcp_toolset", "mcp_server_name": "crm"}]).narrowed(["t"])


@pytest.mark.parametrize(
    ("rule", "warns"),
    [
        *((rule, True) for rule in ("mcp__gihub", "mcp__gihub__*", "mcp__gih*", "mcp_git_hub__push", "MCP__git.hub")),
        *((rule, True) for rule in ("git.hub", "shop__*", "mcp__sho__pay")),
        *((rule, False) for rule in ("mcp__git.hub", "mcp__git_hub__push", "mcp__git*", "mcp__*__push", "mcp__*")),
        *((rule, False) for rule in ("mcp__shop__t", "mcp__crm", "push", "delete_*", "*")),
    ],
)
def test_a_deny_rule_that_names_no_server_gets_a_warning(caplog, rule, warns):
    tools = [McpServer("git.hub", command="unused"), a_tool(server="shop")]
    connectors = [Connector("crm", "https://crm.example")] if "crm" in rule else []
    Agent(tools=tools, connectors=connectors, denied_tools=[rule])
    assert ("names no configured server" in caplog.text) == warns
