"""Queries and tools become terms by the same function, whatever their script or naming style."""

import re
import sys
import unicodedata
from itertools import chain

from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which spaces don't mark off words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
SCRIPT_RUN = re.compile(rf"([{UNSPACED}]+)|([^{UNSPACED}]+)")
HUMP = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
MAX_REMEMBERED_CHARS = 40
MAX_REMEMBERED_WORDS = 50_000
STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


class _Folding(dict[int, str]):
    """A `str.translate` table that drops accents, and turns all but letters and digits into spaces."""

    def __missing__(self, code: int) -> str:
        kind = unicodedata.category(chr(code))[0]
        self[code] = chr(code) if kind in "LN" else "" if kind == "M" else " "
        return self[code]


class _Stems(dict[str, tuple[str, ...]]):
    """The terms of each word. Indexing looks up a million words, for which `lru_cache` is slower."""

    def __missing__(self, word: str) -> tuple[str, ...]:
        if len(self) >= MAX_REMEMBERED_WORDS:
            self.clear()
        found = _word_terms(word)
        if len(word) <= MAX_REMEMBERED_CHARS:
            self[word] = found
        return found


_folding = _Folding()
_stems = _Stems()


def terms(text: str) -> tuple[str, ...]:
    """Return the stems of the words in `text`, with identifiers split and stop words left out."""
    words = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text).translate(_folding)).split()
    return tuple(chain.from_iterable(map(_stems.__getitem__, words)))


def _word_terms(word: str) -> tuple[str, ...]:
    parts = []
    for unspaced, run in SCRIPT_RUN.findall(word):
        if unspaced:
            parts += [unspaced[i : i + 2] for i in range(max(1, len(unspaced) - 1))]
            continue
        parts.append(run.casefold())
        # The whole word stays, so that "GitHub" meets both "github" and "git hub".
        if run.isascii() and len(humps := HUMP.findall(run)) > 1:
            parts += map(str.lower, humps)
    # A stemmer can't be shared between threads, and costs little to make.
    stems = Stemmer("english", 0).stemWords([part for part in parts if part not in STOP_WORDS])
    return tuple(map(sys.intern, stems))
