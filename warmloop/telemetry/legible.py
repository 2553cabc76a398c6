"""Text and money as a person is shown them, the same in a terminal as on a page."""

import re

# C0 and C1 controls but for tab and newline, the marks that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def clean(text: str) -> str:
    r"""Spell out each control character, as in `\x1b`. Newlines and tabs stay."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.{4 if 0 < abs(amount) < 1 else 2}f}"


def message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # the application's own `__str__`
        return ""
