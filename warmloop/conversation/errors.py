"""Faults. Anything that a run can end with in the ordinary way is a status, not an exception."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from warmloop.conversation.log import Conversation


class WarmloopError(Exception):
    """A fault, with a message that names its cause."""

    conversation: Conversation | None = None
    """The conversation so far, when the fault ended a run. It can be continued."""


class ConfigError(WarmloopError, ValueError):
    """The agent, a tool or a server is set up wrongly."""


class ConversationError(WarmloopError, ValueError):
    """A conversation is damaged, already running, or can't do what was asked of it."""


class ModelError(WarmloopError):
    """The endpoint rejected a request, or kept failing. The SDK's exception is the `__cause__`."""

    def __init__(self, message: str, status: int | None = None, request_id: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.request_id = request_id
