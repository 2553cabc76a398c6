"""Gateways that work, but not quite as Anthropic's own does; and failures that are no feature's fault."""

import json
import logging
import traceback

import anyio
import httpx2
import pytest
from endpoint_task import SCRIPT, Task, delivery, losses, probes
from meddler import Meddler, error, is_turn

from warmloop import Agent, ConfigError, ModelError
from warmloop.conversation.events import TextDelta
from warmloop.runtime.api.endpoint import default_client
from warmloop.runtime.recovery import probing as probe
from warmloop.testing import Fault, Reply, Say, Search

KEY = "sk-dummy-0123456789abcdef"
PAGE = (
    '<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0 Strict//EN"><html><head><title>Sign in to\n Acme</title></head>'
    f"<body><script>{'document.write(image);' * 200}</script></body></html>"
)


@pytest.fixture
def behind(api, make_agent):
    def make(meddle=None, recount=None, **settings):
        api.script, make.transport = SCRIPT, Meddler(meddle, recount)
        client = api.client(api_key=KEY, http_client=httpx2.AsyncClient(transport=make.transport))
        return make_agent(**{"tools": Task().tools, "client": client, "max_retries": 0} | settings)

    return make


@pytest.mark.parametrize(("scale", "padding"), [(0.8, 0), (1.4, 0), (1, 1_200), (1, 3_500), (1.2, 15_000)])
async def test_another_tokenizer_or_a_gateways_own_prompt_loses_no_feature(api, behind, scale, padding):
    api.expect = {"refusals": int(padding > 3_000)}  # the dangling reference
    result = await behind(recount=lambda body, tokens: scale * tokens + padding).run("Go")

    assert (result.text, losses(result)) == ("Done", {})


@pytest.mark.parametrize("padding", [1_200, 6_000])
@pytest.mark.parametrize("fault", [Fault.SILENT_BLANK, Fault.SILENT_STRIP])
async def test_a_gateways_own_prompt_hides_no_fault(api, behind, fault, padding):
    api.faults, api.expect = {fault}, {"rewrites": None}
    result = await behind(recount=lambda body, tokens: tokens + padding).run("Go")

    assert (result.text, delivery(result)) == ("Done", "dispatch")


@pytest.mark.parametrize("thinking", [200, 350, 2_000])
async def test_thinking_that_leaves_the_prompt_is_not_taken_for_dropped_references(api, behind, thinking):
    """Text after a result closes the turn, and some models then drop the turn's thinking."""

    def recount(body, tokens):
        is_open = is_turn(body) and body["messages"][-1]["content"][-1]["type"] == "tool_result"
        return tokens + thinking * is_open

    agent = behind(recount=recount, model="claude-sonnet-4-5")
    api.script = [Search("refund_order"), Search("close_ticket\nzzzz"), Say("Done")]

    assert (losses(await agent.run("Go")), len(probes(api))) == ({}, 1)


@pytest.mark.parametrize("settings", [{}, {"delivery": "dispatch"}])
async def test_a_400_that_does_not_recur_costs_no_feature(api, behind, settings):
    async def meddle(path, body):
        return error(400, "Provider returned error") if is_turn(body) and next(number) == 2 else None

    number = iter(range(99))
    result = await behind(meddle, **settings).run("Go")

    assert (result.text, losses(result)) == ("Done", {})
    assert len(probes(api)) == (0 if settings else 1)


@pytest.mark.parametrize("hangs", [False, True])
async def test_an_outage_does_not_undo_what_a_probe_has_shown(api, behind, skip_ahead, hangs):
    async def meddle(path, body):
        if is_down and hangs and not is_turn(body):
            skip_ahead(probe.DEADLINE_SECONDS)
            await anyio.sleep_forever()
        return error(502) if is_down else None

    agent, is_down = behind(meddle), False
    api.script = [Say("Hi")]
    await agent.run("Hello")
    api.script = [Search("refund_order"), Say("Done")]
    conversation = (await agent.run("Go")).conversation
    is_down = True
    with pytest.raises(ModelError, match="502"):
        await agent.run("More", conversation)

    is_down = False
    api.clock.advance(60)
    assert (losses(await agent.run("Again")), len(probes(api))) == ({}, 1)


async def test_a_refused_feature_that_cannot_be_left_out_is_an_error_and_not_a_loop(api, behind):
    async def meddle(path, body):
        assert len(behind.transport.bodies) < 10
        return error(400, "tools.1.strict: Extra inputs are not permitted")

    editor = {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool", "strict": True}
    with pytest.raises(ModelError, match="strict"):
        await behind(meddle, delivery="dispatch", api_tools=[editor]).run("Go")


async def test_a_prompt_that_no_summary_makes_short_enough_is_an_error_and_not_a_loop(api, behind):
    async def meddle(path, body):
        assert len(behind.transport.bodies) < 30
        is_summary = "summar" in json.dumps(body["messages"][-1]["content"][-1]).lower()[:400]
        return error(400, "prompt is too long") if is_full and not is_summary else None

    agent, is_full, api.expect = behind(meddle), False, {"rewrites": None}
    conversation = (await agent.run("Go")).conversation
    is_full = True
    with pytest.raises(ModelError, match="too long"):
        await agent.run("More", conversation)


async def test_a_whole_message_will_do_for_a_stream(api, behind):
    async def meddle(path, body):
        async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
            sent = {**body, "stream": False} if "stream" in body else body
            headers = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
            answer = await http.post(api.url + path, json=sent, headers=headers)
        return httpx2.Response(answer.status_code, json=answer.json())

    events = []
    result = await behind(meddle).run("Go", on_event=events.append)

    assert (result.text, losses(result)) == ("Done", {})
    assert "".join(event.text for event in events if isinstance(event, TextDelta)) == "Done"
    assert result.cost == pytest.approx(api.cost)


@pytest.mark.parametrize(
    ("status", "content", "says"),
    [
        (200, {"html": PAGE}, "a web page: Sign in to Acme"),
        (400, {"html": PAGE}, "400: a web page: Sign in to Acme"),
        (502, {"html": PAGE}, "502: a web page: Sign in to Acme"),
        (200, {"json": {"code": 1113, "msg": "Insufficient balance", "success": False}}, "Insufficient balance"),
        (200, {"json": {"choices": [{"message": {"content": "private"}}]}}, "not a message"),
        (200, {"json": {"content": [{"text": "private"}]}}, "malformed"),
        (400, {"json": [{"error": {"code": 400, "message": "Billing is off"}}]}, "Billing is off"),
        (403, {"json": {"error": "Forbidden here"}}, "Forbidden here"),
        (404, {"json": {"detail": "Not Found"}}, "Not Found"),
        (404, {"text": ""}, "404: Not Found"),
    ],
)
async def test_any_envelope_gives_a_short_error_that_names_the_cause(behind, status, content, says):
    async def meddle(path, body):
        return httpx2.Response(status, **content)

    with pytest.raises(ModelError, match=says) as raised:
        await behind(meddle).run("Go")

    assert len(str(raised.value)) < 200
    assert "private" not in str(raised.value)
    assert raised.value.conversation.state.lost == {}


@pytest.mark.parametrize("status", [200, 401, 500])
async def test_credentials_that_an_error_quotes_are_hidden(behind, caplog, status):
    async def meddle(path, body):
        return error(status, f"Received API Key = {KEY}, and {token}")

    token = "dummy-gateway-token"
    caplog.set_level(logging.DEBUG)
    with pytest.raises(ModelError, match="Received API Key") as raised:
        await behind(meddle, extra_headers={"cf-aig-authorization": f"Bearer {token}"}).run("Go")

    shown = "".join(traceback.format_exception(raised.value)) + caplog.text + repr(raised.value.failure)
    assert KEY not in shown
    assert token not in shown


async def test_a_stream_that_is_labelled_as_json_is_still_read(api, behind):
    agent = behind(recount=lambda body, tokens: tokens)
    behind.transport.content_type = "application/json"

    assert (await agent.run("Go")).text == "Done"


@pytest.mark.parametrize("url", ["nonsense", "localhost:4000", "http://", "ftp://127.0.0.1"])
async def test_a_malformed_base_url_is_named(monkeypatch, url):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    with pytest.raises(ConfigError, match="ANTHROPIC_BASE_URL"):
        await Agent(max_retries=0).run("Go")


@pytest.mark.parametrize("scale", [0.8, 1.3])
async def test_a_long_reply_before_a_small_discovery_raises_no_doubt(api, behind, scale):
    agent = behind(recount=lambda body, tokens: scale * tokens)
    api.script = [Reply(Say("Let me look. " * 300), Search("refund_order")), Say("Done")]

    assert (losses(await agent.run("Go")), len(probes(api))) == ({}, 1)


def test_a_base_url_that_cannot_be_parsed_is_named(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", "http://127.0.0.1:port")
    with pytest.raises(ConfigError, match="ANTHROPIC_BASE_URL"):
        default_client()
