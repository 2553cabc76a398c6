"""A call's input, from the pieces of JSON that a stream gave for it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise

from warmloop.conversation.encoding import Json, from_model, to_text

_QUOTED_CHARACTERS = 30


class InputError(ValueError):
    """The input isn't a JSON object. The message says why, in words fit for the model."""


def read_input(opening: object, pieces: Sequence[str]) -> Json:
    """The input of a call whose start block had `opening` as its input, and whose deltas had `pieces`."""
    text = "".join(pieces)
    try:
        return _as_object(text) or _as_object(opening if isinstance(opening, str) else to_text(opening or {}))
    except InputError:
        for reading in _other_readings(opening, pieces, text):
            with suppress(InputError):
                return _as_object(reading)
        raise


def _other_readings(opening: object, pieces: Sequence[str], text: str) -> list[str]:
    """The ways in which gateways are known to split or repeat JSON that the model wrote correctly."""
    readings = [opening + text] if isinstance(opening, str) else []
    if len(pieces) < 2:
        return readings
    if text.startswith("{}{"):  # an empty placeholder came first
        readings.append(text[2:])
    if all(later.startswith(earlier) for earlier, later in pairwise(pieces)):  # each piece repeats all before it
        readings.append(pieces[-1])
    with suppress(InputError):
        if _as_object("".join(pieces[:-1])) == _as_object(pieces[-1]):  # the whole was sent again at the end
            readings.append(pieces[-1])
    return readings


def _as_object(value: object) -> Json:
    for _ in range(2):  # some gateways encode the JSON twice
        if isinstance(value, str):
            value = _parse(value) if value.strip() else None
        if value is None or isinstance(value, dict):
            return value or {}
        if not (isinstance(value, str) and value.lstrip().startswith("{")):
            break
    raise InputError("it is not an object of named arguments")


def _parse(text: str) -> object:
    try:
        return from_model(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - _QUOTED_CHARACTERS, 0) : error.pos + _QUOTED_CHARACTERS]
        raise InputError(f"{error.msg.removesuffix(' at')} at character {error.pos}, near `{near}`") from None
    except ValueError as error:
        raise InputError(str(error)[:200]) from None
    except RecursionError:
        raise InputError("it is nested too deeply") from None
