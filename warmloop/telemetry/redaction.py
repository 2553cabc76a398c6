"""The one way in which secrets are taken out of text, for errors, logs and spans alike."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, unquote

from warmloop.conversation.encoding import to_text

_CREDENTIAL_HEADER = re.compile("auth|key|token|secret|cookie", re.IGNORECASE)
_SHORTEST_UNNAMED = 8


class Redactor:
    """Hides some secrets, as given and as a URL or JSON would spell them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        spellings = {
            spelling
            for secret in secrets
            for plain in (secret, unquote(secret))
            for spelling in (plain, quote(plain, safe=""), json.dumps(plain)[1:-1], to_text(plain)[1:-1])
        }
        self._spellings = sorted(spellings - {""}, key=len, reverse=True)

    def appear_in(self, text: str) -> bool:
        return any(spelling in text for spelling in self._spellings)

    def hide(self, text: str, mask: str = "***") -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, mask)
        return text


def credentials_in(headers: Mapping[str, object]) -> Iterator[str]:
    """The credentials among some headers. Of `Bearer TOKEN`, it is the token alone that a server would quote."""
    for name, value in headers.items():
        secret = value.rpartition(" ")[2] if isinstance(value, str) and _CREDENTIAL_HEADER.search(name) else ""
        if len(secret) >= (12 if secret.isalpha() else 6):  # a local server's key is often a plain word
            yield secret


def long_words(values: Iterable[str]) -> list[str]:
    """What could be a secret in values whose names don't say."""
    return [word for value in values for word in str(value).split() if len(word) >= _SHORTEST_UNNAMED]
