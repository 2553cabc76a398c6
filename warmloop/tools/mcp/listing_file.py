"""A server's tool list on disk, for the next process. A damaged or unwritable file only costs a start-up."""

import hashlib
import json
import os
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from warmloop.conversation.encoding import to_bytes
from warmloop.tools.cache import cache_dir
from warmloop.tools.mcp.secrets import Secrets
from warmloop.tools.mcp.server import Headers, McpServer


@dataclass(frozen=True)
class Listing:
    """What a server says of itself. The tools are as it sent them, well formed or not."""

    tools: list[Any]
    instructions: str | None
    has_resources: bool = False
    ttl: float | None = None
    """The seconds for which it says that the list holds."""
    old_handshake: bool = False
    is_personal: bool = False
    """It was fetched with a login, and may differ under the next."""


class ListingFile:
    """The cached listing of one configuration.

    Each tool has its own line, since parsing or writing one large JSON value would hold the GIL throughout.
    """

    def __init__(self, server: McpServer, headers: Headers, can_ask: bool) -> None:
        folder = os.path.abspath(server.cwd or ".") if server.command else None  # noqa: PTH100
        where = [server.command, list(server.args), folder, server.url]
        # A server may list more tools to a client that takes questions.
        identity = [server.name, where, can_ask, sorted(server.env.items()), sorted(headers.items())]
        self._path = cache_dir() / "mcp" / f"{hashlib.sha256(to_bytes(identity)).hexdigest()[:32]}.jsonl"
        self._secrets = Secrets(server, headers)

    def read(self) -> tuple[Listing, float] | None:
        """Return the listing, if there is one, and its age in seconds."""
        with suppress(OSError, ValueError, RecursionError), self._path.open("rb") as lines:
            match [json.loads(line) for line in lines]:
                # With no tools the server would never be called, and so never asked again.
                case [*tools, [str() | None as said, bool(resources), float() | None as ttl, bool(old)]] if tools:
                    return Listing(tools, said, resources, ttl, old), time.time() - self._path.stat().st_mtime
        return None

    def write(self, listing: Listing) -> None:
        end = [listing.instructions, listing.has_resources, listing.ttl, listing.old_handshake]
        lines = [to_bytes(each) for each in (*listing.tools, end)]
        with suppress(OSError):
            if listing.is_personal or any(self._secrets.appear_in(line.decode()) for line in lines):
                self._path.unlink()
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
                draft = Path(folder, "draft")
                draft.touch(mode=0o600)
                draft.write_bytes(b"\n".join(lines))
                draft.replace(self._path)
