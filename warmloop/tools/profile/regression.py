"""A linear model from a text's terms to the chance that each tool is used.

It keeps no example, only weights, and only for the terms of two or more conversations. Terms are kept as hashes.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Annotated, NamedTuple

from pydantic import Field

TOOLS_PER_TERM = 16
RATE = 0.2
MOST_PASSES = 5
ENOUGH_STEPS = 20_000
STEADY_AFTER = 100  # updates of a term, from which its rate falls, so that the last few examples can't sway it
UNKNOWN_WEIGHT = 0.5  # of a term that was never learned, beside the typical one that was
SMALLEST_WEIGHT = 0.005


class Example(NamedTuple):
    conversation: str
    text: str
    tools: Iterable[str]


class Term(NamedTuple):
    rarity: Annotated[float, Field(gt=0)]
    weights: Mapping[str, float]
    """By tool id."""


@dataclass(frozen=True)
class Regression:
    terms: Mapping[str, Term]
    """By hash."""

    def predict(self, text: str) -> dict[str, float]:
        """Return, by tool id, about the chance that this text leads to each tool."""
        keys = list(map(_hashed, _terms(text)))
        known = [self.terms[key] for key in keys if key in self.terms]
        chances: dict[str, float] = defaultdict(float)
        for term, value in zip(known, _normalised([term.rarity for term in known], len(keys)), strict=True):
            for tool, weight in term.weights.items():
                chances[tool] += value * weight
        return {tool: min(chance, 1.0) for tool, chance in chances.items() if chance > 0}


def fit(examples: Iterable[Example]) -> Regression:
    """Learn by least squares, one example at a time. The result doesn't depend on their order."""
    rows: list[tuple[list[str], list[str]]] = []
    counts, first_seen, shared = Counter[str](), dict[str, str](), set[str]()
    beside: dict[str, Counter[str]] = defaultdict(Counter)
    for conversation, text, tools in examples:
        rows.append((_terms(text), sorted(tools)))
        counts.update(rows[-1][0])
        shared.update(term for term in rows[-1][0] if first_seen.setdefault(term, conversation) != conversation)
    rows.sort()
    random.Random(0).shuffle(rows)
    for terms, used in rows:
        for term in shared.intersection(terms):
            for tool in used:
                beside[term][tool] += 1

    slots = {term: [tool for tool, _ in beside[term].most_common(TOOLS_PER_TERM)] for term in sorted(beside)}
    rarities = {term: round(1 + math.log(len(rows) / counts[term]), 2) for term in slots}
    learned = {}
    for (term, tools), weights in zip(slots.items(), _descend(rows, slots, rarities, counts), strict=True):
        kept = {tool: round(each, 3) for tool, each in zip(tools, weights, strict=False) if abs(each) > SMALLEST_WEIGHT}
        learned[_hashed(term)] = Term(rarities[term], dict(sorted(kept.items())))
    return Regression(dict(sorted(learned.items())))


def _descend(
    rows: Sequence[tuple[list[str], list[str]]],
    slots: Mapping[str, Sequence[str]],
    rarities: Mapping[str, float],
    counts: Mapping[str, int],
) -> list[list[float]]:
    """Return a weight for each slot of each term, by stochastic gradient descent."""
    import numpy as np

    places = {term: place for place, term in enumerate(slots)}
    numbers = {tool: number for number, tool in enumerate({tool for _, used in rows for tool in used}, 1)}
    tools = np.zeros((len(slots), TOOLS_PER_TERM), np.intp)  # zero stands for an empty slot
    for place, own in enumerate(slots.values()):
        tools[place, : len(own)] = [numbers[tool] for tool in own]
    passes = min(math.ceil(ENOUGH_STEPS / max(len(rows), 1)), MOST_PASSES)
    rates = RATE / np.sqrt([[1 + passes * counts[term] / STEADY_AFTER] for term in slots])
    weights = np.zeros(tools.shape)
    for _ in range(passes):
        for terms, used in rows:
            if known := [term for term in terms if term in places]:
                at = np.array([places[term] for term in known])
                values = np.array(_normalised([rarities[term] for term in known], len(terms)))[:, None]
                errors = np.bincount(tools[at].ravel(), (weights[at] * values).ravel(), len(numbers) + 1)
                errors[[numbers[tool] for tool in used]] -= 1
                weights[at] -= rates[at] * values * errors[tools[at]]
    return [row.tolist() for row in weights]


def _normalised(rarities: Sequence[float], term_count: int) -> list[float]:
    """Scale a text's known terms to about unit length. The more of its terms are unknown, the less they say."""
    if not rarities:
        return []
    length = math.hypot(*rarities) * math.sqrt(1 + UNKNOWN_WEIGHT**2 * (term_count / len(rarities) - 1))
    return [rarity / length for rarity in rarities]


def _terms(text: str) -> list[str]:
    from warmloop.tools.search.terms import terms  # it imports numpy

    return sorted(set(terms(text)))


def _hashed(term: str) -> str:
    return blake2b(term.encode(), digest_size=6).hexdigest()
