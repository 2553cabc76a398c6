"""A tool is tokenised once, however often the catalog around it changes. Its terms are kept as numbers."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

from warmloop.tools.search import fields
from warmloop.tools.search.terms import Tokeniser
from warmloop.tools.tool import Tool

REMEMBERED_BYTES = 2_000_000  # of words, while tools are being read


class Document(NamedTuple):
    """The numbers of a tool's terms, by where they stand. Packed, they take half the memory of tuples."""

    name: bytes
    server: bytes
    description: bytes
    arguments: bytes


def pack(numbers: Iterable[int]) -> bytes:
    return array("I", numbers).tobytes()


def unpack(packed: bytes) -> Sequence[int]:
    return array("I", packed)


def numbering() -> defaultdict[str, int]:
    """Return a mapping that gives each new term the next number. Zero is for padding, which no query has."""
    return defaultdict(count(1).__next__, {"": 0})


class Lexicon:
    """The terms of the tools that a catalog and its forks have held."""

    def __init__(self) -> None:
        self._reading = threading.Lock()
        self._forget()

    def read(self, tools: Sequence[Tool]) -> tuple[list[Document], dict[str, int]]:
        """Return each tool's document, and the number of each term. Some terms may be in none of these tools."""
        with self._reading:
            # Numbers are never reused, so start again once most of the tools that they were given for are gone.
            if self._tools_read > 2 * max(len(self._documents), len(tools)):
                self._forget()
            tokeniser = Tokeniser(lambda terms: pack(map(self._numbers.__getitem__, terms)), REMEMBERED_BYTES)
            return [self._documents.get(tool) or self._add(tool, tokeniser) for tool in tools], dict(self._numbers)

    def _add(self, tool: Tool, tokeniser: Tokeniser[bytes]) -> Document:
        self._tools_read += 1
        document = self._documents[tool] = Document(
            b"".join(tokeniser.words(tool.name[: fields.MAX_CHARS])),
            b"".join(tokeniser.words(tool.server or "")),
            b"".join(tokeniser.words(fields.description(tool))),
            # A schema repeats its words for each field, which makes it no more about them.
            pack([*set(unpack(b"".join(tokeniser.words(fields.arguments(tool)))))]),
        )
        return document

    def _forget(self) -> None:
        self._numbers = numbering()
        self._documents: WeakKeyDictionary[Tool, Document] = WeakKeyDictionary()
        self._tools_read = 0
