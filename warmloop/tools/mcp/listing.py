"""Makes tools of what a server lists. Its hints are trusted only where a false one could do no harm."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, TypeAlias

from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.telemetry.logs import get_logger
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp import resources
from warmloop.tools.mcp.listing_file import Listing, ListingFile
from warmloop.tools.mcp.server import McpServer, ToolSettings
from warmloop.tools.tool import Content, Tool

log = get_logger(__name__)

MAX_SELF_PINNED_TOKENS = 10_000
CALL = "tools/call"

Send: TypeAlias = Callable[[str, str, Json], Awaitable[Content]]
"""Takes the method, the tool's name and the arguments."""


class ListedTools:
    """One server's part of the catalog. A tool that didn't change stays the same object. Its methods block."""

    def __init__(self, server: McpServer, catalog: Catalog, send: Send, *, can_ask: bool) -> None:
        self._server, self._catalog, self._send = server, catalog, send
        self._settings = {name.removeprefix(f"mcp__{server.name}__"): each for name, each in server.tools.items()}
        self._by_name: dict[str, tuple[Json, Tool]] = {}
        # A list may be made for one user, and only fixed headers tell a later process whose it is.
        headers = server.headers
        self._file = None if callable(headers) or server.auth else ListingFile(server, headers, can_ask)
        self.listing: Listing | None = None
        self.reader: Tool | None = None
        """The tool that reads the server's resources, if it has any."""

    def restore(self) -> float | None:
        """Enter the cached list, if there is one, and return its age in seconds."""
        if not (cached := self._file and self._file.read()):
            return None
        self._enter(cached[0])
        return cached[1]

    def update(self, listing: Listing) -> None:
        if self._file:
            self._file.write(listing)  # even if unchanged, since the file's age says when to ask again
        self._enter(listing)

    def _enter(self, listing: Listing) -> None:
        if not self.listing or _contents(listing) != _contents(self.listing):
            tools = self._tools(listing)
            if unknown := sorted(self._settings.keys() - self._by_name.keys() - {"*"}):
                log.warning("MCP server %r has settings for tools that it lacks: %s", self._server.name, unknown)
            self._catalog.replace(self._server.name, tools, instructions=listing.instructions)
        self.listing = listing

    def _tools(self, listing: Listing) -> list[Tool]:
        named = [entry for entry in listing.tools if _is_named(entry)]
        if nameless := len(listing.tools) - len(named):
            log.warning("MCP server %r lists %d tools with no name; set aside", self._server.name, nameless)
        offered = [(CALL, entry) for entry in named if _is_for_the_model(entry)]
        if listing.has_resources:
            offered += resources.tools_beside({entry["name"] for entry in named}).items()
        pins = self._pins(entry for _, entry in offered)
        before, self._by_name = self._by_name, {}
        tools = []
        for method, entry in offered:
            pinned = entry["name"] in pins
            known = before.pop(entry["name"], None)
            is_same = known and known[0] == entry and known[1].pinned == pinned
            tools.append(known[1] if known and is_same else self._tool(method, entry, pinned))
            # Of two tools with one name, the catalog keeps the first.
            self._by_name.setdefault(entry["name"], (entry, tools[-1]))
        self.reader = tools[-1] if listing.has_resources else None
        return tools

    def _pins(self, entries: Iterable[Json]) -> set[str]:
        """The application pins what it likes. The server's own pins have a budget, as every request pays for them."""
        pins, declined, seen, room = set(), 0, set(), MAX_SELF_PINNED_TOKENS
        for entry in entries:
            name = entry["name"]
            chosen = self._settings_of(name).get("pinned", self._server.always_load)
            if chosen is None and name not in seen and _at(entry, "_meta", "anthropic/alwaysLoad") is True:
                tokens = estimate_tokens([entry.get(key) for key in ("name", "title", "description", "inputSchema")])
                chosen = tokens <= room
                room -= tokens * chosen
                declined += not chosen
            seen.add(name)
            if chosen:
                pins.add(name)
        if declined:
            message = "MCP server %r asks to pin over %d tokens of tools; %d are left to be found by search"
            log.warning(message, self._server.name, MAX_SELF_PINNED_TOKENS, declined)
        return pins

    def _settings_of(self, name: str) -> ToolSettings:
        return {**self._settings.get("*", {}), **self._settings.get(name, {})}

    def _tool(self, method: str, entry: Json, pinned: bool) -> Tool:
        description = entry.get("description") or entry.get("title")
        settings = self._settings_of(entry["name"])
        needs_a_person = _at(entry, "_meta", "anthropic/requiresUserInteraction") is True
        return Tool(
            entry["name"],
            description if isinstance(description, str) else None,
            entry.get("inputSchema") or {"type": "object"},
            partial(self._send, method, entry["name"]),
            server=self._server.name,
            third_party=True,
            pinned=pinned,
            read_only=settings.get("read_only", _at(entry, "annotations", "readOnlyHint") is True),
            # Only the application can say that an interrupted call may be sent again.
            idempotent=settings.get("idempotent", settings.get("read_only", False)),
            keep_results=settings.get("keep_results", False),
            needs_approval=needs_a_person or settings.get("needs_approval", False),
            timeout=settings.get("timeout"),
        )


def _contents(listing: Listing) -> object:
    return listing.tools, listing.instructions, listing.has_resources


def _is_named(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and bool(entry["name"].strip())


def _is_for_the_model(entry: Json) -> bool:
    """Some tools are only for the server's own user interface, and some run only as tasks, which we can't start."""
    audience = _at(entry, "_meta", "ui", "visibility")
    is_hidden = isinstance(audience, list) and "model" not in audience
    return not is_hidden and _at(entry, "execution", "taskSupport") != "required"


def _at(value: Any, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
