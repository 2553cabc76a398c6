"""One server's entry in a config file, in any client's spelling. A restriction is never ignored."""

import json
import os
import re
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import with_home
from warmloop.tools.mcp.jsonc import TWICE
from warmloop.tools.mcp.restrictions import restriction_on
from warmloop.tools.mcp.secrets import is_sensitive
from warmloop.tools.mcp.server import McpServer, OAuth, Transport

log = get_logger(__name__)
T = TypeVar("T")

URL_KEYS = ("httpUrl", "url", "serverUrl")

_TRANSPORTS: dict[str, Transport | None] = {
    "": None,
    "remote": None,
    "stdio": "stdio",
    "local": "stdio",
    "http": "http",
    "streamablehttp": "http",
    "sse": "sse",
}
_VARIABLE = re.compile(r"(?:\$\{(?:env:)?|\{env:)(?P<name>\w+|input:[\w.-]+|/)(?::-(?P<default>[^{}]*))?\}")
_BARE_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)")
_KINDS = {str: "a string", bool: "true or false", list: "a list", dict: "an object"}


class Entry:
    """One server's fields, checked and expanded as they are read. A `ConfigError` says why they can't be used."""

    def __init__(self, file: Path, name: str, fields: object) -> None:
        if fields is TWICE:
            raise ConfigError("it is defined twice")
        if not isinstance(fields, dict):
            raise ConfigError('it must be an object with a "command" or a "url"')
        self._file, self._name = file, name
        self._fields: Json = fields
        self._folder = folder = file.absolute().parent
        self._workspace = folder.parent if folder.name in (".vscode", ".cursor", ".gemini") else folder
        self._variables = {
            "workspaceFolder": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": str(Path.home()),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        self._secrets: list[str] = []

    def server(self) -> McpServer | None:
        """Return the server, or None if the entry switches it off."""
        if self._get(bool, "disabled") or self._get(bool, "enabled", "enable", "isActive") is False:
            return None
        if restriction := restriction_on(self._fields):
            raise ConfigError(restriction)
        transport = self._transport()
        command, args = self._command_line()
        url = self._text(*URL_KEYS)
        if command and url and transport:  # what is left over from an earlier set-up
            command, url = (command, None) if transport == "stdio" else (None, url)
        if url and (unset := _VARIABLE.match(url)):
            raise ConfigError(f"its URL is {unset[0]}")
        if not (command or url) and any(key in self._fields for key in URL_KEYS):
            raise ConfigError("its URL is not filled in")
        if "headersHelper" in self._fields:
            self._warn('has a "headersHelper", which is not run; use "headers", or a function for them in code')
        headers = self._table("headers") if url else {}
        cwd = self._text("cwd") or ("." if self._folder.name == ".vscode" else None)
        return McpServer(
            self._name,
            self._get(str, "description"),
            command=command,
            args=args,
            env=self._env_file() | self._table("env", "environment"),
            cwd=self._path(cwd) if cwd and command else None,
            url=url,
            headers=headers,
            oauth=self._oauth() if url and not _has_credentials(url, headers) else None,
            transport=transport,
            always_load=self._get(bool, "alwaysLoad"),
            secrets=tuple(self._secrets),
        )

    def _transport(self) -> Transport | None:
        kind = self._get(str, "type", "transport", "transportType") or ("http" if self._fields.get("httpUrl") else "")
        kind = re.sub("[-_]", "", kind).lower()
        if kind not in _TRANSPORTS:
            raise ConfigError('"type" must be "stdio", "http" or "sse"')
        return _TRANSPORTS[kind]

    def _command_line(self) -> tuple[str | None, tuple[str, ...]]:
        is_list = isinstance(self._fields.get("command"), list)
        words = self._list("command") if is_list else []
        command = next(iter(words), None) if is_list else self._text("command")
        return command, (*words[1:], *self._list("args"))

    def _oauth(self) -> OAuth | None:
        given = self._fields.get("oauth", self._fields.get("auth") if self._folder.name == ".cursor" else None)
        if given is False or (isinstance(given, dict) and given.get("enabled") is False):
            return None
        if not (given in (None, True) or isinstance(given, dict)):
            raise ConfigError('"oauth" must be an object, or false')
        oauth = Entry(self._file, self._name, given if isinstance(given, dict) else {})
        scopes = oauth._list("scopes") if isinstance(oauth._fields.get("scopes"), list) else None
        port = oauth._expand("callbackPort", oauth._fields.get("callbackPort") or 0).removesuffix(".0")
        if not re.fullmatch("[0-9]{1,5}", port) or int(port) > 65535:
            raise ConfigError('"callbackPort" must be a port number')
        metadata = oauth._text("authServerMetadataUrl") or ""
        secret = oauth._text("clientSecret", "CLIENT_SECRET")
        self._secrets += [secret] if secret else []
        return OAuth(
            config=self._file,
            client_id=oauth._text("clientId", "CLIENT_ID"),
            client_secret=secret,
            client_metadata_url=oauth._text("clientMetadataUrl"),
            issuer=oauth._text("issuer") or re.sub(r"/\.well-known/[\w-]+", "", metadata) or None,
            resource=oauth._text("resource"),
            scopes=tuple((oauth._text("scopes", "scope") or "").split() if scopes is None else scopes),
            redirect_uri=oauth._text("redirectUri") or (f"http://localhost:{port}/callback" if int(port) else None),
            grant=oauth._text("grantType") or "authorization_code",
        )

    def _get(self, kind: type[T], *spellings: str) -> T | None:
        for key in spellings:
            if (value := self._fields.get(key)) in (None, ""):
                continue
            if value is TWICE:
                raise ConfigError(f'"{key}" is defined twice')
            if not isinstance(value, kind):
                raise ConfigError(f'"{key}" must be {_KINDS[kind]}')
            return value
        return None

    def _text(self, *spellings: str) -> str | None:
        return self._expand(spellings[0], self._get(str, *spellings) or "").strip() or None

    def _list(self, key: str) -> list[str]:
        return [self._expand(key, item) for item in self._get(list, key) or ()]

    def _table(self, *spellings: str) -> dict[str, str]:
        table = self._get(dict, *spellings) or {}
        return {name: self._expand(spellings[0], value) for name, value in table.items() if value is not None}

    def _path(self, text: str) -> Path:
        return self._workspace / with_home(text)

    def _env_file(self) -> dict[str, str]:
        if not (name := self._text("envFile")):
            return {}
        from dotenv import dotenv_values  # few configurations have such a file

        try:
            with self._path(name).open(encoding="utf-8-sig") as stream:
                return {key: value for key, value in dotenv_values(stream=stream).items() if value is not None}
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise ConfigError(f'its "envFile" can\'t be read: {reason}') from None

    def _expand(self, key: str, value: object) -> str:
        if isinstance(value, bool | int | float):
            return json.dumps(value)
        if not isinstance(value, str):
            raise ConfigError(f'"{key}" may hold only strings')
        if self._folder.name == ".gemini":  # elsewhere a bare $NAME may be part of a password or a script
            value = _BARE_VARIABLE.sub(r"${\1}", value)
        elif key != "args" and (bare := _BARE_VARIABLE.fullmatch(value)) and bare[1] in os.environ:
            self._warn(f"passes {value} on as written; for the variable's value, write ${{{bare[1]}}}")
        return _VARIABLE.sub(self._substitute, value)

    def _substitute(self, match: re.Match[str]) -> str:
        name, default = match["name"], match["default"]
        if name in self._variables:
            return self._variables[name]
        value = os.environ.get(name)
        if not value and default is not None:
            return default
        if value is None:
            self._warn(f"uses ${{{name}}}, which is not set")
            return match[0]
        if is_sensitive(name, value):
            self._secrets.append(value)
        return value

    def _warn(self, remark: str) -> None:
        log.warning("%s: MCP server %r %s", self._file, self._name, remark)


def _has_credentials(url: str, headers: dict[str, str]) -> bool:
    """Whether the entry has a use of its own for the header that a login's token would take."""
    try:
        return "authorization" in map(str.lower, headers) or "@" in urlsplit(url).netloc
    except ValueError:
        return False
