"""A server's tool list outlives its connections: in the catalog for this process, on disk for the next."""

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from warmloop.conversation.encoding import Json, to_bytes
from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import cache_dir
from warmloop.tools.catalog import Catalog
from warmloop.tools.mcp.secrets import Secrets
from warmloop.tools.mcp.server import Headers, McpServer
from warmloop.tools.tool import Content, Tool

log = get_logger(__name__)

FRESH_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Listing:
    """What a server says of itself. The tools are as it sent them, well formed or not."""

    tools: list[Any]
    instructions: str | None


class ListedTools:
    """One server's part of the catalog. A tool that didn't change stays the same object. Its methods block."""

    def __init__(self, server: McpServer, catalog: Catalog, call: Callable[[str, Json], Awaitable[Content]]) -> None:
        self._server, self._catalog, self._call = server, catalog, call
        self._by_name: dict[str, tuple[Json, Tool]] = {}
        # A list may be made for one user, and only fixed headers tell a later process whose it is.
        self._file = None if callable(server.headers) or server.auth else ListingFile(server, server.headers)
        self.listing: Listing | None = None

    def restore(self) -> bool:
        """Enter the cached list, if there is one, and say whether it is recent."""
        cached, fresh = self._file.read() if self._file else (None, False)
        if cached:
            self._enter(cached)
        return fresh

    def update(self, listing: Listing) -> None:
        if self._file:
            self._file.write(listing)  # even if unchanged, since the file's age says when to ask again
        self._enter(listing)

    def _enter(self, listing: Listing) -> None:
        if listing == self.listing:
            return
        named = [entry for entry in listing.tools if _is_named(entry)]
        if nameless := len(listing.tools) - len(named):
            log.warning("MCP server %r lists %d tools with no name; set aside", self._server.name, nameless)
        before, self._by_name = self._by_name, {}
        tools = []
        for entry in named:
            known = before.pop(entry["name"], None)
            tools.append(known[1] if known and known[0] == entry else self._tool(entry))
            # Of two tools with one name, the catalog keeps the first.
            self._by_name.setdefault(entry["name"], (entry, tools[-1]))
        self._catalog.replace(self._server.name, tools, instructions=listing.instructions)
        self.listing = listing

    def _tool(self, entry: Json) -> Tool:
        description = entry.get("description") or entry.get("title")
        read_only = _flag(entry, "annotations", "readOnlyHint")
        pinned = self._server.always_load
        return Tool(
            entry["name"],
            description if isinstance(description, str) else None,
            entry.get("inputSchema") or {"type": "object"},
            partial(self._call, entry["name"]),
            server=self._server.name,
            third_party=True,
            pinned=_flag(entry, "_meta", "anthropic/alwaysLoad") if pinned is None else pinned,
            read_only=read_only,
            idempotent=read_only or _flag(entry, "annotations", "idempotentHint"),
        )


def _is_named(entry: object) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("name"), str) and bool(entry["name"].strip())


def _flag(entry: Json, group: str, name: str) -> bool:
    return isinstance(entry.get(group), dict) and entry[group].get(name) is True


class ListingFile:
    """The cached listing of one configuration. A damaged or unwritable cache only costs a start-up.

    Each tool has its own line, since parsing or writing one large JSON value would hold the GIL throughout.
    """

    def __init__(self, server: McpServer, headers: Headers) -> None:
        folder = os.path.abspath(server.cwd or ".") if server.command else None  # noqa: PTH100
        where = [server.command, list(server.args), folder, server.url]
        identity = [server.name, where, sorted(server.env.items()), sorted(headers.items())]
        self._path = cache_dir() / "mcp" / f"{hashlib.sha256(to_bytes(identity)).hexdigest()[:32]}.jsonl"
        self._secrets = Secrets(server, headers)

    def read(self) -> tuple[Listing | None, bool]:
        """Return the listing, if there is one, and whether it is recent."""
        with suppress(OSError, ValueError, RecursionError), self._path.open("rb") as lines:
            match [json.loads(line) for line in lines]:
                # With no tools the server would never be called, and so never asked again.
                case [*tools, {"end": True, "instructions": str() | None as instructions}] if tools:
                    age = time.time() - self._path.stat().st_mtime
                    return Listing(tools, instructions), age < FRESH_SECONDS
        return None, False

    def write(self, listing: Listing) -> None:
        lines = [to_bytes(each) for each in (*listing.tools, {"end": True, "instructions": listing.instructions})]
        with suppress(OSError):
            if any(self._secrets.appear_in(line.decode()) for line in lines):
                self._path.unlink()
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, "draft")
                draft.touch(mode=0o600)
                draft.write_bytes(b"\n".join(lines))
                draft.replace(self._path)
