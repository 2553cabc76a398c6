"""Checks public arguments against their own annotations, so that a wrong one is refused and not misread.

Annotations are read on first use. An error names types and never values, which may be secrets.
"""

import math
import numbers
import typing
from collections import abc
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from functools import cache, reduce
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, get_args, get_origin

from warmloop.conversation.errors import ConfigError


class ArgumentTypeError(ConfigError, TypeError):
    """An argument has the wrong type."""


class _Expected(NamedTuple):
    fits: Callable[[Any], bool]
    words: str
    is_whole: bool = False

    def error(self, name: str, value: object) -> ArgumentTypeError:
        return ArgumentTypeError(f"{name} must be {self.words}, not {_describe(value)}")


def check_types(annotated: Callable[..., object], /, **values: object) -> None:
    """Raise `ArgumentTypeError` for a value that doesn't fit its annotation in a function or a class."""
    for name, value in values.items():
        if not (expected := _annotations(annotated)[name]).fits(value):
            raise expected.error(name, value)


def check_fields(instance: object, kind: type, *, but: str = "") -> None:
    """Check the arguments of a dataclass, `but` for the one that is named. 1e6 for a count becomes an `int`."""
    for name, default, expected in _fields(kind, but):
        if (value := getattr(instance, name)) is default:
            continue
        if not expected.fits(value):
            raise expected.error(name, value)
        if expected.is_whole and _is_number(value) and value != math.inf:
            object.__setattr__(instance, name, int(value))


@cache
def _fields(kind: type, but: str) -> list[tuple[str, object, _Expected]]:
    given = (field for field in fields(kind) if field.init and field.name != but)
    expected = _annotations(vars(kind)["__init__"])  # a base class's own annotations may be for type checkers only
    return [(field.name, field.default, expected[field.name]) for field in given]


@cache
def _annotations(annotated: Callable[..., object]) -> dict[str, _Expected]:
    return {name: _expected(hint) for name, hint in typing.get_type_hints(annotated).items()}


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | numbers.Real) and not isinstance(value, bool)


_SIMPLE: dict[object, _Expected] = {
    NoneType: _Expected(lambda value: value is None, "None"),
    bool: _Expected(lambda value: isinstance(value, bool), "a bool"),
    str: _Expected(lambda value: isinstance(value, str), "a string"),
    float: _Expected(_is_number, "a number"),
    # People write a large limit as 1e6, and none as infinity.
    int: _Expected(lambda value: _is_number(value) and (value % 1 == 0 or value == math.inf), "a whole number", True),
    abc.Callable: _Expected(callable, "a function"),
}


def _expected(hint: Any) -> _Expected:
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if kind in _SIMPLE:
        return _SIMPLE[kind]
    if kind in (typing.Union, UnionType):
        return reduce(_either, map(_expected, arguments))
    if kind is Literal:
        return _Expected(lambda value: value in arguments, " or ".join(map(repr, arguments)))
    if kind is Any or not isinstance(kind, type):
        return _Expected(lambda value: True, "anything")
    if arguments and issubclass(kind, Mapping):
        return _mapping(kind, *map(_expected, arguments))
    if kind in (abc.Iterable, abc.Sequence):
        return _items(Iterable if kind is abc.Iterable else Collection, _expected(arguments[0]))
    if typing.Protocol in kind.__bases__:
        return _protocol(kind)
    return _Expected(lambda value: isinstance(value, kind), _a(kind.__name__))


def _either(one: _Expected, other: _Expected) -> _Expected:
    words = f"{one.words} or {other.words}"
    return _Expected(lambda value: one.fits(value) or other.fits(value), words, one.is_whole or other.is_whole)


def _mapping(kind: type[Mapping[Any, Any]], key: _Expected, item: _Expected) -> _Expected:
    def fits(value: object) -> bool:
        return isinstance(value, kind) and all(map(key.fits, value)) and all(map(item.fits, value.values()))

    return _Expected(fits, "a dict" if item.words == "anything" else f"a dict (each value {item.words})")


def _items(kind: type, item: _Expected) -> _Expected:
    def fits(value: object) -> bool:
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, kind):
            return False  # these would be taken apart, into letters or keys
        return not isinstance(value, Collection) or all(map(item.fits, value))  # to look would use an iterator up

    return _Expected(fits, "a list" if item.words == "anything" else f"a list (each item {item.words})")


def _protocol(kind: type) -> _Expected:
    members = [name for name in vars(kind) if name == "__call__" or not name.startswith("_")]
    words = f"{_a(kind.__name__)} (an object with {' and '.join(members)})"
    return _Expected(lambda value: not isinstance(value, type) and all(hasattr(value, n) for n in members), words)


def _describe(value: object) -> str:
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, type):
        return f"the class {value.__name__}"
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple | set) else ()
    inside = " and ".join(dict.fromkeys(type(item).__name__ for item in items))
    return _a(type(value).__name__) + (f" of {inside}" if inside else "")


def _a(noun: str) -> str:
    return f"an {noun}" if noun[0] in "AEIOUaeiou" else f"a {noun}"
