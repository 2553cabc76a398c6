"""A server's question for the user, which MCP calls elicitation."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from warmloop.conversation.encoding import Json


@dataclass(frozen=True, slots=True)
class Question:
    """What an MCP server asks during a call: to fill in a form, or to visit a page. All its text is the server's."""

    server: str
    message: str
    schema: Json | None = None
    """For a form: the JSON Schema of an object whose properties are its fields."""
    url: str | None = None
    """For a page, such as one to sign in on."""


Response: TypeAlias = Json | bool | None
"""A form's values, or True to accept a page or a form's defaults. False declines, and None dismisses."""
Elicit: TypeAlias = Callable[[Question, Any], Response | Awaitable[Response]]
