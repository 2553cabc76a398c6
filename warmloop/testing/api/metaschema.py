"""Whether a schema is valid under JSON Schema 2020-12.

This gives the verdict of the official meta-schema. Running that through `jsonschema` takes milliseconds
for each tool, which is too slow for a request that holds thousands.
"""

import re
from collections.abc import Callable
from typing import Any

Check = Callable[[Any], bool]
TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")


def is_schema(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, bool)
    return all(KEYWORDS[key](item) for key, item in value.items() if key in KEYWORDS)


def _is(*kinds: type) -> Check:
    return lambda value: type(value) in kinds


def _matches(pattern: str) -> Check:
    return lambda value: isinstance(value, str) and re.search(pattern, value) is not None


def _map_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is(str), value)) and len(set(value)) == len(value)


def _is_type(value: Any) -> bool:
    return value in TYPES or (_is_names(value) and bool(value) and set(value) <= set(TYPES))


_is_number = _is(int, float)
_GROUPS: dict[str, Check] = {
    "items contains additionalProperties propertyNames if then else not unevaluatedItems "
    "unevaluatedProperties contentSchema": is_schema,
    "properties patternProperties dependentSchemas $defs definitions": _map_of(is_schema),
    "allOf anyOf oneOf prefixItems": lambda v: isinstance(v, list) and bool(v) and all(map(is_schema, v)),
    "$schema $ref $dynamicRef $recursiveRef $comment title description format pattern contentEncoding "
    "contentMediaType": _is(str),
    "deprecated readOnly writeOnly uniqueItems": _is(bool),
    "enum examples": _is(list),
    "maximum minimum exclusiveMaximum exclusiveMinimum": _is_number,
    "multipleOf": lambda v: _is_number(v) and v > 0,
    "maxLength minLength maxItems minItems maxContains minContains maxProperties minProperties": (
        lambda v: _is_number(v) and v >= 0 and v % 1 == 0
    ),
    "type": _is_type,
    "required": _is_names,
    "dependentRequired": _map_of(_is_names),
    "dependencies": _map_of(lambda v: is_schema(v) or _is_names(v)),
    "$vocabulary": _map_of(_is(bool)),
    "$id": _matches("^[^#]*#?$"),
    "$anchor $dynamicAnchor $recursiveAnchor": _matches("^[A-Za-z_][-A-Za-z0-9._]*$"),
}
KEYWORDS = {keyword: check for keywords, check in _GROUPS.items() for keyword in keywords.split()}
