import json
import re

import anthropic
import pytest
from emulator_bodies import MODEL, assistant, body, call, deferred, define, reference, result, text, user
from emulator_client import BM25, CATALOG, MARKER, SEARCH, SYSTEM, Chat, hello, post, refusal

from warmloop.testing import Emulator, Fail, Fault, Say, Use

TASK = [Use("refund"), Use("notify"), Say("Done")]
DEFERRING = body(tools=[SEARCH, *map(deferred, CATALOG)])
REFERRING = DEFERRING | {"messages": [user("Hi"), assistant(call()), user(result(content=[reference("refund")]))]}
STRICT = body(tools=[define("a", strict=True, input_schema={"type": "object", "additionalProperties": False})])
SHORT, LONG = (body(tools=[SEARCH], system=[text(SYSTEM, cache_control=MARKER | {"ttl": t})]) for t in ("5m", "1h"))
COMPACTING = body(context_management={"edits": [{"type": "compact_20260112"}]})
BETA = {"anthropic-beta": "compact-2026-01-12"}
PLATFORMS = ["anthropic", "foundry", "aws", "mantle", "bedrock", "vertex"]


def total(usage):
    return sum(count for name, count in usage.items() if name.endswith("input_tokens"))


@pytest.mark.parametrize(
    ("fault", "passes", "fails", "message"),
    [
        (Fault.REJECT_DEFERRAL, SHORT, DEFERRING, "tools.1.custom.defer_loading: Extra inputs are not permitted"),
        (Fault.REJECT_DEFERRAL_FOUNDRY, SHORT, DEFERRING, "Azure AI Foundry workspaces: tool_search"),
        (Fault.REJECT_DEFERRAL_ROUTER, SHORT, DEFERRING, "only supported on Anthropic models"),
        (Fault.OPAQUE_REJECT, SHORT, DEFERRING, "Invalid request Error"),
        (Fault.LATE_REJECT, DEFERRING, REFERRING, "Invalid request Error"),
        (Fault.REJECT_REFERENCES, DEFERRING, REFERRING, "Input tag 'tool_reference'"),
        (Fault.REWRITE_NAMES, DEFERRING, REFERRING, "Tool reference 'refund' not found"),
        (Fault.REJECT_SERVER_SEARCH, REFERRING, body(tools=[BM25]), "tool_search_server not supported"),
        (Fault.REJECT_SERVER_SEARCH_TAG, REFERRING, body(tools=[BM25]), "Input tag 'tool_search_tool_bm25"),
        (Fault.REJECT_STRICT, REFERRING, STRICT, "tools.0.custom.strict"),
        (Fault.REJECT_STRUCTURED_OUTPUT, REFERRING, STRICT, "structured_outputs not supported"),
        (Fault.REJECT_LONG_TTL, SHORT, LONG, "system.0.cache_control.ttl: Extra inputs"),
        (Fault.REJECT_CACHE_MARKERS, REFERRING, SHORT, "system.0.cache_control: Extra inputs"),
        (Fault.REJECT_BETAS, SHORT, COMPACTING, "Unexpected value(s) `compact-2026-01-12`"),
        (Fault.DROP_BETAS, SHORT, COMPACTING, "context_management: Extra inputs"),
        (Fault.REWRITE_MARKERS, SHORT, DEFERRING, "cannot have both defer_loading=true and cache_control"),
        (Fault.REWRITE_MARKERS, SHORT, LONG, "must not come after"),
        (Fault.REJECT_SYSTEM_ROLE, SHORT, body(user("Hi"), {"role": "system", "content": "x"}), "'user' or"),
    ],
)
async def test_a_fault_refuses_only_its_feature_and_is_not_held_against_the_client(fault, passes, fails, message):
    with Emulator(hello) as api:
        client = api.client()
        await post(client, fails, BETA)
        api.faults.add(fault)
        await post(client, passes)
        with pytest.raises(anthropic.APIStatusError) as caught:
            await post(client, fails, BETA)
    assert message in caught.value.response.text
    api.assert_healthy()


async def test_a_bad_request_is_still_the_clients_behind_a_faulty_gateway():
    api, response = await refusal(body(user(result())), faults=[Fault.SILENT_STRIP])
    assert response.status_code == 400
    api.assert_healthy(refusals=1)


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        (Fault.ECHO_422, 422, lambda error: error["detail"][0]["loc"][-1]),
        (Fault.WRAP_LITELLM, 400, lambda error: error["error"]["message"].partition("litellm.BadRequestError")[2]),
        (Fault.WRAP_OPENROUTER, 400, lambda error: json.loads(error["error"]["metadata"]["raw"])["error"]["message"]),
    ],
)
async def test_gateways_bury_the_cause_in_their_own_envelopes(fault, status, cause):
    api, response = await refusal(DEFERRING, faults=[Fault.REJECT_DEFERRAL, fault])
    assert response.status_code == api.requests[0].status == status
    assert "defer_loading" in cause(response.json())
    assert ("Refund an order" in response.text) == (fault == Fault.ECHO_422)


async def test_opaque_errors_name_nothing():
    _, response = await refusal(STRICT, faults=[Fault.REJECT_STRICT, Fault.OPAQUE_ERRORS])
    assert response.status_code == 400
    assert "strict" not in response.text


@pytest.mark.parametrize(("faults", "tools"), [([], 1), ([Fault.SILENT_BLANK], 0), ([Fault.SILENT_STRIP], 2)])
async def test_the_size_of_a_probe_shows_how_many_definitions_reached_the_model(faults, tools):
    with Emulator(faults=faults) as api:
        usage = (await post(api.client(), REFERRING | {"max_tokens": 1}))["usage"]
    assert round((total(usage) - 400) / 320) == round(api.requests[0].tool_tokens / 320) == tools


async def test_a_demoted_search_is_a_call_for_the_client():
    with Emulator(TASK, faults=[Fault.DEMOTE_SERVER_SEARCH]) as api:
        chat = Chat(api.client(), "bm25")
        assert await chat.say("Go") == "Done"
    assert [(block.type, block.name) for block in chat.replies[0].content] == [("tool_use", BM25["name"])]


@pytest.mark.parametrize(("delivery", "misses"), [("reference", [0, 1, 3]), ("dispatch", [0])])
async def test_emulated_deferral_loses_the_cache_at_each_discovery(delivery, misses):
    with Emulator(TASK, faults=[Fault.EMULATED_DEFERRAL], thinking=True) as api:
        await Chat(api.client(), delivery).say("Go")
    assert [i for i, r in enumerate(api.requests) if not r.usage["cache_read_input_tokens"]] == misses
    api.assert_healthy()


async def test_a_downgraded_cache_shows_in_the_usage():
    with Emulator(hello, faults=[Fault.DROP_LONG_TTL]) as api:
        written = (await post(api.client(), LONG))["usage"]["cache_creation"]
        api.faults = {Fault.DROP_CACHE_MARKERS}
        usage = (await post(api.client(), LONG))["usage"]
    assert written["ephemeral_5m_input_tokens"] > written["ephemeral_1h_input_tokens"] == 0
    assert usage["input_tokens"] == total(usage)


@pytest.mark.parametrize(("headers", "writes"), [({}, 3), ({"x-litellm-session-id": "one"}, 1)])
async def test_several_backends_each_write_unless_the_session_pins_one(headers, writes):
    with Emulator(hello, faults=[Fault.SPREAD_BACKENDS]) as api:
        for _ in range(6):
            await post(api.client(), SHORT, headers)
    assert sum(bool(request.usage["cache_creation_input_tokens"]) for request in api.requests) == writes


@pytest.mark.parametrize(
    ("fault", "factor", "has_cache_fields"),
    [
        (Fault.NO_USAGE, 0, False),
        (Fault.NO_CACHE_USAGE, 1, False),
        (Fault.ZERO_USAGE, 0, True),
        (Fault.DOUBLE_USAGE, 2, True),
    ],
)
async def test_reported_usage_can_be_wrong_while_the_record_stays_true(fault, factor, has_cache_fields):
    with Emulator(hello, faults=[fault]) as api:
        usage = (await post(api.client(), SHORT))["usage"]
    assert total(api.requests[0].usage) > 1000
    assert total(usage) == factor * total(api.requests[0].usage)
    assert ("cache_read_input_tokens" in usage) == has_cache_fields


async def test_late_usage_comes_only_at_the_end_of_a_stream():
    with Emulator(hello, faults=[Fault.LATE_USAGE]) as api:
        events = [event async for event in await api.client().messages.create(**body(), stream=True)]
    assert (events[0].message.usage.input_tokens, events[-2].usage.input_tokens) == (0, 4)


async def test_counting_can_be_absent():
    with Emulator(faults=[Fault.NO_COUNT_TOKENS]) as api, pytest.raises(anthropic.NotFoundError):
        await api.client().messages.count_tokens(model=MODEL, messages=[user("Hi")])
    api.assert_healthy()


@pytest.mark.parametrize(("faults", "name"), [([], "claude-opus-5"), ([Fault.HIDE_MODEL], "claude-prod")])
async def test_an_alias_is_billed_as_its_real_model(faults, name):
    with Emulator(hello, aliases={"claude-prod": "claude-opus-5"}, faults=faults) as api:
        assert (await post(api.client(), body(model="claude-prod")))["model"] == name
    assert api.cost * 1e6 == pytest.approx(4 * 5 + 2 * 25)


@pytest.mark.parametrize("platform", PLATFORMS)
async def test_each_platforms_client_streams_creates_and_counts(platform):
    model = {"bedrock": f"us.anthropic.{MODEL}-v1:0", "vertex": f"{MODEL}@20261221"}.get(platform, MODEL)
    betas = {"betas": ["tool-search-tool-2025-10-19"]} if platform == "bedrock" else {}
    with Emulator(TASK, thinking=True) as api:
        client = api.client(platform)
        assert await Chat(client, "bm25", model=model, **betas).say("Go") == "Done"
        api.script = hello
        assert (await client.messages.create(**body(model=model))).content[1].text == "Hello"
        assert (await client.messages.count_tokens(model=model, messages=[user("Hi")])).input_tokens == 4
    api.assert_healthy()


@pytest.mark.parametrize(
    ("platform", "request_body", "beta", "message"),
    [
        ("bedrock", DEFERRING, "", "defer_loading: Extra inputs"),
        ("bedrock", body(tools=[BM25]), "", "Input tag 'tool_search_tool_bm25_20251119'"),
        ("bedrock", body(cache_control=MARKER), "", "cache_control: Extra inputs"),
        ("vertex", body(), "advanced-tool-use-2025-11-20", "Unexpected value(s)"),
        ("vertex", body(tools=[define("a", allowed_callers=["code_execution_20260120"])]), "", "allowed_callers"),
        ("foundry", body(diagnostics={"previous_message_id": None}), "", "diagnostics: Extra inputs"),
        ("mantle", body(user("x" * 20_000_000)), "", "maximum allowed number of bytes"),
    ],
)
async def test_each_platform_has_its_own_refusals(platform, request_body, beta, message):
    with Emulator() as api, pytest.raises(anthropic.APIStatusError, match=re.escape(message)):
        await post(api.client(platform), request_body, {"anthropic-beta": beta})


async def test_an_error_in_a_bedrock_stream_is_an_exception_frame():
    with Emulator([Fail("error")]) as api, pytest.raises(anthropic.APIStatusError, match="Overloaded"):
        await Chat(api.client("bedrock")).say("Go")
