"""Recognises data by the protocols that it follows, whatever library it comes from."""

import inspect
import math
import sys
from collections import ChainMap, UserDict, UserList, UserString
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import fields, is_dataclass
from decimal import Decimal
from email.message import Message
from enum import Enum
from functools import lru_cache, partial
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

from pydantic_core import to_jsonable_python

_MOST_COPIED = 100_000  # items of an array; a larger one is read item by item
_EXPORTS = ("to_dict", "tolist", "to_pylist")
dump = partial(to_jsonable_python, bytes_mode="base64")


def pairs_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The names and values of a mapping, a row or a record."""
    pairs: Iterable[tuple[Any, Any]] | None = None
    if isinstance(value, Message):
        pairs = [("headers", [(name, str(text)) for name, text in value.items()]), ("body", _mail_body(value))]
    elif has(value, "raise_for_status", "content", "text", "is_redirect"):  # its headers and URL may hold secrets
        pairs = [("status_code", value.status_code), ("body", _response_body(value))]
    elif isinstance(value, Mapping) or has(value, "keys", "items", "__contains__"):
        pairs = value.items()
    elif issubclass(type(value), Sequence) and (has(value, "_fields") or has(value, "keys")):
        pairs = zip(value._fields if has(value, "_fields") else value.keys(), value, strict=True)
    elif has(value, "keys", "__getitem__") and not has(value, "items"):
        pairs = [(key, value[key]) for key in value.keys()]  # noqa: SIM118
    elif isinstance(value, SimpleNamespace):
        pairs = vars(value).items()
    elif is_dataclass(type(value)) or has(value, "__attrs_attrs__"):
        declared = fields(value) if is_dataclass(type(value)) else value.__attrs_attrs__
        pairs = [(field.name, getattr(value, field.name)) for field in declared]
    return pairs


def simpler(value: Any) -> Any:
    """A plainer value that says the same, or the value itself if there is none."""
    if isinstance(value, Enum):
        return value.value
    if has(value, "dtype", "tolist", "ndim"):
        return _from_array(value)
    if isinstance(value, float):
        return float(value)
    if isinstance(value, str | UserString | PurePath | Decimal):
        return str.__str__(str(value))  # not the subclass that `str` may give back
    if isinstance(value, bytes | bytearray | memoryview):
        return dump(bytes(value))
    if export := next((name for name in _EXPORTS if has(value, name)), None):
        return getattr(value, export)()
    if has(value, "__fields__", "dict"):  # a model of pydantic 1
        return value.dict()
    if isinstance(value, Collection | Iterator):
        return value
    if (unequal := value != value) is True or unequal is value:  # as NaT is, and whatever else stands for "missing"
        return None
    scalar = dump(value, fallback=lambda _: None)  # dates, decimals, UUIDs, addresses and the like
    return value if scalar is None else scalar


def other_attributes(container: Any) -> list[str]:
    """The names of the public data that a container holds beside its items, such as a page's total."""
    kind: type = type(container)
    is_standard = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    if is_standard or isinstance(container, Iterator | Message | ChainMap | UserDict | UserList):
        return []  # theirs only say how the items are read or kept
    held = _class_attributes(kind) | getattr(container, "__dict__", {})

    def holds_data(name: str, found: object) -> bool:
        if isinstance(found, property):  # to read it might do anything, and a collection's follow from its items
            return not isinstance(container, Sized)
        if isinstance(found, MemberDescriptorType) and hasattr(kind, "__slots__"):
            found = getattr(container, name, None)
        return isinstance(found, str | bytes | int | float | list | dict)

    return sorted(name for name, found in held.items() if str(name)[:1].islower() and holds_data(name, found))


@lru_cache(maxsize=256)
def _class_attributes(kind: type) -> dict[str, object]:
    members = inspect.getmembers_static(kind, lambda member: not inspect.isroutine(member))
    return {name: member for name, member in members if not name.startswith("_")}


def _mail_body(message: Any) -> Any:
    """Its text, its bytes, or its parts."""
    if message.is_multipart() or not message["Content-Transfer-Encoding"]:
        return message.get_payload()
    data = message.get_payload(decode=True)
    is_text = data is not None and message.get_content_maintype() == "text"
    return data.decode(message.get_content_charset("utf-8"), "replace") if is_text else data


def _response_body(response: Any) -> Any:
    """The text or the bytes of a response of requests or httpx."""
    if not getattr(response, "_content_consumed", True):
        raise ValueError("the body is a stream, which may never end")
    return response.content if b"\0" in (response.content or b"") else response.text


def _from_array(array: Any) -> Any:
    """An array or a scalar of numpy, or of a library that follows it."""
    names, kind = getattr(array.dtype, "names", None), getattr(array.dtype, "kind", None)
    if array.ndim and (names or math.prod(array.shape) > _MOST_COPIED):
        return iter(array)
    if names:
        return {name: array[name] for name in names}
    if kind in ("M", "m"):  # `tolist` would give times as bare counts of nanoseconds
        return array.astype(str).tolist()
    plain = array.tolist()
    return float(plain) if kind == "f" and not array.ndim and plain is not None else plain


def has(value: object, *names: str) -> bool:
    """Asks the type, since a proxy or a mock claims to have anything."""
    return all(hasattr(type(value), name) for name in names)
