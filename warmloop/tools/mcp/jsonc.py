"""JSON as editors let people write it: with comments, trailing commas, single quotes and bare keys."""

import json
import re
from collections.abc import Iterable
from typing import Any

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError

TWICE = object()
"""The value of a key that has two objects. JSON lets the later one win, which would lose a server in silence."""

# Strings are matched too, so that nothing in one is taken for syntax.
_STRING = r""""(?:[^"\\\n]|\\.)*+"?"""
_STRING_OR_SPACE = re.compile(rf"""{_STRING}|'(?:[^'\\\n]|\\.)*+'?|//.*|/\*(?s:.*?)(?:\*/|\Z)|[^\S \n]""")
_STRING_OR_SYNTAX = re.compile(rf"{_STRING}|(?P<comma>,)(?=\s*+[}}\]])|(?<![\w$])(?P<key>[\w$]++)(?=\s*+:)")
# A parser would refuse the backslashes of a Windows path, or read them as tabs and newlines.
_LONE_BACKSLASH = re.compile(r"""\\[^"'/bfnrtu]|\\u(?![0-9a-fA-F]{4})|"[A-Za-z]:\\""")
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"')


def parse(text: str) -> object:
    """Return the value, or raise a `ConfigError` that names the line and quotes none of it."""
    plain = _STRING_OR_SYNTAX.sub(_plain_syntax, _STRING_OR_SPACE.sub(_plain_string_or_space, text))
    try:
        return json.loads(plain.rstrip() or "{}", object_pairs_hook=_marking_repeats, strict=False)
    except RecursionError:
        raise ConfigError("is nested too deeply") from None
    except json.JSONDecodeError as error:
        raise ConfigError(f"line {error.lineno} is not valid JSON: {error.msg.removesuffix(' at')}") from None
    except ValueError:
        raise ConfigError("holds a number that is too long") from None


def _plain_string_or_space(match: re.Match[str]) -> str:
    token, quote = match[0], match[0][0]
    if quote not in "\"'":
        return " " + "\n" * token.count("\n")
    if _LONE_BACKSLASH.search(token.replace("\\\\", "")):
        raise ConfigError(f"line {_line_of(match)} has a lone backslash; write it as \\\\, or use / in a path")
    if not token.endswith(quote, 1):
        raise ConfigError(f"line {_line_of(match)} is not valid JSON: a string is not closed")
    escaped = _ESCAPE_OR_QUOTE.sub(lambda part: {'"': '\\"', "\\'": "'"}.get(part[0], part[0]), token[1:-1])
    return f'"{escaped}"'


def _line_of(match: re.Match[str]) -> int:
    return match.string.count("\n", 0, match.start()) + 1


def _plain_syntax(match: re.Match[str]) -> str:
    return "" if match["comma"] else f'"{match["key"]}"' if match["key"] else match[0]


def _marking_repeats(members: Iterable[tuple[str, Any]]) -> Json:
    table: Json = {}
    for key, value in members:
        earlier = table.get(key)
        table[key] = TWICE if earlier is TWICE or (isinstance(earlier, dict) and earlier != value) else value
    return table
