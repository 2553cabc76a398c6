"""One turn: bring the log up to date with the agent, send the request that it renders, and log the reply.

Giving up a feature is tried on a copy of the log, and joins the conversation only if the endpoint then answers.
"""

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Delivery, Note, Options, Prompt, Reply, SideRequest, Ttl
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.events import Retrying
from warmloop.policies import evidence
from warmloop.policies.delivery import PART_OF_THE_PREFIX, SERVER_DELIVERIES, Feature, possible
from warmloop.policies.fallback import Inquiry
from warmloop.runtime import detection, discovery, warmth
from warmloop.runtime.compaction import compact_if_due
from warmloop.runtime.endpoint import RequestError
from warmloop.runtime.model import Request, next_request, send
from warmloop.runtime.offer import Offer, offer_for
from warmloop.runtime.prefix import note_loss, settle_prefix, wanted_delivery
from warmloop.runtime.refusals import cure
from warmloop.runtime.run import Run


async def take_turn(run: Run) -> None:
    wanted = await wanted_delivery(run)
    await detection.look_ahead(run, wanted)
    _require_prices(run)
    inquiry = Inquiry()
    first_refusal: RequestError | None = None
    while True:
        attempt = run.trial({**run.suspects, **inquiry.suspects}) if inquiry.suspects else run
        offer = await prepare(attempt, wanted, may_compact=attempt is run, was_refused=first_refusal is not None)
        if run.settings.limits.reached(run.turns, run.spent, 0):
            return  # a summary or a probe has used up the budget, and the loop will say so
        request = next_request(attempt, offered=offer.beside(attempt) if offer else ())
        try:
            async with warmth.prefix_written_once(attempt) as on_start:
                message, bill, unfinished = await send(attempt, request, show=True, on_start=on_start)
        except RequestError as error:
            first_refusal = first_refusal or error
            if await cure(run, attempt, inquiry, request, offer, error.failure):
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
    await detection.learn(run, reply, step, offer)
    return True


async def prepare_prefix(run: Run) -> None:
    """Make an empty conversation into a request for the prefix that real ones will have."""
    run.record(Prompt((text_block("Hello."),)))
    wanted = await wanted_delivery(run)
    await detection.look_ahead(run, wanted)
    await prepare(run, wanted)


async def prepare(run: Run, wanted: Delivery, *, may_compact: bool = False, was_refused: bool = False) -> Offer | None:
    """Log all that the next request depends on. Returns the catalog, if the API is to search it."""
    lost, offer = run.lost, None
    if run.state.mid_turn and not was_refused:
        # A turn that the API has open needs its thinking, so a loss that was learned elsewhere waits for its end.
        lost = {name: why for name, why in lost.items() if name in run.state.lost or name not in PART_OF_THE_PREFIX}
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
