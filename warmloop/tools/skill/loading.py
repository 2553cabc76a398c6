"""Finds the skills in folders, and makes a tool of each, whose result is its instructions or one of its files."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.typecheck import ArgumentTypeError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import with_home
from warmloop.tools.skill.document import MalformedSkillError, read_document
from warmloop.tools.skill.files import entries, listing, read_file
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content, Tool, ToolError

log = get_logger(__name__)

MAX_DEPTH = 4

# Search reads these words in every skill, so they are few.
_SUFFIX = "(A skill: call it for its instructions.)"
_SCHEMA: Json = {
    "type": "object",
    "properties": {
        "resource": {"type": "string", "description": "Omit at first. Then, one that the instructions name"},
        "part": {"type": "integer", "minimum": 1},
    },
}


class Skill(Tool):
    """A skill as a tool. Its instructions are kept, and its other files are ordinary results."""

    server_description = "instructions for particular kinds of task; search for one before you begin a task"

    def keeps_result(self, arguments: Json) -> bool:
        return self.keep_results and _asks_for_instructions(arguments)


def skills(*folders: str | os.PathLike[str]) -> list[Tool]:
    """Return a tool for each skill in these folders, which are in the Agent Skills format.

    A malformed skill is skipped with a warning. Of two with one name, the first is used.
    """
    tools: list[Tool] = []
    paths: dict[str, Path] = {}
    for path in _documents(folders):
        try:
            document = read_document(path)
        except MalformedSkillError as error:
            log.warning("Skipped the skill %r: %s.", str(path), error)
            continue
        if (first := paths.setdefault(document.name, path)) != path:
            log.warning("Skipped the skill %r: %r has the name %r already.", str(path), str(first), document.name)
        elif document.is_for_model:
            about, use = f"{document.description} {_SUFFIX}", partial(_use, path)
            tools.append(Skill(document.name, about, _SCHEMA, use, server="skills", read_only=True, keep_results=True))
    return tools


def _documents(folders: tuple[object, ...]) -> Iterator[Path]:
    """Each SKILL.md once, however many links lead to it."""
    seen: set[tuple[int, int]] = set()
    for given in folders:
        if not isinstance(given, str | os.PathLike):
            raise ArgumentTypeError(f"a folder of skills must be a path, not a {type(given).__name__}")
        folder = with_home(given).absolute()
        if not folder.is_dir():
            raise ConfigError(f"there is no folder of skills at {str(folder)!r}")
        # A path with ".." couldn't be compared with those that the model asks for.
        found = list(_scan(folder.resolve() if ".." in folder.parts else folder, MAX_DEPTH, set()))
        if not found:
            log.warning("Found no SKILL.md in %r, or up to %d folders below it.", str(folder), MAX_DEPTH)
        for identity, path in found:
            if identity not in seen:
                seen.add(identity)
                yield path


def _scan(folder: Path, depth: int, visited: set[tuple[int, int]]) -> Iterator[tuple[tuple[int, int], Path]]:
    """Each SKILL.md with the identity of its folder. What lies below a skill is its files, not further skills."""
    try:
        status = folder.stat()
        if (identity := (status.st_dev, status.st_ino)) in visited:
            return
        visited.add(identity)
        inside = entries(folder)
    except OSError as error:
        log.warning("Skipped the folder %r: it can't be read (%s).", str(folder), error.strerror)
        return
    if document := next((each for each in inside if each.name.lower() == "skill.md"), None):
        yield identity, folder / document.name
    elif depth:
        for path in (folder / each.name for each in inside):
            if not os.path.isfile(path):  # noqa: PTH113 (which never raises, so a broken link gets its warning)
                yield from _scan(path, depth - 1, visited)


def _asks_for_instructions(arguments: Json) -> bool:
    return str(arguments.get("resource") or "").lower() in ("", "skill.md")


async def _use(path: Path, arguments: Json) -> Content:
    if _asks_for_instructions(arguments):
        return Content([text_block(await in_thread(_instructions, path, abandon_on_cancel=True))])
    read = partial(read_file, path.parent, arguments["resource"], int(arguments.get("part", 1)))
    return Content(await in_thread(read, abandon_on_cancel=True))


def _instructions(path: Path) -> str:
    """They are read at each use, so that an edit needs no restart and unused skills take no memory."""
    try:
        instructions = read_document(path).instructions
    except MalformedSkillError as error:
        raise ToolError(f"This skill's {path.name} can't be used: {error}.") from None
    if not (others := [each for each in listing(path.parent, path.parent) if each != path.name]):
        return instructions
    how = f"[This skill's files are in {path.parent}. To read one, call the skill with it as `resource`. None is run.]"
    return "\n".join([instructions, "", how, *others])
