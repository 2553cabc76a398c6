"""Turns whatever a tool returns into JSON. A part that can't be shown gives way to a marker, and the rest is kept.

Data is recognised by the protocols that it follows. Any other object is shown by its type alone, since the
text or the attributes of a client or an exception may hold secrets.
"""

import math
import time
from collections import UserString
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import partial
from pathlib import PurePath
from types import SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python

from warmloop.conversation.encoding import Json, to_text
from warmloop.tools.tool import ToolError

# Of one iterable that isn't a list, a tuple or a set, and so may never end.
MAX_ITEMS = 100_000
MAX_CHARACTERS = 10_000_000
MAX_DEPTH = 100

_CHARACTERS_PER_VALUE = 8
_MAX_INTEGER_BITS = 14_000  # Python refuses to write more than 4,300 digits
_EXPORTS = ("to_dict", "tolist", "to_pylist")
_dump = partial(to_jsonable_python, bytes_mode="base64")


class Encoder:
    """Encodes one result. It reads iterables for at most `seconds`."""

    def __init__(self, seconds: float = math.inf) -> None:
        self.omissions: dict[str, None] = {}
        """The markers that stand for what was left out."""
        self._deadline = time.monotonic() + seconds
        self._size = 0
        self._cycles = 0
        self._entered: dict[int, object] = {}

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

    def _convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._size += _CHARACTERS_PER_VALUE
        if kind is str:
            self._size += len(value)
            return value
        if value is None or kind is bool or (kind is int and value.bit_length() < _MAX_INTEGER_BITS):
            return value
        if kind is float:
            return value if math.isfinite(value) else None
        if id(value) in self._entered:
            self._cycles += 1
            return self._omit(f"{kind.__name__}, repeated from above")
        if depth > MAX_DEPTH or kind is int:
            return self._omit(f"{kind.__name__}, too large or too deep")
        self._entered[id(value)], cycles = value, self._cycles
        try:
            return self._expand(value, depth + 1)
        except ToolError:
            raise
        except Exception as error:
            return self._omit(f"{kind.__name__}, which raised {type(error).__name__} when it was read")
        finally:
            # What is part of a cycle is shown once. By every path that leads to it, a graph would never end.
            if cycles == self._cycles:
                del self._entered[id(value)]

    def _expand(self, value: Any, depth: int) -> Any:
        if type(value) in (list, tuple, set, frozenset):
            return [self._convert(item, depth) for item in value]
        if type(value) is dict:
            return self._object(value.items(), depth)
        if _has(value, "__pydantic_serializer__"):  # it knows which of its fields to leave out
            return self._convert(self._model(value, depth), depth)
        if (pairs := _pairs(value)) is not None:
            return self._object(pairs, depth)
        if (simpler := _simpler(value)) is not value:
            return self._convert(simpler, depth)
        if isinstance(value, Iterable):
            return self._array(iter(value), depth)
        return self._omit(type(value).__name__)

    def _model(self, model: Any, depth: int) -> Any:
        dump = partial(_dump, model, fallback=lambda inner: self._convert(inner, depth))
        try:
            return dump()
        except ValueError:  # field by field, so that one with a cycle spares the others
            members: Json = {}
            for name in type(model).model_fields:
                try:
                    members |= dump(include={name})
                except ValueError:
                    members[name] = self._omit("a field that can't be written as JSON")
            return members

    def _object(self, pairs: Iterable[tuple[object, object]], depth: int) -> Json:
        members: Json = {}
        for key, item in pairs:
            plain = self._convert(key, depth)
            name = plain if isinstance(plain, str) else to_text(plain)
            while name in members:  # the columns of a join, or 1 and "1"
                name = f"{name} ({len(members) + 1})"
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
        except Exception as error:
            items.append(self._omit(f"no more items, as reading the next raised {type(error).__name__}"))

    def _omit(self, what: str) -> str:
        self.omissions[marker := f"<{what}>"] = None
        return marker


def _pairs(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The names and values of a mapping, a row or a record."""
    pairs: Iterable[tuple[Any, Any]] | None = None
    if isinstance(value, Mapping) or _has(value, "keys", "items", "__contains__"):
        pairs = value.items()
    elif issubclass(type(value), Sequence) and (_has(value, "_fields") or _has(value, "keys")):
        pairs = zip(value._fields if _has(value, "_fields") else value.keys(), value, strict=True)
    elif _has(value, "keys", "__getitem__") and not _has(value, "items"):
        pairs = [(key, value[key]) for key in value.keys()]  # noqa: SIM118
    elif isinstance(value, SimpleNamespace):
        pairs = vars(value).items()
    elif is_dataclass(type(value)) or _has(value, "__attrs_attrs__"):
        declared = fields(value) if is_dataclass(type(value)) else value.__attrs_attrs__
        pairs = [(field.name, getattr(value, field.name)) for field in declared]
    return pairs


def _simpler(value: Any) -> Any:
    """A plainer value that says the same, or the value itself if there is none."""
    if isinstance(value, Enum):
        return value.value
    if _has(value, "dtype", "tolist", "ndim"):
        return _from_array(value)
    if isinstance(value, str | UserString | PurePath):
        return str.__str__(str(value))  # not the subclass that `str` may give back
    if isinstance(value, bytes | bytearray | memoryview):
        return _dump(bytes(value))
    if export := next((name for name in _EXPORTS if _has(value, name)), None):
        return getattr(value, export)()
    if isinstance(value, Collection | Iterator):
        return value
    if (unequal := value != value) is True or unequal is value:  # as NaN is, and whatever else stands for "missing"
        return None
    scalar = _dump(value, fallback=lambda _: None)  # dates, decimals, UUIDs, addresses and the like
    return value if scalar is None else scalar


def _from_array(array: Any) -> Any:
    """An array or a scalar of numpy, or of a library that follows it."""
    names, kind = getattr(array.dtype, "names", None), getattr(array.dtype, "kind", None)
    if array.ndim and (names or math.prod(array.shape) > MAX_ITEMS):
        return iter(array)
    if names:
        return {name: array[name] for name in names}
    if kind in ("M", "m"):  # `tolist` would give times as bare counts of nanoseconds
        return array.astype(str).tolist()
    return float(array) if kind == "f" and not array.ndim else array.tolist()


def _has(value: object, *names: str) -> bool:
    """Asks the type, since a proxy or a mock claims to have anything."""
    return all(hasattr(type(value), name) for name in names)
