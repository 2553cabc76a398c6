"""Splits a docstring into a description and a note on each parameter.

Only the entries for known parameters are taken out, so whatever isn't recognised stays in the description.
"""

import inspect
import re
from collections.abc import Mapping
from typing import NamedTuple

_SECTIONS = r"((keyword|other) )?(args|arguments|params|parameters)|kwargs"
_HEADER = re.compile(rf"({_SECTIONS}):?", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}|={3,}")
_NAMES = r"(?P<names>[\w*\\`]+(, ?\w+)*)"
_GOOGLE = re.compile(rf"([-*] )?{_NAMES} ?(\((?P<type>.*?)\))? ?:(?P<text>.*)")
_NUMPY = re.compile(rf"{_NAMES}( ?:(?P<type>.*))?(?P<text>)")
_SPHINX = re.compile(
    r"[:@](param|parameter|arg|argument|key|keyword) +((?P<type>[^:]*) )?(?P<names>[\w*\\]+) ?:(?P<text>.*)"
)
_SPHINX_TYPE = re.compile(r"[:@]type +(?P<names>[\w*\\]+) ?:(?P<type>.*)(?P<text>)")
_ONE_LINE_SECTION = re.compile(r"^(\w[\w ]*:)\n +(\S.*)$(?!\n+ )", re.MULTILINE)
_PLAIN_TYPE = re.compile(
    r"(\b(str(ing)?s?|int(eger)?s?|floats?|numbers?|bool(ean)?s?|list|tuple|set|dict|sequence|mapping|iterable"
    r"|array|object|any|none|union|optional|typing|of|or)\b|[][(),.|`\s])*",
    re.IGNORECASE,
)


class Docstring(NamedTuple):
    description: str
    notes: dict[str, str]


def read_docstring(text: str, parameters: Mapping[str, bool]) -> Docstring:
    """Read Google, NumPy or Sphinx style. `parameters` says of each name whether the schema gives its type."""
    lines = text.splitlines()
    kept: list[str] = []
    notes: dict[str, str] = {}
    held: list[str] = []  # a section's header, which is kept only if one of its entries is
    style, indent, at = _SPHINX, 0, 0
    while at < len(lines):
        line, end = lines[at], _end_of_entry(lines, at)
        if section := _section(lines, at):
            style, indent, end = section
            held = lines[at:end]
        elif (entry := _entry(line, style if _indent(line) == indent else _SPHINX)) and all(
            name in parameters for name in _names(entry)
        ):
            for name in _names(entry):
                note = _note(entry, lines[at + 1 : end], parameters[name])
                notes[name] = f"{notes.get(name, '')} {note}".strip()
        elif entry or (line.strip() and style is _GOOGLE and _indent(line) >= indent > 0):
            kept += [*held, *lines[at:end]]
            held = []
        else:
            if line.strip() and (style is not _NUMPY or _is_underlined(lines, at)):
                style, held = _SPHINX, []
            kept.append(line)
            end = at + 1
        at = end
    description = re.sub(r"\n\s*\n", "\n\n", "\n".join(kept)).strip()
    return Docstring(_ONE_LINE_SECTION.sub(r"\1 \2", description), notes)


def _section(lines: list[str], at: int) -> tuple[re.Pattern[str], int, int] | None:
    """If a list of parameters has its header here: the form of its entries, their indent, and their first line."""
    if not _HEADER.fullmatch(lines[at].strip()):
        return None
    if _is_underlined(lines, at):
        return _NUMPY, _indent(lines[at]), at + 2
    first = next((line for line in lines[at + 1 :] if line.strip()), None)
    return None if first is None else (_GOOGLE, _indent(first), at + 1)


def _is_underlined(lines: list[str], at: int) -> bool:
    return at + 1 < len(lines) and bool(_UNDERLINE.fullmatch(lines[at + 1].strip()))


def _entry(line: str, style: re.Pattern[str]) -> re.Match[str] | None:
    entry = style.fullmatch(line.strip()) or _SPHINX_TYPE.fullmatch(line.strip())
    is_header = entry and line[:1].isupper() and not (entry["type"] or entry["text"])  # such as "Returns"
    return None if is_header else entry


def _names(entry: re.Match[str]) -> list[str]:
    return re.findall(r"\w+", entry["names"])


def _end_of_entry(lines: list[str], at: int) -> int:
    """Where the lines that are indented under this one end."""
    end = at + 1
    for number in range(at + 1, len(lines)):
        if lines[number].strip():
            if _indent(lines[number]) <= _indent(lines[at]):
                break
            end = number + 1
    return end


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _note(entry: re.Match[str], rest: list[str], is_typed: bool) -> str:
    text = inspect.cleandoc("\n".join([entry["text"], *rest])).strip()
    kind = (entry["type"] or "").strip()
    # "list of str, optional" repeats the schema. Anything else, such as "cents" or "1-100", may not.
    return text if not kind or (is_typed and _PLAIN_TYPE.fullmatch(kind)) else f"({kind}) {text}"
