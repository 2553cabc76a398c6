"""A word counts as a tool's name only where it can't be an ordinary word of a sentence."""

import re
from collections.abc import Sequence

from warmloop.tools.tool import Tool

LIST_SEPARATOR = re.compile(r"[,;\n]")
TOKEN = re.compile(r"[\w./-]+", re.ASCII)
IDENTIFIER = re.compile(r"[^\W_][_./-]+[^\W_]|[a-z0-9][A-Z]")
BACKTICKED = re.compile(r"`([^`]+)`")


class Names:
    """Tools by id, wire name, bare name and `server/name`, in any case."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._rows: dict[str, list[int]] = {}
        for row, tool in enumerate(tools):
            names = [tool.id, tool.wire_name, tool.name]
            if tool.server:
                names.append(f"{tool.server}/{tool.name}")
            for name in {name.strip().casefold() for name in names}:
                self._rows.setdefault(name, []).append(row)

    def mentioned(self, query: str) -> list[list[int]]:
        """Return, for each name in `query`, the rows of the tools that bear it."""
        tokens = [token.strip("./") for token in TOKEN.findall(query)]
        names = [token for token in tokens if IDENTIFIER.search(token)]
        if names and self._all_known(tokens):
            names = tokens
        items = [item.strip(" \t\r\"'") for item in LIST_SEPARATOR.split(query)]
        if self._all_known([item for item in items if item and item not in names]):
            names = items + names
        folded = dict.fromkeys(
            name.casefold() for name in [query.strip(), *names, *BACKTICKED.findall(query)]
        )
        return [self._rows[name] for name in folded if name and name in self._rows]

    def _all_known(self, names: Sequence[str]) -> bool:
        return all(name.casefold() in self._rows for name in names)
