"""Regular expressions from schemas and models run only on RE2, so that no pattern takes more than linear time."""

import re
from collections.abc import Callable
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]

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


def matcher(pattern: str, **settings: object) -> Callable[[str], bool]:
    """A test of whether the pattern occurs in a text, given RE2's options. Raises `ValueError` if RE2 refuses it."""
    import re2  # most programs never meet a pattern

    options = re2.Options()
    for name, value in {"log_errors": False, "never_capture": True, **settings}.items():
        setattr(options, name, value)
    try:
        compiled = re2.compile(pattern.encode(errors="replace"), options)
    except re2.error as error:
        raise ValueError(error.args[0].decode(errors="replace")) from None
    return lambda text: compiled.search(text.encode(errors="replace")) is not None


def matches(pattern: str, text: str) -> bool | None:
    """Whether a schema's pattern occurs in the text, or None if RE2 can't run it (look-around, back-references)."""
    test = _schema_matcher(pattern)
    return None if test is None else test(text)


@lru_cache(maxsize=256)
def _schema_matcher(pattern: str) -> Callable[[str], bool] | None:
    spelled = _ESCAPE.sub(lambda m: rf"\x{{{m[1] or m[2]}}}" if m[1] or m[2] else m[0], pattern)
    try:
        return matcher(spelled, max_mem=1 << 20)
    except ValueError:
        return None
