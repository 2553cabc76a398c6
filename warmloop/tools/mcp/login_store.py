"""The file that holds the tokens of `warmloop login`."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache

from mcp.client.oauth import FileOAuthStore, OAuthUnavailableError, StoredTokens, StoreKey, Tokens
from pydantic import ValidationError

from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import data_dir

log = get_logger(__name__)


class Logins(FileOAuthStore):
    """Made by the first login, so that a server that needs none works where nothing can be written."""

    def __init__(self) -> None:
        folder = data_dir() / "logins"  # the cache directory may be deleted or shared
        self._file = folder / "oauth.sqlite3"
        super().__init__(folder, encryption_key=None)

    async def get(self, key: StoreKey) -> str | None:
        with self._naming_the_file():
            return await super().get(key) if os.path.isdir(self._file.parent) else None  # noqa: ASYNC240, PTH112

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None) -> bool:
        with self._naming_the_file():
            return await super().compare_and_set(key, expected, value, ttl)

    async def take_replaced(self, url: str) -> list[Tokens]:
        """Delete and return the tokens that later logins to a server have replaced."""
        key = _replaced_key(url)
        while (stored := await self.get(key)) and not await self.compare_and_set(key, stored, None, None):
            pass
        return [tokens for each in json.loads(stored or "[]") if (tokens := _tokens_in(each))]

    def set_aside_if_damaged(self) -> None:
        """Make way for a new file. It may block."""
        try:
            with closing(sqlite3.connect(f"{self._file.absolute().as_uri()}?mode=rw", uri=True)) as database:
                if database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",):
                    return
        except sqlite3.OperationalError:
            return  # absent, locked or out of reach, which is no damage
        except sqlite3.DatabaseError:
            pass
        with self._naming_the_file():
            kept = self._file.replace(self._file.with_suffix(".damaged"))
        log.warning("%s was damaged, and is now %s. Other servers need a new login too.", self._file, kept.name)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            is_damage = type(error) is sqlite3.DatabaseError
            advice = "; `warmloop login` starts a new one" if is_damage else ""
            raise OAuthUnavailableError(f"the file of logins, {self._file}, can't be used: {cause}{advice}") from None


class OptionalLogins(Logins):
    """For a connection, which may need no login: until it has tokens, a file that fails counts as empty."""

    _had_tokens = False

    async def get(self, key: StoreKey) -> str | None:
        try:
            value = await super().get(key)
        except OAuthUnavailableError as error:
            if self._had_tokens:  # in the middle of a refresh, "empty" would lose the new tokens
                raise
            _warn_once(str(error))
            return None
        self._had_tokens = self._had_tokens or value is not None
        return value


class ReplacingLogins(Logins):
    """For a login, which keeps the tokens that it replaces for the logout to revoke.

    To revoke them at once could end the new login too, as some servers then withdraw the whole grant.
    """

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None) -> bool:
        if key.kind == "tokens" and key.context and _tokens_in(expected) not in (None, _tokens_in(value)):
            replaced = _replaced_key(key.context.server_url)
            while True:
                before = await self.get(replaced)
                after = json.dumps([*json.loads(before or "[]"), expected])
                if await super().compare_and_set(replaced, before, after, None):
                    break
        return await super().compare_and_set(key, expected, value, ttl)


def _replaced_key(url: str) -> StoreKey:
    return StoreKey(kind="replaced_tokens", id=url)


def _tokens_in(stored: str | None) -> Tokens | None:
    try:
        return StoredTokens.model_validate_json(stored).tokens if stored else None
    except ValidationError:
        return None


@cache
def _warn_once(problem: str) -> None:
    log.warning("MCP servers are tried without a login, since %s.", problem)
