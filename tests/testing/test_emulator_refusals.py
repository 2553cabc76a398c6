import copy

import anthropic
import pytest
from emulator_bodies import assistant, body, call, deferred, define, reference, result, text, user
from emulator_client import BM25, CATALOG, MARKER, SEARCH, Chat, post, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from warmloop.testing import Call, Emulator, Say, assert_extends
from warmloop.testing.api.metaschema import KEYWORDS, is_schema

LONG = MARKER | {"ttl": "1h"}
SERVER_CALL = {"type": "server_tool_use", "id": "srvtoolu_1", "name": BM25["name"], "input": {"query": "x"}}
CALLED = (user("Hi"), assistant(call()))
NOTE = {"role": "system", "content": "Be brief."}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "x"}
COMPACT = {"type": "compact_20260112"}


def shaped(name="a", **schema):
    return define(name, input_schema={"type": "object", **schema})


def strict(name="a", **schema):
    return shaped(name, additionalProperties=False, **schema) | {"strict": True}


REFUSALS = [
    ("All tools cannot be deferred", body(tools=[deferred(SEARCH)])),
    ("Tool reference 'x' not found", body(*CALLED, user(result(content=[reference("x")])))),
    ("cannot have both", body(tools=[SEARCH, deferred(define("a", cache_control=MARKER))])),
    ("cannot be mixed", body(*CALLED, user(result(content=[reference("a"), text("x")])), tools=[define("a")])),
    ("names must be unique", body(tools=[SEARCH, deferred(SEARCH)])),
    ("tools.0.custom.name: String should match", body(tools=[define("a.b")])),
    ("at the top level", body(tools=[shaped(anyOf=[{}])])),
    ("tools.1.custom.input_schema: JSON schema is invalid", body(tools=[SEARCH, deferred(shaped(required=True))])),
    ("Property keys should match", body(tools=[shaped(properties={"Date<": {}})])),
    ("input_schema.type: Field required", body(tools=[define("a", input_schema={})])),
    ("description: Input should be a valid", body(tools=[define("a", None)])),
    ("Too many strict tools (21)", body(tools=[strict(f"t{i}") for i in range(21)])),
    ("too complex", body(tools=[strict(properties={f"p{i}": {} for i in range(25)})])),
    ("must be explicitly set to false", body(tools=[define("a", strict=True)])),
    ("'minimum' is not supported", body(tools=[strict(properties={"n": {"minimum": 1}})])),
    ("Circular $ref", body(tools=[strict(properties={"child": {"$ref": "#"}})])),
    ("Example does not match", body(tools=[shaped(required=["n"]) | {"input_examples": [{}]}])),
    ("input_examples: Extra inputs", body(tools=[BM25 | {"input_examples": [{}]}])),
    ("Too many deferred tools", body(tools=[SEARCH, *(deferred(define(f"t{i}")) for i in range(10_001))])),
    ("does not support tool search", body(tools=[BM25], model="claude-opus-4-1")),
    ("found without `tool_result`", body(*CALLED, user("And?"))),
    ("found without `tool_result`", body(*CALLED, user("First", result()))),
    ("found without `tool_result`", body(user("Hi"), assistant(call(), call("b")), user(result()))),
    ("unexpected `tool_use_id`", body(user(result()))),
    ("unexpected `tool_use_id`", body(*CALLED, user(result(), result()))),
    ("unexpected `tool_use_id`", body(user("Hi"), assistant(SERVER_CALL), user(result("srvtoolu_1")))),
    ("without a corresponding", body(user("Hi"), assistant(SERVER_CALL, call()), user(result(), "Note"))),
    ("ids must be unique", body(user("Hi"), assistant(call(), call()), user(result()))),
    ("content cannot be empty", body(*CALLED, user(result(content="", is_error=True)))),
    ("must be non-empty", body(user(""))),
    ("must be non-empty", body(*CALLED, user(result(content=[text("")])))),
    ("non-whitespace", body(user(" \n"))),
    ("non-empty content", body(user("Hi"), assistant(), user("And?"))),
    ("Input tag 'hologram'", body(user({"type": "hologram"}))),
    ("colour: Extra inputs", body(colour="red")),
    ("temperature: Extra inputs", body(temperature=0)),
    ("tools.0.custom.server: Extra inputs", body(tools=[define("a", server="s")])),
    ("text.parsed: Extra inputs", body(user("Hi"), assistant(text("x", parsed=None)), user("And?"))),
    ("max_tokens: Input should be", body(max_tokens="many")),
    ("max_tokens: 128001", body(max_tokens=128_001)),
    ("max_tokens: 0 cannot be used with stream", body(max_tokens=0, stream=True)),
    ("prefill", body(user("Hi"), assistant("Well"))),
    ('type "tool" and "any"', body(tools=[SEARCH], tool_choice={"type": "any"})),
    ("thinking.type.enabled", body(thinking={"type": "enabled", "budget_tokens": 1024})),
    ("thinking.type.disabled", body(thinking={"type": "disabled"})),
    ("thinking.type.adaptive", body(thinking={"type": "adaptive"}, model="claude-haiku-4-5")),
    ("block_binding: Extra inputs", body(thinking={"type": "adaptive", "block_binding": {}})),
    ("Found 5", body(user(*[text("x", cache_control=MARKER)] * 5))),
    ("Found 5", body(user(*[text("x", cache_control=MARKER)] * 4, "y"), cache_control=MARKER)),
    ("must not come after", body(user(text("x", cache_control=MARKER), text("y", cache_control=LONG)))),
    ("ttl differs", body(user(text("x", cache_control=LONG)), cache_control=MARKER)),
    ("must follow a 'user'", body(NOTE, user("Hi"))),
    ("must precede an 'assistant'", body(user("Hi"), NOTE, user("And?"))),
    ("not supported on this model", body(user("Hi"), NOTE, model="claude-sonnet-5")),
    ("Input tag 'tool_removal'", body(user("Hi"), NOTE | {"content": [{"type": "tool_removal", "tool": {}}]})),
    ("context_management: Extra inputs", body(context_management={"edits": [COMPACT]})),
    ("effort level 'xhigh'", body(output_config={"effort": "xhigh"}, model="claude-opus-4-6")),
    ("the effort parameter", body(output_config={"effort": "low"}, model="claude-haiku-4-5")),
    ("must be greater than", body(thinking={"type": "enabled", "budget_tokens": 1024}, model="claude-haiku-4-5")),
    ("thinking.type.between_tools", body(thinking={"type": "between_tools"}, model="claude-opus-5-5")),
    ("does not support inference_geo", body(inference_geo="us", model="claude-haiku-4-5")),
    ("citations are not allowed", body(user(text("x", citations=[{"type": "char_location"}])))),
    ("toolset_name: must be", body(user("Hi"), assistant(call() | {"toolset_name": "computer"}), user(result()))),
    ("tool_use.id: String should match", body(user("Hi"), assistant(call("a.b:0")), user(result("a.b:0")))),
    ("tool_use_id: String should match", body(*CALLED, user(result("")))),
    ("'^srvtoolu_", body(user("Hi"), assistant(SERVER_CALL | {"id": "call_1"}))),
    ("at most 200 characters", body(user("Hi"), assistant(call(name="a" * 201)), user(result()))),
    ("at least 1 character", body(user("Hi"), assistant(call(name="")), user(result()))),
    ("cannot be `thinking`", body(user("Hi"), assistant(THOUGHT), user("And?"))),
    ("exceed context limit", body(user("word " * 99_900), model="claude-sonnet-4")),
    ("prompt is too long", body(user("word " * 100_001), model="claude-haiku-4-5")),
]


@pytest.mark.parametrize(("message", "request_body"), REFUSALS)
async def test_what_the_api_refuses_is_refused(message, request_body):
    api, response = await refusal(request_body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]
    with pytest.raises(AssertionError, match="expected 0 refusals, found 1"):
        api.assert_healthy()
    api.assert_healthy(refusals=1)


@pytest.mark.parametrize("content", [b"{", b"[]", b'{"a": NaN}', b'{"a": "\\ud800"}'])
async def test_a_body_that_is_not_a_json_object_is_refused(content):
    with Emulator() as api, pytest.raises(anthropic.BadRequestError):
        await api.client().post("/v1/messages", content=content, cast_to=object)


async def test_a_test_can_shrink_the_window():
    _, response = await refusal(body(user("word " * 100)), window=100)
    assert response.status_code == 400
    assert "203 tokens > 100 maximum" in response.text


VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, -1, 1.0, 1.5, "string", "a#b", "", ["string", "string"], ["null"]]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*KEYWORDS]), inner, max_size=2),
    max_leaves=4,
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.sampled_from([*KEYWORDS]), VALUES)
def test_the_quick_schema_check_agrees_with_the_official_meta_schema(keyword, value):
    official = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    assert is_schema({keyword: value}) == official.is_valid({keyword: value})


def test_the_quick_schema_check_finds_the_invalid_schemas_of_real_catalogs(dataset):
    assert sum(not is_schema(tool["input_schema"]) for tool in dataset("catalogs/large")) == 23


@pytest.fixture
async def thought():
    """An emulator, and a request that holds three of its thinking blocks, the last in an open turn."""
    with Emulator(lambda turn: Call("search_tools"), thinking=True) as api:
        request = body(tools=[SEARCH, *map(deferred, CATALOG)], system="Be brief.")
        for content in ([reference("refund")], "ok", "ok"):
            reply = await post(api.client(), request)
            request["messages"] += [assistant(*reply["content"]), user(result(reply["content"][1]["id"], content))]
        yield api, copy.deepcopy(request)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("messages.1.content.0: Invalid `signature`", lambda r: r.update(system="Be kind.")),
        ("messages.1.content.0: Invalid `signature`", lambda r: r["tools"][2].update(defer_loading=False)),
        ("messages.3.content.0: Invalid `signature`", lambda r: r["tools"][1].update(description="New")),
        ("messages.5.content.0: Invalid `signature`", lambda r: r["messages"][4]["content"][0].update(content="o")),
        ("messages.5.content.0: Invalid `signature`", lambda r: r["messages"][3]["content"].pop(0)),
        ("cannot be modified", lambda r: r["messages"][5]["content"][0].update(thinking="Hm")),
        ("open tool turn", lambda r: r["messages"][5]["content"].pop(0)),
    ],
    ids=["system", "undeferred", "referenced", "result", "gap", "altered", "open turn"],
)
async def test_thinking_is_bound_to_what_came_before_it(thought, message, change):
    api, request = thought
    change(request)
    with pytest.raises(anthropic.BadRequestError, match=message):
        await post(api.client(), request)


@pytest.mark.parametrize(
    "change",
    [
        lambda r: r["tools"].pop(),
        lambda r: r["tools"][0].update(cache_control=MARKER),
        lambda r: r["messages"][1]["content"].pop(0),
        lambda r: r.update(model="claude-opus-5", system="Be kind."),
        lambda r: (r["messages"][5]["content"].pop(0), r["messages"].append(user("Go on"))),
    ],
    ids=["unreferenced", "marker", "oldest", "other model", "closed turn"],
)
async def test_changes_outside_the_binding_pass(thought, change):
    api, request = thought
    change(request)
    assert (await post(api.client(), request))["stop_reason"] == "tool_use"


async def test_stale_thinking_is_dropped_on_request(thought):
    api, request = thought
    request["tools"][1]["description"] = "New"
    request["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    reply = await post(api.client(), request, {"anthropic-beta": "thinking-binding-controls-2026-08-01"})
    assert [note["path"] for note in reply["input_transformations"]] == ["messages.3.content.0", "messages.5.content.0"]


async def test_a_hidden_retry_answers_stale_thinking_but_fails_the_health_check(thought):
    api, request = thought
    api.faults.add("hidden_retry")
    await post(api.client(), request | {"system": "Be kind."})
    with pytest.raises(AssertionError, match=r"200 .* Invalid `signature`"):
        api.assert_healthy()


@pytest.mark.parametrize("session", ["one", None])
@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ("system changed", {"system": "Other"}),
        ("tools changed", {"tools": CATALOG[::-1]}),
        ("the model went from", {"model": "claude-opus-5"}),
        ("tool_choice went from", {"tool_choice": {"type": "none"}}),
    ],
)
async def test_a_request_that_does_not_extend_the_last_fails_the_health_check(session, message, fields):
    with Emulator([Say("One"), Say("Two")]) as api:
        chat = Chat(api.client(), session=session)
        await chat.say("1")
        chat.fields = fields
        await chat.say("2")
    with pytest.raises(AssertionError, match=message):
        api.assert_healthy()
    with pytest.raises(AssertionError, match=message):
        assert_extends(*api.requests)
    with pytest.raises(AssertionError, match="expected 2 rewrites, found 1"):
        api.assert_healthy(rewrites=2)
    api.assert_healthy(rewrites=1)


def test_extending_ignores_markers_and_unreferenced_tools_but_not_key_order():
    first = body(user(text("Hi", cache_control=MARKER)), tools=[SEARCH, deferred(define("a"))])
    second = body(user("Hi"), assistant(call(a=1, b=2)), user(result()), tools=[SEARCH, deferred(define("b"))])
    assert_extends(first, second)
    with pytest.raises(AssertionError, match="shrank"):
        assert_extends(second, first)
    with pytest.raises(AssertionError, match="messages changed"):
        assert_extends(second, second | {"messages": [user("Hi"), assistant(call(b=2, a=1)), user(result())]})
