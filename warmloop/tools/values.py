"""Turns whatever a tool returns into JSON. A part that can't be shown gives way to a marker, and the rest is kept.

An object that isn't data is shown by its type alone, since the text or the attributes of a client or an exception
may hold secrets.
"""

import json
import math
import time
from collections.abc import AsyncIterable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.protocols import dump, has, other_attributes, pairs_of, simpler
from warmloop.tools.tool import ToolError

# Of one iterable that isn't a list, a tuple or a set, and so may never end.
MAX_ITEMS = 100_000
MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 100

_CHARACTERS_PER_VALUE = 8
_MAX_INTEGER_BITS = 14_000  # Python refuses to write more than 4,300 digits


class Encoder:
    """Encodes one result. It reads iterables for at most `seconds`."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.omissions: dict[str, None] = {}
        """The markers that stand for what was left out."""
        self._deadline = time.monotonic() + seconds
        self._size = 0
        self._cycles = 0
        self._entered: dict[int, object] = {}
        self._unfinished: list[Any] = []  # the arrays and objects that are being filled, from the outside in

    def encode(self, value: object) -> str:
        """The value as JSON. Only a `ToolError` from a generator is raised."""
        return to_text(self._convert(value, 0))

    async def encode_async(self, source: AsyncIterable[object]) -> str:
        """The items of an async iterable as JSON, within the same bounds as any other's."""
        with self._reading() as (items, has_room):
            async for item in source:
                if not has_room():
                    break
                items.append(self._convert(item, 1))
        return to_text(items)

    def stop(self) -> str:
        """Stop reading, and return what has been read as JSON. Another thread may still be waiting for an item."""
        self._deadline = -math.inf
        inner: Any = self._omit("the rest, which did not come in time")
        for outer in reversed([copy(each) for each in self._unfinished]):
            inner = [*outer, inner] if isinstance(outer, list) else outer | {next(reversed(outer), ""): inner}
        return to_text(inner)

    def _convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._size += _CHARACTERS_PER_VALUE
        if kind is str:
            self._size += len(value)
            return value
        if value is None or kind is bool or (kind is int and value.bit_length() < _MAX_INTEGER_BITS):
            return value
        if kind is float:
            return value if math.isfinite(value) else json.dumps(value)  # "NaN", "Infinity" or "-Infinity"
        if id(value) in self._entered:
            self._cycles += 1
            return self._omit(f"{kind.__name__}, repeated from above")
        if depth > MAX_DEPTH or kind is int:
            return self._omit(f"{kind.__name__}, too large or too deep")
        self._entered[id(value)], cycles = value, self._cycles
        level = len(self._unfinished)
        try:
            return self._expand(value, depth + 1)
        except ToolError:
            raise
        except (Exception, SystemExit) as error:
            return self._omit(f"{kind.__name__}, which raised {type(error).__name__} when it was read")
        finally:
            del self._unfinished[level:]
            # What is part of a cycle is shown once. By every path that leads to it, a graph would never end.
            if cycles == self._cycles:
                del self._entered[id(value)]

    def _expand(self, value: Any, depth: int) -> Any:
        if type(value) in (list, tuple, set, frozenset):
            items: list[Any] = []
            self._unfinished.append(items)
            items.extend(self._convert(item, depth) for item in value)
            return items
        if type(value) is dict:
            return self._object(value.items(), depth)
        if has(value, "__pydantic_serializer__"):  # it knows which of its fields to leave out
            return self._convert(self._model(value, depth), depth)
        if (pairs := pairs_of(value)) is not None:
            members = self._object(pairs, depth)
            # The attributes of a mapping that is no dict are where it keeps its items.
            if isinstance(value, dict) or (has(value, "items") and not isinstance(value, Mapping)):
                members |= {
                    name: self._hidden(value, [name]) for name in other_attributes(value) if name not in members
                }
            return members
        if (plainer := simpler(value)) is not value:
            return self._convert(plainer, depth)
        if isinstance(value, Iterable):
            names = other_attributes(value)
            return self._array(iter(value), depth) + ([self._hidden(value, names)] if names else [])
        return self._omit(type(value).__name__)

    def _hidden(self, value: object, attributes: list[str]) -> str:
        return self._omit(f"{type(value).__name__} also has {', '.join(attributes)}, not shown")

    def _model(self, model: Any, depth: int) -> Any:
        written = partial(dump, model, fallback=lambda inner: self._convert(inner, depth))
        try:
            return written()
        except ValueError:  # field by field, so that one with a cycle spares the others
            members: Json = {}
            for name in type(model).model_fields:
                try:
                    members |= written(include={name})
                except ValueError:
                    members[name] = self._omit("a field that can't be written as JSON")
            return members

    def _object(self, pairs: Iterable[tuple[object, object]], depth: int) -> Json:
        members: Json = {}
        self._unfinished.append(members)
        for key, item in pairs:
            plain = self._convert(key, depth)
            name = plain if isinstance(plain, str) else to_text(plain)
            while name in members:  # the columns of a join, or 1 and "1"
                name = f"{name} ({len(members) + 1})"
            members[name] = None  # so that `stop` finds its place
            members[name] = self._convert(item, depth)
        return members

    def _array(self, source: Iterator[object], depth: int) -> list[Any]:
        with self._reading() as (items, has_room):
            for item in source:
                if not has_room():
                    break
                items.append(self._convert(item, depth))
        return items

    @contextmanager
    def _reading(self) -> Iterator[tuple[list[Any], Callable[[], bool]]]:
        """A list for an iterable's items, and a check to make before each. An early end is marked in the list."""
        items: list[Any] = []
        self._unfinished.append(items)
        most = self._size + MAX_CHARACTERS

        def has_room() -> bool:
            if len(items) < MAX_ITEMS and self._size < most and time.monotonic() < self._deadline:
                return True
            items.append(self._omit(f"more items, not read after the first {len(items)}"))
            return False

        try:
            yield items, has_room
        except ToolError:
            raise
        except (Exception, SystemExit) as error:
            items.append(self._omit(f"no more items, as reading the next raised {type(error).__name__}"))

    def _omit(self, what: str) -> str:
        self.omissions[marker := f"<{what}>"] = None
        return marker
