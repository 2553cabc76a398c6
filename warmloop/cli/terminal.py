"""Text from tools, servers and the model stays text: it never moves the cursor, sets a title or becomes markup."""

import logging
import re
import sys

from rich.console import Console
from rich.text import Text

# C0 and C1 controls but for tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    r"""Spell out each control character, as in `\x1b`. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str, width: int | None = None) -> str:
    """Like `clean`, on one line of at most `width` characters, so that it can't pass for a line of ours."""
    line = clean(" ".join(text.split()))
    return line if width is None or len(line) <= width else f"{line[: width - 3]}..."


def plain(text: str, style: str = "") -> Text:
    """Clean text for a rich table or console, which would read a `str` as markup."""
    return Text(clean(text), style)


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup or emoji codes in strings. Style is given with `Text` or `style=`."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, style: str = "") -> None:
    """Write a line to stderr, cleaned and never wrapped."""
    sys.stdout.flush()
    console(stderr=True).print(plain(text, style), soft_wrap=True)


class WarningHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", "yellow")
