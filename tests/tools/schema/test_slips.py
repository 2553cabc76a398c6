import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmloop.tools.schema.wire import InvalidArgumentsError, WireTool

INT, TEXT, FLAG = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


def array(items):
    return {"type": "array", "items": items}


def read(schema, value):
    root = record(["x"], x=schema) | {"$defs": {"Tree": record(n=INT, kids=array({"$ref": "#/$defs/Tree"}))}}
    return WireTool("t", "", root).read({"x": value})["x"]


TAGGED = {"oneOf": [record(["kind"], kind={"const": "a"}, v=INT), record(["kind"], kind={"const": "b"}, v=TEXT, n=INT)]}


@pytest.mark.parametrize(
    ("schema", "sent", "meant"),
    [
        (INT, "10", 10),
        ({"type": "number"}, "-1.5", -1.5),
        (FLAG, "false", False),
        (FLAG, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": ["integer", "null"]}, "null", None),
        (array(TEXT), '["1", "[2]"]', ["1", "[2]"]),
        (array(INT), json.dumps(json.dumps([1])), [1]),
        ({"prefixItems": [TEXT, INT]}, ["1", "2"], ["1", 2]),
        ({"additionalProperties": INT}, {"a": "1"}, {"a": 1}),
        ({"patternProperties": {"^n": INT}}, {"n": "1", "s": "1"}, {"n": 1, "s": "1"}),
        (record(a=INT, b={"type": ["integer", "null"]}), {"a": None, "b": None, "c": None}, {"b": None}),
        ({"$ref": "#/$defs/Tree"}, '{"kids": ["{\\"n\\": \\"1\\", \\"kids\\": null}"]}', {"kids": [{"n": 1}]}),
        ({"anyOf": [record(n=INT), {"type": "null"}]}, '{"n": "1"}', {"n": 1}),
        (
            {"allOf": [{"properties": {"a": INT}}, {"properties": {"b": FLAG}}]},
            {"a": "1", "b": "true"},
            {"a": 1, "b": True},
        ),
        ({"if": {"required": ["a"]}, "then": {"properties": {"b": INT}}}, {"a": 1, "b": "2"}, {"a": 1, "b": 2}),
        (TAGGED, {"kind": "b", "v": "1", "n": "2"}, {"kind": "b", "v": "1", "n": 2}),
    ],
)
def test_a_slip_with_one_reading_is_mended(schema, sent, meant):
    assert json.dumps(read(schema, sent)) == json.dumps(meant)


@pytest.mark.parametrize(
    ("schema", "sent", "complaint"),
    [
        (INT, "007", "'007' is not of type 'integer'"),
        (INT, "1.5", "'1.5' is not of type 'integer'"),
        (INT, "true", "'true' is not of type 'integer'"),
        (INT, None, "None is not of type 'integer'"),
        ({"type": "number"}, "NaN", "'NaN' is not of type 'number'"),
        (FLAG, "1", "'1' is not of type 'boolean'"),
        (TEXT, 1.10, "is not of type 'string'"),
        (TEXT | {"maxLength": 2}, '"ab"', "is too long"),
        (array(TEXT), "a,b", "is not of type 'array'"),
        (array(INT), [None], r"x\[0\]: None is not"),
        ({"additionalProperties": TEXT}, {"label": None}, "x.label: None is not"),
        ({"anyOf": [record(a=INT, b=TEXT), record(a=TEXT, b=INT)]}, {"a": "1", "b": "2"}, "fits none"),
        # The complaint is about the real fault, not about the quotes around it.
        (INT | {"minimum": 5}, "1", "1 is less than the minimum"),
        (record(["id"], id=INT, n=INT), '{"n": "1"}', r"^Invalid arguments: x.id: required but missing\.$"),
        (record(id=INT), '{"id": 1', "not valid JSON either: Expecting ',' delimiter"),
    ],
)
def test_anything_else_is_refused_for_what_is_really_wrong(schema, sent, complaint):
    with pytest.raises(InvalidArgumentsError, match=complaint):
        read(schema, sent)


def test_keys_stay_as_the_model_wrote_them():
    wire = WireTool("t", "", record(**{"size<": INT}))
    assert wire.mend({"size_lt": "1"}) == {"size_lt": 1}
    assert wire.read({"size_lt": "1"}) == {"size<": 1}


def test_a_schema_that_could_run_away_is_given_up_on():
    defs = {
        f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}, {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}]}]}
        for n in range(40)
    }
    wire = WireTool("t", "", record(x={"$ref": "#/$defs/d0"}) | {"$defs": defs | {"d40": INT}})
    assert wire.mend({"x": "1.5"}) == {"x": "1.5"}


def _nested(inner):
    def as_record(fields):
        return record(**{key: schema for key, (schema, _) in fields.items()}), {k: v for k, (_, v) in fields.items()}

    records = st.dictionaries(st.sampled_from("abc"), inner).map(as_record)
    return records | inner.map(lambda each: (array(each[0]), [each[1]]))


LEAVES = st.sampled_from([(INT, 1), (FLAG, True), (TEXT, "1"), (TEXT, "null"), (TEXT, "[1]"), ({}, "{}")])


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.recursive(LEAVES, _nested, max_leaves=8), st.randoms())
def test_quoting_any_parts_is_undone_and_strings_are_never_touched(example, random):
    def quoted(value):
        if isinstance(value, dict):
            value = {key: quoted(item) for key, item in value.items()}
        elif isinstance(value, list):
            value = list(map(quoted, value))
        return json.dumps(value) if not isinstance(value, str) and random.random() < 0.4 else value

    schema, value = example
    assert json.dumps(read(schema, quoted(value))) == json.dumps(value)
