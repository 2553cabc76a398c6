"""Queries and tools become terms by the same function, whatever their script or naming style."""

import re
import unicodedata
from functools import lru_cache
from itertools import chain

from bm25s.stopwords import STOPWORDS_EN_PLUS
from Stemmer import Stemmer

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul: scripts in which spaces don't mark off words.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uac00-\ud7af"
SCRIPT_RUN = re.compile(rf"([{UNSPACED}]+)|([^{UNSPACED}]+)")
HUMP = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|\d+")
MAX_REMEMBERED_CHARS = 100
STOP_WORDS = frozenset(STOPWORDS_EN_PLUS)


class _Folding(dict[int, str]):
    """A `str.translate` table that drops accents, and turns all but letters and digits into spaces."""

    def __missing__(self, code: int) -> str:
        kind = unicodedata.category(chr(code))[0]
        self[code] = chr(code) if kind in "LN" else "" if kind == "M" else " "
        return self[code]


_folding = _Folding()


def terms(text: str) -> tuple[str, ...]:
    """Return the stems of the words in `text`, with identifiers split and stop words left out."""
    words = unicodedata.normalize("NFC", unicodedata.normalize("NFKD", text).translate(_folding)).split()
    short = max(map(len, words), default=0) <= MAX_REMEMBERED_CHARS
    return tuple(chain.from_iterable(map(_remembered if short else _word_terms, words)))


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
    return tuple(Stemmer("english", 0).stemWords([part for part in parts if part not in STOP_WORDS]))


_remembered = lru_cache(maxsize=1 << 15)(_word_terms)
