"""What a conversation would have cost with every tool loaded. Each assumption favours loading everything.

It makes no tool searches, probes or broken-off requests, and pays no advisor. It loses its cache only where the real
conversation did for a reason that has nothing to do with search.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from warmloop.conversation.blocks import SEARCH_TOOL_NAME
from warmloop.conversation.entries import Reply
from warmloop.conversation.usage import Usage
from warmloop.policies.cache.diagnosis import SPARE_THE_PREFIX
from warmloop.telemetry.report.ledger import Request, priced_as

_LOSES_ALL = (
    "first_use",
    "below_minimum",
    "ttl_expired",
    "ttl_changed",
    "model_changed",
    "tools_changed",
    "system_changed",
    "system_unstable",
)


class Estimate(NamedTuple):
    cost: float
    catalog_tokens: int
    fits: bool
    """Whether every request would have fitted the model's window."""


def with_everything_loaded(requests: Sequence[Request]) -> Estimate | None:
    """`None` where a price or a count is unknown."""
    cost, fits, cached = 0.0, True, None
    for request in requests:
        if request.kind in ("nested", "undone"):
            cost += request.bill.cost or 0.0  # its context isn't in this log, so it counts the same on both sides
        if request.kind in ("probe", "discarded", "nested", "undone") or request.bill.cost == 0:
            continue
        bill, model = request.bill, priced_as(request.bill)
        cause, tools = bill.cache.cause, 0 if bill.cache.cause == "one_off" else bill.catalog_tokens
        if cause in _LOSES_ALL:
            cached = 0
        elif cached is None or cause in SPARE_THE_PREFIX:
            cached = tools
        if _only_searches(request):
            continue
        size = _prompt_tokens(request) + max(tools - request.schema_tokens, 0)
        usage = Usage(size, output_tokens=bill.usage.output_tokens)
        if cause not in ("one_off", "caching_off") and size >= model.cache_minimum:
            read = min(cached, size)
            for_an_hour = size - read if bill.cache.kept_seconds > 300 else 0
            usage, cached = Usage(0, read, size - read, usage.output_tokens, for_an_hour), size
        usage = replace(usage, web_search_requests=bill.usage.web_search_requests)
        if bill.cost is None or (price := model.cost(usage)) is None:
            return None
        cost, fits = cost + price, fits and size <= model.window
    return Estimate(cost, max(each.bill.catalog_tokens for each in requests), fits) if cost else None


def _only_searches(request: Request) -> bool:
    blocks = request.entry.blocks if isinstance(request.entry, Reply) else ()
    return {block["name"] for block in blocks if block["type"] == "tool_use"} == {SEARCH_TOOL_NAME}


def _prompt_tokens(request: Request) -> int:
    """A response in which the API ran tools reports the sum of several prompts."""
    blocks = request.entry.blocks if isinstance(request.entry, Reply) else ()
    is_summed = any("tool_use_id" in block or block["type"] == "compaction" for block in blocks)
    return request.bill.estimated_tokens if is_summed else request.bill.usage.total_input_tokens or 0
