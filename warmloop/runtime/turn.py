"""One turn: bring the log up to date with the agent, send the request that it renders, and log the reply.

Giving up a feature is tried on a copy of the log, and joins the conversation only if the endpoint then answers.
"""

from warmloop.conversation.blocks import text_block
from warmloop.conversation.entries import Delivery, Prompt, Reply, SideRequest
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.events import Retrying
from warmloop.policies.delivery import PART_OF_THE_PREFIX, SERVER_DELIVERIES, Feature, possible
from warmloop.policies.fallback import usage_checks as evidence
from warmloop.policies.fallback.rejections import Inquiry
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.cache import ttl as warmth
from warmloop.runtime.context import discovery
from warmloop.runtime.context.compaction import compact_if_due
from warmloop.runtime.context.options import settle_options
from warmloop.runtime.context.prefix import settle_prefix, wanted_delivery
from warmloop.runtime.context.server_catalog import Offer, offer_for
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.rejections import cure
from warmloop.runtime.request import Request, next_request, send
from warmloop.runtime.run import Run

_MOST_REPEATS = 2


async def take_turn(run: Run) -> None:
    wanted = await wanted_delivery(run)
    await detection.look_ahead(run, wanted)
    _require_prices(run)
    inquiry = Inquiry()
    refusals: list[tuple[int, RequestError]] = []
    is_retry = False
    while True:
        attempt = run.trial({**run.suspects, **inquiry.suspects}) if inquiry.suspects else run
        offer = await _prepare(attempt, wanted, may_compact=attempt is run, is_retry=is_retry)
        if run.settings.limits.reached(run.turns, run.spent, 0):
            return  # a summary or a probe has used up the budget, and the loop will say so
        request, is_retry = next_request(attempt, offered=offer.beside(attempt) if offer else ()), True
        try:
            async with warmth.prefix_written_once(attempt) as on_start:
                message, bill, unfinished = await send(attempt, request, show=True, on_start=on_start)
        except RequestError as error:
            refusals.append((hash((request.body, *request.headers.values())), error))
            # A cure can leave the request as it was, where the application itself put the refused thing in it.
            is_futile = sum(sent == refusals[-1][0] for sent, _ in refusals) > _MOST_REPEATS
            if is_futile or not await cure(run, attempt, inquiry, request, offer, error.failure):
                # When every guess has failed too, the first refusal was never about a feature.
                raise refusals[0][1] if inquiry.is_exhausted else error  # noqa: B904
            run.emit(Retrying(error.failure.message, 0.0))
            continue
        reply = Reply(message, bill, unfinished, offer.found_in(attempt, message) if offer else ())
        run.adopt(attempt)
        stands = await _accept(run, request, reply, offer)
        await detection.confirm(run, inquiry)
        if stands:
            return
        inquiry = Inquiry()


async def _accept(run: Run, request: Request, reply: Reply, offer: Offer | None) -> bool:
    """Log a reply, unless the model wrote it without the tools that it had found. It is paid for either way."""
    objection = None
    try:
        reply = await detection.with_checked_usage(run, request, reply)
        step = evidence.step_to(reply, run.conversation.entries, run.session.model)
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
    await _prepare(run, wanted)


async def _prepare(run: Run, wanted: Delivery, *, may_compact: bool = False, is_retry: bool = False) -> Offer | None:
    """Log all that the next request depends on. Returns the catalog, if the API is to search it."""
    lost, offer = run.lost, None
    if run.state.mid_turn and not is_retry:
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
    await settle_options(run, lost)
    return offer if run.state.prefix and run.state.prefix.delivery in SERVER_DELIVERIES else None


def _require_prices(run: Run) -> None:
    if run.settings.max_cost is not None and not (model := run.session.model).tiers:
        raise ConfigError(
            f"max_cost needs the prices of {model.name!r}, which are unknown; give `prices` or `real_model`"
        )
