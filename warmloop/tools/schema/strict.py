"""A tool is strict on the wire only if the API can compile it, and the request stays within its limits.

Strictness never takes away a named argument, and calls are checked locally either way.
"""

from collections import Counter
from collections.abc import Sequence

from warmloop.conversation.encoding import Json
from warmloop.tools.schema.arguments import find_problems
from warmloop.tools.schema.vocabulary import MAX_DEPTH, Schema, referent, subschemas

_LIMITS = Counter(tools=20, optional=24, unions=16)


class _NotStrictError(Exception):
    """The schema needs something that the API's grammar lacks."""


def mark_strict(definitions: Sequence[Json]) -> list[Json]:
    """Give each wire definition its strict form, in order, if it has one and the request has room for it."""
    spent = Counter[str]()
    marked = []
    for definition in definitions:
        root = definition.get("input_schema", {})  # Anthropic's own tools have none
        try:
            total = spent + Counter(tools=1) + _cost(root, root, {}, 0)
            marked.append(_strict_form(definition) if total <= _LIMITS else definition)
        except _NotStrictError:
            marked.append(definition)
        if marked[-1] is not definition:
            spent = total
    return marked


def _strict_form(definition: Json) -> Json:
    from anthropic import transform_schema  # slow to import, and not needed to list or search tools

    # It closes each object, and moves bounds and unknown keywords into the descriptions.
    schema = transform_schema(definition["input_schema"])
    if any(find_problems(schema, example) for example in definition.get("input_examples", ())):
        raise _NotStrictError
    return {**definition, "input_schema": schema, "strict": True}


def _cost(schema: Schema, root: Json, known: dict[str, Counter[str]], depth: int) -> Counter[str]:
    """The optional and union-typed parameters, with a definition counted at each use."""
    # A recursive schema ends here too.
    if isinstance(schema, bool) or depth > MAX_DEPTH or not _is_expressible(schema, is_root=schema is root):
        raise _NotStrictError
    if reference := schema.get("$ref"):
        if reference not in known:
            known[reference] = _cost(referent(root, reference), root, known, depth + 1)
        return known[reference]
    cost = Counter(
        optional=len(schema.get("properties", {}).keys() - schema.get("required", ())),
        unions=int("anyOf" in schema or "oneOf" in schema or isinstance(schema.get("type"), list)),
    )
    for inner in subschemas({key: value for key, value in schema.items() if key != "additionalProperties"}):
        cost += _cost(inner, root, known, depth + 1)
    return cost


def _is_expressible(schema: Json, *, is_root: bool) -> bool:
    if not {"allOf", "prefixItems", "patternProperties"}.isdisjoint(schema):
        return False
    if forms := {"$ref", "anyOf", "oneOf"} & schema.keys():
        return len(forms) == 1 and {"type", "properties", "items"}.isdisjoint(schema)
    if literals := [schema["const"]] if "const" in schema else schema.get("enum"):
        return not is_root and not any(isinstance(literal, (dict, list)) for literal in literals)
    kinds = schema.get("type", ())
    if "array" in kinds and "items" not in schema:
        return False
    if "object" in kinds:
        # Closing an object that is meant to hold any keys would leave the model only `{}` to send.
        properties = schema.get("properties")
        lists_its_keys = properties is not None if is_root else bool(properties)
        is_closed = schema.get("additionalProperties", not lists_its_keys) is False
        return is_closed and set(schema.get("required", ())) <= set(properties or ())
    return bool(kinds)
