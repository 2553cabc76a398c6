"""A server is configuration only: making one starts nothing, and printing one shows no secret."""

from __future__ import annotations

import inspect
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict
from urllib.parse import urlsplit

from warmloop.conversation.errors import ConfigError
from warmloop.tools.tool import NeedsApproval, ToolServer

if TYPE_CHECKING:
    import httpx2

Headers: TypeAlias = Mapping[str, str]
Transport: TypeAlias = Literal["stdio", "http", "sse"]


class ServerError(Exception):
    """Why a server is down, as a clause such as "it exited with code 1"."""

    def __init__(self, cause: str, retry_after: float = 0) -> None:
        super().__init__(cause)
        self.retry_after = retry_after
        """The seconds that it asked us to wait."""


@dataclass
class ServerState:
    """What one connection to a server leaves for the next."""

    old_handshake: bool = False
    """Begin with `initialize`. Some servers die of the newer `server/discover`."""
    login_abandoned: bool = False


class ToolSettings(TypedDict, total=False):
    """The options of `Tool` that an application can set on a server's tool, in place of the server's hints."""

    pinned: bool
    read_only: bool
    idempotent: bool
    keep_results: bool
    needs_approval: NeedsApproval
    timeout: float | None


@dataclass(frozen=True, kw_only=True)
class OAuth:
    """How a server from a config file is logged in to: the `oauth` key of its entry."""

    config: Path
    """The file, for the command that a user is told to run."""
    client_id: str | None = None
    client_secret: str | None = field(default=None, repr=False)
    client_metadata_url: str | None = None
    issuer: str | None = None
    resource: str | None = None
    scopes: tuple[str, ...] = ()
    redirect_uri: str | None = None
    grant: str = "authorization_code"

    def __post_init__(self) -> None:
        if self.grant not in ("authorization_code", "client_credentials"):
            raise ConfigError('"grantType" must be "authorization_code" or "client_credentials"')
        if not self.needs_user and not (self.client_id and self.client_secret and self.issuer):
            raise ConfigError('the grant "client_credentials" needs "clientId", "clientSecret" and "issuer"')

    @property
    def needs_user(self) -> bool:
        return self.grant == "authorization_code"


_Kind: TypeAlias = tuple[Any, str]
"""What `isinstance` takes, and the same in words."""
_STRING: _Kind = str, "a string"
_STRING_OR_NONE: _Kind = (str, NoneType), "a string"
_STRINGS: _Kind = Sequence, "a list of strings"
_TABLE: _Kind = Mapping, "a dict"
_FLAG: _Kind = bool, "True or False"
_FIELDS: dict[str, _Kind] = {
    "name": _STRING,
    **dict.fromkeys(("description", "command", "url", "transport"), _STRING_OR_NONE),
    **dict.fromkeys(("args", "secrets"), _STRINGS),
    **dict.fromkeys(("env", "tools"), _TABLE),
    "headers": ((Mapping, Callable), "a dict or a function"),
    "cwd": ((str, os.PathLike, NoneType), "a path"),
    "oauth": ((OAuth, NoneType), 'left to mcp_servers(); in code, give "auth"'),
    "always_load": ((bool, NoneType), "True, False or None"),
    "connect_timeout": ((int, float), "a number"),
    "max_connections": (int, "a whole number"),
}
_TOOL_SETTINGS: dict[str, _Kind] = {
    **dict.fromkeys(("pinned", "read_only", "idempotent", "keep_results"), _FLAG),
    "needs_approval": ((bool, Callable), "True, False or a function"),
    "timeout": ((int, float, NoneType), "a number"),
}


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
    oauth: OAuth | None = field(default=None, repr=False)
    """Set by `mcp_servers`. Without `auth`, it has the tokens from `warmloop login` sent and refreshed."""
    transport: Transport | None = None
    """By default `stdio` for a command, `sse` for a URL that ends in `/sse`, and otherwise `http`."""
    always_load: bool | None = None
    """Pin all of its tools, or none. By default each tool says for itself."""
    tools: Mapping[str, ToolSettings] = field(default_factory=dict, repr=False)
    """Settings for single tools, by name. Those under `"*"` are for all."""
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
        for label, value, (kinds, wanted) in self._typed_values():
            if isinstance(value, str) and kinds is Sequence:
                return f"{label} must be {wanted}, not one string"
            if not isinstance(value, kinds) or (isinstance(value, bool) and wanted.endswith("number")):
                hint = '; to pin one tool, use tools={"NAME": {"pinned": True}}' if label == '"always_load"' else ""
                return f"{label} must be {wanted}, not {type(value).__name__}{hint}"
        return None

    def _typed_values(self) -> Iterator[tuple[str, object, _Kind]]:
        """Yield each field before its items, so that those are reached only if it has the right type."""
        for key, kind in _FIELDS.items():
            yield f'"{key}"', getattr(self, key), kind
        for key, items in (("args", self.args), ("secrets", self.secrets)):
            yield from ((f"{key}[{index}]", item, _STRING) for index, item in enumerate(items))
        for key, table in (("env", self.env), ("headers", {} if callable(self.headers) else self.headers)):
            for name, value in table.items():
                yield f'a name in "{key}"', name, _STRING
                yield f"{key}[{name!r}]", value, _STRING
        for name, settings in self.tools.items():
            yield 'a name in "tools"', name, _STRING
            yield f"tools[{name!r}]", settings, _TABLE
            for key in settings.keys() & _TOOL_SETTINGS.keys():
                yield f"tools[{name!r}][{key!r}]", settings.get(key), _TOOL_SETTINGS[key]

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
        if any("\0" in text for text in (self.command or "", *self.args, *self.env, *self.env.values())):
            return '"command", "args" and "env" must hold no NUL character'
        if callable(self.headers) and self.auth:
            return 'one "auth" would be shared by every identity; have the "headers" function give the token'
        if callable(self.headers) and self.list_as is None:
            return 'all users see one tool list, so give the context that fetches it as "list_as"'
        if not self.connect_timeout > 0 or self.max_connections < 2:
            return '"connect_timeout" must be above 0, and "max_connections" at least 2'
        if self.auth is not None and not (callable(self.auth) or _is_auth(self.auth)):
            return '"auth" must be an httpx2.Auth; a token goes in "headers"'
        return next(filter(None, (_wrong_setting(*each) for each in self.tools.items())), None)


def _is_auth(auth: object) -> bool:
    return isinstance(auth, tuple) or hasattr(auth, "async_auth_flow")


def _wrong_setting(tool: str, settings: ToolSettings) -> str | None:
    if unknown := [key for key in settings if key not in _TOOL_SETTINGS]:
        return f"tools[{tool!r}] has no setting {unknown[0]!r}; it takes {', '.join(_TOOL_SETTINGS)}"
    if (timeout := settings.get("timeout")) is not None and not timeout > 0:
        return f"tools[{tool!r}]['timeout'] must be above 0"
    if inspect.iscoroutinefunction(settings.get("needs_approval")):
        return f"tools[{tool!r}]['needs_approval'] must be a bool or a plain function, not an async one"
    return None


def _is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and bool(parts.hostname) and port != 0
