"""A SKILL.md file: YAML front matter, and then the instructions."""

import re
from pathlib import Path
from typing import NamedTuple

MAX_BYTES = 1_000_000
MAX_FRONT_MATTER = 20_000

_OPENING = re.compile(r"\s*---[ \t]*(?=\n)")
_CLOSING = re.compile(r"^---[ \t]*$", re.MULTILINE)
_NAME = re.compile(r"\w[\w .:-]{0,63}")
# People write these fields as prose with no quotes, where YAML would fail at ": " and drop all after " #".
_PROSE = re.compile(
    r"^(?!description: *[\[{])(description|compatibility|license|when_to_use|argument-hint):(?: *\n)?[ \t]+"
    r"(?=[^\s\"'|>#])",
    re.MULTILINE,
)


class MalformedSkillError(ValueError):
    """A SKILL.md can't be used. The message says why."""


class Document(NamedTuple):
    name: str
    description: str
    instructions: str
    is_for_model: bool
    """False if its author wants only a person to start it."""


def read_document(path: Path) -> Document:
    """Raises `MalformedSkillError`. A skill with no `name` has that of its folder."""
    text = _text(path)
    if not (opening := _OPENING.match(text)):
        raise MalformedSkillError("it doesn't begin with front matter between two lines of ---")
    if not (closing := _CLOSING.search(text, opening.end())):
        raise MalformedSkillError("its front matter has no closing line of ---")
    fields = _fields(text[: closing.start()])
    name, description = _line(fields, "name") or path.parent.name, _line(fields, "description")
    if not _NAME.fullmatch(name):
        raise MalformedSkillError(f"its name, {name[:80]!r}, must be up to 64 letters, digits and hyphens")
    if not description:
        raise MalformedSkillError("it has no description")
    if not (instructions := text[closing.end() :].strip()):
        raise MalformedSkillError("it has no instructions after its front matter")
    is_for_model = _line(fields, "disable-model-invocation").lower() not in ("true", "yes", "on")
    when = _line(fields, "when_to_use") if isinstance(fields.get("when_to_use"), str) else ""
    return Document(name, f"{description} {when}".rstrip(), instructions, is_for_model)


def _text(path: Path) -> str:
    try:
        if not path.is_file():  # to open a pipe would block
            raise MalformedSkillError("it is not a file, or is a broken link")
        if path.stat().st_size > MAX_BYTES:
            raise MalformedSkillError(f"it has more than {MAX_BYTES:,} bytes")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MalformedSkillError(f"it can't be read ({error.strerror})") from None
    except UnicodeDecodeError:
        raise MalformedSkillError("it is not saved as UTF-8") from None


def _fields(front_matter: str) -> dict[str, object]:
    import yaml  # only those who have skills pay for the import

    if len(front_matter) > MAX_FRONT_MATTER:
        raise MalformedSkillError(f"its front matter has more than {MAX_FRONT_MATTER:,} characters")
    source = _PROSE.sub(r"\1: >\n ", front_matter.replace("\N{NO-BREAK SPACE}", " "))
    try:
        fields = yaml.load(source, yaml.CBaseLoader)  # which builds only strings, lists and dicts
    except yaml.MarkedYAMLError as error:
        # The lines have moved, so their text says more than a number would.
        lines = source.splitlines()
        mark = error.problem_mark if error.problem_mark.line < len(lines) else error.context_mark
        why = f"{error.problem}, at {lines[mark.line if mark and mark.line < len(lines) else -1].strip()[:60]!r}"
        raise MalformedSkillError(f"its front matter is not valid YAML: {why}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise MalformedSkillError(f"its front matter is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(fields, dict):
        raise MalformedSkillError("its front matter has no fields, such as `description: ...`")
    return fields


def _line(fields: dict[str, object], key: str) -> str:
    if not isinstance(value := fields.get(key, ""), str):
        raise MalformedSkillError(f"its {key} must be text, not a {type(value).__name__}; put it in quotes")
    return " ".join(value.split())
