"""Reads the config files of other MCP clients. An entry that can't be used costs no other. No error quotes a value."""

import json
import os
from pathlib import Path

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import with_home
from warmloop.tools.mcp import jsonc
from warmloop.tools.mcp.entry import URL_KEYS, Entry
from warmloop.tools.mcp.restrictions import FileRules
from warmloop.tools.mcp.server import McpServer

log = get_logger(__name__)

MAX_BYTES = 1024 * 1024

_SERVER_TABLES = ("mcpServers", "servers", "mcp.servers", "context_servers")
_ALLOW_LISTS = ("mcp.allowed", "allowMCPServers")
_DENY_LISTS = ("mcp.excluded", "excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers")


def mcp_servers(path: str | os.PathLike[str]) -> list[McpServer]:
    """Read the servers in a file such as `.mcp.json`. An agent runs their commands, so it must be trusted."""
    file = with_home(path)
    try:
        document = jsonc.parse(_read(file))
        entries = _entries(document)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    servers, rules = [], FileRules(_settings(document))
    for name, fields in entries.items():
        try:
            if not _is_switched_off(name, document) and (server := Entry(file, name, fields).server()):
                if restriction := rules.restriction_on(name):
                    raise ConfigError(restriction)
                servers.append(server)
        except ConfigError as error:
            problem = str(error).removeprefix(f"MCP server {name!r}: ")
            log.warning("%s: MCP server %r is left out: %s", file, name, problem)
    return servers


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError("the file is over the limit of 1 MB")
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise ConfigError(f"can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError("is not Unicode text; save it as UTF-8") from None


def _entries(document: object) -> Json:
    """The entries of every table. Of two with one name, that in the earlier table counts."""
    tables: list[Json] = []
    for key in _SERVER_TABLES:
        if (table := _at(document, key)) is jsonc.TWICE:
            raise ConfigError(f"{key!r} is defined twice")
        if isinstance(table, dict):
            tables.append(table)
        elif table is not None and not tables:
            raise ConfigError("the servers must be an object, with each server under its name")
    # OpenCode has them straight under "mcp", and Claude Code's plugins leave out the outer key.
    if loose := _loose_entries(_at(document, "mcp")) or (not tables and _loose_entries(document)):
        tables.append(loose)
    if not tables:
        raise ConfigError('has no "mcpServers" or "servers" object')
    entries: Json = {}
    for table in tables:
        entries |= {name: fields for name, fields in table.items() if name not in entries}
    return entries


def _loose_entries(table: object) -> Json:
    if not (isinstance(table, dict) and any(map(_is_entry, table.values()))):
        return {}
    return {name: fields for name, fields in table.items() if isinstance(fields, dict) or _is_entry(fields)}


def _settings(document: object) -> Json:
    """The top of the file, less any servers that sit there."""
    members = document.items() if isinstance(document, dict) else ()
    return {key: value for key, value in members if value is jsonc.TWICE or not _is_entry(value)}


def _is_entry(fields: object) -> bool:
    return fields is jsonc.TWICE or (isinstance(fields, dict) and any(key in fields for key in ("command", *URL_KEYS)))


def _is_switched_off(name: str, document: object) -> bool:
    """Whether a list of names elsewhere in the file rules the server out."""
    for key in (*_ALLOW_LISTS, *_DENY_LISTS):
        if (names := _at(document, key)) is None:
            continue
        if not isinstance(names, list):
            raise ConfigError(f'the file\'s "{key}" may rule it out, and must be a list of names')
        if (name in names) == (key in _DENY_LISTS):
            return True
    return False


def _at(value: object, path: str) -> object:
    """Follow a dotted path, which VS Code's settings may also write as one key."""
    if not isinstance(value, dict):
        return value if value is jsonc.TWICE else None
    first, _, rest = path.partition(".")
    return value.get(path) if path in value or not rest else _at(value.get(first), rest)
