"""The whole catalog, deferred, for the API's own search. It is encoded once for each of its versions."""

from collections.abc import Iterator
from dataclasses import dataclass

import anyio.to_thread

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Discovery
from warmloop.conversation.rendering import deferred, render
from warmloop.policies.delivery import MOST_DEFERRED_TOOLS
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session

_OFFERS_KEPT = 8
_ROOM_FOR_MESSAGES = 2_000_000


@dataclass(frozen=True, slots=True)
class Offer:
    tools: dict[str, Discovery]
    encoded: dict[str, bytes]
    size: int

    def objection(self, run: Run) -> str | None:
        """Why the API couldn't take this catalog, if it couldn't."""
        body_limit = run.session.endpoint.body_limit
        refused = run.session.knowledge.refused_catalog_bytes.get(run.settings.clock())
        if refused is not None and self.size >= refused:
            return f"the catalog takes {self.size:,} bytes, and the endpoint refused a request with it as too large"
        if len(self.tools) >= MOST_DEFERRED_TOOLS:  # the placeholder is one more
            return f"the catalog has {len(self.tools):,} tools, and the API defers up to {MOST_DEFERRED_TOOLS:,}"
        if self.size + _ROOM_FOR_MESSAGES > body_limit:
            return f"the catalog takes {self.size:,} bytes, and a request may have {body_limit:,}"
        return None

    def beside(self, run: Run) -> list[bytes]:
        """The definitions that the conversation's own don't already stand for."""
        state = run.state
        assert state.prefix
        encoded = self.encoded.copy()
        for name in (*render(run.conversation).referenced, *state.prefix.pinned, *state.set_aside):
            encoded.pop(name, None)
        return list(encoded.values())

    def found_in(self, run: Run, message: Json) -> tuple[Discovery, ...]:
        referenced, known = render(run.conversation).referenced, run.state.known
        found = (known[name] if name in referenced else self.tools.get(name) for name in _references(message))
        return tuple({each.name: each for each in found if each}.values())


class _Offers:
    """A session's latest offers: one for each version of its tools, and each way that a run narrows them."""

    def __init__(self, _: Session) -> None:
        self.kept: dict[object, Offer] = {}
        self.encoding = anyio.Lock()


async def offer_for(run: Run) -> Offer:
    session = run.session
    await session.connections.settled()
    offers = session.once(_Offers)
    if offer := offers.kept.get((session.tools_version, run.permissions)):
        return offer
    async with offers.encoding:
        if (offer := offers.kept.get((session.tools_version, run.permissions))) is None:
            version = session.catalog.version
            offer = await anyio.to_thread.run_sync(_encode, run, abandon_on_cancel=True)
            if version == session.catalog.version:
                offers.kept[session.tools_version, run.permissions] = offer
            while len(offers.kept) > _OFFERS_KEPT:
                del offers.kept[next(iter(offers.kept))]
    return offer


def _encode(run: Run) -> Offer:
    tools = {
        tool.wire_name: Discovery(tool.id, definition)
        for tool in run.session.catalog
        if not run.permissions.denies(tool) and (definition := run.session.definition(tool))
    }
    encoded = {name: deferred(each.definition) for name, each in tools.items()}
    return Offer(tools, encoded, sum(map(len, encoded.values())))


def _references(message: Json) -> Iterator[str]:
    for block in message["content"]:
        match block:
            case {"type": "tool_search_tool_result", "content": {"tool_references": list(references)}}:
                yield from (reference["tool_name"] for reference in references)
