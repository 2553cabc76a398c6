"""Reading a rejection. A feature is only ever a suspect here: it is lost once a request without it succeeds."""

import re
from collections.abc import Collection, Iterator

from warmloop.policies.delivery import Feature, Losses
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
    Feature.DIAGNOSTICS: r"diagnostics",
    Feature.LONG_REPLIES: r"max\w*.(\w+.)?tokens|output tokens",
}
_ORDINARY = re.compile(
    r"\b(messages|max_tokens|model|system|thinking|metadata|image|pdf|tool_choice|temperature|credit|billing"
    r"|api.key|content filter\w*|policy)\b"
)
_UNSUPPORTED = re.compile(r"not (supported|permitted|available)|only supported|unexpected value|expected tags")
_TOO_LONG = re.compile(
    r"(prompt|input) is too long|exceed_context_size|context.length|context.?window|available context size"
    r"|only \d+k context"
)
_STATED_WINDOW = re.compile(r"the endpoint answered 400: prompt is too long: \d+ tokens > (\d{4,}) maximum")
_REJECTED_TOOL = re.compile(r"tools\.(\d+)\.(?:custom\.)?(?:input_schema|name|description|input_examples)\b")
_LONGEST_EVIDENCE = 400


def evidence(failure: Failure) -> str:
    return failure.message[:_LONGEST_EVIDENCE]


def is_too_long(failure: Failure) -> bool:
    """Gateways give this many statuses, 401 and 500 among them. A 429 has such words for other reasons."""
    return failure.status == 413 or (failure.status not in (None, 429) and bool(_TOO_LONG.search(_words(failure))))


def is_stale_thinking(failure: Failure) -> bool:
    words = _words(failure)
    return is_rejection(failure) and "thinking" in words and bool(re.search("signature|be modified", words))


def stated_window(failure: Failure) -> int | None:
    """The window, if the error is the API's own and nothing more. Another may be quoting a user."""
    match = _STATED_WINDOW.fullmatch(failure.message)
    return int(match[1]) if match else None


def may_be_about_content(failure: Failure) -> bool:
    """Guardrails and firewalls use many statuses, and a file that has been deleted gives a 404."""
    return is_too_long(failure) or (not failure.is_transient and failure.status not in (None, 401, 402, 429))


def is_about_thinking(failure: Failure) -> bool:
    return bool(re.search("thinking|reasoning", _words(failure)))


def is_about_container(failure: Failure) -> bool:
    return is_rejection(failure) and "container" in _words(failure)


def rejected_tool(failure: Failure) -> int | None:
    """The index in `tools` of a definition that the API won't take."""
    match = _REJECTED_TOOL.search(_words(failure)) if is_rejection(failure) else None
    return int(match[1]) if match else None


def named(failure: Failure, features: Collection[Feature]) -> list[Feature]:
    """Those of the features that a rejection objects to."""
    words = _words(failure) if is_rejection(failure) else ""
    plain = [name for name, pattern in _NAMES.items() if name in features and re.search(pattern, words)]
    betas = [name for name in features if name.beta_name and name.beta_name.lower() in words]
    return [*plain[:1], *betas]


def is_rejection(failure: Failure) -> bool:
    return failure.status in (400, 422) or (failure.status == 200 and not failure.is_transient)


def is_opaque(failure: Failure) -> bool:
    """Whether a rejection gives no ordinary reason either."""
    return is_rejection(failure) and not _ORDINARY.search(_words(failure).partition("litellm: model group")[0])


def is_crash(failure: Failure) -> bool:
    """Whether a server may have choked on the request, as opposed to saying that it is busy."""
    is_busy = failure.kind in ("overloaded_error", "rate_limit_error")
    return failure.status in (None, 200, 500, 502) and not (is_busy or is_rejection(failure))


class FeatureSearch:
    """The search, within one turn, for the features that make an endpoint reject it."""

    def __init__(self) -> None:
        self.unsupported: Losses = {}
        """Features that the endpoint says it lacks."""
        self._implicated: Losses = {}
        self._guessed: Losses = {}
        self._guesses: Iterator[Losses] | None = None
        self._cleared: set[Feature] = set()

    @property
    def doubted(self) -> Losses:
        """Features whose rejection may be this conversation's own fault, as with a bad schema."""
        return self._implicated | self._guessed

    @property
    def suspects(self) -> Losses:
        return self.unsupported | self.doubted

    def suspect_named(self, failure: Failure, in_use: Collection[Feature]) -> bool:
        """Leave out the features that a rejection names. False if it names none."""
        features = named(failure, set(in_use) - self._cleared)
        known = self.unsupported if _UNSUPPORTED.search(_words(failure)) else self._implicated
        known |= dict.fromkeys(features, evidence(failure))
        return bool(features)

    def clear_named(self, failure: Failure) -> None:
        """A rejection that still names a feature that was left out only happens to have the word in it."""
        for known in (self.unsupported, self._implicated):
            for feature in [each for each in known if named(failure, [each])]:
                self._cleared.add(feature)
                del known[feature]

    def guess(self, failure: Failure, candidates: Collection[Feature]) -> bool:
        """Choose what to leave out next after a rejection that gives no reason. False once every guess has failed."""
        if self._guesses is None and candidates and is_opaque(failure):
            self._guesses = _guesses(candidates, evidence(failure))
        guess = next(self._guesses, None) if self._guesses and is_rejection(failure) else None
        self._guessed = guess or {}
        return guess is not None


def _guesses(in_use: Collection[Feature], why: str) -> Iterator[Losses]:
    """Nothing, in case of a fluke. Then each feature alone, so that no other shares the blame. Then all at once."""
    yield {}
    for feature in in_use:
        yield {feature: why}
    if len(in_use) > 1:
        yield dict.fromkeys(in_use, why)


def _words(failure: Failure) -> str:
    return str(failure.body or failure.message).lower()
