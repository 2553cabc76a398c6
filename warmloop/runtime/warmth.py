"""Keeping the cache from lapsing, and from being written twice."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from warmloop.conversation.entries import SideRequest, Ttl
from warmloop.conversation.usage import Bill
from warmloop.runtime.model import next_request, send_unstreamed
from warmloop.runtime.run import Run


def choose_ttl(run: Run) -> Ttl:
    return "5m" if run.settings.cache_ttl == "auto" else run.settings.cache_ttl


async def refresh(run: Run) -> Bill | None:
    """Send the last request again, for no output, which renews its cache entries."""
    response = await send_unstreamed(run, next_request(run, refresh=True))
    await run.append(SideRequest("refresh", response.bill))
    return response.bill


@asynccontextmanager
async def kept_warm(run: Run) -> AsyncIterator[None]:
    yield


@asynccontextmanager
async def prefix_written_once(run: Run) -> AsyncIterator[Callable[[], None]]:
    """Yields what to call when the response begins."""
    yield lambda: None
