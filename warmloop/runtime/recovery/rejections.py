"""Rejections whose cause the error gives away, or that a feature may be behind."""

import json
from collections.abc import Collection

from warmloop.conversation.blocks import THINKING, is_media
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Part, Repair, Reply, defers
from warmloop.conversation.parts import parts_of
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.delivery import LADDER, SERVER_DELIVERIES, Feature
from warmloop.policies.fallback import rejections
from warmloop.policies.fallback.paths import pointed_at
from warmloop.policies.progress import USUAL_MAX_TOKENS
from warmloop.policies.retry import Failure
from warmloop.runtime.context.prefix import may_step_down
from warmloop.runtime.context.preparation import Prepared
from warmloop.runtime.recovery import detection
from warmloop.runtime.request.building import Request, asks_for_diagnostics, betas
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session


async def known_repair(run: Run, sent: Prepared, failure: Failure) -> list[Repair] | None:
    """What to log in answer to an error that names its cause, or `None` if this is no such error."""
    (request, catalog), session, why = sent, run.session, rejections.evidence(failure)
    if rejections.is_stale_thinking(failure) and any(block["type"] in THINKING for block in fresh_blocks(run.state)):
        return [Repair(why)]
    if run.state.awaits_server and rejections.is_about_container(failure):
        return [Repair(why, abandons_turn=True)]
    if (index := rejections.rejected_tool(failure)) is not None:
        return _set_aside(session, run.state, request, index, why)
    if catalog and failure.status == 413 and catalog.size > len(request.body) / 2:
        session.knowledge.rejected_catalog_bytes.set(catalog.size, run.settings.clock())
        return []
    # A gateway that has begun to ignore deferral fills the window with the catalog.
    may_be_loaded = catalog and rejections.is_too_long(failure) and not session.endpoint.is_anthropic
    return [] if may_be_loaded and await detection.is_broken(run, Feature.DEFERRAL) else None


async def probe_finds_a_cause(run: Run, failure: Failure) -> bool:
    for feature in _to_probe(run, features_in_use(run), failure):
        if await detection.is_broken(run, feature):
            return True
    return False


def surely_pointed_at(state: State, gone: Collection[Part], request: Request, failure: Failure) -> list[Part]:
    """The parts that an error's paths single out, where the next request may simply try without them.

    A prompt needs more proof, since its run then fails. So do the latest attachments, at which a count would point.
    """
    parts = {part: block for part, block in parts_of(state.context).items() if part not in gone}
    media = [part for part, block in parts.items() if is_media(block)]
    prompt = state.unanswered_prompt
    doubtful = {*media[(len(media) + 1) // 2 :], *(parts_of([prompt]) if prompt else ())}
    pointed = pointed_at(failure, request.body, parts)
    return [each[0] for each in pointed] if all(len(each) == 1 and each[0] not in doubtful for each in pointed) else []


def _to_probe(run: Run, in_use: list[Feature], failure: Failure) -> list[Feature]:
    """Features that could be behind a failure, but that the conversation itself may not try going without."""
    if rejections.is_crash(failure) and not run.session.endpoint.is_anthropic:
        return [Feature.DEFERRAL] if render(run.state).referenced else []
    ladder = [] if may_step_down(run.settings) else [feature for feature in reversed(LADDER) if feature in in_use]
    return rejections.named(failure, ladder) or (ladder if rejections.is_opaque(failure) else [])


def fresh_blocks(state: State) -> list[Json]:
    """Those of the replies since the last rewrite, which are sent as they came."""
    fresh = (item.entry for item in state.context[state.stale :])
    return [block for each in fresh if isinstance(each, Reply) for block in each.blocks]


def _set_aside(session: Session, state: State, request: Request, index: int, why: str) -> list[Repair] | None:
    name = "".join(tool.get("name", "") for tool in json.loads(request.body).get("tools", [])[index : index + 1])
    shown = state.tools.known.get(name)
    tool_id = shown.tool if shown else tool.id if (tool := session.catalog.get(name)) else None
    if tool_id is None or tool_id in state.tools.set_aside or (not shown and tool_id in session.set_aside):
        return None
    session.set_tool_aside(tool_id, why)
    return [Repair(why, (tool_id,))] if shown else []


def features_in_use(run: Run) -> list[Feature]:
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
        Feature.LONG_REPLIES: options.fields["max_tokens"] > (run.settings.max_tokens or USUAL_MAX_TOKENS),
    }
    features = [feature for feature, is_used in in_use.items() if is_used]
    # Before the first reference, only the placeholder is deferred, which makes that the least likely cause.
    return [*features, Feature.DEFERRAL] if defers(prefix.delivery) and Feature.DEFERRAL not in features else features
