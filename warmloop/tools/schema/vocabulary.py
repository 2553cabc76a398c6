"""The vocabulary of JSON Schema, and the limits that a schema meets before anything walks it.

In a *repaired* schema every keyword is well formed under draft 2020-12, and every `$ref` names an
entry of the root's `$defs`. Only `repair` reads any other kind.
"""

import json
from collections.abc import Iterator
from typing import Any, TypeAlias

from warmloop.conversation.encoding import Json, to_bytes

Schema: TypeAlias = Json | bool

MAX_BYTES = 1_000_000
MAX_DEPTH = 64

DEFS = "#/$defs/"
COMBINATORS = ("allOf", "anyOf", "oneOf")
HOLDS_ONE = frozenset(
    {"items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties"}
    | {"propertyNames", "contentSchema", "not", "if", "then", "else"}
)
HOLDS_LIST = frozenset({*COMBINATORS, "prefixItems"})
HOLDS_MAP = frozenset({"properties", "patternProperties", "dependentSchemas"})
ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"})

FOREIGN_PATTERN = "x-pattern"
"""Holds a `pattern` whose syntax the API might refuse. The model still reads it, and we still check it."""


class UnusableToolError(ValueError):
    """A tool's definition can't be mended into one that the API accepts. The message says why."""


def bounded_copy(value: object, what: str) -> Any:
    """A private copy as plain JSON, within the limits. NaN and the infinities become null."""
    too_deep = f"{what} is nested more than {MAX_DEPTH} levels deep"
    try:
        encoded = to_bytes(value)
        if len(encoded) <= MAX_BYTES:
            copy = _decode(encoded.decode())
    except RecursionError:
        raise UnusableToolError(too_deep) from None
    except (TypeError, ValueError) as error:
        raise UnusableToolError(f"{what} is not JSON ({error})") from None
    if len(encoded) > MAX_BYTES:
        raise UnusableToolError(f"{what} takes {len(encoded):,} bytes, and the limit is {MAX_BYTES:,}")
    if encoded.count(b"{") + encoded.count(b"[") > MAX_DEPTH and is_too_deep(copy):
        raise UnusableToolError(too_deep)
    return copy


_decode = json.JSONDecoder(parse_constant=lambda _: None).decode


def is_too_deep(value: object) -> bool:
    """Whether objects and arrays nest beyond `MAX_DEPTH`."""
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
        if not level:
            return False
    return True


def subschemas(schema: Json) -> Iterator[Schema]:
    """The schemas directly inside a repaired one, `$defs` aside."""
    for keyword, value in schema.items():
        if keyword in HOLDS_ONE:
            yield value
        elif keyword in HOLDS_LIST:
            yield from value
        elif keyword in HOLDS_MAP:
            yield from value.values()


def referent(root: Json, reference: str) -> Schema:
    """What a `$ref` in a repaired schema stands for."""
    target: Schema = root["$defs"][reference.removeprefix(DEFS)]
    return target


def add_note(schema: Json, note: str) -> Json:
    """A copy of the schema whose description ends with the note."""
    return {**schema, "description": f"{schema['description']}\n{note}" if "description" in schema else note}
