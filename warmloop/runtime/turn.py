"""One turn: bring the log up to date with the agent, send the request that it renders, and log the reply.

A refusal is met with the smallest change that could cure it. Giving up a feature is tried on a copy of the log,
and becomes part of the conversation only if the endpoint then answers.
"""

import json

from warmloop.conversation.blocks import THINKING, text_block
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Delivery, Note, Options, Prompt, Repair, Reply, SideRequest, Ttl
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.events import Retrying
from warmloop.policies import evidence, fallback
from warmloop.policies.delivery import LADDER, SERVER_DELIVERIES, Feature, defers, possible
from warmloop.policies.fallback import Inquiry
from warmloop.policies.retry import Failure
from warmloop.runtime import detection, discovery, warmth
from warmloop.runtime.compaction import compact_if_due, compact_now
from warmloop.runtime.endpoint import RequestError
from warmloop.runtime.model import Request, betas, next_request, send
from warmloop.runtime.offer import Offer, offer_for
from warmloop.runtime.prefix import may_step_down, note_loss, settle_prefix, wanted_delivery
from warmloop.runtime.rendering import render
from warmloop.runtime.run import Run


async def take_turn(run: Run) -> None:
    wanted = await wanted_delivery(run)
    await detection.look_ahead(run, wanted)
    _require_prices(run)
    inquiry = Inquiry()
    first_refusal: RequestError | None = None
    while True:
        attempt = run.trial({**run.suspects, **inquiry.suspects}) if inquiry.suspects else run
        offer = await prepare(attempt, wanted, may_compact=attempt is run)
        if run.settings.limits.reached(run.turns, run.spent, 0):
            return  # a summary or a probe has used up the budget, and the loop will say so
        request = next_request(attempt, offered=offer.beside(attempt) if offer else ())
        try:
            async with warmth.prefix_written_once(attempt) as on_start:
                message, bill, unfinished = await send(attempt, request, show=True, on_start=on_start)
        except RequestError as error:
            first_refusal = first_refusal or error
            if await _cure(run, attempt, inquiry, request, offer, error.failure):
                run.emit(Retrying(error.failure.message, 0.0))
                continue
            # When every guess has failed too, the first refusal was never about a feature.
            raise first_refusal if inquiry.is_exhausted else error  # noqa: B904
        reply = Reply(message, bill, unfinished, offer.found_in(attempt, message) if offer else ())
        run.adopt(attempt)
        stands = await _accept(run, request, reply, offer)
        await detection.confirm(run, inquiry)
        if stands:
            return
        inquiry, first_refusal = Inquiry(), None


async def _accept(run: Run, request: Request, reply: Reply, offer: Offer | None) -> bool:
    """Log a reply, unless the model wrote it without the tools that it had found. It is paid for either way."""
    objection = None
    try:
        reply = await detection.with_checked_usage(run, request, reply)
        step = evidence.step_to(reply, run.conversation.entries)
        objection = await detection.objection_to(run, step)
    finally:
        run.record(SideRequest("discarded", reply.bill) if objection else reply)
    await run.save()
    if objection:
        run.emit(Retrying(objection, 0.0))
        return False
    run.turns += 1
    detection.learn(run, reply, step, offer)
    return True


async def prepare_prefix(run: Run) -> None:
    """Make an empty conversation into a request for the prefix that real ones will have."""
    run.record(Prompt((text_block("Hello."),)))
    wanted = await wanted_delivery(run)
    await detection.look_ahead(run, wanted)
    await prepare(run, wanted)


async def prepare(run: Run, wanted: Delivery, *, may_compact: bool = False) -> Offer | None:
    """Log all that the next request depends on. Returns the catalog, if the API is to search it."""
    lost, offer = run.lost, None
    if possible(wanted, lost) in SERVER_DELIVERIES:
        offer = await offer_for(run)
        if objection := offer.objection(run):
            lost[Feature.SERVER_SEARCH], offer = objection, None
    await settle_prefix(run, wanted, lost)
    if may_compact and run.state.options:
        await compact_if_due(run)
    await discovery.load_missing(run)
    await _settle_options(run, lost)
    return offer if run.state.prefix and run.state.prefix.delivery in SERVER_DELIVERIES else None


async def _settle_options(run: Run, lost: dict[str, str]) -> None:
    settings = run.settings
    fields: Json = {"max_tokens": settings.max_tokens, **settings.extra_body}
    if settings.metadata:
        fields["metadata"] = settings.metadata
    if (output := run.output) and output.format and Feature.STRUCTURED_OUTPUT not in lost:
        fields["output_config"] = {**fields.get("output_config", {}), "format": output.format}
    elif output:
        if output.format:
            await note_loss(run, Feature.STRUCTURED_OUTPUT, lost)
        await _say_once(run, Note(output.instruction))
    for feature in (*(f"beta:{beta}" for beta in settings.betas), Feature.CACHING, Feature.USAGE):
        await note_loss(run, feature, lost)
    if (options := Options(await _ttl(run, lost), plain_copy(fields))) != run.state.options:
        await run.append(options)


async def _ttl(run: Run, lost: dict[str, str]) -> Ttl | None:
    if Feature.CACHE_MARKERS in lost:
        await note_loss(run, Feature.CACHE_MARKERS, lost)
        return None
    if (ttl := warmth.choose_ttl(run)) == "1h" and Feature.ONE_HOUR_TTL in lost:
        await note_loss(run, Feature.ONE_HOUR_TTL, lost)
        return "5m"
    return ttl


async def _say_once(run: Run, note: Note) -> None:
    """Say something that must stand after the user's current request, unless it still does."""
    state = run.state
    since = state.prompt.position if state.prompt else 0
    if not state.mid_turn and not any(item.position > since and item.speech == note for item in state.context):
        await run.append(note)


def _require_prices(run: Run) -> None:
    if run.settings.max_cost is not None and not (model := run.session.model).tiers:
        raise ConfigError(
            f"max_cost needs the prices of {model.name!r}, which are unknown; give `prices` or `real_model`"
        )


async def _cure(
    run: Run, attempt: Run, inquiry: Inquiry, request: Request, offer: Offer | None, failure: Failure
) -> bool:
    """Change something in answer to a refusal. Returns whether there is any point in asking again."""
    if fallback.is_stale_thinking(failure) and _has_fresh_thinking(attempt):
        await run.append(Repair(fallback.evidence(failure)))
        return True
    if (index := fallback.refused_tool(failure)) is not None and await _set_aside(run, request, index, failure):
        return True
    if offer and failure.status == 413:
        run.session.knowledge.refused_catalog_bytes.set(offer.size, run.settings.clock())
        return True
    if fallback.is_too_long(failure):
        # A gateway that has begun to ignore deferral fills the window with the catalog.
        if offer and not run.session.endpoint.is_anthropic and await detection.is_broken(run, Feature.DEFERRAL):
            return True
        return run.settings.compaction is not None and await compact_now(run, overflowed=True)
    in_use = _features_in_use(attempt)
    if inquiry.pursue(failure, in_use, may_step_down(run.settings)):
        return True
    for feature in _untried(attempt, in_use, failure):
        if await detection.is_broken(run, feature):
            return True
    return False


def _untried(run: Run, in_use: list[str], failure: Failure) -> list[str]:
    """Features that could be behind a failure, but that only a probe may test."""
    if fallback.is_crash(failure) and not run.session.endpoint.is_anthropic:
        has_references = Feature.DEFERRAL in in_use and render(run.conversation).referenced
        return [Feature.DEFERRAL] if has_references else []
    if fallback.is_opaque(failure) and not may_step_down(run.settings):
        return [feature for feature in reversed(LADDER) if feature in in_use]
    return []


def _has_fresh_thinking(run: Run) -> bool:
    fresh = (item.speech for item in run.state.context[run.state.stale :])
    return any(block["type"] in THINKING for each in fresh if isinstance(each, Reply) for block in each.blocks)


async def _set_aside(run: Run, request: Request, index: int, failure: Failure) -> bool:
    session, state = run.session, run.state
    name = "".join(tool.get("name", "") for tool in json.loads(request.body).get("tools", [])[index : index + 1])
    shown = state.known.get(name)
    tool_id = shown.tool if shown else tool.id if (tool := session.catalog.get(name)) else None
    if tool_id is None or tool_id in state.set_aside or (not shown and tool_id in session.set_aside):
        return False
    session.put_aside(tool_id, fallback.evidence(failure))
    if shown:
        await run.append(Repair(fallback.evidence(failure), (tool_id,)))
    return True


def _features_in_use(run: Run) -> list[str]:
    """What an endpoint might have objected to in the request, likeliest first."""
    prefix, options = run.state.prefix, run.state.options
    assert prefix
    assert options
    has_references = bool(render(run.conversation).referenced)
    in_use: dict[str, object] = {
        Feature.SERVER_SEARCH: prefix.delivery in SERVER_DELIVERIES,
        Feature.DEFERRAL: defers(prefix.delivery) and has_references,
        Feature.SERVER_COMPACTION: "context_management" in prefix.settings,
        Feature.STRUCTURED_OUTPUT: run.output and "format" in options.fields.get("output_config", {}),
        Feature.STRICT: any(tool.get("strict") for tool in prefix.tools),
        **{f"beta:{beta}": beta in run.settings.betas for beta in betas(run)},
        Feature.ONE_HOUR_TTL: options.ttl == "1h",
        Feature.CACHE_MARKERS: options.ttl,
    }
    features = [feature for feature, is_used in in_use.items() if is_used]
    return [*features, Feature.DEFERRAL] if defers(prefix.delivery) and not has_references else features
