"""Who is asking. A request becomes a principal before its body is read, and only the principal is ever stored."""

import hashlib
import json
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from starlette.exceptions import HTTPException
from starlette.requests import Request

from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.callbacks import awaited

log = get_logger(__name__)

TOKEN_VARIABLE = "WARMLOOP_TOKEN"

_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}


class HttpError(HTTPException):
    """A request that won't be served, and why."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(status, cause, _ADVICE.get(status))


@dataclass(frozen=True)
class Principal:
    """Two requests see the same conversations exactly when their principals are equal as JSON."""

    json: str

    @classmethod
    def of(cls, value: object) -> Self:
        return cls(json.dumps(value, sort_keys=True, separators=(",", ":")))

    @property
    def value(self) -> Any:
        return json.loads(self.json)

    @property
    def name(self) -> str:
        """For the log: a string as it is, and any other principal as JSON."""
        value = self.value
        return "operator" if value is None else value if isinstance(value, str) else self.json

    @cached_property
    def owner(self) -> str:
        return self.scoped("")

    def scoped(self, key: str) -> str:
        return hashlib.sha256(f"{self.json}\n{key}".encode()).hexdigest()


OPERATOR = Principal.of(None)
"""Whoever holds the worker's own token. No hook can return it."""


async def call_hook(name: str, hook: Callable[..., object], *arguments: object) -> object:
    """What a hook of the application's, sync or async, says about a request."""
    try:
        return await awaited(hook(*arguments))
    except HTTPException:
        raise
    except Exception as error:
        raise _unchecked(f"`{name}` raised {type(error).__name__}.") from None


def _unchecked(cause: str) -> HttpError:
    """The server would log an exception's text, which may well quote the credentials."""
    log.error(cause)
    return HttpError(503, "the request's credentials could not be checked")


async def authenticated(hook: Callable[[Request], object], request: Request) -> Principal:
    """An empty value is a refusal too, or all whom the hook doesn't know would get in and share one principal."""
    if not (principal := await call_hook("authenticate", hook, request)):
        raise HttpError(401, "the request's credentials are missing or not valid")
    try:
        return Principal.of(principal)
    except (TypeError, ValueError):
        raise _unchecked("`authenticate` gave a principal that is not JSON.") from None


class BearerToken:
    """The token in the environment, or else the one in a file beside a SQLite database."""

    def __init__(self, database_file: Path | None) -> None:
        self.file: Path | None = None
        token = os.environ.get(TOKEN_VARIABLE)
        if token is None and database_file:
            self.file = Path(f"{database_file}.token")
            token = _read_or_generate(self.file)
        if token is None:
            raise ConfigError(f"set {TOKEN_VARIABLE}: workers on Postgres share no file to keep a token in")
        if not token.strip():
            raise ConfigError(f"{TOKEN_VARIABLE} is empty")
        self._token = token.strip().encode()

    async def __call__(self, request: Request) -> Principal:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and secrets.compare_digest(given.strip().encode("latin-1"), self._token):
            return OPERATOR
        raise HttpError(401, "this needs the worker's token, as `Authorization: Bearer TOKEN`")


def _read_or_generate(file: Path) -> str:
    try:
        file.touch(0o600)
        file.chmod(0o600)
        if not (token := file.read_text("utf-8-sig").strip()):
            file.write_text(token := secrets.token_urlsafe(32))
    except (OSError, ValueError) as error:
        raise ConfigError(f"the token file {file} can't be used: {error}") from error
    return token
