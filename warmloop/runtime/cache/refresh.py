"""Renewing a conversation's cache by sending its last request again, for no output. Each refresh is billed."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager

import anyio

from warmloop.conversation.context import Round
from warmloop.conversation.entries import SideRequest
from warmloop.conversation.errors import ModelError
from warmloop.conversation.rendering import render
from warmloop.conversation.usage import Bill
from warmloop.policies.cache.ttl import LIFETIMES, REFRESH_AHEAD, allows_refresh, refresh_pays, request_history
from warmloop.policies.delivery import Feature
from warmloop.policies.models import TYPICAL_PRICES
from warmloop.runtime.cache.shared_prefix import one_writer, shared_prefix
from warmloop.runtime.request.building import next_request
from warmloop.runtime.request.sending import send_unstreamed
from warmloop.runtime.run import Run
from warmloop.runtime.spending import OverBudgetError
from warmloop.runtime.tasks import background_tasks
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_WAIT_FOR_REFRESH = 10.0
_LONGEST_SLEEP = LIFETIMES["5m"] - REFRESH_AHEAD  # no request that begins meanwhile needs a refresh sooner


async def refresh(run: Run) -> Bill | None:
    """Renew the cache entries of the last request. Before any request, write the prefix."""
    prefix_only = run.state.reply is None
    if not _can_refresh(run) or (prefix_only and not render(run.state).prefix_tokens):
        return None
    async with one_writer(run) as on_start:
        response = await send_unstreamed(run, next_request(run, refresh=True, prefix_only=prefix_only))
        on_start()
    await run.append(SideRequest("refresh", response.bill))
    return response.bill


def _can_refresh(run: Run) -> bool:
    state = run.state
    if not (state.prefix and state.options and state.options.ttl) or Feature.CACHING in run.lost:
        return False
    if state.prefix.model != run.settings.model:
        return False  # the next turn is a rewrite
    # The request that a server call was waiting for would have the API run that call again.
    resumes_server = any(isinstance(item.entry, Round) and item.entry.exclusive for item in state.context[-2:])
    return not (state.awaits_server or resumes_server) and allows_refresh(state.prefix.settings | state.options.fields)


class Refresher:
    """One task for a whole run, so that a round of quick calls starts none."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._is_wanted = False
        self._calls_began: anyio.Event | None = None
        self._refreshes = 0
        self._sending = anyio.Lock()
        self._scope = anyio.CancelScope()

    async def during(self, calls: Awaitable[None]) -> None:
        """Keep the cache warm for as long as the calls take, and that is cheaper than writing it again."""
        self._is_wanted, self._refreshes = True, 0
        if self._calls_began:
            self._calls_began.set()
        await calls
        self._is_wanted = False
        if self._sending.locked():  # it will be paid for, so it should be counted
            self._scope.deadline = anyio.current_time() + _WAIT_FOR_REFRESH
            async with self._sending:
                pass

    async def watch(self) -> None:
        clock = self._run.settings.clock
        sleep = getattr(clock, "sleep", anyio.sleep)  # a clock that jumps has to wake its sleepers itself
        while True:
            if (wait := request_history(self._run.conversation).expires - REFRESH_AHEAD - clock()) > 0:
                await sleep(min(wait, _LONGEST_SLEEP))
            elif self._is_wanted and self._pays():
                self._sending.acquire_nowait()
                with anyio.CancelScope() as self._scope:
                    if not await self._renew():
                        self._is_wanted = False
                self._sending.release()
            else:
                self._calls_began = anyio.Event()
                await self._calls_began.wait()

    def _pays(self) -> bool:
        run = self._run
        history, reply, rendering = request_history(run.conversation), run.state.reply, render(run.state)
        if not (reply and history.is_warm(run.settings.clock())) or run.spending.limit_reached():
            return False
        if reply.bill.usage.cache_read_input_tokens == reply.bill.usage.cache_creation_input_tokens == 0:
            return False  # too short to cache, or the markers never arrived
        is_shared = shared_prefix(run.settings, run.state).was_used_since(history.at)
        prices = run.session.model.prices(rendering.tokens) or TYPICAL_PRICES
        return refresh_pays(history, self._refreshes, prices, warm_prefix=rendering.prefix_tokens if is_shared else 0)

    async def _renew(self) -> bool:
        """Returns whether another refresh could be of use."""
        self._refreshes += 1
        try:
            bill = await refresh(self._run)
        except OverBudgetError:
            return False
        except ModelError as error:
            log.warning("A refresh failed, and the cache is left to lapse.", status=error.status)
            return False
        return bill is not None and bill.usage.cache_read_input_tokens != 0


@asynccontextmanager
async def refresher(run: Run) -> AsyncIterator[Refresher]:
    async with background_tasks() as tasks:
        tasks.start_soon((made := Refresher(run)).watch)
        yield made
