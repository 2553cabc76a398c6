"""The API's two rules for the root of a schema: no combinators, and plain property keys.

What these rules take from the wire is told to the model in words, and still checked on each call.
"""

import hashlib
import re
import unicodedata
from dataclasses import dataclass, field

from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.schema.vocabulary import (
    COMBINATORS,
    DEFS,
    MAX_DEPTH,
    Schema,
    UnusableToolError,
    add_note,
    referent,
    subschemas,
)

MAX_BRANCHES = 1_000
_MAX_NOTE_CHARS = 2_000
_LEGAL_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_SIGNS = str.maketrans({"<": "_lt", ">": "_gt", "=": "_eq", "!": "_not"})
_NAMES_KEYS = frozenset(
    {"if", "then", "else", "not", "dependentRequired", "dependentSchemas", "propertyNames"}
    | {"enum", "const", "default", "examples"}
)


def hashed_alias(name: str) -> str:
    """At most 64 legal characters that recall the name, and that no other name gets."""
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:10]
    stem = _plain(name)
    if len(stem) > 53:  # both ends matter: the server comes first, and related tools differ last
        stem = f"{stem[:20]}-{stem[-32:]}"
    return f"{stem}_{digest}"


def _plain(name: str) -> str:
    unaccented = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return re.sub(r"[^a-zA-Z0-9_-]+", "_", unaccented).strip("_")


def fit_root(schema: Json) -> tuple[Json, dict[str, str], list[str]]:
    """A repaired schema as the API takes it, the alias of each renamed key, and a line for each change."""
    repairs, notes = [], []
    wire = schema
    if combined := [keyword for keyword in (*COMBINATORS, "$ref") if keyword in schema]:
        shape = _Merge(schema).shape(schema, ())
        wire = {key: value for key, value in schema.items() if key not in (*combined, "unevaluatedProperties")}
        wire["properties"] = {key: _any_of(variants) for key, variants in shape.properties.items()}
        wire |= {"required": list(shape.required)} if shape.required else {}
        notes = list(shape.notes)
        repairs.append(f"merged the root's {' and '.join(combined)} into its properties")
    aliases = _aliases(wire.get("properties", {}))
    if aliases:
        wire = _rename(wire, aliases)
        repairs += [f"{key}: renamed to {alias}" for key, alias in aliases.items()]
    if notes:
        wire = add_note(wire, " ".join(notes)[:_MAX_NOTE_CHARS])
    return _without_unused_defs(wire) if repairs else wire, aliases, repairs


@dataclass
class _Shape:
    """What a schema says of an object, with its combinators resolved. The dicts of None are ordered sets."""

    properties: dict[str, list[Schema]] = field(default_factory=dict)
    required: dict[str, None] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)

    def narrow(self, other: "_Shape") -> None:
        for key, theirs in other.properties.items():
            match self.properties.setdefault(key, theirs), theirs:
                case [dict(first)], [dict(second)]:
                    self.properties[key] = [second | first]
                case ours, _ if ours in ([True], [{}]):
                    self.properties[key] = theirs
        self.required |= other.required
        self.notes |= other.notes

    def __str__(self) -> str:
        def label(key: str) -> str:
            match self.properties.get(key):
                case [{"const": value}] | [{"enum": [value]}]:
                    return f"{key}={to_text(value)}"
            return key

        optional = [f"{label(key)}?" for key in self.properties if key not in self.required]
        return f"({', '.join([*map(label, self.required), *optional])})"


class _Merge:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._branches = 0

    def shape(self, schema: Schema, trail: tuple[Json, ...]) -> _Shape:
        self._branches += 1
        if self._branches > MAX_BRANCHES or len(trail) > MAX_DEPTH:
            limits = f"{MAX_BRANCHES:,} branches or {MAX_DEPTH} levels"
            raise UnusableToolError(f"the root of its input schema combines more than {limits}")
        if isinstance(schema, bool) or any(schema is outer for outer in trail):
            return _Shape()
        properties = {key: [inner] for key, inner in schema.get("properties", {}).items()}
        shape = _Shape(properties, dict.fromkeys(schema.get("required", ())))
        if trail and (rule := {key: schema[key] for key in ("if", "then", "else", "not") if key in schema}):
            shape.notes[f"Follow the rule {to_text(rule)}."] = None
        trail = (*trail, schema)
        inherited = [referent(self._root, schema["$ref"])] if "$ref" in schema else []
        for part in (*inherited, *schema.get("allOf", ())):
            shape.narrow(self.shape(part, trail))
        for keyword, amount in (("anyOf", "at least"), ("oneOf", "exactly")):
            if keyword in schema:
                shape.narrow(_either([self.shape(branch, trail) for branch in schema[keyword]], amount))
        return shape


def _either(branches: list[_Shape], amount: str) -> _Shape:
    if len(branches) == 1:
        return branches[0]
    shape = _Shape(required={k: None for k in branches[0].required if all(k in b.required for b in branches)})
    for branch in branches:
        for key, variants in branch.properties.items():
            known = shape.properties.setdefault(key, [])
            known += [variant for variant in variants if variant not in known]
    shape.notes[f"Give {amount} one of these sets of arguments: {' or '.join(map(str, branches))}."] = None
    return shape


def _any_of(variants: list[Schema]) -> Schema:
    return variants[0] if len(variants) == 1 else {"anyOf": variants}


def _aliases(properties: Json) -> dict[str, str]:
    aliases: dict[str, str] = {}
    illegal = [key for key in properties if not _LEGAL_KEY.fullmatch(key)]
    taken = set(properties) if illegal else set()
    for key in sorted(illegal):
        alias, seed = _plain(key.translate(_SIGNS)), key
        while alias in taken or not _LEGAL_KEY.fullmatch(alias):
            alias, seed = hashed_alias(seed), seed + "_"
        taken.add(alias)
        aliases[key] = alias
    return aliases


def _rename(schema: Json, aliases: dict[str, str]) -> Json:
    wire = {keyword: value for keyword, value in schema.items() if keyword not in _NAMES_KEYS}
    wire["properties"] = {}
    for key, inner in schema["properties"].items():
        # Descriptions use the original name, and an alias may have lost its meaning.
        explained = key in aliases and isinstance(inner, dict)
        wire["properties"][aliases.get(key, key)] = add_note(inner, f"Stands for {key}") if explained else inner
    if "required" in wire:
        wire["required"] = list(dict.fromkeys(aliases.get(key, key) for key in wire["required"]))
    return wire


def _without_unused_defs(root: Json) -> Json:
    used: Json = {}
    unread: list[Schema] = [root]
    while unread:
        if isinstance(schema := unread.pop(), dict):
            unread += subschemas(schema)
            if "$ref" in schema and (name := schema["$ref"].removeprefix(DEFS)) not in used:
                used[name] = root["$defs"][name]
                unread.append(used[name])
    return {key: value for key, value in root.items() if key != "$defs"} | ({"$defs": used} if used else {})
