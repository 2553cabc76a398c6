"""One JSON encoder and one token estimate, so that equal values always give equal bytes and sizes."""

import hashlib
import json
import math
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

BYTES_PER_TOKEN = 2.5
"""The average of the tokenizer in use since Opus 4.7. Older models fit more, so this errs high."""

# Keys are never sorted: their order is part of the cached bytes.
to_text = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_bytes(value: object) -> bytes:
    """Encode for the wire. A lone surrogate, which the API refuses, becomes a question mark."""
    return to_text(value).encode(errors="replace")


def estimate_tokens(value: object) -> int:
    """Estimate the tokens of a string, or of any other value as JSON."""
    encoded = value.encode(errors="replace") if isinstance(value, str) else to_bytes(value)
    return round(len(encoded) / BYTES_PER_TOKEN)


def digest(value: object) -> str:
    return hashlib.sha256(to_bytes(value)).hexdigest()[:16]


def plain_copy(value: object) -> Any:
    """A copy as JSON would restore it, which later changes to the original can't reach."""
    return json.loads(to_bytes(value))


def from_model(text: str) -> Any:
    """Parse a model's JSON, in which a string may hold a raw newline or another control character.

    NaN and infinity are refused: they slip past comparisons, and can't be sent back.
    """
    return _MODEL_DECODER.decode(text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


_MODEL_DECODER = json.JSONDecoder(strict=False, parse_constant=_finite, parse_float=_finite)
