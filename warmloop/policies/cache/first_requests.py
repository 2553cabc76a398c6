"""A system prompt with the time or an id in it looks sound in any one log. Only other conversations give it away."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Prefix
from warmloop.conversation.usage import Bill, CacheDiagnosis
from warmloop.policies.cache.diagnosis import money_lost, where_differs
from warmloop.policies.models import Model

REMEMBERED = 16
"""How many earlier conversations a new one is compared with."""

_SHARED_WORDS = 0.7
_DIGIT = re.compile(r"\d")


class FirstRequest(NamedTuple):
    """The first request of a conversation."""

    conversation_id: str
    prefix: Prefix
    bill: Bill


def reclassify(first: FirstRequest, earlier: Iterable[FirstRequest], model: Model) -> CacheDiagnosis:
    """Reclassify a first miss when recent conversations had nearly the same system prompt."""
    conversation_id, prefix, bill = first
    if bill.cache.cause != "first_use":
        return bill.cache
    once_each = {other.conversation_id: other for other in earlier}  # a reply that broke off makes two
    systems = [
        other.prefix.system
        for other in once_each.values()
        if other.conversation_id != conversation_id
        and (other.prefix.model, other.prefix.tools_digest) == (prefix.model, prefix.tools_digest)
        and bill.at - other.bill.at < other.bill.cache.kept_seconds
    ]
    if not systems or (variant := _unstable_variant(prefix.system, systems)) is None:
        return bill.cache
    share = estimate_tokens([prefix.tools, prefix.system, prefix.directory]) / max(bill.estimated_tokens, 1)
    if (shared := round(bill.cache.kept_tokens * min(share, 1))) < model.cache_minimum:
        return bill.cache
    return replace(
        bill.cache,
        outcome="miss",
        cause="system_unstable",
        detail=f"The system prompt differs in each conversation, from {where_differs(variant, prefix.system)}. "
        "Pass the part that changes as the run's `background`.",
        expected_tokens=shared,
        lost=money_lost(shared, bill.usage, model),
    )


def _unstable_variant(system: str, earlier: Sequence[str]) -> str | None:
    """The latest near copy of a system prompt, if no such copy has served two conversations.

    One copy is enough where only words with digits differ, as dates and ids do. Otherwise it takes two.
    """
    words = set(system.split())
    differences = [(each, words.symmetric_difference(each.split())) for each in earlier]
    twins = [each for each, different in differences if all(map(_DIGIT.search, different))]
    near = twins or [each for each, different in differences if len(words - different) > _SHARED_WORDS * len(words)]
    if system in near or len(set(near)) < len(near) or len(near) < (1 if twins else 2):
        return None
    return near[-1]
