"""What a span says of the conversation itself. Without the switch that is nothing, and it never holds a run's keys."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from opentelemetry.trace import Span

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Note, Prompt, Reply, Summary
from warmloop.conversation.state import Round, State
from warmloop.telemetry import content

if TYPE_CHECKING:
    from warmloop.runtime.run import Run

_CLIENT_KEYS = ("api_key", "auth_token", "access_token", "aws_access_key", "aws_secret_key", "aws_session_token")


def disclose(run: Run, span: Span, texts: Callable[[], Json]) -> None:
    if span.is_recording() and content.is_wanted():
        keys = [key for key in _keys(run) if isinstance(key, str)]
        span.set_attributes({name: content.recordable(value, keys) for name, value in texts().items() if value})


def _keys(run: Run) -> Iterator[object]:
    settings = run.settings
    yield from (getattr(settings.client, name, None) for name in _CLIENT_KEYS)
    yield from map(os.environ.get, ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"))
    yield from (*settings.extra_headers.values(), *run.headers.values())
    if settings.client:
        headers = settings.client.default_headers.items()
        yield from (value for name, value in headers if any(word in name.lower() for word in ("auth", "key", "token")))
    yield from (connector.server().get("authorization_token") for connector in settings.connectors)


def new_input(state: State) -> list[Json]:
    """What the model hasn't answered yet. The whole history on each span would grow with the square of its length."""
    messages = []
    for _, speech in reversed(state.context):
        match speech:
            case Reply():
                break
            case Prompt():
                messages.append(content.message("user", speech.content))
            case Note() | Summary():
                messages.append(content.message("user", [text_block(speech.text)]))
            case Round():
                results = (
                    {"type": "tool_result", "tool_use_id": each.call_id, "content": list(each.shown or each.content)}
                    for each in speech.answers
                )
                messages.append(content.message("tool", results))
    return messages[::-1]
