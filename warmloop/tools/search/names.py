"""A word counts as a tool's name only where it can't be an ordinary word of a sentence."""

import re
from collections.abc import Collection, Iterable, Sequence

from warmloop.tools.tool import Tool

LIST_SEPARATOR = re.compile(r"[,;\n]")
TOKEN = re.compile(r"[\w-]+(?:[./]+[\w-]+)*", re.ASCII)
IDENTIFIER = re.compile(r"[^\W_][_./-]+[^\W_]|[a-z0-9][A-Z]")
BACKTICKED = re.compile(r"`([^`]+)`")


class Names:
    """Tools by id, wire name, bare name and `server/name`, in any case."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        self._rows: dict[str, tuple[int, ...]] = {}  # lists would each add to the garbage collector's work
        for row, tool in enumerate(tools):
            names = [tool.id, tool.wire_name, tool.name]
            if tool.server:
                names.append(f"{tool.server}/{tool.name}")
            for name in {name.strip().casefold() for name in names}:
                self._rows[name] = (*self._rows.get(name, ()), row)

    def mentioned(self, query: str) -> dict[str, Sequence[int]]:
        """Return each name in `query`, with the rows of the tools that it may mean."""
        tokens = TOKEN.findall(query)
        names = [token for token in tokens if IDENTIFIER.search(token)]
        if names and self._all_known(tokens):
            names = tokens
        items = [item.strip(" \t\r\"'") for item in LIST_SEPARATOR.split(query.removeprefix("select:"))]
        if self._all_known(item for item in items if item and not IDENTIFIER.search(item)):
            names = items + names
        words = {token.casefold() for token in tokens}
        return {
            name: self._narrowed(self._rows[name.casefold()], words - {name.casefold()})
            for name in dict.fromkeys([query.strip(), *names, *BACKTICKED.findall(query)])
            if name and name.casefold() in self._rows
        }

    def _all_known(self, names: Iterable[str]) -> bool:
        return all(name.casefold() in self._rows for name in names)

    def _narrowed(self, rows: Sequence[int], words: Collection[str]) -> Sequence[int]:
        """Of several tools with one name, keep those whose server the query also names, if it names any."""
        return [row for row in rows if (self._tools[row].server or "").casefold() in words] or rows


def without_names(query: str, names: Iterable[str]) -> str:
    """Return what else the query asks for. A name that is also an ordinary word may be meant as one."""
    for name in sorted(filter(IDENTIFIER.search, names), key=len, reverse=True):
        query = query.replace(name, " ")
    return query.removeprefix("select:")
