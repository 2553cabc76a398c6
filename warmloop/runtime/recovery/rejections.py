"""A rejection is met with the smallest change that could cure it, and a feature is given up last."""

import json

from warmloop.conversation.blocks import THINKING
from warmloop.conversation.entries import Prompt, Repair, Reply, defers
from warmloop.conversation.rendering import render
from warmloop.conversation.state import ContextEntry, State, text_only
from warmloop.policies.delivery import LADDER, SERVER_DELIVERIES, Feature
from warmloop.policies.fallback import rejections
from warmloop.policies.fallback.rejections import FeatureSearch
from warmloop.policies.retry import Failure
from warmloop.runtime.context.compaction import compact_now
from warmloop.runtime.context.prefix import may_step_down
from warmloop.runtime.context.preparation import Prepared
from warmloop.runtime.recovery import detection
from warmloop.runtime.request import Request, asks_for_diagnostics, betas
from warmloop.runtime.run import Run


async def recover_from_rejection(
    run: Run, attempt: Run, search: FeatureSearch, sent: Prepared, failure: Failure
) -> bool:
    """Change something in answer to a rejection. Returns whether there is any point in asking again."""
    request, catalog = sent
    if rejections.is_stale_thinking(failure) and _has_fresh_thinking(attempt.state):
        await run.append(Repair(rejections.evidence(failure)))
        return True
    if (index := rejections.rejected_tool(failure)) is not None and await _set_aside(run, request, index, failure):
        return True
    if catalog and failure.status == 413 and catalog.size > len(request.body) / 2:
        run.session.knowledge.rejected_catalog_bytes.set(catalog.size, run.settings.clock())
        return True
    if rejections.is_too_long(failure):
        # A gateway that has begun to ignore deferral fills the window with the catalog.
        if catalog and not run.session.endpoint.is_anthropic and await detection.is_broken(run, Feature.DEFERRAL):
            return True
        return run.settings.compaction is not None and await compact_now(run, overflowed=True)
    in_use = _features_in_use(attempt)
    if (
        rejections.is_about_media(failure)
        and not rejections.named(failure, in_use)
        and (carriers := _with_media(run.state))
    ):
        await run.append(Repair(rejections.evidence(failure), drops_media=True))
        # The user has to hear that their own attachment was refused. Their next prompt then gets through.
        return not any(isinstance(carrier, Prompt) for carrier in carriers)
    is_stuck = run.state.awaits_server and rejections.is_rejection(failure)
    if not (is_stuck and rejections.is_about_container(failure)):
        if search.next_to_disable(failure, in_use, may_step_down(run.settings)):
            return True
        for feature in _to_probe(attempt, in_use, failure):
            if await detection.is_broken(attempt, feature):
                return True
    if is_stuck:
        await run.append(Repair(rejections.evidence(failure), abandons_turn=True))
    return is_stuck


def _to_probe(run: Run, in_use: list[Feature], failure: Failure) -> list[Feature]:
    """Features that could be behind a failure, but that the conversation itself may not try going without."""
    if rejections.is_crash(failure) and not run.session.endpoint.is_anthropic:
        return [Feature.DEFERRAL] if render(run.state).referenced else []
    if rejections.is_opaque(failure) and not may_step_down(run.settings):
        return [feature for feature in reversed(LADDER) if feature in in_use]
    return []


def _with_media(state: State) -> list[ContextEntry]:
    return [entry for _, entry in state.unanswered if text_only(entry) != entry]


def _has_fresh_thinking(state: State) -> bool:
    fresh = (item.entry for item in state.context[state.stale :])
    return any(block["type"] in THINKING for each in fresh if isinstance(each, Reply) for block in each.blocks)


async def _set_aside(run: Run, request: Request, index: int, failure: Failure) -> bool:
    session, state = run.session, run.state
    name = "".join(tool.get("name", "") for tool in json.loads(request.body).get("tools", [])[index : index + 1])
    shown = state.known.get(name)
    tool_id = shown.tool if shown else tool.id if (tool := session.catalog.get(name)) else None
    if tool_id is None or tool_id in state.set_aside or (not shown and tool_id in session.set_aside):
        return False
    session.set_tool_aside(tool_id, rejections.evidence(failure))
    if shown:
        await run.append(Repair(rejections.evidence(failure), (tool_id,)))
    return True


def _features_in_use(run: Run) -> list[Feature]:
    """What an endpoint might have objected to in the request, likeliest first."""
    prefix, options = run.state.prefix, run.state.options
    assert prefix
    assert options
    in_use: dict[Feature, object] = {
        Feature.SERVER_SEARCH: prefix.delivery in SERVER_DELIVERIES,
        Feature.DEFERRAL: render(run.state).referenced,
        Feature.SERVER_COMPACTION: "context_management" in prefix.settings,
        Feature.STRUCTURED_OUTPUT: run.output and "format" in options.fields.get("output_config", {}),
        Feature.STRICT: any(tool.get("strict") for tool in prefix.tools),
        **{Feature.beta(beta): beta in run.settings.betas for beta in betas(run)},
        Feature.ONE_HOUR_TTL: options.ttl == "1h",
        Feature.CACHE_MARKERS: options.ttl,
        Feature.DIAGNOSTICS: asks_for_diagnostics(run),
    }
    features = [feature for feature, is_used in in_use.items() if is_used]
    # Before the first reference, only the placeholder is deferred, which makes that the least likely cause.
    return [*features, Feature.DEFERRAL] if defers(prefix.delivery) and Feature.DEFERRAL not in features else features
