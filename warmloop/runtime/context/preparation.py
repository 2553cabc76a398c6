"""The first step of a turn: logging all that the next request depends on, and then rendering it."""

from typing import NamedTuple

from warmloop.conversation.entries import Delivery
from warmloop.policies.delivery import PART_OF_THE_PREFIX, SERVER_DELIVERIES, Feature, possible
from warmloop.runtime.context.compaction import compact_if_due
from warmloop.runtime.context.options import update_options
from warmloop.runtime.context.prediction import load_predicted
from warmloop.runtime.context.prefix import update_prefix
from warmloop.runtime.context.preloading import load_missing
from warmloop.runtime.context.server_catalog import ServerCatalog, server_catalog_for
from warmloop.runtime.request.building import Request, next_request
from warmloop.runtime.run import Run


class Prepared(NamedTuple):
    request: Request
    server_catalog: ServerCatalog | None
    """The tools that the request offers to the API's own search."""


async def prepare(run: Run, wanted: Delivery, *, is_retry: bool = False) -> Prepared:
    session, state, lost, catalog = run.session, run.state, run.lost, None
    if state.mid_turn and not is_retry:
        # A turn that the API has open needs its thinking, so a loss that was learned elsewhere waits for its end.
        lost = {name: why for name, why in lost.items() if name in state.lost or name not in PART_OF_THE_PREFIX}
    if possible(wanted, lost) in SERVER_DELIVERIES:
        catalog = await server_catalog_for(session, run.permissions)
        rejected_bytes = session.knowledge.rejected_catalog_bytes.get(run.settings.clock())
        if why := catalog.why_too_large(session.endpoint.body_limit, rejected_bytes):
            lost[Feature.SERVER_SEARCH], catalog = why, None
    await update_prefix(run, wanted, lost)
    if state.reply and not state.options:  # an imported history may need a summary before its first turn
        await update_options(run, lost)
    if state.options and not is_retry:
        await compact_if_due(run)
        if state.is_shortened:  # the prefix may lack the tools that reach the history
            await update_prefix(run, wanted, lost)
    if not is_retry:
        await load_predicted(run)
    await load_missing(run)
    await update_options(run, lost)
    if catalog and state.prefix and state.prefix.delivery in SERVER_DELIVERIES:
        return Prepared(next_request(run, offered=catalog.unreferenced_definitions(state)), catalog)
    return Prepared(next_request(run), None)
