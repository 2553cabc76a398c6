"""The cache only saves time: where it can't be read or written, vectors are made again."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from hashlib import sha256

from warmloop.telemetry.logs import get_logger
from warmloop.tools.cache import cache_dir

log = get_logger(__name__)


class VectorCache:
    """One model's vectors by their text, in a SQLite file that processes share. It holds no text itself."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._path = cache_dir() / "vectors.sqlite"
        self._usable = True

    def read(self, texts: Sequence[str]) -> dict[str, bytes]:
        """Return the vectors of those of `texts` that are cached."""
        by_key = {self._key(text): text for text in texts}
        marks = ", ".join("?" * len(by_key))
        rows = self._execute(f"SELECT key, vector FROM vectors WHERE key IN ({marks})", list(by_key))
        return {by_key[key]: vector for key, vector in rows}

    def write(self, vectors: Mapping[str, bytes]) -> None:
        """Keep the vectors of these texts."""
        marks = ", ".join(["(?, ?)"] * len(vectors))
        values = [value for text, vector in vectors.items() for value in (self._key(text), vector)]
        self._execute(f"INSERT OR REPLACE INTO vectors VALUES {marks}", values)

    def _key(self, text: str) -> bytes:
        return sha256(f"{self._model}\0{text}".encode(errors="replace")).digest()

    def _execute(self, statement: str, values: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
        import sqlite3  # only semantic search needs it

        if not self._usable or not values:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
                return database.execute(statement, values).fetchall()
        except (OSError, sqlite3.Error) as error:
            log.warning("Embeddings are not being cached, as %s can't be used: %s", self._path, error)
            self._usable = False
            return []
