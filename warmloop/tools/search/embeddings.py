"""Vectors are made in the background and kept on disk. Requesting them never blocks."""

import threading
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.logs import get_logger
from warmloop.tools.search import fields
from warmloop.tools.search.plugins import Embedder
from warmloop.tools.search.vector_cache import VectorCache
from warmloop.tools.tool import Tool

log = get_logger(__name__)

BATCH = 64
BRIEF_WAIT_SECONDS = 10


class Embeddings:
    """The vectors of the tools that are still in use, as float32 bytes of unit length."""

    def __init__(self, embedder: Embedder) -> None:
        if not isinstance(embedder, Embedder):
            raise ConfigError("`semantic` must be True, False or an object with `name` and `embed(texts)`.")
        self.embedder = embedder
        self.vectors: WeakKeyDictionary[Tool, bytes] = WeakKeyDictionary()
        self._cache = VectorCache(embedder.name)
        self._pending: WeakSet[Tool] = WeakSet()  # a tool that is replaced in time is never embedded
        self._running = False
        self._worker: threading.Thread | None = None
        self._deadline = 0.0
        self._queueing = threading.Lock()
        self._embedding = threading.Lock()

    def request(self, tools: Iterable[Tool]) -> None:
        """Have `tools` embedded in the background."""
        with self._queueing:
            self._pending.update(tool for tool in tools if tool not in self.vectors)
            if self._pending and not self._running:
                worker = threading.Thread(target=self._work, name="warmloop-embeddings", daemon=False)
                worker.start()
                self._running, self._worker, self._deadline = True, worker, time.monotonic() + BRIEF_WAIT_SECONDS

    def wait_briefly(self) -> None:
        """Wait for background work that began a moment ago, since a short program may make only one search."""
        if self._worker:
            self._worker.join(max(self._deadline - time.monotonic(), 0))

    def wait(self) -> None:
        """Block until every requested tool is embedded, and try again what failed before."""
        try:
            while self._embed_batch():
                pass
        except Exception as error:
            raise ConfigError(f"The embedder {self.embedder.name} failed: {error}") from error

    def embed(self, texts: Sequence[str]) -> list[bytes]:
        """Embed `texts` now, past the cache."""
        import numpy as np

        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON allows lone surrogates
        matrix = np.asarray(self.embedder.embed(texts), np.float32)
        if matrix.ndim != 2 or len(matrix) != len(texts) or not np.isfinite(matrix).all():
            raise ValueError("it must return one vector of finite numbers for each text")
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        return [vector.tobytes() for vector in matrix / np.maximum(lengths, np.float32(1e-12))]

    def _work(self) -> None:
        # A daemon thread that is stopped inside native code aborts the process, so this one stops itself.
        while threading.main_thread().is_alive():
            try:
                self._embed_batch()
            except Exception as error:
                log.warning(
                    "The embedder %s failed with %s, so search uses keywords alone. Catalog.wait() says why.",
                    self.embedder.name,
                    type(error).__name__,
                )
                self._running = False
                return
            with self._queueing:
                if not self._pending:
                    self._running = False
                    return

    def _embed_batch(self) -> bool:
        """Embed some pending tools, and say whether there were any."""
        with self._embedding:
            with self._queueing:
                tools = list(islice(self._pending, BATCH))
            texts = [fields.summary(tool) for tool in tools]
            vectors = self._cache.read(texts)
            if missing := [text for text in dict.fromkeys(texts) if text not in vectors]:
                made = dict(zip(missing, self.embed(missing), strict=True))
                self._cache.write(made)
                vectors |= made
            with self._queueing:
                self.vectors.update(zip(tools, map(vectors.__getitem__, texts), strict=True))
                self._pending.difference_update(tools)
            return bool(tools)
