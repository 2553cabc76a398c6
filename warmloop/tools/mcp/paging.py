"""Follows a list's cursors. An empty one is a cursor like any other, and one that leads nowhere new ends the list."""

from collections.abc import Awaitable, Callable
from typing import Any

from warmloop.conversation.encoding import Json
from warmloop.tools.mcp.server import ServerError

MAX_ITEMS = 20_000
MAX_PAGES = 1_000


async def all_pages(fetch: Callable[[str | None], Awaitable[Json]], key: str) -> tuple[list[Any], float | None]:
    """Return the items under `key`, and the shortest time to live that a page gave, in seconds."""
    items: list[Any] = []
    by_name: dict[str, Any] = {}
    cursors: set[str] = set()
    lifetimes: list[float] = []
    cursor = None
    for _ in range(MAX_PAGES):
        try:
            page = await fetch(cursor)
            if not isinstance(page.get(key), list):
                raise ServerError(f"its answer holds no list of {key}")
        except ServerError:
            if cursor != "":
                raise
            break  # some servers mean "no more" by an empty cursor, and then refuse it
        known = len(by_name)
        named = [(_name(item), item) for item in page[key]]
        items += [item for name, item in named if by_name.get(name) != item]
        by_name.update(named)
        if len(items) > MAX_ITEMS:
            raise ServerError(f"it lists more than the limit of {MAX_ITEMS:,} {key}")
        if isinstance(ttl := page.get("ttlMs"), int | float):
            lifetimes.append(min(ttl, 1e15) / 1000 if ttl > 0 else 0.0)
        cursor = str(page.get("nextCursor"))
        if page.get("nextCursor") is None or (cursor in cursors and len(by_name) == known):
            break
        cursors.add(cursor)
    else:
        raise ServerError(f"its list of {key} has more than the limit of {MAX_PAGES:,} pages")
    return items, min(lifetimes, default=None)


def _name(item: object) -> str:
    return str(item.get("uriTemplate", item.get("name"))) if isinstance(item, dict) else ""
