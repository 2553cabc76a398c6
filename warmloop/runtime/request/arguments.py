"""A call's arguments as they stream, under the tool's real name and without the wrapper of `call_tool`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from warmloop.conversation.blocks import CALL_TOOL_NAME
from warmloop.conversation.calls import is_internal
from warmloop.conversation.entries import Discovery
from warmloop.conversation.events import ArgumentsDelta, Event, Retrying

_HEAD = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_LONGEST_HEAD = 400
_SYNTAX = re.compile(r'[\\"{}]')


@dataclass(slots=True)
class _Wrapped:
    """Finds the arguments within the JSON of a `call_tool`, a piece at a time."""

    name: str | None = None
    head: str = ""
    depth: int = 0
    in_string: bool = False
    escaped_at: int = -1
    is_over: bool = False

    def inner(self, piece: str) -> str:
        if self.is_over:
            return ""
        if self.name is None:
            self.head += piece
            if not (match := _HEAD.match(self.head)):
                self.is_over = len(self.head) > _LONGEST_HEAD
                return ""
            self.name, piece = match[1], self.head[match.end() :]
        for mark in _SYNTAX.finditer(piece):
            if mark.start() != self.escaped_at and self._closes(mark):
                self.is_over = True
                return piece[: mark.end()]
        self.escaped_at -= len(piece)
        return piece

    def _closes(self, mark: re.Match[str]) -> bool:
        if mark[0] == "\\":
            self.escaped_at = mark.end()
        elif mark[0] == '"':
            self.in_string = not self.in_string
        elif not self.in_string:
            self.depth += 1 if mark[0] == "{" else -1
        return not self.depth


@dataclass(slots=True)
class RealNames:
    """Passes a stream's events on, with each `ArgumentsDelta` as the application would know it."""

    emit: Callable[[Event], None]
    known: Mapping[str, Discovery]
    _wrapped: dict[str, _Wrapped] = field(default_factory=dict)

    def __call__(self, event: Event) -> None:
        if isinstance(event, ArgumentsDelta):
            name, text = event.tool, event.text
            if name == CALL_TOOL_NAME:
                wrapped = self._wrapped.setdefault(event.call_id, _Wrapped())
                text, name = wrapped.inner(text), wrapped.name or name
            if not text or is_internal(name):
                return
            event = replace(event, tool=found.tool if (found := self.known.get(name)) else name, text=text)
        elif isinstance(event, Retrying):
            self._wrapped.clear()
        self.emit(event)
