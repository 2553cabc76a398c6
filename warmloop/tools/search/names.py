"""A word counts as a tool's name only where it can't be an ordinary word of a sentence."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from warmloop.tools.tool import Tool

LIST_SEPARATOR = re.compile(r"[,;\n]")
TOKEN = re.compile(r"[\w-]+(?:[./]+[\w-]+)*", re.ASCII)
IDENTIFIER = re.compile(r"[^\W_][_./-]+[^\W_]|[a-z0-9][A-Z]")
BACKTICKED = re.compile(r"`([^`]+)`")


def _spellings(tool: Tool) -> list[str]:
    qualified = f"{tool.server}/{tool.name}" if tool.server else tool.name
    return [name.strip().casefold() for name in (tool.id, tool.wire_name, tool.name, qualified)]


class Names:
    """Tools by id, wire name, bare name and `server/name`, in any case. Only the names' hashes are kept."""

    def __init__(self, tools: Sequence[Tool]) -> None:
        self._tools = tools
        hashes = np.fromiter((hash(name) for tool in tools for name in _spellings(tool)), np.int64)
        order = hashes.argsort(kind="stable")
        self._hashes = hashes[order]
        self._rows = order // (len(hashes) // len(tools))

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
            name: self._narrowed(rows, words - {name.casefold()})
            for name in dict.fromkeys([query.strip(), *names, *BACKTICKED.findall(query)])
            if (rows := self.named(name))
        }

    def named(self, name: str) -> list[int]:
        name = name.casefold()
        alike = self._rows[self._hashes.searchsorted(hash(name)) : self._hashes.searchsorted(hash(name), "right")]
        return [row for row in dict.fromkeys(alike.tolist()) if name in _spellings(self._tools[row])]

    def _all_known(self, names: Iterable[str]) -> bool:
        return all(map(self.named, dict.fromkeys(names)))

    def _narrowed(self, rows: Sequence[int], words: Collection[str]) -> Sequence[int]:
        """Of several tools with one name, keep those whose server the query also names, if it names any."""
        return [row for row in rows if (self._tools[row].server or "").casefold() in words] or rows


def is_only_names(query: str, names: Collection[str]) -> bool:
    """Say whether the query just loads tools. A name that is also an ordinary word may be meant as one."""
    return bool(names) and not any(map(str.isalnum, without_names(query, names)))


def without_names(query: str, names: Iterable[str]) -> str:
    """Return what else the query asks for. A name that is also an ordinary word may be meant as one."""
    for name in sorted(filter(IDENTIFIER.search, names), key=len, reverse=True):
        query = query.replace(name, " ")
    return query.removeprefix("select:")
