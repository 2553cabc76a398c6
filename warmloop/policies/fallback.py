"""Reading a refusal. A feature is only ever a suspect here: it is lost once a request without it succeeds."""

import json
import re
from collections.abc import Collection, Iterator

from warmloop.policies.delivery import Feature
from warmloop.policies.retry import Failure

# In order: an error about a deferred tool's marker, say, is about deferral.
_NAMES = {
    Feature.SERVER_SEARCH: r"tool_search|server_tool_use|some tools are not available",
    Feature.DEFERRAL: (
        r"defer_loading|deferred|tool_reference|tool reference|tool_search(?!_)|tool-search-tool"
        r"|some tools are not available"
    ),
    Feature.STRICT: r"\bstrict\b|structured_outputs|too complex for compilation",
    Feature.STRUCTURED_OUTPUT: r"structured_outputs|output_config|output_format",
    Feature.SERVER_COMPACTION: r"context_management|compact[_-]2026",
    Feature.ONE_HOUR_TTL: r"\bttl\b",
    Feature.CACHE_MARKERS: r"cache_control",
}
_ORDINARY = re.compile(
    r"\b(messages|max_tokens|model|system|thinking|metadata|image|pdf|tool_choice|temperature|credit|billing"
    r"|api.key|content filter\w*|policy)\b"
)
_TOO_LONG = re.compile(
    r"(prompt|input) is too long|exceed_context_size|context.length|context.?window|available context size"
)
_REFUSED_TOOL = re.compile(r"tools\.(\d+)\.(?:custom\.)?(?:input_schema|name|description|input_examples)\b")
_LONGEST_EVIDENCE = 400


def evidence(failure: Failure) -> str:
    return failure.message[:_LONGEST_EVIDENCE]


def is_too_long(failure: Failure) -> bool:
    return failure.status == 413 or (_is_refusal(failure) and bool(_TOO_LONG.search(_words(failure))))


def is_stale_thinking(failure: Failure) -> bool:
    words = _words(failure)
    return _is_refusal(failure) and "thinking" in words and bool(re.search("signature|be modified", words))


def refused_tool(failure: Failure) -> int | None:
    """The index in `tools` of a definition that the API won't take."""
    match = _REFUSED_TOOL.search(_words(failure)) if _is_refusal(failure) else None
    return int(match[1]) if match else None


class Inquiry:
    """The search, within one turn, for the features that make an endpoint refuse it."""

    def __init__(self, suspects: dict[str, str]) -> None:
        self.named = dict(suspects)
        """Features that the endpoint itself objected to, with the evidence."""
        self.guessed: dict[str, str] = {}
        self._guesses: Iterator[dict[str, str]] | None = None

    @property
    def suspects(self) -> dict[str, str]:
        return self.named | self.guessed

    @property
    def is_exhausted(self) -> bool:
        return self._guesses is not None and not self.guessed

    def pursue(self, failure: Failure, in_use: Collection[str], may_step_down: bool) -> bool:
        """Choose what to leave out next, from the features in use, likeliest first. False if nothing."""
        if failure.status == 413 and Feature.SERVER_SEARCH in in_use:
            self.named[Feature.SERVER_SEARCH] = "the catalog is over the endpoint's limit on a request's size"
            return True
        if not _is_refusal(failure):
            return False
        words = _words(failure)
        if named := _named(words, in_use):
            self.named |= dict.fromkeys(named, evidence(failure))
            return True
        if self._guesses is None:
            if _ORDINARY.search(words.partition("litellm: model group")[0]):
                return False
            ladder = () if may_step_down else (Feature.SERVER_SEARCH, Feature.DEFERRAL)
            self._guesses = _guesses([each for each in in_use if each not in ladder], evidence(failure))
        self.guessed = next(self._guesses, {})
        return bool(self.guessed)


def _named(words: str, in_use: Collection[str]) -> list[str]:
    named = [name for name, pattern in _NAMES.items() if name in in_use and re.search(pattern, words)]
    betas = [name for name in in_use if name.startswith("beta:") and name.removeprefix("beta:") in words]
    return [*named[:1], *betas]


def _guesses(in_use: Collection[str], why: str) -> Iterator[dict[str, str]]:
    """Each feature alone, so that no other shares the blame, and then all at once."""
    for feature in in_use:
        yield {feature: why}
    if len(in_use) > 1:
        yield dict.fromkeys(in_use, why)


def _is_refusal(failure: Failure) -> bool:
    return failure.status in (400, 422) or (failure.status == 200 and not failure.is_transient)


def _words(failure: Failure) -> str:
    return " ".join(strings_in(failure.body or failure.message)).lower()


def strings_in(body: object) -> Iterator[str]:
    """The texts of an error, however gateways have wrapped it, without any input that it echoes."""
    match body:
        case dict():
            for key, value in body.items():
                if key not in ("input", "body", "request", "request_id"):
                    yield from strings_in(value)
        case list():
            for value in body:
                yield from strings_in(value)
        case str():
            start = body.find("{")
            try:
                inner, end = json.JSONDecoder().raw_decode(body, start)
            except ValueError:
                yield body
            else:
                yield from (body[:start], *strings_in(inner), body[end:])
