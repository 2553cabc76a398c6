"""Reading a refusal. A feature is only ever a suspect here: it is lost once a request without it succeeds."""

import json
import re
from collections.abc import Collection, Iterator

from warmloop.policies.delivery import LADDER, Feature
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
    Feature.CACHE_MARKERS: r"cache_control|prompt caching",
}
_ORDINARY = re.compile(
    r"\b(messages|max_tokens|model|system|thinking|metadata|image|pdf|tool_choice|temperature|credit|billing"
    r"|api.key|content filter\w*|policy)\b"
)
_UNSUPPORTED = re.compile(r"not (supported|permitted|available)|only supported|unexpected value|expected tags")
_TOO_LONG = re.compile(
    r"(prompt|input) is too long|exceed_context_size|context.length|context.?window|available context size"
)
_MEDIA = re.compile(r"\b(images?|documents?|pdf|media_type|base64|source|messages\.\d+\.content)\b")
_REFUSED_TOOL = re.compile(r"tools\.(\d+)\.(?:custom\.)?(?:input_schema|name|description|input_examples)\b")
_LONGEST_EVIDENCE = 400


def evidence(failure: Failure) -> str:
    return failure.message[:_LONGEST_EVIDENCE]


def is_too_long(failure: Failure) -> bool:
    return failure.status == 413 or (is_refusal(failure) and bool(_TOO_LONG.search(_words(failure))))


def is_stale_thinking(failure: Failure) -> bool:
    words = _words(failure)
    return is_refusal(failure) and "thinking" in words and bool(re.search("signature|be modified", words))


def is_about_media(failure: Failure) -> bool:
    return is_refusal(failure) and bool(_MEDIA.search(_words(failure)))


def is_about_container(failure: Failure) -> bool:
    return is_refusal(failure) and "container" in _words(failure)


def refused_tool(failure: Failure) -> int | None:
    """The index in `tools` of a definition that the API won't take."""
    match = _REFUSED_TOOL.search(_words(failure)) if is_refusal(failure) else None
    return int(match[1]) if match else None


def named(failure: Failure, features: Collection[str]) -> list[str]:
    """Those of the features that a refusal objects to."""
    words = _words(failure) if is_refusal(failure) else ""
    plain = [name for name, pattern in _NAMES.items() if name in features and re.search(pattern, words)]
    betas = [name for name in features if name.startswith("beta:") and name.removeprefix("beta:").lower() in words]
    return [*plain[:1], *betas]


def is_refusal(failure: Failure) -> bool:
    return failure.status in (400, 422) or (failure.status == 200 and not failure.is_transient)


def is_opaque(failure: Failure) -> bool:
    """Whether a refusal gives no ordinary reason either."""
    return is_refusal(failure) and not _ORDINARY.search(_words(failure).partition("litellm: model group")[0])


def is_crash(failure: Failure) -> bool:
    """Whether a server may have choked on the request, as opposed to saying that it is busy."""
    is_busy = failure.kind in ("overloaded_error", "rate_limit_error")
    return failure.status in (None, 200, 500, 502) and not (is_busy or is_refusal(failure))


class Inquiry:
    """The search, within one turn, for the features that make an endpoint refuse it."""

    def __init__(self) -> None:
        self.is_exhausted = False
        """Whether every guess has failed."""
        self.unsupported: dict[str, str] = {}
        """Features that the endpoint says it lacks, with the evidence."""
        self._implicated: dict[str, str] = {}
        self._guessed: dict[str, str] = {}
        self._guesses: Iterator[dict[str, str]] | None = None

    @property
    def doubted(self) -> dict[str, str]:
        """Features whose refusal may be this conversation's own fault, as with a bad schema."""
        return self._implicated | self._guessed

    @property
    def suspects(self) -> dict[str, str]:
        return self.unsupported | self.doubted

    def pursue(self, failure: Failure, in_use: Collection[str], may_step_down: bool) -> bool:
        """Choose what to leave out next, from the features in use, likeliest first. False if nothing."""
        if features := named(failure, in_use):
            known = self.unsupported if _UNSUPPORTED.search(_words(failure)) else self._implicated
            known |= dict.fromkeys(features, evidence(failure))
            return True
        candidates = [each for each in in_use if may_step_down or each not in LADDER]
        if self._guesses is None and candidates and is_opaque(failure):
            self._guesses = _guesses(candidates, evidence(failure))
        if self._guesses is None or not is_refusal(failure):
            return False
        guess = next(self._guesses, None)
        self._guessed, self.is_exhausted = guess or {}, guess is None
        return not self.is_exhausted


def _guesses(in_use: Collection[str], why: str) -> Iterator[dict[str, str]]:
    """Nothing, in case of a fluke. Then each feature alone, so that no other shares the blame. Then all at once."""
    yield {}
    for feature in in_use:
        yield {feature: why}
    if len(in_use) > 1:
        yield dict.fromkeys(in_use, why)


def _words(failure: Failure) -> str:
    return str(failure.body or failure.message).lower()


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
