"""A request's `tools`, checked and measured. One bad tool fails the request, deferred or not."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pydantic_core import from_json, to_json

from warmloop.testing.api.blocks import Block, fingerprints
from warmloop.testing.api.metaschema import is_schema
from warmloop.testing.api.wire import ApiError, Json, check_fields, count_tokens, extra_input, read_marker

NAME = re.compile(r"[a-zA-Z0-9_-]{1,128}")
PROPERTY_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
MAX_DEFERRED = 10_000
OPTIONAL_FIELDS = {
    "type": str | None,
    "description": str,
    "cache_control": object,
    "defer_loading": bool,
    "strict": bool,
    "input_examples": list,
    "allowed_callers": list,
    "eager_input_streaming": bool | None,
}
SEARCH_TOOLS = {
    "tool_search_tool_bm25_20251119": "tool_search_tool_bm25",
    "tool_search_tool_regex_20251119": "tool_search_tool_regex",
    "tool_search_tool_bm25": "tool_search_tool_bm25",
    "tool_search_tool_regex": "tool_search_tool_regex",
}
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
NOT_STRICT = (*BOUNDS, "minLength", "maxLength", "maxItems", "nullable")


@dataclass(frozen=True)
class Toolset:
    """A request's validated tools."""

    by_name: dict[str, Block]
    resident: tuple[Block, ...]

    @property
    def deferred(self) -> int:
        return len(self.by_name) - len(self.resident)

    @property
    def server_search(self) -> str | None:
        """The name of the API's own search tool, if it is on offer."""
        return next((SEARCH_TOOLS[tool.type] for tool in self.resident if tool.type in SEARCH_TOOLS), None)


def read_toolset(tools: list[Any]) -> Toolset:
    by_name: dict[str, Block] = {}
    for index, data in enumerate(tools):
        try:
            tool = read_tool(to_json(data))
        except ApiError as error:
            raise ApiError(f"tools.{index}.{error.message}") from None
        name = tool.data.get("name", f"#{index}")  # Toolsets have no name.
        if name in by_name:
            raise ApiError("tools: Tool names must be unique.")
        by_name[name] = tool
    toolset = Toolset(by_name, tuple(tool for tool in by_name.values() if not tool.data.get("defer_loading")))
    if tools and not toolset.resident:
        raise ApiError("At least one tool must have defer_loading=false. All tools cannot be deferred.")
    if toolset.deferred > MAX_DEFERRED:
        message = f"Too many deferred tools ({toolset.deferred}). The maximum is {MAX_DEFERRED}."
        raise ApiError(message, code="available_tools_limit_exceeded")
    _check_strict_limits([t.data.get("input_schema", {}) for t in by_name.values() if t.data.get("strict")])
    return toolset


@lru_cache(maxsize=2**15)
def read_tool(encoded: bytes) -> Block:
    data = from_json(encoded)
    check_fields(data, "custom", {}, None)
    kind = str(data.get("type") or "custom")
    if kind == "custom":
        _check_custom(data)
    elif "input_examples" in data and not kind.startswith(("bash", "memory", "text_editor", "computer")):
        raise ApiError(extra_input(f"{kind}.input_examples"))
    elif kind in SEARCH_TOOLS and data.get("name") != SEARCH_TOOLS[kind]:
        raise ApiError(f"{kind}.name: Input should be '{SEARCH_TOOLS[kind]}'")
    elif not isinstance(data.get("name", ""), str):
        raise ApiError(f"{kind}.name: Input should be a valid string")
    markers = read_marker(data, kind)
    if markers and data.get("defer_loading"):
        raise ApiError(
            f"{kind}: Tool '{data.get('name')}' cannot have both defer_loading=true and cache_control set. "
            "Tools with defer_loading cannot use prompt caching."
        )
    shown = {key: value for key, value in data.items() if key not in ("cache_control", "defer_loading")}
    tokens = count_tokens(shown)
    return Block("tools", kind, data, tokens, *fingerprints("tools", shown), markers, tool_tokens=tokens)


def _check_custom(data: Json) -> None:
    check_fields(data, "custom", {"name": str, "input_schema": dict}, OPTIONAL_FIELDS)
    if not NAME.fullmatch(data["name"]):
        raise ApiError(f"custom.name: String should match pattern '^{NAME.pattern}$'")
    schema, path = data["input_schema"], "custom.input_schema"
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        raise ApiError(f"{path}: input_schema does not support oneOf, allOf, or anyOf at the top level")
    if schema.get("type") != "object":
        raise ApiError(f"{path}.type: " + ("Input should be 'object'" if "type" in schema else "Field required"))
    if not is_schema(schema):
        raise ApiError(f"{path}: JSON schema is invalid. It must match JSON Schema draft 2020-12")
    if not all(map(PROPERTY_KEY.fullmatch, schema.get("properties", {}))):
        raise ApiError(f"{path}.properties: Property keys should match pattern '^{PROPERTY_KEY.pattern}$'")
    if data.get("strict"):
        check_strict(schema, "custom")
    if any(caller != "direct" for caller in data.get("allowed_callers", [])):
        if data.get("strict"):
            raise ApiError("custom: Tools with strict=true cannot be called from code execution")
        _check_acyclic(schema, schema, "custom")
    if data.get("input_examples"):
        _check_examples(schema, data["input_examples"])


def _check_examples(schema: Json, examples: list[Any]) -> None:
    # Imported late, since it is slow to import and few requests have examples.
    from jsonschema import Draft202012Validator
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator = Draft202012Validator(schema, registry=Registry())  # An empty registry fetches nothing.
    for index, example in enumerate(examples):
        try:
            problem = next((error.message for error in validator.iter_errors(example)), None)
        except (Unresolvable, re.error) as error:
            problem = str(error)
        if problem:
            raise ApiError(f"custom.input_examples.{index}: Example does not match input_schema: {problem}")


def check_strict(schema: Json, path: str) -> None:
    """Reject what constrained decoding can't compile, in a strict tool or an output format."""
    for part in subschemas(schema):
        if part.get("type") == "object" and part.get("additionalProperties") is not False:
            raise ApiError(f"{path}: For 'object' type, 'additionalProperties' must be explicitly set to false")
        for keyword in NOT_STRICT:
            if keyword in part:
                raise ApiError(f"{path}: For '{part.get('type')}' type, property '{keyword}' is not supported")
    _check_acyclic(schema, schema, path)


def _check_acyclic(root: Json, schema: Any, path: str, trail: tuple[str, ...] = ()) -> None:
    for reference in {part["$ref"] for part in subschemas(schema, definitions=False) if "$ref" in part}:
        if reference in trail:
            raise ApiError(f"{path}: Circular $ref detected: {reference}")
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        _check_acyclic(root, target, path, (*trail, reference))


def _check_strict_limits(schemas: list[Json]) -> None:
    if len(schemas) > 20:
        raise ApiError(f"Too many strict tools ({len(schemas)}). The maximum number of strict tools supported is 20.")
    parts = [part for schema in schemas for part in subschemas(schema)]
    optional = sum(len(part.get("properties", {}).keys() - part.get("required", [])) for part in parts)
    unions = sum("anyOf" in part or isinstance(part.get("type"), list) for part in parts)
    if optional > 24 or unions > 16:
        raise ApiError("Schema is too complex for compilation.")


def subschemas(schema: Any, *, definitions: bool = True) -> Iterator[Json]:
    """A valid schema, and all the schemas inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get("items"), schema.get("additionalProperties")]
    for keyword in ("properties", "$defs", "definitions") if definitions else ("properties",):
        children += schema.get(keyword, {}).values()
    for keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
        children += schema.get(keyword, [])
    for child in children:
        yield from subschemas(child, definitions=definitions)
