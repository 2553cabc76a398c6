"""Catalogs and labelled queries as JSON Lines. A line that can't be read stops the reading, by its number."""

import gzip
import json
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.tools.tool import Tool, ToolError

T = TypeVar("T")

MAX_LINE_CHARS = 16_000_000


def read_catalog(path: Path) -> list[Tool]:
    """Read a tool from each line. These can be searched and checked, but not called."""
    if tools := list(read_lines(path, _tool)):
        return tools
    raise ConfigError(f"{path} holds no tools")


def read_lines(path: Path, convert: Callable[[Json], T]) -> Iterator[T]:
    """Convert the object on each line that isn't blank. `convert` raises `ConfigError` for one that won't do."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as stream:
            for number, line in enumerate(iter(partial(stream.readline, MAX_LINE_CHARS + 1), ""), 1):
                try:
                    if line.strip():
                        yield convert(_parse(line))
                except ConfigError as error:
                    raise ConfigError(f"{path}, line {number}: {error}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"{path} can't be read: {getattr(error, 'strerror', None) or error}") from None


def _parse(line: str) -> Json:
    if len(line) > MAX_LINE_CHARS:
        raise ConfigError(f"it is over the limit of {MAX_LINE_CHARS:,} characters")
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"it is not JSON ({getattr(error, 'msg', error)}); put one object on each line") from None
    if not isinstance(value, dict):
        raise ConfigError("it is not a JSON object; put one object on each line")
    return value


def _tool(row: Json) -> Tool:
    if "name" not in row:
        raise ConfigError('a tool needs a "name"')
    schema = row.get("input_schema") or row.get("inputSchema") or row.get("parameters") or {"type": "object"}
    return Tool(
        row["name"], row.get("description"), schema, _no_code, server=row.get("server") or None, third_party=True
    )


def _no_code(_: Json) -> NoReturn:
    raise ToolError("This tool is only a definition in a file, so it can't be called.")
