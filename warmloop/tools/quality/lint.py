"""What makes tools hard to find, or dear to load. Words are compared as search reads them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import Literal, TypeAlias

from warmloop.tools.search import fields
from warmloop.tools.search.query import actions
from warmloop.tools.search.terms import terms
from warmloop.tools.tool import Tool

Rule: TypeAlias = Literal[
    "unusable", "no-description", "vague-description", "no-namespace", "near-twin", "huge-schema", "repaired"
]

HUGE_TOKENS = 4_000
TWIN_OVERLAP = 0.85
_MOST_CANDIDATES = 100  # for each word, which keeps the work linear when thousands of tools are alike
_FILLER = frozenset(terms("tool function helper utility api endpoint use data info thing stuff item handle todo"))


@dataclass(frozen=True)
class Finding:
    tool: str
    rule: Rule
    message: str


def tokens(tool: Tool) -> int | None:
    """An estimate of what a tool costs once it is loaded, unless it can't be."""
    return None if tool.flaw else tool.wire.tokens


def findings(tool: Tool) -> Iterator[Finding]:
    """What is wrong with a tool by itself."""
    finding = partial(Finding, tool.id)
    subjects = _subjects(tool.name)
    if not fields.description(tool).strip():
        yield finding("no-description", "only its name and arguments can be searched")
    elif _subjects(fields.description(tool)) <= subjects:
        yield finding("vague-description", "its description adds nothing to its name; use the words that a user would")
    if not tool.server and not subjects:
        yield finding("no-namespace", "it has no server, and its name doesn't say what it acts on")
    if (size := tokens(tool)) is None:
        yield finding("unusable", f"it is set aside: {tool.flaw}")
        return
    if size > HUGE_TOKENS:
        yield finding("huge-schema", f"it takes about {size:,} tokens in every request once it is loaded")
    if tool.wire_name != tool.id:
        yield finding("repaired", f"its name is illegal or too long, so the model sees {tool.wire_name}")
    for repair in tool.wire.repairs:
        yield finding("repaired", repair)


def near_twins(tools: Sequence[Tool]) -> Iterator[Finding]:
    """Each tool whose name and description have nearly the same words as those of an earlier one."""
    words = [frozenset(terms(f"{tool.name} {fields.description(tool)}")) for tool in tools]
    counts = Counter(word for each in words for word in each)
    having: defaultdict[str, deque[int]] = defaultdict(partial(deque, maxlen=_MOST_CANDIDATES))
    for row, own in enumerate(words):
        # Two sets that overlap this much must share one of their rarest few words.
        rarest = sorted(own, key=lambda word: (counts[word], word))[: len(own) - ceil(TWIN_OVERLAP * len(own)) + 1]
        for other in sorted({other for word in rarest for other in having[word]}):
            if (overlap := len(own & words[other]) / len(own | words[other])) >= TWIN_OVERLAP:
                yield Finding(
                    tools[row].id, "near-twin", f"it shares {overlap:.0%} of its words with {tools[other].id}"
                )
                break
        for word in rarest:
            having[word].append(row)


def _subjects(text: str) -> set[str]:
    return set(terms(text)) - actions() - _FILLER
