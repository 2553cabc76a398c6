"""Whatever was published as a schema becomes valid draft 2020-12 that accepts the same arguments.

The result is valid by construction: a keyword is copied only if its value is well formed. So no
meta-schema is consulted, which would take ten times as long as everything here.
"""

import json
import re
from collections.abc import Callable
from typing import Any

from warmloop.conversation.encoding import Json
from warmloop.tools.schema.drafts import modernise
from warmloop.tools.schema.patterns import is_portable
from warmloop.tools.schema.references import References
from warmloop.tools.schema.vocabulary import (
    ANNOTATIONS,
    COMBINATORS,
    FOREIGN_PATTERN,
    HOLDS_LIST,
    HOLDS_MAP,
    HOLDS_ONE,
    Schema,
    UnusableToolError,
    bounded_copy,
)

_TYPES = {
    spelling: spellings[0]
    for spellings in (
        ("object", "dict", "map"),
        ("array", "list", "tuple"),
        ("string", "str"),
        ("number", "float", "double"),
        ("integer", "int", "long"),
        ("boolean", "bool"),
        ("null", "none"),
    )
    for spelling in spellings
}


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _is_names(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = [end + unit for end in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")]
_TEXTS = ("title", "description", "format", "pattern", "contentEncoding", "contentMediaType")
_WELL_FORMED: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_BOUNDS, _is_number),
    **dict.fromkeys(_COUNTS, lambda value: _is_number(value) and value >= 0 and value % 1 == 0),
    **dict.fromkeys(_TEXTS, lambda value: isinstance(value, str)),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), lambda value: type(value) is bool),
    **dict.fromkeys(("const", "default"), lambda value: True),
    **dict.fromkeys(HOLDS_ONE, lambda value: isinstance(value, (dict, bool, str))),
    **dict.fromkeys(HOLDS_LIST, lambda value: isinstance(value, (dict, list)) and bool(value)),
    **dict.fromkeys(HOLDS_MAP, lambda value: isinstance(value, dict)),
    "type": lambda value: isinstance(value, str) or (_is_names(value) and bool(value)),
    "enum": lambda value: isinstance(value, list) and bool(value),  # a server with nothing to list yet sends []
    "examples": lambda value: isinstance(value, list),
    "required": _is_names,
    "dependentRequired": lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "$ref": lambda value: isinstance(value, str),
}

# Other keywords that no draft knows, such as `unit` or `example`, may tell the model something.
_BOOKKEEPING = re.compile(r"[$_~]|x-(?!.*(?i:desc|enum))|(id|definitions|discriminator|additionalItems)$")
_SAYS_NOTHING: dict[str, tuple[object, ...]] = {
    "description": ("",),
    "default": (None,),
    "required": ([], True, False),  # the parent has taken a boolean into its own list
    "examples": ([],),
    "deprecated": (False,),
    "uniqueItems": (False,),
    "minLength": (0,),
    "minItems": (0,),
    "minimum": (-(2**53) + 1,),  # how Zod spells "an integer"
    "maximum": (2**53 - 1,),
}
_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_NOT_ALPHANUMERIC = re.compile(r"[\W_]+")


def repair(published: object) -> tuple[Json, list[str]]:
    """The schema of an object, repaired, and a line for each repair. Raises `UnusableToolError`."""
    walk = _Walk(published)
    return walk.root(), list(walk.repairs)


class _Walk:
    def __init__(self, published: object) -> None:
        self.repairs: dict[str, None] = {}
        self._document = self._read(published)
        self._references = References(self._document)
        self._ref_stands_alone = bool(_OLD_DRAFT.search(str(self._document.get("$schema"))))

    def root(self) -> Json:
        schema = self._object(self._gather_properties(self._document), "")
        schema.pop("title", None)
        if schema.get("type") != "object":
            if "object" not in schema.get("type", "object"):
                raise UnusableToolError(f"its input schema has the type {schema['type']}, and must be an object")
            self._note("", "set the type to object")
            schema = {"type": "object", **schema} | {"type": "object"}
        # Only what is referred to is kept: some servers send all their definitions with every tool.
        while self._references.pending:
            name, target = self._references.pending.popleft()
            schema.setdefault("$defs", {})[name] = self._schema(target, name)
        return schema

    def _note(self, name: str, what: str) -> None:
        self.repairs[f"{name}: {what}" if name else what] = None

    def _read(self, published: object) -> Json:
        document = bounded_copy(published, "its input schema")
        if isinstance(document, str):
            try:
                document = json.loads(document)
            except (ValueError, RecursionError):
                raise UnusableToolError("its input schema is a string that is not JSON") from None
            document = bounded_copy(document, "its input schema")
            self._note("", "decoded the schema from a string")
        if document is None or document is True:
            return {}
        if not isinstance(document, dict):
            raise UnusableToolError("its input schema is not a JSON object")
        return document

    def _gather_properties(self, root: Json) -> Json:
        """Some authors list the arguments in place of the schema, or beside `properties`."""
        if _is_bare(root):
            strays = [k for k in root if k[:1] != "$" and not (k == "required" and _is_names(root[k]))]
        else:
            strays = [k for k in root if k not in _WELL_FORMED and not _BOOKKEEPING.match(k)]
            strays = [k for k in strays if isinstance(root[k], dict) and isinstance(root[k].get("type"), str)]
        if not strays:
            return root
        self._note("", "moved arguments into `properties`")
        rest = dict(root)
        found = {key: rest.pop(key) for key in strays}
        declared = rest.get("properties")
        return {**rest, "properties": found | declared if isinstance(declared, dict) else found}

    def _schema(self, raw: object, name: str) -> Schema:
        if isinstance(raw, dict):
            return self._object(raw, name)
        if isinstance(raw, bool):
            return raw
        self._note(name, "replaced a value that is not a schema")
        if isinstance(raw, list) and len(raw) == 1:
            return {"type": "array", "items": self._schema(raw[0], name)}
        if isinstance(raw, str) and raw:
            kind = _TYPES.get(raw.lower().removesuffix("?"))
            return {"type": kind} if kind else {"description": raw}
        return {}

    def _object(self, raw: Json, name: str) -> Json:
        raw = dict(raw)  # a `$ref` may yet point into the original
        for idiom in modernise(raw):
            self._note(name, f"rewrote {idiom}")
        if self._ref_stands_alone and "$ref" in raw:
            raw = {key: value for key, value in raw.items() if key == "$ref" or key in ANNOTATIONS}
        schema: Json = {}
        for keyword, value in raw.items():
            if value in _SAYS_NOTHING.get(keyword, ()):
                continue
            if (well_formed := _WELL_FORMED.get(keyword)) is None:
                if not _BOOKKEEPING.match(keyword):
                    schema[keyword] = value
            elif well_formed(value):
                schema[keyword] = value if keyword == "description" else self._value(keyword, value, name)
            else:
                self._note(name, f"dropped a malformed `{keyword}`")
        self._settle(schema, name)
        return _unwrap(schema) if name else schema

    def _value(self, keyword: str, value: Any, name: str) -> Any:
        if keyword == "type":
            return value if type(value) is str and _TYPES.get(value) == value else self._type(value, name)
        if keyword in HOLDS_MAP:
            return {key: self._schema(inner, key) for key, inner in value.items()}
        if keyword in HOLDS_ONE:
            return self._schema(value, name or keyword)
        if keyword in HOLDS_LIST:
            return [self._schema(each, name or keyword) for each in (value if type(value) is list else [value])]
        if keyword == "required":
            return list(dict.fromkeys(value))
        if keyword == "dependentRequired":
            return {key: list(dict.fromkeys(names)) for key, names in value.items()}
        return self._references.relocate(value) if keyword == "$ref" else value

    def _type(self, value: str | list[str], name: str) -> str | list[str] | None:
        spellings = [value] if isinstance(value, str) else value
        kinds = [_TYPES.get(spelling.lower(), "") for spelling in spellings]
        if kinds != spellings:
            self._note(name, f"replaced the type {value}")
        kinds = list(dict.fromkeys(kinds))
        return None if "" in kinds else kinds[0] if len(kinds) == 1 else kinds

    def _settle(self, schema: Json, name: str) -> None:
        """Mend what is well formed and still can't be used."""
        if schema.get("type", "") is None:
            del schema["type"]
        if schema.get("$ref", "") is None:
            del schema["$ref"]
            self._note(name, "dropped a `$ref` that leads outside the schema, or nowhere")
        if "title" in schema and _letters(schema["title"]) in ("", _letters(name)):
            del schema["title"]
        if "pattern" in schema and not is_portable(schema["pattern"]):
            schema[FOREIGN_PATTERN] = schema.pop("pattern")
            self._note(name, f"moved a `pattern` that the API might refuse to `{FOREIGN_PATTERN}`")
        if "patternProperties" in schema and not all(map(is_portable, schema["patternProperties"])):
            for keyword in ("patternProperties", "additionalProperties", "unevaluatedProperties"):
                schema.pop(keyword, None)
            self._note(name, "dropped `patternProperties` that the API might refuse")
        if schema.get("type") == "array" and _is_names(schema.get("enum")) and schema["enum"]:
            items = schema.get("items")
            schema["items"] = {**(items if isinstance(items, dict) else {}), "enum": schema.pop("enum")}
            self._note(name, "moved an array's `enum` to its items")


def _letters(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub("", text).lower()


def _is_bare(root: Json) -> bool:
    """Whether the root is a map from argument names to their schemas."""
    if isinstance(root.get("type"), (str, list)):
        return False
    if not {*COMBINATORS, "$ref", "additionalProperties", "patternProperties", "if", "not"}.isdisjoint(root):
        return False
    if isinstance(properties := root.get("properties"), dict):
        return isinstance(properties.get("type"), str)  # the schema of an argument called "properties"
    return any(
        isinstance(value, dict) or key not in _WELL_FORMED
        for key, value in root.items()
        if not key.startswith(("$", "x-")) and key not in ("definitions", "dependencies", "dependentRequired")
    )


def _unwrap(schema: Json) -> Json:
    """Say "this, or null" and "all of this one" without a combinator, which takes fewer tokens."""
    keyword = "anyOf" if "anyOf" in schema else "allOf"
    if keyword not in schema or schema.keys() - ANNOTATIONS != {keyword}:
        return schema
    notes = {key: value for key, value in schema.items() if key != keyword}
    match schema[keyword]:
        case [dict(only)] if notes.keys().isdisjoint(only):
            return only | notes
        case [{"type": str(kind)} as inner, null] if keyword == "anyOf" and null == {"type": "null"} != inner:
            binds_null = {*COMBINATORS, "$ref", "enum", "const", "not", "if"}
            if kind != "null" and inner.keys().isdisjoint({*binds_null, *notes}):
                return {**inner, "type": [kind, "null"], **notes}
    return schema
