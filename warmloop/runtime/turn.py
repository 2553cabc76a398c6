"""One turn: prepare the request that the log calls for, send it, and log the reply."""

from contextlib import nullcontext

from warmloop.conversation.blocks import text_block
from warmloop.conversation.entries import Delivery, Prompt, Reply
from warmloop.conversation.replies import mended_calls
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.cache.shared_prefix import one_writer
from warmloop.runtime.context.options import update_options
from warmloop.runtime.context.prefix import update_prefix, wanted_delivery
from warmloop.runtime.context.preparation import Prepared, prepare
from warmloop.runtime.recovery.attempts import Recovery
from warmloop.runtime.recovery.detection import check_deferral
from warmloop.runtime.request.sending import send
from warmloop.runtime.run import Run


async def take_turn(run: Run) -> None:
    wanted = await _choose_delivery(run)
    run.settings.limits.require_prices(run.session.model)
    recovery = Recovery(run)
    while True:
        attempt = recovery.next_attempt()
        prepared = await prepare(attempt, wanted, is_retry=recovery.is_retry)
        try:
            reply = await _send(attempt, prepared)
        except RequestError as error:
            await recovery.rejected(prepared, error)
        else:
            if await recovery.log(prepared, reply):
                return


async def prepare_prefix(run: Run) -> None:
    """Make an empty conversation into a request for the prefix that real ones will have."""
    run.record(Prompt((text_block("Hello."),)))
    await prepare(run, await _choose_delivery(run))


async def adopt_history(run: Run) -> None:
    """Give an imported history that has had no turn yet what a summary of it needs."""
    if run.state.reply and not run.state.options:
        await update_prefix(run, await _choose_delivery(run), run.lost)
        await update_options(run, run.lost)


async def _choose_delivery(run: Run) -> Delivery:
    wanted = await wanted_delivery(run.session, run.state.prefix)
    await check_deferral(run, wanted)
    return wanted


async def _send(run: Run, prepared: Prepared) -> Reply:
    request, catalog = prepared
    async with run.request_slots or nullcontext(), one_writer(run) as on_start:
        message, bill, unfinished, input_errors = await send(run, request, on_start)
    found = catalog.found_in(message, run.state) if catalog else ()
    return Reply(message, bill, unfinished, found, mended_calls(message["content"], run.state.call_ids), input_errors)
