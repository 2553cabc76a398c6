import copy
import http.server
import json
import re
import threading

import jsonschema_specifications
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator

from warmloop.tools.schema.strict import mark_strict
from warmloop.tools.schema.wire import InvalidArgumentsError, UnusableToolError, WireTool, wire_name
from warmloop.tools.tool import Tool

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)


def assert_legal(definition):
    """The API's rules, checked with none of the code under test."""
    schema = definition["input_schema"]
    assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", definition["name"])
    assert schema["type"] == "object"
    assert not {"anyOf", "oneOf", "allOf"} & schema.keys()
    assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key) for key in schema.get("properties", {}))
    json.dumps(definition, allow_nan=False)
    Draft202012Validator.check_schema(schema)


def wire(schema, examples=()):
    before = json.dumps(schema)
    made = WireTool("t", "A tool.", schema, examples)
    assert_legal(made.definition)
    assert json.dumps(schema) == before
    return made


def obj(required=(), **properties):
    return {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})


def shown(schema):
    return wire(schema).definition["input_schema"]


def accepts(made, arguments):
    try:
        made.check(arguments)
    except InvalidArgumentsError:
        return False
    return True


def complaint(schema, arguments):
    with pytest.raises(InvalidArgumentsError) as caught:
        wire(schema).check(arguments)
    return str(caught.value)


def test_a_legal_name_is_kept_and_an_alias_is_stable_readable_and_distinct():
    assert wire_name("mcp__git__git_add") == "mcp__git__git_add"
    assert wire_name("files.read") == "files_read_601e4eb608"
    names = ["a.b", "a/b", "a_b", "a_b\n", "查询", "删除", "\ud800", "x" * 65, "x" * 66]
    assert len({wire_name(name) for name in names}) == len(names)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", wire_name(name)) for name in names)
    assert re.match(r"mcp__twilio__.*ListMessages_", wire_name(f"mcp__twilio__{'Api' * 30}ListMessages"))


def test_a_clean_schema_goes_out_byte_for_byte():
    schema = {"properties": {"b": {"description": "B", **STRING}, "a": INTEGER}, "type": "object"}
    made = wire(schema, [{"a": 1}])
    expected = {"name": "t", "description": "A tool.", "input_schema": schema, "input_examples": [{"a": 1}]}
    assert (json.dumps(made.definition), made.repairs) == (json.dumps(expected), ())


def test_noise_is_dropped_and_what_informs_is_kept():
    schema = obj(
        user_id={"title": "User Id", "anyOf": [STRING, {"type": "null"}], "default": None},
        n={"title": "Rows wanted", **INTEGER, "maximum": 2**53 - 1, "unit": "rows", "x-order": 1},
        title={"default": {"title": "Title", "$schema": 1}, "description": ""},
    ) | {"$schema": "http://json-schema.org/draft-07/schema#", "title": "tArguments", "$defs": {"a": STRING}}
    assert wire(schema).repairs == ()
    assert shown(schema) == obj(
        user_id={"type": ["string", "null"]},
        n={"title": "Rows wanted", **INTEGER, "unit": "rows"},
        title={"default": {"title": "Title", "$schema": 1}},
    )


@pytest.mark.parametrize(
    ("published", "expected"),
    [
        (None, {"type": "object"}),
        ({}, {"type": "object"}),
        ({"properties": {"type": STRING}}, obj(type=STRING)),
        ({"type": ["object", "null"]}, {"type": "object"}),
        ({"type": "dict", "properties": {"a": {"type": "int"}, "b": {"type": "any"}}}, obj(a=INTEGER, b={})),
        ({"title": STRING, "type": INTEGER, "id": STRING}, obj(title=STRING, type=INTEGER, id=STRING)),
        ({"properties": {"type": "object"}}, obj(properties={"type": "object"})),
        (obj(a=STRING) | {"b": INTEGER}, obj(a=STRING, b=INTEGER)),
        ('{"a": "string?", "b": ["string"]}', obj(a=STRING, b={"type": "array", "items": STRING})),
        ({"type": "object", "properties": {"a": STRING, "required": ["a"]}}, obj(["a"], a=STRING)),
        (obj(a={**STRING, "required": True}, b={"required": False}), obj(["a"], a=STRING, b={})),
        (obj(a={"minimum": "1", "maximum": float("inf"), "enum": 3, "type": {}}), obj(a={})),
        (obj(a={"type": "array", "enum": ["x"]}), obj(a={"type": "array", "items": {"enum": ["x"]}})),
    ],
)
def test_a_malformed_schema_is_mended_and_the_repair_is_reported(published, expected):
    assert shown(published) == expected
    assert wire(published).repairs


@pytest.mark.parametrize(
    ("inner", "good", "bad"),
    [
        ({"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"maximum": 0, "exclusiveMaximum": False}, 0, 1),
        ({"items": [STRING], "additionalItems": False}, ["a"], ["a", "b"]),
        ({"dependencies": {"a": ["b"], "c": {"required": ["d"]}}}, {"a": 1, "b": 1}, {"c": 1}),
        ({**STRING, "enum": ["a"], "nullable": True}, None, "b"),
        ({"allOf": [STRING, {"minLength": 2}], "nullable": True}, None, "b"),
        ({"divisibleBy": 0.01}, 19.99, 19.995),
        ({"uniqueItems": True}, [1, True, {"a": 0}, {"a": False}], [{"a": [1]}, {"a": [1.0]}]),
        ({"pattern": r"^[\u4e00-\u9fff]+$"}, "查询", "\ud800"),
        ({"pattern": r"^\p{L}+$"}, "Zoë", "Zoë1"),
        ({"pattern": r"^(?!x)\w+$", "maxLength": 3}, "abc", "abcd"),
        ({"oneOf": [{**STRING, "pattern": "^(?=a)"}, {**STRING, "pattern": "^(?=b)"}]}, "a", 1),
        ({"patternProperties": {"^x": INTEGER}, "additionalProperties": False}, {"x1": 1}, {"y": 1}),
        ({"allOf": [obj(a=STRING)], "unevaluatedProperties": False}, {"a": ""}, {"b": ""}),
    ],
)
def test_validation_keeps_the_meaning(inner, good, bad):
    made = wire(obj(value=inner))
    assert made.check({"value": good}) == {"value": good}
    assert not accepts(made, {"value": bad})


def test_a_root_combinator_is_merged_explained_and_still_enforced():
    card = obj(["kind", "number"], kind={"const": "card"}, number=STRING)
    bank = obj(["kind", "iban"], kind={"const": "bank"}, iban=STRING, bic=STRING)
    made = wire({"oneOf": [{"$ref": "#/definitions/card"}, bank], "definitions": {"card": card}})
    kind = {"anyOf": [{"const": "card"}, {"const": "bank"}]}
    assert made.definition["input_schema"] == obj(["kind"], kind=kind, number=STRING, iban=STRING, bic=STRING) | {
        "description": 'Give exactly one of these sets of arguments: (kind="card", number) or '
        '(kind="bank", iban, bic?).'
    }
    assert accepts(made, {"kind": "card", "number": "1"})
    with pytest.raises(InvalidArgumentsError, match=r"^Invalid arguments: iban: required but missing\.$"):
        made.check({"kind": "bank", "number": "1"})


def test_illegal_keys_get_aliases_that_map_back():
    keys = ["Date<", "Date>", "$filter", "filter", "año", "名称", "k" * 65, ""]
    made = wire(obj(["Date<"], **dict.fromkeys(keys, INTEGER)), [{"Date<": 1}])
    aliases = list(made.definition["input_schema"]["properties"])
    assert aliases[:2] == ["Date_lt", "Date_gt"]
    assert made.definition["input_schema"]["required"] == ["Date_lt"]
    assert made.definition["input_examples"] == [{"Date_lt": 1}]
    sent = {alias: number for number, alias in enumerate(aliases)}
    assert made.check(sent) == {key: number for number, key in enumerate(keys)}
    assert list(sent) == aliases
    assert made.check({"Date<": 1}) == {"Date<": 1}
    for arguments, message in [({}, "Date_lt: required"), ({"Date<": 1, "Date_lt": 2}, "given twice")]:
        with pytest.raises(InvalidArgumentsError, match=message):
            made.check(arguments)


def test_a_recursive_root_keeps_its_original_keys_below_the_top():
    made = wire(obj(**{"a b": INTEGER, "next": {"$ref": "#"}}))
    assert list(made.definition["input_schema"]["$defs"]["root"]["properties"]) == ["a b", "next"]
    assert made.check({"a_b": 1, "next": {"a b": 2}}) == {"a b": 1, "next": {"a b": 2}}
    assert not accepts(made, {"next": {"next": {"a b": "2"}}})


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/properties/other", {}),
        ("#/definitions/a~1b%20c", {"definitions": {"a/b c": INTEGER}}),
        ("#/components/0", {"components": [INTEGER]}),
        ("#count", {"$defs": {"a": {"$anchor": "count", **INTEGER}}}),
        ("urn:count", {"$defs": {"a": {"$id": "urn:count", **INTEGER}}}),
        ("#/$defs/a", {"$defs": {"pasted": {"$defs": {"a": INTEGER}}}}),
    ],
)
def test_a_local_reference_is_followed(reference, rest):
    made = wire(obj(value={"$ref": reference}, other=INTEGER) | rest)
    assert (accepts(made, {"value": 1}), accepts(made, {"value": "1"})) == (True, False)


def test_a_remote_reference_is_never_fetched():
    requests = []

    class Recorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/schema"
        made = wire(obj(a={"$ref": url}, b={"$ref": "#/nowhere"}, c={"$dynamicRef": url}) | {"$schema": url})
        assert accepts(made, {"a": 1, "b": 1, "c": 1})
        server.shutdown()
    assert (requests, made.definition["input_schema"]) == ([], obj(a={}, b={}, c={}))


def chain(length, link):
    defs = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(length)}
    return {"$defs": defs | {f"d{length}": INTEGER}}


START = {"$ref": "#/$defs/d0"}


def test_schemas_that_would_run_for_years_are_checked_at_once():
    slow = "^(a+)+$"
    assert not accepts(wire(obj(a={"pattern": slow})), {"a": "a" * 100 + "!"})
    keyed = {"type": "object", "patternProperties": {slow: {}}, "additionalProperties": False}
    assert not accepts(wire(keyed), {"a" * 100 + "!": 1})
    for keyword in ("allOf", "anyOf"):
        doubling = obj(a=START) | chain(50, lambda ref, keyword=keyword: {keyword: [ref, ref]})
        assert accepts(wire(doubling), {"a": 1})
        assert len(complaint(doubling, {"a": "1"})) < 2100


def test_a_check_that_would_take_minutes_is_cut_short():
    wide = obj(rows={"items": {"enum": list(range(100_000))}})
    assert accepts(wire(wide), {"rows": [0] * 10})
    assert "too much to check" in complaint(wide, {"rows": [0] * 1000})


def test_a_skipped_pattern_loosens_nothing_else():
    schema = obj(a={"pattern": "^(?!x)"}) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert "more than one" in complaint(schema, {"a": "", "b": ""})


def test_reference_cycles_and_endless_chains_do_not_crash():
    cycle = wire(obj(a=START) | {"$ref": "#", "$defs": {"d0": {**START, **INTEGER}}})
    assert (accepts(cycle, {"a": 1}), accepts(cycle, {"a": "1"})) == (True, False)
    assert "too deep" in complaint(obj(a=START) | chain(1000, dict), {"a": 1})


def nested(depth):
    value = {}
    for _ in range(depth - 1):
        value = {"not": value}
    return value


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{oops", "a string that is not JSON"),
        ([STRING], "not a JSON object"),
        (STRING, "has the type string"),
        (obj(a={"default": {1, 2}}), "not JSON"),
        (obj(a={"description": "x" * 1_000_000}), "limit is 1,000,000"),
        (nested(65), "more than 64 levels"),
        ({"default": nested(5000)}, "more than 64 levels"),
        (START | chain(50, lambda ref: {"anyOf": [ref, ref]}), "combines more than"),
    ],
)
def test_an_unusable_tool_says_why(schema, cause):
    with pytest.raises(UnusableToolError, match=cause):
        WireTool("t", None, schema)


def test_a_schema_at_the_depth_limit_is_usable():
    assert not accepts(WireTool("t", None, nested(64)), {})


def test_a_complaint_says_where_and_what_and_stays_short():
    schema = obj(["id"], rows={"items": obj(n=INTEGER)}) | {"additionalProperties": False}
    assert complaint(schema, {"rows": [{}, {"n": "10"}], "x": 1}) == (
        "Invalid arguments: rows[1].n: '10' is not of type 'integer'; id: required but missing; "
        "x: unexpected, so leave it out."
    )
    flood = complaint(schema, {"rows": [{"n": "x" * 10_000}] * 1000})
    assert flood.endswith("is not of type 'integer'; and more.")
    assert len(flood) < 700
    assert "must be a JSON object" in complaint(schema, "{}")
    assert "64 levels" in complaint(schema, nested(5000))
    either = {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert "(a: required but missing | b: required but missing)" in complaint(either, {})


KEYWORDS = sorted(
    {
        key
        for uri in jsonschema_specifications.REGISTRY
        for key in jsonschema_specifications.REGISTRY.contents(uri).get("properties", ())
    }
    | {"nullable", "a b"}
)
WORDS = ["object", "array", "dict", "null", "#", "#/properties/not", "#/not", "#/allOf/0", "(", "a b", ""]
junk = st.recursive(
    st.sampled_from([None, True, False, 0, -1, 1.5, float("nan"), *WORDS]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS), inner, max_size=4),
    max_leaves=12,
)
junk_object = st.dictionaries(st.sampled_from(KEYWORDS), junk, max_size=5)


@seeded
@given(junk_object, junk_object, junk)
def test_any_json_is_made_legal_or_refused_and_can_then_check_anything(root, inner, value):
    try:
        made = wire({"properties": {"not": inner}} | root)
    except UnusableToolError:
        assert "type" in root
    else:
        accepts(made, {"not": value})
        assert_legal(mark_strict([made.definition])[0])


KEYS = st.sampled_from(["a", "b", "c<"])
values = st.recursive(
    st.sampled_from([None, True, 0, 2, 1.5, "", "ab"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2),
    max_leaves=3,
)
leaves = st.sampled_from(
    [STRING, INTEGER, {"type": "null"}, {"enum": [0, "ab"]}, {"minimum": 1}, {"pattern": "^a"}, {}]
)


def composites(inner):
    several = st.lists(inner, min_size=1, max_size=2)
    parts = {
        "properties": st.dictionaries(KEYS, inner, max_size=2),
        "required": st.lists(KEYS, unique=True, min_size=1, max_size=2),
        "additionalProperties": st.just(False) | inner,
        "items": inner | several,
        "dependencies": st.dictionaries(KEYS, inner | st.just(["a"]), max_size=1),
        "not": inner,
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], several),
    }
    pairs = st.one_of(st.tuples(st.just(keyword), value) for keyword, value in parts.items())
    return st.lists(pairs, min_size=1, max_size=3).map(dict)


schemas = st.recursive(leaves | st.just({"$ref": "#/definitions/x", "maximum": 0}), composites, max_leaves=5)


@seeded
@given(composites(schemas), leaves, st.lists(st.dictionaries(KEYS, values), min_size=3, max_size=5))
def test_arguments_pass_exactly_if_the_original_draft_accepts_them(root, shared, attempts):
    for draft in (Draft4Validator, Draft7Validator):
        schema = root | {
            "$schema": draft.META_SCHEMA["$schema"],
            "type": "object",
            "definitions": {"x": shared},
        }
        made = WireTool("t", None, schema)
        for arguments in attempts:
            before = copy.deepcopy(arguments)
            assert accepts(made, arguments) == draft(schema).is_valid(arguments)
            assert arguments == before


def test_all_but_three_of_9100_real_tools_are_usable_and_every_repair_is_legal(dataset):
    tools = [
        Tool(row["name"], row["description"], row["input_schema"], print, server=row["server"])
        for row in dataset("catalogs/large")
    ]
    unusable = []
    for index, tool in enumerate(tools):
        try:
            made = tool.wire
        except UnusableToolError:
            unusable.append(tool.name)
            continue
        if made.repairs or index % 50 == 0:  # the meta-schema takes milliseconds for each
            assert_legal(made.definition)
    assert unusable == ["control_light", "control_climate", "control_cover"]
    assert len({tool.wire_name for tool in tools}) == len({tool.id for tool in tools})


def test_an_empty_enum_does_not_make_a_tool_impossible_to_call():
    schema = {"type": "object", "properties": {"host": {"type": "string", "enum": []}}, "required": ["host"]}
    wire = Tool("ssh", "", schema, str).wire
    assert wire.check({"host": "web"}) == {"host": "web"}
    assert wire.repairs == ("host: dropped a malformed `enum`",)
