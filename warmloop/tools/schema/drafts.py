"""Idioms of older drafts and of OpenAPI, respelled in draft 2020-12 with the same meaning.

Each rule edits one schema object in place, trusts nothing about its values, and says whether it applied.
"""

from collections.abc import Callable, Iterator

from warmloop.conversation.encoding import Json

_RENAMED = {"divisibleBy": "multipleOf", "extends": "allOf", "$dynamicRef": "$ref", "$recursiveRef": "$ref"}
_TRIGGERS = frozenset({*_RENAMED, "exclusiveMinimum", "exclusiveMaximum", "dependencies", "nullable"})


def modernise(schema: Json) -> Iterator[str]:
    """Respell the idioms of this one schema object, and name each."""
    if not _TRIGGERS.isdisjoint(schema) or isinstance(schema.get("items"), list):
        yield from (idiom for idiom, rule in _RULES.items() if rule(schema))
    if isinstance(schema.get("properties"), dict) and _gather_required(schema):
        yield "a misplaced `required`"


def _rename(schema: Json) -> bool:
    old = [keyword for keyword in _RENAMED if keyword in schema]
    for keyword in old:
        schema.setdefault(_RENAMED[keyword], schema.pop(keyword))
    return bool(old)


def _exclusive_bounds(schema: Json) -> bool:
    bounds = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
    flags = [flag for flag in bounds if isinstance(schema.get(flag), bool)]
    for flag in flags:
        if schema.pop(flag) and bounds[flag] in schema:
            schema[flag] = schema.pop(bounds[flag])
    return bool(flags)


def _tuple_items(schema: Json) -> bool:
    if not isinstance(schema.get("items"), list):
        return False
    schema["prefixItems"] = schema.pop("items")
    if "additionalItems" in schema:
        schema["items"] = schema.pop("additionalItems")
    return True


def _dependencies(schema: Json) -> bool:
    dependencies = schema.pop("dependencies", None)
    if not isinstance(dependencies, dict):
        return False
    needs = {key: [need] if isinstance(need, str) else need for key, need in dependencies.items()}
    for keyword, of_names in (("dependentRequired", True), ("dependentSchemas", False)):
        if chosen := {key: need for key, need in needs.items() if isinstance(need, list) == of_names}:
            schema.setdefault(keyword, chosen)
    return True


def _nullable(schema: Json) -> bool:
    if schema.pop("nullable", None) is not True:
        return False
    if {"$ref", "allOf", "anyOf", "oneOf", "const"}.isdisjoint(schema):
        if kind := schema.get("type"):
            schema["type"] = [*kind, "null"] if isinstance(kind, list) else [kind, "null"]
        if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
            schema["enum"] = [*schema["enum"], None]
    else:
        inner = {key: schema.pop(key) for key in list(schema) if key not in ("description", "default")}
        schema["anyOf"] = [inner, {"type": "null"}]
    return True


def _gather_required(schema: Json) -> bool:
    """Draft 3 marks each property as required, and people put the list among the properties."""
    properties = schema["properties"]
    names = [key for key, value in properties.items() if type(value) is dict and value.get("required") is True]
    if isinstance(properties.get("required"), list):
        schema["properties"] = properties = dict(properties)
        names += properties.pop("required")
    if names:
        listed = schema.get("required")
        schema["required"] = [*listed, *names] if isinstance(listed, list) else names
    return bool(names)


_RULES: dict[str, Callable[[Json], bool]] = {
    "a keyword of another draft": _rename,
    "a boolean exclusive bound": _exclusive_bounds,
    "a list for `items`": _tuple_items,
    "`dependencies`": _dependencies,
    "`nullable`": _nullable,
}
