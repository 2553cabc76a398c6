"""Why a request read less from the cache than it could have, and what that cost.

Each bill says what its request left in the cache. The next is held to that, and the entries between the two
explain any shortfall. Where figures are inexact, they are read so as to raise no alarm.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from os.path import commonprefix
from typing import Literal, NamedTuple, TypeAlias

from warmloop.conversation.blocks import THINKING
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import (
    Answer,
    Entry,
    Options,
    Prefix,
    Prompt,
    Reply,
    SideRequest,
    Summary,
    Ttl,
)
from warmloop.conversation.log import Conversation
from warmloop.conversation.state import Reason
from warmloop.conversation.usage import Bill, CacheCause, CacheDiagnosis, CacheOutcome, Usage
from warmloop.policies.cache.ttl import LIFETIMES
from warmloop.policies.models import Model

Purpose: TypeAlias = Literal["turn", "refresh", "summary", "prefix", "one_off"]
"""A `summary` shares the conversation's cache, a `prefix` only the start of it, and a `one_off` none."""
Explanation: TypeAlias = tuple[CacheCause, str]

SPARE_THE_PREFIX: tuple[CacheCause, ...] = ("compaction", "clearing", "settings_changed", "history_changed")
"""The causes that lose only the messages, and so less than an expiry does."""

# A gateway's own count of the same prompt can wobble by a few tokens.
_SLACK_TOKENS = 16
_SIGNATURE_TOKENS = 1_000
_CACHED_FIELDS = ("tool_choice", "speed", "thinking", "output_config")
_API_CAUSES: dict[str, CacheCause] = {
    "model_changed": "model_changed",
    "system_changed": "system_changed",
    "tools_changed": "tools_changed",
    "messages_changed": "history_changed",
}
# Those that reach furthest back into the prompt come first.
_REWRITES: dict[Reason, Explanation] = {
    "compaction": ("compaction", "A summary took the place of the older part of the conversation."),
    "clearing": ("clearing", "Old results were cleared from the context."),
    "tool_rejected": ("tools_changed", "A tool that the endpoint rejected was taken out."),
    "withdrawal": ("history_changed", "Something that the endpoint rejected or declined was taken out."),
    "media_rejected": ("history_changed", "An image or a document that the endpoint rejected was taken out."),
    "turn_abandoned": ("history_changed", "A turn that the API left unfinished was taken out."),
    "thinking_rejected": ("history_changed", "Thinking or fields that the endpoint rejected were taken out."),
    "prefix": ("history_changed", "The prefix was rebuilt, which drops earlier thinking."),
}


@dataclass(frozen=True, slots=True)
class Observation:
    """A request and its response, which the log doesn't hold yet."""

    purpose: Purpose
    at: float
    ttl: Ttl | None
    model: Model
    estimated_tokens: int
    message: Json
    passes: Sequence[Usage]
    """What each pass of the model used."""
    usage: Usage
    """Their sum."""

    @property
    def lifetime(self) -> int:
        return LIFETIMES[self.ttl] if self.ttl else 0


class _Reading(NamedTuple):
    """What the first pass of the model read, out of how much, and what the request left for the next."""

    read: int
    total: int
    kept: int


def diagnose(conversation: Conversation, seen: Observation) -> CacheDiagnosis:
    """Return how a request fared. It reads the log back only as far as the last one, but for a miss."""
    usage, log = seen.usage, conversation.entries
    if usage.input_tokens is None or usage.cache_read_input_tokens is None:
        return CacheDiagnosis(detail="The endpoint doesn't report what it read from the cache.")
    position, before = _previous(log, seen.purpose)
    left = before.cache.kept_tokens if before else 0
    read, total, kept = _reading(seen, before)
    expected = min(left, total) if total >= seen.model.cache_minimum else 0
    hit = CacheDiagnosis(
        "hit",
        None,
        expected_tokens=expected,
        read_tokens=usage.cache_read_input_tokens,
        written_tokens=usage.cache_creation_input_tokens,
        lost=0.0,
        kept_tokens=kept,
        kept_seconds=seen.lifetime,
    )
    if read and read >= expected - _SLACK_TOKENS:
        return hit
    if before is None or not expected:
        cause, detail = _why_cold(seen, total)
        return replace(hit, outcome="cold", cause=cause, detail=detail)
    cause, detail = _why_missed(conversation, position, before, seen)
    outcome: CacheOutcome = "partial" if read else "miss"
    return replace(
        hit, outcome=outcome, cause=cause, detail=detail, lost=money_lost(expected - read, seen.passes[0], seen.model)
    )


def where_differs(old: str, new: str) -> str:
    same = commonprefix([old, new])  # noqa: RUF071 (these are not paths)
    line, column = same.count("\n") + 1, len(same) - same.rfind("\n")
    return f"line {line}, column {column}"


def api_reason(message: Json) -> str | None:
    """What the API's own diagnostics say has changed since the previous request."""
    match message.get("diagnostics"):
        case {"cache_miss_reason": {"type": str(reason)}}:
            return reason
    return None


def _previous(log: Sequence[Entry], purpose: Purpose) -> tuple[int, Bill | None]:
    """The latest request whose cache entries this one should find."""
    if purpose in ("one_off", "prefix"):
        return 0, None
    for position in reversed(range(len(log))):
        entry = log[position]
        # A summary reads up to the last reply, and a reply that broke off had written beyond that.
        if isinstance(entry, Reply) or (
            isinstance(entry, SideRequest)
            and entry.kind not in ("nested", "undone")
            and entry.bill.cache.kept_tokens
            and (purpose, entry.kind) != ("summary", "discarded")
        ):
            return position, entry.bill
    return 0, None


def _reading(seen: Observation, before: Bill | None) -> _Reading:
    first, *others = seen.passes
    read, total = first.cache_read_input_tokens or 0, first.total_input_tokens or 0
    cached = read + (first.cache_creation_input_tokens or 0)
    if seen.purpose in ("one_off", "prefix"):
        return _Reading(read, total, 0)
    is_result = ["tool_use_id" in block for block in seen.message.get("content") or ()]
    if cached and not others and (False, True) in pairwise(is_result):
        later_passes = list(pairwise(is_result[is_result.index(False) :])).count((True, False))
        return _from_sums(first, later_passes, seen.estimated_tokens, before)
    # What an endpoint should have cached counts too, or one that caches nothing would never be found out.
    return _Reading(read, total, cached or (total if total >= seen.model.cache_minimum else 0))


def _from_sums(sums: Usage, later_passes: int, estimate: int, before: Bill | None) -> _Reading:
    """Where the API runs tools of its own, it adds up the model's passes. Each later one reads the whole request."""
    reads, writes = sums.cache_read_input_tokens or 0, sums.cache_creation_input_tokens or 0
    mean = (reads + writes) // (later_passes + 1)
    if not later_passes:
        return _Reading(reads, mean, min(mean, estimate))
    left = before.cache.kept_tokens if before else 0
    # Our estimate of what was added since errs high: by less than half, and by the signatures that it counts.
    added = estimate - before.estimated_tokens - _SIGNATURE_TOKENS if before else 0
    least_request = left + max(added, 0) // 2
    most_read = reads - later_passes * least_request
    # A first pass that read nothing would have left at least an average pass to be written.
    read = 0 if writes >= mean and (not left or most_read < left) else max(most_read, mean - writes)
    if later_passes == 1:
        return _Reading(read, mean, min(reads // 2 if read else reads, estimate))
    return _Reading(read, mean, least_request if read >= left > 0 else estimate // 2)


def _why_cold(seen: Observation, total: int) -> Explanation:
    if seen.purpose == "one_off":
        return "one_off", "A side request, such as a probe of the endpoint, shared no prefix with the conversation."
    if total < (minimum := seen.model.cache_minimum) and not seen.usage.cache_creation_input_tokens:
        return "below_minimum", f"The prompt has {total:,} tokens, and the model caches none under {minimum:,}."
    return _caching_off(seen) or ("first_use", "No earlier request had left this prefix in the cache.")


def _caching_off(seen: Observation) -> Explanation | None:
    if seen.usage.cache_read_input_tokens or seen.usage.cache_creation_input_tokens:
        return None
    how = "ignored the cache markers" if seen.ttl else "takes no cache markers"
    return "caching_off", f"The endpoint {how}, so nothing was cached."


def _why_missed(conversation: Conversation, position: int, before: Bill, seen: Observation) -> Explanation:
    idle, lifetime = seen.at - before.at, before.cache.kept_seconds
    has_expired = 0 < lifetime <= idle
    change = _caching_off(seen) or _change_since(conversation, position)
    if change and not (has_expired and change[0] in SPARE_THE_PREFIX):
        return change
    if has_expired:
        return "ttl_expired", f"The last request was {idle:,.0f} s earlier, and its cache lasted {lifetime:,} s."
    if seen.lifetime > lifetime:
        return "ttl_changed", f"The cache was written again, to last {seen.ttl}."
    if explanation := _side_effect(conversation.entries, position, seen.model):
        return explanation
    if cause := _API_CAUSES.get(reason := api_reason(seen.message) or ""):
        return cause, f"The API reports `{reason}`, which the log doesn't show. A gateway may be editing requests."
    return "endpoint_lost", f"The prefix was sent unchanged after {idle:,.0f} s, and the endpoint no longer had it."


def _change_since(conversation: Conversation, position: int) -> Explanation | None:
    """The change since a position that reaches furthest back into the prompt."""
    log, prefix = conversation.entries, conversation.state.prefix
    if prefix and (rewrites := conversation.state.rewrites_since(position)):
        reasons = {each.reason for each in rewrites}
        return _prefix_change(rewrites[0].prefix, prefix) or next(_REWRITES[r] for r in _REWRITES if r in reasons)
    options, earlier = _latest_options(log[position:]), _latest_options(log[:position])
    if options and earlier and (changed := _changed(earlier.fields, options.fields, _CACHED_FIELDS)):
        return "settings_changed", f"The setting {changed} changed."
    return None


def _prefix_change(old: Prefix, new: Prefix) -> Explanation | None:
    if old.model != new.model:
        return "model_changed", f"The model changed from {old.model} to {new.model}."
    if old.delivery != new.delivery:
        return "delivery_changed", f"The delivery changed from {old.delivery} to {new.delivery}."
    if old.tools != new.tools or old.directory != new.directory:
        return "tools_changed", "The tools in the prefix changed."
    if old.system != new.system:
        return "system_changed", f"The system prompt changed at {where_differs(old.system, new.system)}."
    if changed := _changed(old.settings, new.settings, sorted(old.settings.keys() | new.settings.keys())):
        return "settings_changed", f"The setting {changed} changed."
    return None


def _changed(old: Json, new: Json, names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names if old.get(name) != new.get(name))


def _side_effect(log: Sequence[Entry], position: int, model: Model) -> Explanation | None:
    """Additions that make the API itself render the earlier messages anew."""
    earlier, since = log[:position], log[position:]
    after_summary = next((at for at in reversed(range(position)) if isinstance(log[at], Summary)), 0)
    if any(map(_has_image, since)) and not any(map(_has_image, earlier[after_summary:])):
        return "history_changed", "The first image in a conversation makes the API read all its messages again."
    if model.name in ("claude-haiku-4-5", "claude-sonnet-4-5") and any(isinstance(e, Prompt) for e in since):
        replies = (entry for entry in earlier if isinstance(entry, Reply))
        if any(block["type"] in THINKING for reply in replies for block in reply.blocks):
            return "history_changed", "This model drops its earlier thinking at each new prompt."
    return None


def _has_image(entry: Entry) -> bool:
    return isinstance(entry, Prompt | Answer) and any(block["type"] == "image" for block in entry.content)


def _latest_options(entries: Sequence[Entry]) -> Options | None:
    return next((entry for entry in reversed(entries) if isinstance(entry, Options)), None)


def money_lost(missed: int, usage: Usage, model: Model) -> float | None:
    """Tokens that weren't read were written again, as far as anything was, or else paid for as plain input."""
    if (prices := model.prices(usage.total_input_tokens or 0)) is None:
        return None
    for_an_hour = min(missed, usage.cache_creation_1h_input_tokens)
    written = min(missed, usage.cache_creation_input_tokens or 0)
    paid = prices.of(Usage(missed - written, 0, written, 0, for_an_hour))
    return (paid or 0.0) - missed * prices.cache_read / 1e6
