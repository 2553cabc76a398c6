"""Queries and tools become terms by the same function, whatever their script or naming style."""

import re
import unicodedata
from functools import lru_cache

from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which spaces don't mark off words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af"
WORD = re.compile(rf"([{UNSPACED}]+)|([^\W_{UNSPACED}]+)")
HUMP = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)
MAX_REMEMBERED_CHARS = 64


def terms(text: str) -> tuple[str, ...]:
    """Return the stems of the words in `text`, with identifiers split and stop words left out."""
    found: list[str] = []
    for chunk in text.split():
        found += _remembered(chunk) if len(chunk) <= MAX_REMEMBERED_CHARS else _chunk_terms(chunk)
    return tuple(found)


def _chunk_terms(chunk: str) -> tuple[str, ...]:
    words = []
    for unspaced, word in WORD.findall(chunk if chunk.isascii() else _without_marks(chunk)):
        if unspaced:
            words += [unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1))]
            continue
        words.append(word.casefold())
        # The whole word stays, so that "GitHub" meets both "github" and "git hub".
        if word.isascii() and len(humps := HUMP.findall(word)) > 1:
            words += map(str.lower, humps)
    # A stemmer can't be shared between threads, and costs little to make.
    return tuple(Stemmer("english", 0).stemWords([word for word in words if word not in STOP_WORDS]))


_remembered = lru_cache(maxsize=1 << 16)(_chunk_terms)


def _without_marks(text: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", text) if unicodedata.category(c)[0] != "M")
    return unicodedata.normalize("NFC", "".join(letters))
