"""Text from tools, servers and the model stays text: it never moves the cursor, sets a title or becomes markup."""

import logging
import sys

from rich.console import Console
from rich.text import Text

from warmloop.telemetry.legible import clean as clean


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


def say_error(error: Exception) -> None:
    say(f"error: {one_line(str(error))}", "red")
    for note in getattr(error, "__notes__", ()):
        say(one_line(note), "yellow")


class WarningHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)

    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {one_line(record.getMessage())}", "yellow")
