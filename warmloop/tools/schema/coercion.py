"""Mends arguments that don't fit their schema, where they have only one reading. What fits is never touched.

A string is read as the JSON that it holds, and a `null` for an optional property as its absence.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from warmloop.conversation.encoding import Json, from_model, to_text
from warmloop.tools.schema.arguments import OverBudgetError, checking
from warmloop.tools.schema.patterns import matches
from warmloop.tools.schema.vocabulary import Schema, is_too_deep, referent

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def mend(schema: Json, arguments: Json) -> Json:
    """The arguments with their unambiguous mistakes mended. Other faults stay, so that the error is about those."""
    with suppress(OverBudgetError, RecursionError), checking(schema) as fits:
        if not is_too_deep(arguments):
            mended: Json = _Mender(schema, fits).mend(schema, arguments)
            return mended
    return arguments


class _Mender:
    def __init__(self, root: Json, fits: Callable[[Schema, object], bool]) -> None:
        self._root = root
        self._fits = fits

    def mend(self, schema: Schema, value: Any) -> Any:
        if self._fits(schema, value) or isinstance(schema, bool):
            return value
        if isinstance(value, str):
            return self._string(schema, value)
        if isinstance(value, dict):
            value = self._object(schema, value)
        elif isinstance(value, list):
            first, rest = schema.get("prefixItems", []), schema.get("items", True)
            value = [self.mend(first[at] if at < len(first) else rest, item) for at, item in enumerate(value)]
        for part in self._conjuncts(schema):
            value = self.mend(part, value)
        if "if" in schema:
            value = self.mend(schema.get("then" if self._fits(schema["if"], value) else "else", True), value)
        for branches in filter(None, map(schema.get, ("anyOf", "oneOf"))):
            value = self._either(branches, value)
        return value

    def _string(self, schema: Json, text: str) -> Any:
        try:
            parsed = from_model(_PYTHON_WORDS.get(text, text))
        except ValueError:
            return text
        parsed = self.mend(schema, parsed)
        if isinstance(parsed, str):
            return text  # its quotes may be meant
        is_meant = self._fits(schema, parsed) or (self._takes(schema, parsed) and not self._takes(schema, text))
        return parsed if is_meant else text

    def _object(self, schema: Json, value: Json) -> Json:
        mended = {}
        for key, item in value.items():
            declared = [
                inner for pattern, inner in schema.get("patternProperties", {}).items() if matches(pattern, key)
            ]
            declared += [schema["properties"][key]] if key in schema.get("properties", ()) else []
            rules = declared or [schema.get("additionalProperties", True)]
            for rule in rules:
                item = self.mend(rule, item)
            # In a map, as against a record, a null may mean "delete this key".
            is_optional = key not in schema.get("required", ()) and (
                key in schema.get("properties", ()) or rules == [False]
            )
            if not (is_optional and item is None and not all(self._fits(rule, None) for rule in rules)):
                mended[key] = item
        return mended

    def _either(self, branches: list[Schema], value: Any) -> Any:
        if any(self._fits(branch, value) for branch in branches):
            return value
        tried = [(branch, self.mend(branch, value)) for branch in branches if self._takes(branch, value)]
        readings = {to_text(reading): reading for branch, reading in tried if self._fits(branch, reading)}
        if len(readings) == 1:
            return readings.popitem()[1]
        return tried[0][1] if len(tried) == 1 else value

    def _takes(self, schema: Schema, value: object) -> bool:
        """Whether the schema allows the value's type, whatever else it asks."""
        if isinstance(schema, bool):
            return schema
        choices = filter(None, map(schema.get, ("anyOf", "oneOf")))
        return (
            self._fits({"type": schema["type"]} if "type" in schema else True, value)
            and all(self._takes(part, value) for part in self._conjuncts(schema))
            and all(any(self._takes(branch, value) for branch in branches) for branches in choices)
        )

    def _conjuncts(self, schema: Json) -> Iterator[Schema]:
        if "$ref" in schema:
            yield referent(self._root, schema["$ref"])
        yield from schema.get("allOf", ())
