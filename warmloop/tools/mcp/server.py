"""A server is configuration only: making one starts nothing, and printing one shows no secret."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import urlsplit

from warmloop.conversation.errors import ConfigError
from warmloop.tools.tool import ToolServer

if TYPE_CHECKING:
    import httpx2

Headers: TypeAlias = Mapping[str, str]
Transport: TypeAlias = Literal["stdio", "http", "sse"]


class ServerError(Exception):
    """Why a server is down, as a clause such as "it exited with code 1"."""


@dataclass(frozen=True, eq=False)
class McpServer(ToolServer):
    """An MCP server: a `command` to start, or a `url` to reach."""

    name: str
    description: str | None = None
    """What its tools are for. The model reads this in the directory."""
    _: KW_ONLY
    command: str | None = field(default=None, repr=False)
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to the few variables that a server inherits, such as `PATH` and `HOME`."""
    cwd: str | Path | None = field(default=None, repr=False)
    url: str | None = field(default=None, repr=False)
    headers: Headers | Callable[[Any], Headers | Awaitable[Headers]] = field(default_factory=dict, repr=False)
    """Or a function of the run's context. Each distinct result then has a connection of its own."""
    auth: httpx2.Auth | None = field(default=None, repr=False)
    """Any auth that the MCP SDK takes, its OAuth providers included."""
    transport: Transport | None = None
    """By default `stdio` for a command, `sse` for a URL that ends in `/sse`, and otherwise `http`."""
    always_load: bool | None = None
    """Pin all of its tools, or none. By default each tool says for itself."""
    connect_timeout: float = 60
    """Seconds to start, log in and list the tools."""
    list_as: object = field(default=None, repr=False)
    """With a function for `headers`: the context that lists the tools, for all users alike."""
    max_connections: int = 64
    """With a function for `headers`: how many identities are connected at once."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """More values to keep out of errors, logs and the cache, beyond those recognised in the fields above."""

    def __post_init__(self) -> None:
        if problem := self._wrong_type() or self._problem():
            raise ConfigError(f"MCP server {self.name!r}: {problem}")
        if self.transport is None:
            legacy = urlsplit(self.url or "").path.rstrip("/").endswith("/sse")
            object.__setattr__(self, "transport", "stdio" if self.command else "sse" if legacy else "http")

    def _wrong_type(self) -> str | None:
        """Catches a `Path`, a port number, or the None of an unset variable, without quoting the value."""
        values: list[tuple[str, object]] = [('"command"', self.command or ""), ('"url"', self.url or "")]
        for key, items in (("args", self.args), ("secrets", self.secrets)):
            if isinstance(items, str):
                return f'"{key}" must be a list of strings, not one string'
            values += [(f"{key}[{index}]", item) for index, item in enumerate(items)]
        for key, table in (("env", self.env), ("headers", {} if callable(self.headers) else self.headers)):
            values += [(f"{key}[{name!r}]", value) for name, value in table.items()]
        for label, value in values:
            if not isinstance(value, str):
                return f"{label} must be a string, not {type(value).__name__}"
        return None

    def _problem(self) -> str | None:
        if not self.name.strip() or not self.name.isprintable():
            return "its name must be printable, and not empty"
        if bool(self.command) == bool(self.url):
            return 'give it either a "command" or a "url"'
        if self.transport not in ((None, "stdio") if self.command else (None, "http", "sse")):
            return f"the transport {self.transport!r} does not go with a {'command' if self.command else 'url'}"
        if self.url and not _is_http(self.url):
            return '"url" must be an http:// or https:// address'
        if self.command and (self.headers or self.auth):
            return '"headers" and "auth" need a "url"; a command takes its credentials in "env"'
        if callable(self.headers) and self.auth:
            return 'one "auth" would be shared by every identity; have the "headers" function give the token'
        if callable(self.headers) and self.list_as is None:
            return 'all users see one tool list, so give the context that fetches it as "list_as"'
        if self.connect_timeout <= 0 or self.max_connections < 2:
            return '"connect_timeout" must be above 0, and "max_connections" at least 2'
        return None


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname)
