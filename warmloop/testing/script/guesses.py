"""Guessing from words alone: which tool a prompt means, whether it only reads, and what its arguments are."""

import re
from typing import Any

from warmloop.testing.api.wire import Json

_READING = frozenset({"count", "describe", "find", "get", "list", "lookup", "read", "search", "show", "view"})
_JOINING = frozenset({"and", "or", "then"})
_CHANGING = frozenset({"add", "create", "delete", "patch", "put", "remove", "replace", "set", "update", "write"})
_FILLER = frozenset({"and", "are", "can", "doe", "for", "from", "how", "that", "the", "thi", "what", "with", "you"})
_SERVER = re.compile(r"^mcp__.+?__")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_QUOTED = re.compile(r"""(?<!\w)(['"`])(.+?)\1(?!\w)""")
_IDENTIFIER = re.compile(r"\b[\w-]*\d[\w-]*")
_NUMBER = re.compile(r"(?<![\w.])\d{1,15}(?:\.\d{1,15})?(?!\w)")
_MOST_LEVELS = 5


def keywords(text: str) -> set[str]:
    """The words of a text or a name that say something, without a plural's ending."""
    return {word.removesuffix("s") for word in _words(text) if len(word) > 2} - _FILLER


def fit(tool: Json, prompt: str) -> int:
    """How well a tool's words match a prompt's. Zero is no match."""
    wanted = keywords(prompt)
    named = wanted & keywords(tool["name"])
    described = wanted & keywords(tool.get("description", ""))
    return 2 * len(named) + len(described) if named - _READING or len(described) > 1 else 0


def only_reads(name: str) -> bool:
    """Whether a name starts with a verb that reads, and hints at no other. The API carries no better sign."""
    words = _words(_SERVER.sub("", name))
    return bool(words) and words[0] in _READING and (_JOINING | _CHANGING).isdisjoint(words)


def value_for(schema: Json, prompt: str) -> Any:
    """A value of this schema's type, with only its required properties, taken from the prompt where possible."""

    def guess(part: Any, name: str, levels: int) -> Any:
        if not isinstance(part, dict) or not levels:
            return None
        if "$ref" in part:
            return guess(schema.get("$defs", {}).get(part["$ref"].rpartition("/")[2]), name, levels - 1)
        if branches := part.get("anyOf") or part.get("oneOf") or part.get("allOf"):
            return guess(branches[0], name, levels - 1)
        kind = part["type"][0] if isinstance(part.get("type"), list) else part.get("type", "string")
        if kind == "object":
            properties = part.get("properties", {})
            return {key: guess(properties.get(key, {}), key, levels - 1) for key in part.get("required", ())}
        if kind == "array":
            return [guess(part.get("items", {}), name, levels - 1)]
        return _scalar(part, kind, name, prompt, numbers)

    numbers = _NUMBER.findall(prompt)
    return guess(schema, "", _MOST_LEVELS)


def _scalar(schema: Json, kind: str, name: str, prompt: str, numbers: list[str]) -> Any:
    if "const" in schema:
        return schema["const"]
    if choices := schema.get("enum"):
        return _closest(choices, prompt)
    if kind in ("integer", "number"):
        number = float(numbers.pop(0)) if numbers else schema.get("minimum", 1)
        return int(number) if kind == "integer" else number
    if kind != "string":
        return {"boolean": False}.get(kind)
    if quoted := _QUOTED.search(prompt):
        return quoted[2]
    if examples := schema.get("examples") or [each[1] for each in _QUOTED.findall(schema.get("description", ""))]:
        return _closest(examples, prompt)
    if {"query", "question", "text"} & {*_words(name)}:
        return prompt
    identifier = _IDENTIFIER.search(prompt)
    return identifier[0] if identifier and {"id", "number"} & {*_words(name)} else "example"


def _closest(choices: list[Any], prompt: str) -> Any:
    wanted = keywords(prompt)
    return max(choices, key=lambda choice: len(wanted & keywords(str(choice))))


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]
