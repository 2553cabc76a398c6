"""The tools that an agent can find. A search sees every earlier change, and no change waits for a search."""

from __future__ import annotations

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from types import MappingProxyType
from typing import TYPE_CHECKING

from warmloop.conversation.errors import ConfigError
from warmloop.conversation.memo import Memoizing
from warmloop.conversation.typecheck import check_types
from warmloop.telemetry.logs import get_logger
from warmloop.tools.sdk import SdkTool, from_sdk
from warmloop.tools.search import Embedder, Hit, Ranker
from warmloop.tools.search.embeddings import Embeddings
from warmloop.tools.search.hits import Ranking
from warmloop.tools.search.minilm import MiniLM
from warmloop.tools.tool import Tool, ToolServer

if TYPE_CHECKING:
    from warmloop.tools.search.index import Index
    from warmloop.tools.search.lexicon import Lexicon

log = get_logger(__name__)


@dataclass(eq=False)
class _Contents:
    """One version of a catalog, which forks share until they change. Only `index` is ever assigned."""

    listed: Mapping[str, tuple[Tool, ...]] = field(default_factory=dict)
    instructions: Mapping[str, str] = field(default_factory=dict)
    index: Index | None = None
    indexing: threading.Lock = field(default_factory=threading.Lock)


class Catalog(Memoizing):
    """Tools, searchable by plain words, names and regular expressions.

    `semantic` adds embeddings to the ranking: `True` for a small local model, or your own `Embedder`.
    `ranker` replaces the ranking. `descriptions` says what each server is for, by its name.
    """

    def __init__(
        self,
        tools: Iterable[Tool | ToolServer | SdkTool] = (),
        *,
        semantic: bool | Embedder = False,
        ranker: Ranker | None = None,
        descriptions: Mapping[str, str | None] | None = None,
    ) -> None:
        check_types(Catalog.__init__, ranker=ranker, descriptions=descriptions)
        if semantic and ranker is not None:
            raise ConfigError("A ranker replaces the built-in ranking, so it can't be used with `semantic`.")
        given, self.servers = _sort_out(tools)
        directory: dict[str, str | None] = {tool.server: tool.server_description for tool in given if tool.server}
        directory |= {server.name: server.description for server in self.servers}
        directory |= descriptions or {}
        self.directory: Mapping[str, str | None] = MappingProxyType(dict(sorted(directory.items())))
        """What each configured server is for. It goes into the prefix, so `replace` never changes it."""
        self._ranker = ranker
        self._lexicon = cache(_new_lexicon)  # made at the first search, by this catalog or a fork
        self._own_by_name: dict[str, Tool] = {}
        self._listed_by_name: dict[str, Tool] = {}
        self._own = self._admit(sorted(given, key=lambda tool: tool.third_party), self._own_by_name)
        self._contents = self._configured = _Contents()
        self._changing = threading.Lock()
        self.version = 0
        """Grows with each change."""
        self._embeddings = None
        if semantic:
            self._embeddings = Embeddings(MiniLM() if semantic is True else semantic)
            self._embeddings.request(self._own)

    def __iter__(self) -> Iterator[Tool]:
        """Yield the configured tools, then those of each server, whatever order the servers connected in."""
        return self._tools(self._contents)

    def __len__(self) -> int:
        return len(self._own) + sum(map(len, self._contents.listed.values()))

    def get(self, name: str) -> Tool | None:
        """Return the tool with this id or wire name."""
        with self._changing:
            return self._own_by_name.get(name) or self._listed_by_name.get(name)

    def search(
        self,
        query: str,
        limit: int = 5,
        *,
        server: str | None = None,
        regex: bool = False,
        where: Callable[[Tool], bool] | None = None,
    ) -> list[Tool]:
        """Return up to `limit` tools, best first. Tools that the query names come first, even past `limit`.

        `server` and `where` filter before the limit. With `regex`, the query is an RE2 pattern, and a bad
        one raises `ToolError`. The first search after a change builds the index, so async code should
        call this in a thread.
        """
        return [hit.tool for hit in self.rank(query, limit, server=server, regex=regex, where=where)]

    def rank(
        self,
        query: str,
        limit: int = 5,
        *,
        server: str | None = None,
        regex: bool = False,
        where: Callable[[Tool], bool] | None = None,
    ) -> list[Hit]:
        """Search, and say how well each tool matched."""
        check_types(Catalog.rank, query=query, limit=limit, server=server, regex=regex, where=where)
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}")
        limit = int(min(limit, 2**31))
        return self.shortlist(query, limit, 0, server=server, regex=regex, where=where, learned={}).hits

    def shortlist(
        self,
        query: str,
        limit: int,
        more: int,
        *,
        server: str | None,
        regex: bool,
        where: Callable[[Tool], bool] | None,
        learned: Mapping[str, float],
    ) -> Ranking:
        """Rank for a model's search: the hits, and `more` candidates past `limit`. `learned` has chances, by id."""
        index = self._index()
        if more and self._embeddings:
            self._embeddings.wait_briefly()
        return index.rank(query, limit, more, server, regex, where, learned) if index else Ranking([], [])

    def keyword_matches(self, text: str) -> dict[str, float]:
        """Return, by id, the tools that share most with a text, each with its share of the best score."""
        index = self._index()
        return index.keyword_matches(text) if index else {}

    def replace(self, server: str, tools: Sequence[Tool], instructions: str | None = None) -> None:
        """Make `tools` the current tools of an MCP server. They are indexed when next needed."""
        with self._changing:
            before = self._contents
            for tool in before.listed.get(server, ()):
                for name in {tool.id, tool.wire_name}:
                    del self._listed_by_name[name]
            admitted = self._admit(tools, self._listed_by_name)
            self._contents = _Contents(
                {**before.listed, server: admitted},
                {**before.instructions, server: instructions or ""},
            )
            self.version += 1
        if self._embeddings:
            self._embeddings.request(admitted)

    def instructions(self, server: str) -> str | None:
        """Return what an MCP server said about how to use it."""
        return self._contents.instructions.get(server) or None

    def fork(self) -> Catalog:
        """Return a catalog with the same configuration and own tools, and nothing yet from any server."""
        fork = copy.copy(self)
        fork._listed_by_name = {}
        fork._contents = self._configured
        fork._changing = threading.Lock()
        fork.version = 0
        return fork

    @property
    def is_semantic(self) -> bool:
        return self._embeddings is not None

    def with_embeddings(self) -> Catalog:
        """Return this catalog if it has embeddings, or else one like it that has the built-in model's."""
        if self.is_semantic:
            return self
        return Catalog([*self, *self.servers], semantic=True, ranker=self._ranker, descriptions=self.directory)

    def wait(self) -> None:
        """Block until the current tools are indexed, embeddings included.

        Raises `ConfigError` if the embedder fails. Search still works then, by keywords alone.
        """
        self._index()
        if self._embeddings:
            self._embeddings.wait()

    def _admit(self, tools: Iterable[Tool], by_name: dict[str, Tool]) -> tuple[Tool, ...]:
        """Enter in `by_name`, and return, those of `tools` whose names are free."""
        admitted = []
        for tool in tools:
            names = {tool.id, tool.wire_name}
            if not any(name in by_name or name in self._own_by_name for name in names):
                by_name.update(dict.fromkeys(names, tool))
                admitted.append(tool)
            elif tool.third_party or by_name is self._listed_by_name:
                log.warning("Set aside the tool %r: another tool has that name.", tool.id)
            else:
                raise ConfigError(f"Two tools are named {tool.id!r}. Rename one, or give it another `server`.")
        return tuple(admitted)

    def _tools(self, contents: _Contents) -> Iterator[Tool]:
        return chain(self._own, *(contents.listed[server] for server in sorted(contents.listed)))

    def _index(self) -> Index | None:
        contents = self._contents
        with contents.indexing:
            if contents.index is None and (tools := tuple(self._tools(contents))):
                from warmloop.tools.search.index import Index  # numpy is slow to import

                about = {
                    server: f"{self.directory.get(server) or ''} {contents.instructions.get(server, '')}"
                    for server in (*self.directory, *contents.instructions)
                }
                contents.index = Index(tools, about, self._lexicon(), self._embeddings, self._ranker)
            return contents.index


def _new_lexicon() -> Lexicon:
    from warmloop.tools.search.lexicon import Lexicon  # it imports bm25s, and so numpy

    return Lexicon()


def _sort_out(items: Iterable[object]) -> tuple[list[Tool], tuple[ToolServer, ...]]:
    if isinstance(items, str | Mapping) or not isinstance(items, Iterable):
        raise ConfigError(f"tools must be a list of tools and MCP servers, not a {type(items).__name__}")
    tools = []
    servers: dict[str, ToolServer] = {}
    for item in items:
        if not isinstance(item, ToolServer):
            tools.append(item if isinstance(item, Tool) else _adapt(item))
        elif item.name in servers:
            raise ConfigError(f"Two servers are named {item.name!r}.")
        else:
            servers[item.name] = item
    return tools, tuple(servers.values())


def _adapt(stranger: object) -> Tool:
    if tool := from_sdk(stranger):
        return tool
    if isinstance(stranger, Mapping):
        advice = "Give a definition its handler with Tool(...), and put Anthropic's own tools in api_tools."
    elif isinstance(stranger, list | tuple | Catalog):
        advice = "Unpack it with *."
    elif inspect.isroutine(stranger):
        advice = "Decorate a function with @tool."
    else:
        advice = "Wrap another library's tool in Tool(name, description, schema, handler)."
    what = getattr(stranger, "__name__", f"a {type(stranger).__name__}")
    raise ConfigError(f"Expected a tool or an MCP server, not {what}. {advice}")
