"""Durable runs and their HTTP API. This package needs the `worker` extra."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from warmloop.conversation.errors import ConfigError

if not all(map(find_spec, ("dbos", "fastapi", "sqlalchemy"))):
    raise ConfigError('this needs the worker extra: pip install ".[worker]"')

from warmloop.worker.conversations import stored_conversations

__all__ = ["Worker", "stored_conversations"]

if TYPE_CHECKING:
    from warmloop.worker.service import Worker
else:

    def __getattr__(name: str) -> object:
        """Reading a database needs neither the SDK nor the engine, which take seconds to import."""
        if name != "Worker":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from warmloop.worker.service import Worker

        return Worker
