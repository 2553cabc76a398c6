"""A schema's regular expressions run only on RE2, so that no pattern takes more than linear time."""

import re
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import re2

# Look-behind and named groups differ between dialects; the doubled signs are set operators in some.
_DIALECT = re.compile(r"\(\?P?<|\[\[|--|&&|~~|\|\|")
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\u\{([0-9a-fA-F]+)\}|\\.", re.DOTALL)


def is_portable(pattern: str) -> bool:
    """Whether a check of the schema would take this for a regular expression, in Python's dialect too."""
    if _DIALECT.search(pattern):
        return False
    try:
        _parser.parse(pattern)  # `re.compile` would also spend milliseconds on each wide character range
    except (re.error, ValueError, OverflowError, RecursionError):
        return False
    return True


def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern occurs in the text, or None if RE2 can't run it (look-around, back-references)."""
    compiled = _compile(pattern)
    return None if compiled is None else compiled.search(text.encode(errors="replace")) is not None


@lru_cache(maxsize=256)
def _compile(pattern: str) -> Any:
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = 1 << 20
    spelled = _ESCAPE.sub(lambda m: rf"\x{{{m[1] or m[2]}}}" if m[1] or m[2] else m[0], pattern)
    try:
        return re2.compile(spelled.encode(), options)
    except re2.error:
        return None
