"""Reads the config files of Claude Code, Claude Desktop, Cursor and VS Code. No error quotes a value."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import json5
from dotenv import dotenv_values

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.mcp.secrets import is_sensitive
from warmloop.tools.mcp.server import McpServer, Transport

log = get_logger(__name__)
T = TypeVar("T")

MAX_BYTES = 1024 * 1024

_TRANSPORTS: dict[str, Transport] = {"stdio": "stdio", "http": "http", "streamablehttp": "http", "sse": "sse"}
_VARIABLE = re.compile(r"\$\{(?:env:)?(?P<name>\w+|input:[\w.-]+|/)(?::-(?P<default>[^{}]*))?\}")
# The parser would drop the backslashes of a Windows path, or read them as tabs and newlines.
_LONE_BACKSLASH = re.compile(r"""\\[^"'/bfnrtu]|"[A-Za-z]:\\""")
# Strings are matched too, so that the // of a URL starts no comment.
_STRING_OR_COMMENT = re.compile(r"""(?P<string>"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?)|//.*|/\*(?s:.*?)(?:\*/|\Z)""")
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


def mcp_servers(path: str | os.PathLike[str]) -> list[McpServer]:
    """Read the servers in a file such as `.mcp.json`. An agent runs their commands, so it must be trusted."""
    file = _with_home(path)
    try:
        entries = _entries(_parse(_read(file)))
        servers = [_Entry(file, name, fields).server() for name, fields in entries.items()]
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    return [server for server in servers if server]


def _with_home(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on a typo such as ~projects)


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError("the file is over the limit of 1 MB")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise ConfigError(f"can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError("is not Unicode text; save it as UTF-8") from None


def _parse(text: str) -> object:
    for match in _STRING_OR_COMMENT.finditer(text):
        if match["string"] and _LONE_BACKSLASH.search(match["string"].replace("\\\\", "")):
            number = text.count("\n", 0, match.start()) + 1
            raise ConfigError(f"line {number} has a lone backslash; write it as \\\\, or use / in a path")
    try:
        return json5.loads(text or "{}", object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ConfigError("is nested too deeply") from None
    except ValueError as error:
        raise ConfigError(re.sub(r"^<string>:(\d+) ", r"line \1 is not valid JSON: ", str(error))) from None


def _without_repeats(members: Iterable[tuple[str, Any]]) -> Json:
    """JSON lets the later of two equal keys win, which would lose a server in silence."""
    pairs = list(members)
    for key, count in Counter(key for key, value in pairs if isinstance(value, dict)).items():
        if count > 1:
            raise ConfigError(f"{key!r} is defined twice")
    return dict(pairs)


def _entries(document: object) -> Json:
    match document:
        case {"mcpServers": entries} | {"servers": entries} | {"mcp": {"servers": entries}}:
            if not isinstance(entries, dict):
                raise ConfigError("the servers must be an object, with each server under its name")
            return entries
        # Claude Code's plugins leave out the outer key.
        case dict() if any(isinstance(v, dict) and ("command" in v or "url" in v) for v in document.values()):
            return {name: fields for name, fields in document.items() if isinstance(fields, dict)}
    raise ConfigError('has no "mcpServers" or "servers" object')


class _Entry:
    """One server's fields, checked and expanded as they are read."""

    def __init__(self, file: Path, name: str, fields: object) -> None:
        self._file, self._name = file, name
        if not isinstance(fields, dict):
            raise self._error('it must be an object with a "command" or a "url"')
        self._fields: Json = fields
        folder = file.absolute().parent
        self._workspace = folder.parent if folder.name in (".vscode", ".cursor") else folder
        self._variables = {
            "workspaceFolder": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        self._secrets: list[str] = []

    def server(self) -> McpServer | None:
        if self._get("disabled", bool) or self._get("enabled", bool) is False:
            return None
        kind = re.sub("[-_]", "", self._get("type", str) or self._get("transport", str) or "").lower()
        if kind == "ws":
            log.warning("%s: MCP server %r is left out: WebSocket is not supported", self._file, self._name)
            return None
        if kind and kind not in _TRANSPORTS:
            raise self._error('"type" must be "stdio", "http" or "sse"')
        url, cwd = self._text("url"), self._text("cwd")
        if url and (unset := _VARIABLE.match(url)):
            log.warning("%s: MCP server %r is left out: its URL is %s", self._file, self._name, unset[0])
            return None
        return McpServer(
            self._name,
            self._get("description", str),
            command=self._text("command"),
            args=tuple(self._expand("args", item) for item in self._get("args", list) or ()),
            env=self._env_file() | self._table("env"),
            cwd=self._path(cwd) if cwd else None,
            url=url,
            headers=self._table("headers") if url else {},
            transport=_TRANSPORTS.get(kind),
            always_load=self._get("alwaysLoad", bool),
            secrets=tuple(self._secrets),
        )

    def _get(self, key: str, kind: type[T]) -> T | None:
        value = self._fields.get(key)
        if value is None or isinstance(value, kind):
            return value
        raise self._error(f'"{key}" must be {_KINDS[kind]}')

    def _text(self, key: str) -> str | None:
        value = self._get(key, str)
        return value and self._expand(key, value).strip()

    def _table(self, key: str) -> dict[str, str]:
        table = self._get(key, dict) or {}
        return {name: self._expand(key, value) for name, value in table.items() if value is not None}

    def _path(self, text: str) -> Path:
        return self._workspace / _with_home(text)

    def _env_file(self) -> dict[str, str]:
        if not (name := self._text("envFile")):
            return {}
        try:
            with self._path(name).open(encoding="utf-8-sig") as stream:
                return {key: value for key, value in dotenv_values(stream=stream).items() if value is not None}
        except (OSError, UnicodeDecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise self._error(f'its "envFile" can\'t be read: {reason}') from None

    def _expand(self, key: str, value: object) -> str:
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise self._error(f'"{key}" may hold only strings')
        return _VARIABLE.sub(self._substitute, value)

    def _substitute(self, match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if name in self._variables:
            return self._variables[name]
        value = os.environ.get(name)
        if not value and default is not None:
            return default
        if value is None:
            log.warning("%s: MCP server %r uses ${%s}, which is not set", self._file, self._name, name)
            return match[0]
        if is_sensitive(name, value):
            self._secrets.append(value)
        return value

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"MCP server {self._name!r}: {problem}")
