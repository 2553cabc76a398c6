import pytest

from warmloop.tools.schema.strict import mark_strict
from warmloop.tools.schema.wire import WireTool

STRING = {"type": "string"}


def define(properties, required=None, examples=(), **rest):
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required, **rest}
    return WireTool("t", "A tool.", schema, examples).definition


def strictness(definitions):
    return [definition.get("strict", False) for definition in mark_strict(definitions)]


def test_a_strict_form_closes_objects_and_tells_of_bounds_in_words():
    box = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    definition = define({"box": box})
    (strict,) = mark_strict([definition])
    inner = strict["input_schema"]["properties"]["box"]
    assert strict["strict"] is True
    assert strict["input_schema"]["additionalProperties"] is inner["additionalProperties"] is False
    assert inner["properties"]["n"] == {"type": "integer", "description": "{minimum: 1}"}
    assert definition == define({"box": box})


@pytest.mark.parametrize(
    "definition",
    [
        define({"any": {}}),
        define({"any": True}),
        define({"map": {"type": "object"}}),
        define({"map": {"type": "object", "additionalProperties": STRING}}),
        define({"a": STRING}, additionalProperties=True),
        define({}, const=1),
        define({"list": {"type": "array"}}),
        define({"next": {"$ref": "#"}}, required=[]),
        define({"a": STRING}, required=["b"]),
        define({"a": STRING}, examples=[{"a": "", "b": ""}]),
        {"type": "web_search_20250305", "name": "web_search"},
    ],
)
def test_a_tool_that_the_grammar_would_change_is_left_as_it_is(definition):
    assert mark_strict([definition]) == [definition]


def test_the_21st_tool_is_not_strict():
    assert strictness([define({"a": STRING})] * 21) == [True] * 20 + [False]


@pytest.mark.parametrize(("inner", "required", "limit"), [(STRING, [], 24), ({"type": ["string", "null"]}, None, 16)])
def test_a_tool_that_would_pass_a_limit_is_skipped_and_a_smaller_one_still_fits(inner, required, limit):
    sizes = [limit - 1, 2, 1, 1]
    definitions = [define({f"p{n}": inner for n in range(size)}, required) for size in sizes]
    assert strictness(definitions) == [True, False, True, False]


def test_a_shared_definition_counts_at_each_use():
    defs = {"$defs": {"wide": {"type": "object", "properties": {f"p{n}": STRING for n in range(13)}}}}
    use = {"$ref": "#/$defs/wide"}
    assert strictness([define({"a": use, "b": use}, **defs), define({"a": use}, **defs)]) == [False, True]
