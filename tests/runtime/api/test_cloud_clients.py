"""The SDK's clients for cloud platforms, aliases, and the variables that choose among them."""

import anthropic
import pytest
from endpoint_task import SCRIPT, Task, delivery, losses, turns

from warmloop import Agent, ConfigError, ModelError
from warmloop.cli import clients
from warmloop.cli.clients import client_from_environment, tool_search_from_environment
from warmloop.policies.models import model_named
from warmloop.testing import Fail, Fault, Say
from warmloop.tools import Connector

ROUTES = {
    "foundry": ("claude-opus-5", "/anthropic/v1/messages"),
    "aws": ("claude-opus-5", "/aws/v1/messages"),
    "mantle": ("anthropic.claude-opus-5", "/mantle/v1/messages"),
    "bedrock": ("us.anthropic.claude-opus-5-v1:0", "/invoke-with-response-stream"),
    "vertex": ("claude-opus-5@20260701", ":streamRawPredict"),
}


@pytest.mark.parametrize("wanted", ["reference", "server_regex"])
@pytest.mark.parametrize("platform", ROUTES)
async def test_the_task_completes_on_each_platform(api, make_agent, platform, wanted):
    task, (model, route) = Task(), ROUTES[platform]
    api.script = SCRIPT
    result = await make_agent(tools=task.tools, client=api.client(platform), model=model, delivery=wanted).run("Go")

    task.assert_done(result)
    assert all(request.path.endswith(route) for request in api.requests)
    betas = {"tool-search-tool-2025-10-19"} if platform == "bedrock" else set()
    assert all(request.betas == betas for request in api.requests)
    assert [request.status for request in api.token_counts] == [200]
    assert result.cost == pytest.approx(api.cost)


@pytest.mark.parametrize("platform", ROUTES)
async def test_each_platforms_errors_are_read(api, make_agent, platform):
    task = Task()
    api.script, api.faults = [Fail("error"), *SCRIPT], {Fault.REJECT_DEFERRAL}
    result = await make_agent(tools=task.tools, client=api.client(platform), model=ROUTES[platform][0]).run("Go")

    task.assert_done(result)
    assert "defer_loading" in losses(result)["deferral"]
    assert not any(request.betas for request in turns(api, result))


async def test_bedrock_behind_a_gateway_that_drops_its_beta_gets_the_dispatcher(api, make_agent):
    api.script, api.faults = SCRIPT, {Fault.DROP_BETAS}
    result = await make_agent(tools=Task().tools, client=api.client("bedrock")).run("Go")

    assert (result.text, delivery(result)) == ("Done", "dispatch")


@pytest.mark.parametrize("platform", ["bedrock", "aws", "mantle"])
async def test_requests_are_signed_with_aws_keys(api, make_agent, platform, monkeypatch, tmp_path):
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "absent"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    api.script = [Say("Hi")]
    client = api.client(platform, api_key=None, aws_access_key="dummy", aws_secret_key="dummy")

    assert (await make_agent(client=client).run("Go")).text == "Hi"
    assert api.requests[0].headers["authorization"].startswith("AWS4-HMAC-SHA256 Credential=dummy/")


async def test_a_connectors_token_stays_out_of_an_error_that_quotes_it(api, make_agent):
    token = "crm-token-0123456789"
    api.script = [Fail(401, message=f"bad server: {token}")]
    with pytest.raises(ModelError, match="bad server") as raised:
        await make_agent(connectors=[Connector("crm", "https://crm.example/mcp", authorization_token=token)]).run("Go")

    assert token not in str(raised.value)


@pytest.mark.parametrize("faults", [set(), {Fault.HIDE_MODEL}])
async def test_an_alias_is_priced_as_the_model_that_answers(api, make_agent, faults):
    api.script, api.faults, api.aliases = SCRIPT, faults, {"claude-prod": "claude-opus-5"}
    result = await make_agent(tools=Task().tools, model="claude-prod", max_cost=5).run("Go")

    assert result.cost == pytest.approx(api.cost)


async def test_an_alias_for_an_old_model_gets_the_dispatcher(api, make_agent):
    api.script, api.aliases = SCRIPT, {"claude-prod": "claude-opus-4-1"}
    api.expect = {"refusals": 2}  # the count and the probe

    assert delivery(await make_agent(tools=Task().tools, model="claude-prod").run("Go")) == "dispatch"


@pytest.mark.parametrize("real_model", [None, "claude-opus-5"])
async def test_an_alias_that_no_response_explains_keeps_safe_values_until_told(api, make_agent, real_model):
    async def drop_header(response):
        response.headers.pop("x-litellm-model-name", None)

    api.script, api.faults, api.aliases = SCRIPT, {Fault.HIDE_MODEL}, {"claude-prod": "claude-opus-5"}
    client = api.client(http_client=anthropic.DefaultAsyncHttpxClient(event_hooks={"response": [drop_header]}))
    result = await make_agent(tools=Task().tools, client=client, model="claude-prod", real_model=real_model).run("Go")

    model = model_named(result.conversation.state.reply.bill.model)
    assert (model.window, model.cache_minimum) == ((1_000_000, 512) if real_model else (200_000, 4_096))
    assert result.cost == (pytest.approx(api.cost) if real_model else None)
    assert (delivery(result), losses(result)) == ("reference", {})


VARIABLES = {
    "BEDROCK": ("bedrock", "ANTHROPIC_BEDROCK_BASE_URL", "", "AWS_BEARER_TOKEN_BEDROCK"),
    "FOUNDRY": ("foundry", "ANTHROPIC_FOUNDRY_BASE_URL", "/anthropic", "ANTHROPIC_FOUNDRY_API_KEY"),
    "ANTHROPIC_AWS": ("aws", "ANTHROPIC_AWS_BASE_URL", "/aws", "ANTHROPIC_AWS_API_KEY"),
    "MANTLE": ("mantle", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL", "/mantle", "AWS_BEARER_TOKEN_BEDROCK"),
    "VERTEX": ("vertex", "ANTHROPIC_VERTEX_BASE_URL", "/v1", None),
}


@pytest.mark.parametrize(
    ("name", "behind_gateway"),
    [(name, skip) for name in VARIABLES for skip in (True, False) if skip or name != "VERTEX"],
)
async def test_the_environment_picks_the_client(api, make_agent, monkeypatch, name, behind_gateway):
    platform, url_variable, path, key_variable = VARIABLES[name]
    credentials = {f"CLAUDE_CODE_SKIP_{name}_AUTH": "1", "ANTHROPIC_AUTH_TOKEN": "dummy-key"}
    environment = {
        f"CLAUDE_CODE_USE_{name}": "1",
        url_variable: api.url + path,
        **dict.fromkeys(("AWS_REGION", "CLOUD_ML_REGION"), "us-east-1"),
        **dict.fromkeys(("ANTHROPIC_VERTEX_PROJECT_ID", "ANTHROPIC_AWS_WORKSPACE_ID"), "project"),
        **(credentials if behind_gateway else {key_variable: "dummy-key"}),
    }
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    api.script = [Say("Hi")]
    async with client_from_environment() as client:
        assert (await make_agent(client=client).run("Go")).text == "Hi"

    assert api.requests[0].path.endswith(ROUTES[platform][1])
    assert any("dummy-key" in value for value in api.requests[0].headers.values())


@pytest.mark.parametrize("value", ["", "0", "false"])
def test_a_platform_that_is_switched_off_leaves_the_default_client(monkeypatch, value):
    monkeypatch.setenv("CLAUDE_CODE_USE_BEDROCK", value)
    assert client_from_environment() is None


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        ({"CLAUDE_CODE_USE_FOUNDRY": "1"}, "ANTHROPIC_FOUNDRY_API_KEY"),
        ({"CLAUDE_CODE_USE_VERTEX": "1"}, "CLOUD_ML_REGION"),
        ({"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global"}, "ANTHROPIC_VERTEX_PROJECT_ID"),
        ({"CLAUDE_CODE_USE_BEDROCK": "true", "AWS_REGION": "us-east-1"}, r"pip install 'anthropic\[bedrock\]'"),
        (
            {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global", "ANTHROPIC_VERTEX_PROJECT_ID": "p"},
            r"pip install 'anthropic\[vertex\]'",
        ),
    ],
)
def test_a_client_that_cannot_be_made_names_what_is_missing(monkeypatch, environment, cause):
    monkeypatch.setattr(clients, "find_spec", lambda name: None)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=cause):
        client_from_environment()


@pytest.mark.parametrize(
    ("value", "others", "expected"),
    [
        ("true", [], "reference"),
        ("auto:0", [], "reference"),
        ("false", None, "eager"),
        ("auto:100", None, "eager"),
        ("auto", None, "eager"),
        ("auto:2", None, "eager"),
        (" AUTO:1 ", None, "reference"),
    ],
)
async def test_enable_tool_search_decides_when_tools_are_deferred(
    api, make_agent, monkeypatch, value, others, expected
):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", value)
    settings, notice = tool_search_from_environment()
    api.script = [Say("Hi")]

    assert delivery(await make_agent(tools=Task(others).tools, **settings).run("Go")) == expected
    assert notice.startswith(f"ENABLE_TOOL_SEARCH={value.strip()}: ")


async def test_the_library_ignores_enable_tool_search(api, make_agent, monkeypatch):
    assert tool_search_from_environment() == ({}, None)
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", "false")
    api.script = [Say("Hi")]

    assert delivery(await make_agent(tools=Task().tools).run("Go")) == "reference"


@pytest.mark.parametrize("value", ["yes", "1", "force", "auto:", "auto:101", "auto:-1", "auto:1.5", "auto:５"])
def test_any_other_value_is_an_error_that_lists_the_right_ones(monkeypatch, value):
    monkeypatch.setenv("ENABLE_TOOL_SEARCH", value)
    with pytest.raises(ConfigError, match="true, false, auto or auto:N"):
        tool_search_from_environment()


@pytest.mark.parametrize("url", ["nonsense", "localhost:4000", "ftp://127.0.0.1"])
async def test_a_base_url_that_is_not_one_is_named(make_agent, url):
    async with anthropic.AsyncAnthropic(base_url=url, api_key="dummy") as client:
        with pytest.raises(ConfigError, match="base URL"):
            await make_agent(client=client).run("Go")


async def test_missing_cloud_credentials_are_a_clear_error(api, make_agent, monkeypatch):
    monkeypatch.setattr("boto3.Session.get_credentials", lambda session: None)
    with pytest.raises(ConfigError, match="can't sign in: Could not resolve AWS credentials"):
        await make_agent(client=api.client("bedrock", api_key=None)).run("Go")


@pytest.mark.parametrize("platform", ["bedrock", "mantle"])
@pytest.mark.parametrize("model", ["global.anthropic.claude-sonnet-4-6", "arn:aws:bedrock:us-east-1:1:profile/a1"])
async def test_bedrock_gets_an_api_version_that_an_older_model_takes(api, platform, model):
    api.script, api.aliases = [Say("Hello")], {model: "claude-sonnet-4-6"}
    client = api.client(platform)
    assert (await Agent(client=client, model=model).run("Hi")).text == "Hello"
    with pytest.raises(anthropic.BadRequestError, match="Invalid API version"):
        await client.messages.create(model=model, max_tokens=9, messages=[{"role": "user", "content": "Hi"}])
    api.expect = {"refusals": 1}


async def test_a_clients_middleware_sees_the_path_that_the_sdk_would_give_it(api):
    paths = []

    async def note(request, call_next):
        paths.append(request.url)
        return await call_next(request)

    api.script = [Say("Hello")]
    assert (await Agent(client=api.client(middleware=[note])).run("Hi")).text == "Hello"
    assert paths == ["/v1/messages"]
