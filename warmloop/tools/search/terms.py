"""Queries and tools become terms by the same function, whatever their script or naming style."""

import re
import threading
import unicodedata
from collections.abc import Callable, Iterator
from itertools import chain, filterfalse
from operator import add
from typing import TypeVar

from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

T = TypeVar("T")

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which spaces don't mark off words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
SCRIPT_RUN = re.compile(rf"([{UNSPACED}]+)|([^ {UNSPACED}]+)")
HUMP = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
SIGNS_TO_SPACES = bytes(byte if byte > 127 or chr(byte).isalnum() else ord(" ") for byte in range(256))
STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


class Tokeniser(dict[bytes, T]):
    """Splits texts into words, and remembers what `pack` made of each one's terms, for up to `room` bytes of words.

    It is a dict because indexing looks up a million words, for which `lru_cache` is slower.
    """

    def __init__(self, pack: Callable[[list[str]], T], room: int) -> None:
        self._pack = pack
        self._room = room
        self._used = 0

    def words(self, text: str) -> Iterator[T]:
        """Yield the packed terms of each word."""
        words = text.encode(errors="replace").translate(SIGNS_TO_SPACES).split()  # far quicker than on a `str`
        return map(self.__getitem__, words)

    def __missing__(self, word: bytes) -> T:
        if self._used > self._room:
            self.clear()
            self._used = 0
        self._used += len(word)
        text = word.decode()
        packed = self[word] = self._pack(_stems(text) if text.isascii() else _unicode_terms(text))
        return packed


_tokeniser: Tokeniser[tuple[str, ...]] = Tokeniser(tuple, room=100_000)


def terms(text: str) -> tuple[str, ...]:
    """Return the stems of the words in `text`, with identifiers split and stop words left out."""
    return tuple(chain.from_iterable(_tokeniser.words(text)))


class _Folding(dict[int, str]):
    """A `str.translate` table that drops accents, and turns all but letters and digits into spaces."""

    def __missing__(self, code: int) -> str:
        kind = unicodedata.category(chr(code))[0]
        self[code] = chr(code) if kind in "LN" else "" if kind == "M" else " "
        return self[code]


_folding = _Folding()


def _unicode_terms(text: str) -> list[str]:
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text).translate(_folding))
    found: list[str] = []
    for unspaced, word in SCRIPT_RUN.findall(folded):
        found += _stems(word) if word else map(add, unspaced, unspaced[1:] or [""])  # pairs, or the one character
    return found


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.stemmer = Stemmer("english", 0)


_per_thread = _PerThread()


def _stems(word: str) -> list[str]:
    parts = [word.casefold()]
    # The whole word stays, so that "GitHub" meets both "github" and "git hub".
    if word.isascii() and not (word.islower() and word.isalpha()) and len(humps := HUMP.findall(word)) > 1:
        parts += map(str.lower, humps)
    stems: list[str] = _per_thread.stemmer.stemWords(filterfalse(STOP_WORDS.__contains__, parts))
    return stems
