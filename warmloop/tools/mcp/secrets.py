"""Whatever a server or a library says about a fault passes through here before anyone reads it.

Nothing marks a secret in a config, so this errs towards hiding: a value is spared only if it is
short, a path that exists, or an argument that looks like no credential.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import TypeVar

from warmloop.telemetry.redaction import Redactor, credentials_in
from warmloop.tools.mcp.server import Headers, McpServer

T = TypeVar("T")

_SECRET_NAME = re.compile(r"token|key|secret|pass|pwd|auth|credential|cookie|header", re.IGNORECASE)
_IN_URL = re.compile(r"://(?:[^/:@\s]*:)?([^/\s]+)@|[?&;]([^=&;\s]+)=([^&;#\s]+)")
_RANDOM_LOOKING = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=-]{16,}")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_SHORTEST = 4
_SHORTEST_UNNAMED = 8


class Secrets(Redactor):
    """The values in one server's config, and one identity's headers, that nobody may be shown."""

    def __init__(self, server: McpServer, headers: Headers) -> None:
        super().__init__(secrets_of(server, headers))

    def line(self, text: str, limit: int = 400) -> str:
        """Return the end of `text` as one printable line without secrets."""
        hidden = self.hide(_TERMINAL_CODE.sub("", text))
        line = " ".join("".join(c if c.isprintable() else " " for c in hidden).split())
        return line if len(line) <= limit else "..." + line[-limit:]


class Tokens(Redactor):
    """The tokens that a login or an `auth` has used. Unlike a guessed secret, these are hidden in every answer."""

    def __init__(self, authorizations: Iterable[str]) -> None:
        super().__init__(token for each in authorizations for token in credentials_in({"authorization": each}))

    def hide_in(self, value: T) -> T:
        """Return plain data with no token in its strings or keys. It may block."""
        if not (self._spellings and self.appear_in(text := json.dumps(value))):
            return value
        hidden: T = json.loads(_JSON_STRING.sub(lambda string: json.dumps(self.hide(json.loads(string[0]))), text))
        return hidden


def secrets_of(server: McpServer, headers: Headers) -> set[str]:
    return {value for value in _candidates(server, headers) if len(value) >= _SHORTEST}


def is_sensitive(name: str, value: str) -> bool:
    """Whether the value of a variable or a header should be treated as a secret."""
    long_enough = len(value) >= _SHORTEST_UNNAMED or bool(_SECRET_NAME.search(name))
    return long_enough and not os.path.exists(value)  # noqa: PTH110 (Path.exists raises on a long value)


def _candidates(server: McpServer, headers: Headers) -> Iterator[str]:
    yield from server.secrets
    named = [*server.env.items(), *headers.items()]
    for before, argument in pairwise(["", *server.args]):
        name, separator, value = argument.partition("=")
        if separator and _SECRET_NAME.search(name):
            named.append((name, value))
        elif before.startswith("-") and _SECRET_NAME.search(before) and not argument.startswith("-"):
            named.append((before, argument))
    for name, value in named:
        if is_sensitive(name, value):
            yield value
            # The token of "Bearer TOKEN", or one line of a key file, may be quoted alone.
            yield from value.split()[1:][-1:]
            yield from (word for word in value.split() if _RANDOM_LOOKING.match(word))
    for text in (server.url or "", *server.args, *server.env.values()):
        for password, name, parameter in _IN_URL.findall(text):
            if password or is_sensitive(name, parameter):
                yield password or parameter
        if not os.path.exists(text):  # noqa: PTH110
            yield from (part for part in re.split(r"[/=?\s]", text) if _RANDOM_LOOKING.fullmatch(part))
