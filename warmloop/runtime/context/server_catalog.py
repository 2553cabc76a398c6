"""The whole catalog, deferred, for the API's own search. It is encoded once for each of its versions."""

from collections.abc import Iterator
from dataclasses import dataclass

import anyio

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Discovery
from warmloop.conversation.rendering import deferred, render
from warmloop.conversation.state import State
from warmloop.policies.delivery import MOST_DEFERRED_TOOLS
from warmloop.policies.permissions import Permissions
from warmloop.runtime.session import Session
from warmloop.tools.threads import in_thread

_CATALOGS_KEPT = 8
_ROOM_FOR_MESSAGES = 2_000_000


@dataclass(frozen=True, slots=True)
class ServerCatalog:
    tools: dict[str, Discovery]
    encoded: dict[str, bytes]
    size: int

    def why_too_large(self, body_limit: int, rejected_bytes: int | None) -> str | None:
        if rejected_bytes is not None and self.size >= rejected_bytes:
            return f"the catalog takes {self.size:,} bytes, and the endpoint refused a request with it as too large"
        if len(self.tools) >= MOST_DEFERRED_TOOLS:  # the placeholder is one more
            return f"the catalog has {len(self.tools):,} tools, and the API defers up to {MOST_DEFERRED_TOOLS:,}"
        if self.size + _ROOM_FOR_MESSAGES > body_limit:
            return f"the catalog takes {self.size:,} bytes, and a request may have {body_limit:,}"
        return None

    def unreferenced_definitions(self, state: State) -> list[bytes]:
        """The definitions that the conversation's own don't already stand for."""
        assert state.prefix
        encoded = self.encoded.copy()
        for name in (*render(state).referenced, *state.prefix.pinned, *state.tools.set_aside):
            encoded.pop(name, None)
        return list(encoded.values())

    def found_in(self, message: Json, state: State) -> tuple[Discovery, ...]:
        referenced = render(state).referenced
        found = (
            state.tools.known.get(name) if name in referenced else self.tools.get(name) for name in _references(message)
        )
        return tuple({each.name: each for each in found if each}.values())


async def server_catalog_for(session: Session, permissions: Permissions) -> ServerCatalog:
    await session.connections.settled()
    encoding, kept = session.once(_no_catalogs, version=session.catalog.version)
    if (catalog := kept.get((session.tools_version, permissions))) is None:
        async with encoding:
            if (catalog := kept.get((session.tools_version, permissions))) is None:
                catalog = await in_thread(_encode, session, permissions, abandon_on_cancel=True)
                kept[session.tools_version, permissions] = catalog  # encoding may have set tools aside
                if len(kept) > _CATALOGS_KEPT:
                    del kept[next(iter(kept))]
    return catalog


def _no_catalogs(_: Session) -> tuple[anyio.Lock, dict[object, ServerCatalog]]:
    """Room for one catalog for each way that a run narrows the tools."""
    return anyio.Lock(), {}


def _encode(session: Session, permissions: Permissions) -> ServerCatalog:
    tools = {
        tool.wire_name: Discovery(tool.id, definition)
        for tool in session.catalog
        if not permissions.denies(tool) and (definition := session.definition(tool))
    }
    encoded = {name: deferred(each.definition) for name, each in tools.items()}
    return ServerCatalog(tools, encoded, sum(map(len, encoded.values())))


def _references(message: Json) -> Iterator[str]:
    for block in message["content"]:
        match block:
            case {"type": "tool_search_tool_result", "content": {"tool_references": list(references)}}:
                yield from (reference["tool_name"] for reference in references)
