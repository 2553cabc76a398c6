"""A query's own words always outweigh the words that it is expanded with."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from warmloop.tools.search import english
from warmloop.tools.search.terms import terms

RELATED_WEIGHT = 0.3
JOINED_WEIGHT = 0.5
MIN_PREFIX = 4
MAX_COMPLETIONS = 20

URL = re.compile(r"https?://(?:www\.)?([\w.-]+)[!-~]*", re.ASCII)
PATH = re.compile(r"(?<![\w/\\.~])(?:(?:~|\.{0,2})/|[A-Za-z]:\\)[\w./\\-]+")
EXTENSION = re.compile(r"\.(\w{1,5})\.?$")
ENGLISH_WORD = re.compile(r"\b[A-Za-z]+\b")
PLEASANTRIES = frozenset(english.PLEASANTRIES.split())


@dataclass(frozen=True)
class Query:
    """A request in plain words, as terms."""

    weights: Mapping[str, float]
    """Every term to look for, and how much it counts."""
    topics: Mapping[str, Sequence[str]]
    """The terms that say what the request is about, each with the terms related to it."""


def without_locations(text: str) -> str:
    """Reduce URLs and paths to their kind: what is inside them is an argument, not a need."""
    text = URL.sub(r" url \1 ", text)
    return PATH.sub(lambda path: f" file {''.join(EXTENSION.findall(path[0]))} ", text)


def completions(known: Iterable[str]) -> list[str]:
    """Return, sorted for `parse`, those of a catalog's terms that a shorter one can be the start of."""
    return sorted({term for term in known if len(term) > MIN_PREFIX})


def parse(text: str, vocabulary: Sequence[str]) -> Query:
    """Expand `text` with synonyms, and with the terms of a sorted `vocabulary` that start as its own do."""
    text = ENGLISH_WORD.sub(_plain_word, without_locations(text))
    related = {term: _related(term, vocabulary) for term in terms(text)}
    words = ENGLISH_WORD.findall(text.lower())
    joined = terms(" ".join(map(str.__add__, words, words[1:])))  # "log in" finds `login`
    weights = {other: RELATED_WEIGHT for others in related.values() for other in others}
    weights |= dict.fromkeys(joined, JOINED_WEIGHT) | dict.fromkeys(related, 1.0)
    topics = [term for term in related if term not in actions() and not term.isdigit()] or list(related)
    return Query(weights, {term: related[term] for term in topics})


def _plain_word(match: re.Match[str]) -> str:
    word = match[0].lower()
    if word in PLEASANTRIES:
        return ""
    return f"{match[0]} {english.ABBREVIATIONS.get(word.removesuffix('s'), '')}"


def _related(term: str, vocabulary: Sequence[str]) -> list[str]:
    related = list(_synonyms().get(term, ()))
    if len(term) >= MIN_PREFIX and term.isalpha():
        start = bisect_right(vocabulary, term)
        related += takewhile(lambda other: other.startswith(term), vocabulary[start : start + MAX_COMPLETIONS])
        related += [term[:length] for length in range(MIN_PREFIX, min(len(term), MAX_COMPLETIONS))]
    return related


@cache
def _synonyms() -> Mapping[str, Sequence[str]]:
    synonyms: dict[str, list[str]] = {}
    for group in map(terms, (english.ACTIONS + english.SUBJECTS).splitlines()):
        for term in group:
            synonyms.setdefault(term, []).extend(group)
    return synonyms


@cache
def actions() -> frozenset[str]:
    """The verbs that go with any subject."""
    return frozenset(terms(english.ACTIONS))
