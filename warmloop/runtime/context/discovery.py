"""Which schemas the model has yet to see. A schema that is in the context is never sent again."""

from collections.abc import Iterable

from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import digest
from warmloop.conversation.entries import Discovery, defers
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session
from warmloop.tools import lookup
from warmloop.tools.catalog import Catalog
from warmloop.tools.schema.wire import wire_name
from warmloop.tools.tool import Tool


def is_usable(session: Session, state: State, tool: Tool) -> bool:
    return tool.id not in state.tools.set_aside and session.definition(tool) is not None


def available(run: Run, tool_ids: Iterable[str]) -> list[Tool]:
    """Those of these tools that still exist, and that the run may use."""
    tools = filter(None, map(run.session.catalog.get, dict.fromkeys(tool_ids)))
    return [tool for tool in tools if not run.permissions.denies(tool) and is_usable(run.session, run.state, tool)]


def introductions(catalog: Catalog, state: State, tools: Iterable[Tool]) -> list[str]:
    """What the servers of these tools say of themselves, unless the model has it already, or it was withdrawn."""
    remarks = lookup.instructions(catalog, (tool.server for tool in tools))
    answers = (call.answer for call in state.calls.values() if call.answer)
    this_round = "".join(text_of(answer.content) + answer.remark for answer in answers) if remarks else ""
    new = (each for each in remarks if each not in this_round and not state.archive.was_withdrawn(each))
    return [each for each in new if not render(state).contains(each)]


def unseen(state: State, tools: Iterable[Tool], *, quotes_count: bool = False) -> list[Discovery]:
    """The definitions of those tools that the model can't see as they now are.

    Where the API expands references, a schema quoted in an error doesn't make its tool one that it offers.
    """
    assert state.prefix
    not_offered = state.tools.quoted if defers(state.prefix.delivery) and not quotes_count else ()
    frozen = (_freeze(state, tool) for tool in tools if not _is_fixed(state, tool))
    return [each for each in frozen if each.name not in state.tools.loaded or each.name in not_offered]


def is_unseen(state: State, tool: Tool) -> bool:
    return tool.wire_name not in state.tools.known or bool(unseen(state, [tool]))


def _is_fixed(state: State, tool: Tool) -> bool:
    """The application's pinned tools change only with the prefix."""
    return not tool.third_party and state.prefix is not None and tool.wire_name in state.prefix.pinned


def _freeze(state: State, tool: Tool) -> Discovery:
    """The API rejects both an edit to a definition and two under one name, so a changed one gets a new name."""
    found = Discovery(tool.id, tool.wire.definition)
    if (known := state.tools.known.get(tool.wire_name, found)) is found or known == found:
        return known
    name = wire_name(f"{tool.id}_{digest(found.definition)[:6]}")
    return state.tools.known.get(name) or Discovery(tool.id, {**found.definition, "name": name})


def loaded_name(state: State, tool: Tool) -> str:
    return tool.wire_name if _is_fixed(state, tool) else _freeze(state, tool).name
