"""An MCP server's question, on a terminal. It always says who asks, and a link is shown but never opened."""

import math
from typing import Any

from warmloop.cli.keyboard import read_answer
from warmloop.cli.terminal import one_line, say
from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.mcp.question import Question, Response

_YES_OR_NO = {"y": True, "yes": True, "true": True, "n": False, "no": False, "false": False}
_KINDS = {"boolean": "yes or no", "integer": "a whole number", "number": "a number"}


async def ask(question: Question) -> Response:
    say(f"MCP server {one_line(question.server)} asks: {one_line(question.message)}", "bold yellow")
    if question.url is not None:
        say(f"  {one_line(question.url.encode('ascii', 'backslashreplace').decode())}")  # no look-alike letters
        return await _confirm("Open it if you trust it. Is that done? [y]es, [N]o: ")
    schema = question.schema or {}
    fields: Json = schema.get("properties") or {}
    if not (willing := await _confirm("Answer it? [y]es, [N]o: " if fields else "[y]es, [N]o: ")):
        return willing
    values = {}
    for name, field in fields.items():
        try:
            values[name] = await _read_field(name, field, required=name in schema.get("required", ()))
        except EOFError:
            return None
    return values


async def _confirm(prompt: str) -> bool | None:
    answer = await read_answer(prompt)
    return None if answer is None else _YES_OR_NO.get(answer.lower(), False)


async def _read_field(name: str, field: Json, *, required: bool) -> object:
    """Ask until the answer fits. None leaves the field to its default, or out."""
    from jsonschema import Draft202012Validator
    from referencing import Registry

    choices = _choices(field.get("items") or field)
    for line in (field.get("description"), *(f"{n}. {title}" for n, title in enumerate(choices.values(), 1))):
        if line:
            say(f"  {one_line(str(line))}", "dim")
    hints = [
        "any of these, with commas" if field.get("type") == "array" else _KINDS.get(str(field.get("type"))),
        f"default {to_text(field['default'])}" if "default" in field else None if required else "optional",
    ]
    label = " ".join([str(field.get("title") or name), *(f"({hint})" for hint in hints if hint)])
    validator = Draft202012Validator(field, registry=Registry(), format_checker=Draft202012Validator.FORMAT_CHECKER)
    while (text := await read_answer(f"{one_line(label)}: ")) is not None:
        if not text and ("default" in field or not required):
            return None
        value = _value(text, field, list(choices))
        if not (error := next(validator.iter_errors(value), None)) and text:
            return value
        say(f"  {one_line(error.message) if error and text else 'This is required.'}", "yellow")
    raise EOFError


def _choices(field: Json) -> dict[Any, str]:
    """Each allowed value, and its title."""
    if options := field.get("oneOf") or field.get("anyOf"):
        return {each["const"]: each.get("title", each["const"]) for each in options if "const" in each}
    values = field.get("enum", ())
    return dict(zip(values, field.get("enumNames") or values, strict=False))


def _value(text: str, field: Json, choices: list[Any]) -> object:
    """The text as a value of the field's type, or unchanged if it is none, for the validator to explain."""
    kind = field.get("type")
    if kind == "array":
        return [_value(part.strip(), field.get("items") or {}, choices) for part in text.split(",")]
    if choices and text not in map(str, choices):
        return {str(number): each for number, each in enumerate(choices, 1)}.get(text, text)
    if kind == "boolean":
        return _YES_OR_NO.get(text.lower(), text)
    for parse in (int, float) if kind in ("integer", "number") else ():
        try:
            if math.isfinite(number := parse(text)):
                return number
        except (ValueError, OverflowError):
            continue
    return text
