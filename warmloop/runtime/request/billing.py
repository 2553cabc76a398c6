"""What a response cost, and how it fared with the cache. The work for a request doesn't grow with the catalog."""

from dataclasses import astuple, replace
from functools import partial

from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.usage import UNKNOWN_USAGE, Bill, CacheDiagnosis
from warmloop.policies.cache.diagnosis import Observation, Purpose, diagnose
from warmloop.policies.cache.first_requests import FirstRequest, reclassify
from warmloop.policies.cache.ttl import request_history
from warmloop.policies.delivery import Feature
from warmloop.policies.models import Model, is_fast, model_named
from warmloop.policies.permissions import Permissions
from warmloop.policies.pricing import price_factor, priced_passes
from warmloop.runtime.run import Run
from warmloop.tools.catalog import Catalog
from warmloop.tools.tool import Tool

_SAMPLED_TOOLS = 200


def bill_for(
    run: Run, purpose: Purpose, estimated_tokens: int, message: Json, at: float, *, is_final: bool = True
) -> Bill:
    state, counts = run.state, message.get("usage") or {}
    factor = _price_factor(run, counts)
    own = run.session.model
    model = own.scaled(factor)
    usage, cost, cache = UNKNOWN_USAGE, None, CacheDiagnosis(detail="The endpoint reports no usable token counts.")
    if counts and Feature.USAGE not in run.lost:
        if message.get("content") and counts.get("output_tokens") == 0:
            counts = counts | {"output_tokens": None}  # a gateway didn't count what it plainly sent
        priced = priced_passes(message, counts, factor, partial(_model_of_pass, run, own))
        total = sum(priced[1:], priced[0])
        usage, cost, passes = total.usage, total.cost, [each.usage for each in priced]
        seen = Observation(purpose, at, state.ttl, model, estimated_tokens, message, passes, usage)
        cache = diagnose(run.conversation, seen)
    own_prices = astuple(run.settings.prices) if run.settings.prices else ()
    catalog = run.session.catalog
    catalog_tokens = catalog.once(_catalog_tokens, run.settings.permissions, version=catalog.version)
    bill = Bill(at, usage, cost, estimated_tokens, cache, model.name, catalog_tokens, own_prices, factor)
    if is_final and purpose == "turn" and state.prefix and not state.reply:
        first_requests = run.session.knowledge.first_requests
        first = FirstRequest(run.conversation.id, state.prefix, bill)
        bill = replace(bill, cache=reclassify(first, tuple(first_requests), model))  # other threads append
        first_requests.append(first)
    return bill


def _price_factor(run: Run, counts: Json) -> float:
    settings = run.settings
    names = (settings.real_model,) if settings.real_model else (settings.model, run.session.knowledge.served_model)
    is_fast_model = any(map(is_fast, filter(None, names)))
    if is_fast_model and settings.prices:
        return price_factor(counts | {"speed": None})  # the agent's own prices are already the fast model's
    return price_factor(counts, is_fast_model=is_fast_model)


def _model_of_pass(run: Run, own: Model, name: str | None) -> Model:
    """The agent's model, with any prices of its own, unless the pass names another."""
    if not name:
        return own
    named = model_named(name)
    is_alias = named.version is None and name in (run.settings.model, run.session.knowledge.served_model)
    return own if is_alias or named.name == own.name else named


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


def likely_usage(run: Run, purpose: Purpose, tokens: int) -> Json:
    """The usage of a request that was cancelled before its response began. The API bills its input all the same."""
    state, history = run.state, request_history(run.conversation)
    last = (state.reply.message.get("usage") or {}) if state.reply else {}
    reported = state.reply.bill.usage.total_input_tokens if state.reply else None
    is_warm = history.is_warm(run.settings.clock())
    read = (reported or history.tokens) if is_warm else 0
    rest = 0 if is_warm and purpose == "refresh" else max(tokens - history.tokens * is_warm, 0)
    written = rest if state.ttl and tokens >= run.session.model.cache_minimum else 0
    return {
        **{name: last.get(name) or run.settings.extra_body.get(name) for name in ("speed", "inference_geo")},
        "input_tokens": rest - written,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": written,
        "cache_creation": {"ephemeral_1h_input_tokens": written if state.ttl == "1h" else 0},
        "output_tokens": 0,
    }
