"""What a response cost, and how it fared with the cache. The work for a request doesn't grow with the catalog."""

from dataclasses import astuple, replace
from functools import reduce
from operator import add
from weakref import WeakKeyDictionary

from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.usage import UNKNOWN_USAGE, Bill, CacheDiagnosis, Usage, add_known
from warmloop.policies.cache.diagnosis import Exchange, Purpose, diagnose
from warmloop.policies.cache.first_requests import Opening, beside_others
from warmloop.policies.delivery import Feature
from warmloop.runtime.run import Run
from warmloop.tools.catalog import Catalog
from warmloop.tools.tool import Tool

_SAMPLED_TOOLS = 200

_catalog_sizes: "WeakKeyDictionary[Catalog, tuple[object, int]]" = WeakKeyDictionary()


def bill_for(run: Run, purpose: Purpose, estimated_tokens: int, message: Json, at: float) -> Bill:
    state, model = run.state, run.session.model
    usage, cost, cache = UNKNOWN_USAGE, None, CacheDiagnosis(detail="The endpoint reports no usable token counts.")
    if (counts := message.get("usage")) and Feature.USAGE not in run.lost:
        if message.get("content") and counts.get("output_tokens") == 0:
            counts = counts | {"output_tokens": None}  # a gateway didn't count what it plainly sent
        passes = Usage.iterations(counts)
        usage = reduce(add, passes)
        # Each pass of the model is priced by the size of its own prompt.
        cost = reduce(add_known, map(model.cost, passes))
        ttl = state.options.ttl if state.options else None
        cache = diagnose(run.conversation.entries, Exchange(purpose, at, ttl, model, estimated_tokens, message, passes))
    own_prices = astuple(run.settings.prices) if run.settings.prices else ()
    bill = Bill(at, usage, cost, estimated_tokens, cache, model.name, _catalog_tokens(run), own_prices)
    if purpose == "turn" and state.prefix and not state.reply:
        openings = run.session.knowledge.openings
        opening = Opening(run.conversation.id, state.prefix, bill)
        bill = replace(bill, cache=beside_others(opening, tuple(openings), model))  # other threads append
        openings.append(opening)
    return bill


def _catalog_tokens(run: Run) -> int:
    """Estimated from an even sample, once for each version of the catalog."""
    catalog, permissions = run.session.catalog, run.settings.permissions
    version = (catalog.version, permissions)
    if _catalog_sizes.get(catalog, (None,))[0] != version:
        tools = list(catalog)
        sample = tools[:: len(tools) // _SAMPLED_TOOLS + 1]
        sampled = sum(_tool_tokens(tool) for tool in sample if not permissions.denies(tool))
        _catalog_sizes[catalog] = version, round(sampled * len(tools) / max(len(sample), 1))
    return _catalog_sizes[catalog][1]


def _tool_tokens(tool: Tool) -> int:
    try:
        return estimate_tokens({"name": tool.id, "description": tool.description, "input_schema": tool.input_schema})
    except (TypeError, ValueError, RecursionError):
        return 0  # it could not be loaded either
