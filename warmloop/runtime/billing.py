"""What a response cost, and how it fared with the cache. The work for a request doesn't grow with the catalog."""

from dataclasses import astuple, replace

from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.usage import UNKNOWN_USAGE, Bill, CacheDiagnosis, Total, Usage
from warmloop.policies.cache.diagnosis import Observation, Purpose, diagnose
from warmloop.policies.cache.first_requests import FirstRequest, reclassify
from warmloop.policies.delivery import Feature
from warmloop.policies.permissions import Permissions
from warmloop.runtime.run import Run
from warmloop.tools.catalog import Catalog
from warmloop.tools.tool import Tool

_SAMPLED_TOOLS = 200


def bill_for(run: Run, purpose: Purpose, estimated_tokens: int, message: Json, at: float) -> Bill:
    state, model = run.state, run.session.model
    usage, cost, cache = UNKNOWN_USAGE, None, CacheDiagnosis(detail="The endpoint reports no usable token counts.")
    if (counts := message.get("usage")) and Feature.USAGE not in run.lost:
        if message.get("content") and counts.get("output_tokens") == 0:
            counts = counts | {"output_tokens": None}  # a gateway didn't count what it plainly sent
        passes = Usage.iterations(counts)
        # Each pass of the model is priced by the size of its own prompt.
        total = Total.of(Total(each, model.cost(each)) for each in passes)
        usage, cost = total.usage, total.cost
        seen = Observation(purpose, at, state.ttl, model, estimated_tokens, message, passes, usage)
        cache = diagnose(run.conversation, seen)
    own_prices = astuple(run.settings.prices) if run.settings.prices else ()
    catalog = run.session.catalog
    catalog_tokens = catalog.once(_catalog_tokens, run.settings.permissions, version=catalog.version)
    bill = Bill(at, usage, cost, estimated_tokens, cache, model.name, catalog_tokens, own_prices)
    if purpose == "turn" and state.prefix and not state.reply:
        first_requests = run.session.knowledge.first_requests
        first = FirstRequest(run.conversation.id, state.prefix, bill)
        bill = replace(bill, cache=reclassify(first, tuple(first_requests), model))  # other threads append
        first_requests.append(first)
    return bill


def _catalog_tokens(catalog: Catalog, permissions: Permissions) -> int:
    """The size of all tools that aren't denied, estimated from an even sample."""
    tools = list(catalog)
    sample = tools[:: len(tools) // _SAMPLED_TOOLS + 1]
    sampled = sum(_tool_tokens(tool) for tool in sample if not permissions.denies(tool))
    return round(sampled * len(tools) / max(len(sample), 1))


def _tool_tokens(tool: Tool) -> int:
    try:
        return estimate_tokens({"name": tool.id, "description": tool.description, "input_schema": tool.input_schema})
    except (TypeError, ValueError, RecursionError):
        return 0  # it could not be loaded either
