import logging

import pytest

from warmloop import ConfigError, ModelError
from warmloop.policies.permissions import Permissions
from warmloop.testing import Fail, Reply, Say
from warmloop.tools import Connector

TOKEN, URL = "tok-5f1d9c0b7e", "https://crm.example.com/mcp?key=k-83b1e07a"
CRM = Connector("crm", URL, authorization_token=TOKEN)


def enabled(connector, allowed=(), denied=()):
    toolset = connector.toolset(Permissions(tuple(allowed), tuple(denied)), may_defer=False)
    return {name: each["enabled"] for name, each in {"*": toolset["default_config"], **toolset["configs"]}.items()}


def toolset_in(request):
    return next(tool for tool in request.body["tools"] if tool.get("type") == "mcp_toolset")


@pytest.mark.parametrize(
    ("allowed", "denied", "expected"),
    [
        ([], [], {"*": False}),
        (["m*", "mcp__crm2", "mcp__cr__*"], [], {"*": False}),
        (["mcp__crm"], [], {"*": True}),
        (["mcp__crm__find"], [], {"*": False, "find": True}),
        (["mcp__crm__*"], ["mcp__crm__wipe"], {"*": True, "wipe": False}),
        (["mcp__crm", "mcp__crm__find"], ["mcp__*"], {"*": False, "find": False}),
    ],
)
def test_only_allowed_tools_are_enabled(allowed, denied, expected):
    assert enabled(CRM, allowed, denied) == expected


def test_a_config_can_switch_a_tool_off_but_never_on():
    configs = {"find": {"enabled": True}, "wipe": {"defer_loading": True}}
    crm = Connector("crm", URL, default_config={"enabled": False}, configs=configs)
    assert enabled(crm, ["mcp__crm"]) == {"*": False, "find": True, "wipe": False}
    assert enabled(crm) == {"*": False, "find": False, "wipe": False}


@pytest.mark.parametrize("rule", ["mcp__crm__delete_*", "*delete*"])
def test_a_rule_that_the_api_cannot_apply_is_refused_at_once(rule, make_agent):
    with pytest.raises(ConfigError, match="can't be applied to the connector 'crm'"):
        make_agent(connectors=[CRM], allowed_tools=["mcp__crm"], denied_tools=[rule])


@pytest.mark.parametrize(("name", "url"), [("my.crm", URL), ("crm", "crm.example.com")])
def test_a_bad_name_or_url_is_refused(name, url):
    with pytest.raises(ConfigError):
        Connector(name, url)


async def test_the_apis_calls_pass_through_and_the_token_is_only_sent(api, make_agent, caplog):
    caplog.set_level(logging.DEBUG)
    use = {"type": "mcp_tool_use", "id": "mcptoolu_1", "name": "find", "server_name": "crm", "input": {"q": "Ada"}}
    answer = {"type": "mcp_tool_result", "tool_use_id": "mcptoolu_1", "content": [{"type": "text", "text": "One"}]}
    api.script = [Reply(use, answer, Say("Found her")), Say("Done")]
    agent = make_agent(connectors=[CRM], allowed_tools=["mcp__crm__find"])
    result = await agent.run("Find Ada")
    await agent.run("Thanks", result.conversation)

    request = api.requests[-1]
    assert result.text == "Found her"
    assert request.body["mcp_servers"] == [{"type": "url", "name": "crm", "url": URL, "authorization_token": TOKEN}]
    assert toolset_in(request)["configs"] == {"find": {"enabled": True}}
    assert "mcp-client-2025-11-20" in request.betas
    assert request.body["messages"][1]["content"][1:3] == [use, answer]
    kept = result.conversation.to_json() + caplog.text + repr(CRM)
    assert TOKEN not in kept
    assert "k-83b1e07a" not in kept


async def test_an_error_that_quotes_the_token_does_not_spread_it(api, make_agent):
    agent = make_agent(connectors=[CRM], allowed_tools=["mcp__crm"])
    api.script, api.expect = (
        [Fail(400, message=f"cache_control is unknown, in {CRM.server()}"), Say("Done")],
        {"rewrites": None},
    )
    saved = (await agent.run("Go")).conversation.to_json()
    assert "cache_control is unknown" in saved
    assert TOKEN not in saved

    api.script = [Fail(403, message=f"{URL} refused {TOKEN}")]
    with pytest.raises(ModelError, match=r"key=\*\*\* refused \*\*\*"):
        await agent.run("Go")


@pytest.mark.parametrize(("delivery", "deferred"), [("server_bm25", True), ("reference", None), ("dispatch", None)])
async def test_its_tools_are_deferred_only_where_a_search_can_find_them(delivery, deferred, api, make_agent):
    api.script = [Say("Done")]
    crm = Connector("crm", URL, default_config={"defer_loading": True})
    await make_agent(connectors=[crm], allowed_tools=["mcp__crm"], delivery=delivery).run("Go")
    assert toolset_in(api.requests[-1])["default_config"].get("defer_loading") is deferred


@pytest.mark.parametrize(
    ("allowed", "enough", "too_few"),
    [
        (["mcp__crm"], ["mcp__crm__*"], ["mcp__crm__find"]),
        (["mcp__crm"], ["*"], []),
        (["mcp__crm__find", "mcp__crm__add"], ["mcp__crm__add", "mcp__crm__find"], ["mcp__crm__find"]),
    ],
)
async def test_a_run_that_leaves_out_its_tools_sends_nothing(allowed, enough, too_few, api, make_agent):
    api.script = [Say("Done")]
    agent = make_agent(connectors=[CRM], allowed_tools=allowed)
    with pytest.raises(ConfigError, match="only_tools leaves out tools of the connector 'crm'"):
        await agent.run("Go", only_tools=too_few)
    assert not api.requests
    assert (await agent.run("Go", only_tools=enough)).text == "Done"
