"""Durable runs and their HTTP API. This package needs the `worker` extra."""

from importlib.util import find_spec

from warmloop.conversation.errors import ConfigError

if not all(map(find_spec, ("dbos", "fastapi", "sqlalchemy"))):
    raise ConfigError('this needs the worker extra: pip install ".[worker]"')

from warmloop.worker.conversations import stored_conversations
from warmloop.worker.service import Worker

__all__ = ["Worker", "stored_conversations"]
