"""`warmloop report`: a page for one conversation, and tables for many."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from os.path import isdir, realpath
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich import box
from rich.table import Table

from warmloop.cli.terminal import console, one_line, plain, say
from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.telemetry.legible import dollars

if TYPE_CHECKING:
    from warmloop.conversation.log import Conversation
    from warmloop.telemetry.report.overview import Overview

_ROWS = 20
_NONE = "found no such conversation there"
_SUFFIXES = (".json", ".jsonl")


def report(
    *paths: Path,
    database: str | None = None,
    conversation: str | None = None,
    output: Annotated[Path | None, Parameter(alias="-o")] = None,
) -> None:
    """Write a page about one saved conversation, or print tables about many.

    The page needs the `report` extra. Without it, one conversation gets the tables too.

    Args:
        paths: Conversation files, or folders of them.
        database: The URL of a worker's database, to read its conversations too.
        conversation: The id of the one conversation to write a page about.
        output: Where the page goes. By default, warmloop-report.html.
    """
    from warmloop.telemetry.report.overview import Overview
    from warmloop.telemetry.report.page import NEEDS_EXTRA, has_extra

    if not (paths or database):
        raise ConfigError("give a conversation file, a folder of them, or --database")
    # A worker stores a conversation under its name, a tilde and a suffix.
    stored = read_conversations(paths, database)
    found = (each for each in stored if conversation in (None, each.id, each.id.rpartition("~")[0]))
    is_about_one = conversation or (len(paths) == 1 and not database and not isdir(paths[0]))  # noqa: PTH112
    if output or (is_about_one and has_extra()):
        _write_page(list(islice(found, 2)), output or Path("warmloop-report.html"), paths)
        return

    overview = Overview()
    for each in found:
        overview.add(each)
    if not overview.conversations:
        raise ConfigError(_NONE)
    _print_tables(overview)
    if not has_extra():
        say(f"\n{NEEDS_EXTRA}", "yellow")


def read_conversations(paths: Sequence[Path], database: str | None) -> Iterator[Conversation]:
    # Before Python 3.14, `Path.is_dir` raises for some names that `isdir` just answers with no.
    named = {realpath(path): path for path in paths if not isdir(path)}  # noqa: PTH112
    files = (file for path in filter(isdir, paths) for file in sorted(path.rglob("*")))
    within = {realpath(file): file for file in files if file.suffix in _SUFFIXES}
    for place, file in (named | within).items():
        try:
            yield _load(file)
        except (ConfigError, ConversationError) as error:
            if place in named:
                raise ConfigError(str(error)) from error
            say(f"skipped: {one_line(str(error))}", "yellow")
    if database:
        from warmloop.worker import stored_conversations

        yield from stored_conversations(database)


def _load(file: Path) -> Conversation:
    from warmloop.runtime.store import FileStore

    if not (conversation := FileStore(file).load()).entries:
        raise ConfigError(f"{file} is empty" if file.exists() else f"{file} does not exist")
    return conversation


def _write_page(found: list[Conversation], output: Path, inputs: Sequence[Path]) -> None:
    from warmloop.telemetry.report import write_report

    if len(found) != 1:
        raise ConfigError("a page is about one conversation; pick it with --conversation" if found else _NONE)
    if output.suffix in _SUFFIXES or realpath(output) in map(realpath, inputs):
        raise ConfigError(f"{output} may hold a conversation; give the page a name that ends in .html")
    write_report(found[0], output)
    console().print(plain(str(output)), soft_wrap=True)


def _print_tables(overview: Overview) -> None:
    console().print(
        f"Conversations: {overview.conversations:,}   Requests: {overview.requests:,}   Cost: {dollars(overview.cost)}"
    )
    misses = [(row.cause, row.example, row.requests, row.tokens, dollars(row.lost)) for row in overview.misses()]
    _table("Requests short of a cache hit", ("Cause", "For example"), ("Requests", "Tokens", "Lost"), misses)
    _table("Searches that found nothing", ("Query",), ("Times",), overview.found_nothing.most_common())
    fruitless = [(*search, times) for search, times in overview.led_to_no_call.most_common()]
    _table("Searches that led to no call", ("Query", "Best hit"), ("Times",), fruitless)
    if overview.preloaded:
        uses = [
            (tool, times, int(overview.preloaded_and_used[tool])) for tool, times in overview.preloaded.most_common()
        ]
        _table("Tools that the profile loaded", ("Tool",), ("Times", "Used"), uses)
    for title, tools in (
        ("Tools worth pinning", overview.worth_pinning()),
        ("Pins never used", overview.unused_pins()),
    ):
        rows = [(tool, count, overview.sizes.get(tool, 0)) for tool, count in tools]
        _table(title, ("Tool",), ("Conversations", "Tokens"), rows)


def _table(title: str, texts: Sequence[str], numbers: Sequence[str], rows: Sequence[Sequence[str | int]]) -> None:
    out, table = console(), Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in texts:
        table.add_column(heading, overflow="fold")
    for heading in numbers:
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows[:_ROWS]:
        table.add_row(*(plain(f"{cell:,}" if isinstance(cell, int) else one_line(cell, 200)) for cell in row))
    out.print(f"\n{title}", style="bold")
    out.print(table if rows else "None.")
    if len(rows) > _ROWS:
        out.print(f"and {len(rows) - _ROWS:,} more")
