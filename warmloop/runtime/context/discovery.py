"""Finding tools and loading their schemas. A schema that is in the context is never sent again."""

from collections.abc import Iterable
from functools import partial

import anyio.to_thread

from warmloop.conversation.blocks import text_block, text_of
from warmloop.conversation.encoding import Json, digest, estimate_tokens
from warmloop.conversation.entries import Answer, Discovery, Note, Preload
from warmloop.conversation.events import ToolsFound
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.compaction import Compaction, within_budget
from warmloop.policies.delivery import defers
from warmloop.runtime import tracing
from warmloop.runtime.context.prefix import resident_tools
from warmloop.runtime.run import Run
from warmloop.tools import lookup
from warmloop.tools.schema.wire import wire_name
from warmloop.tools.tool import Tool


@tracing.step("search")
async def search(run: Run, call_id: str, arguments: Json) -> None:
    """Answer a call to `search_tools`."""
    session, catalog = run.session, run.session.catalog
    await session.connections.settled()
    find = partial(lookup.find, catalog, run.permissions, arguments, partial(_is_usable, run))
    hits, runners_up, missed = await anyio.to_thread.run_sync(find, abandon_on_cancel=True)

    # Nothing is awaited from here until the answer is recorded, so searches made together never load a tool twice.
    new = unseen(run, hits)
    found = [new[index] for index in lookup.affordable([estimate_tokens(each.definition) for each in new])]
    new += unseen(run, runners_up)
    recalled = [tool for tool in (*hits, *runners_up) if tool.id not in {each.tool for each in new}]
    remarks = _introductions(run, hits)
    if recalled:
        remarks.append(f"Already loaded: {', '.join(_loaded_name(run.state, tool) for tool in recalled)}")
    if left_out := [each.tool for each in new if each not in found]:
        remarks.append(lookup.not_loaded(left_out))
    if missed:
        remarks.append(lookup.nothing_for(catalog, run.permissions, missed, session.connections.failures))
    content = (text_block("\n".join(remarks)),) if remarks else ()
    ids = tuple(tool.id for tool in recalled)
    run.record(Answer(call_id, content, found=tuple(found), recalled=ids, missed=tuple(missed)))
    loaded = tuple(each.tool for each in found)
    run.emit(ToolsFound(arguments["query"], tuple(tool.id for tool in hits), loaded, tuple(hits.values())))
    await run.save()


def _is_usable(run: Run, tool: Tool) -> bool:
    return tool.id not in run.state.set_aside and run.session.definition(tool) is not None


def _introductions(run: Run, tools: Iterable[Tool]) -> list[str]:
    """What the servers of these tools say of themselves, unless the model has it already."""
    remarks = lookup.instructions(run.session.catalog, (tool.server for tool in tools))
    this_round = "".join(text_of(call.answer.content) for call in run.state.calls.values() if call.answer)
    return [each for each in remarks if each not in this_round and not render(run.conversation).contains(each)]


def unseen(run: Run, tools: Iterable[Tool], *, quotes_count: bool = False) -> list[Discovery]:
    """The definitions of those tools that the model can't see as they now are.

    Where the API expands references, a schema quoted in an error doesn't make its tool one that it offers.
    """
    state = run.state
    assert state.prefix
    not_offered = state.quoted if defers(state.prefix.delivery) and not quotes_count else ()
    frozen = (_freeze(state, tool) for tool in tools if not _is_fixed(state, tool))
    return [each for each in frozen if each.name not in state.loaded or each.name in not_offered]


def _is_fixed(state: State, tool: Tool) -> bool:
    """The application's pinned tools change only with the prefix."""
    return not tool.third_party and state.prefix is not None and tool.wire_name in state.prefix.pinned


def _freeze(state: State, tool: Tool) -> Discovery:
    """The API refuses both an edit to a definition and two under one name, so a changed one gets a new name."""
    found = Discovery(tool.id, tool.wire.definition)
    if state.known.get(found.name, found) != found:
        name = wire_name(f"{tool.id}_{digest(found.definition)[:6]}")
        found = Discovery(tool.id, {**found.definition, "name": name})
    return state.known.get(found.name, found)


def _loaded_name(state: State, tool: Tool) -> str:
    return tool.wire_name if _is_fixed(state, tool) else _freeze(state, tool).name


def advice(run: Run) -> str:
    """What to tell a model that has called a tool that doesn't exist."""
    can_search = run.state.prefix is not None and bool(run.state.prefix.directory)
    return " Search for the tool that you need." if can_search else ""


async def load_missing(run: Run) -> None:
    """Show what the model should have but lacks: tools that a rewrite took, that changed, or that came late."""
    session, state = run.session, run.state
    if state.mid_turn:
        return
    if state.evicted:
        await session.connections.settled()
    elif run.tools_checked == _versions(run):
        return
    if preload := _preload(run):
        run.record(preload)
    if remarks := _introductions(run, _available(run, (each.tool for each in state.loaded.values()))):
        run.record(Note("\n".join(remarks)))
    run.tools_checked = _versions(run)
    await run.save()


def _versions(run: Run) -> object:
    return run.session.catalog.version, run.state.rewrites, len(run.state.loaded)


def _available(run: Run, tool_ids: Iterable[str]) -> list[Tool]:
    tools = filter(None, map(run.session.catalog.get, dict.fromkeys(tool_ids)))
    return [tool for tool in tools if not run.permissions.denies(tool) and _is_usable(run, tool)]


def _preload(run: Run) -> Preload | None:
    state, budget = run.state, (run.settings.compaction or Compaction()).restored_tokens(run.session.model.window)
    wanted = unseen(run, _available(run, state.evicted), quotes_count=True)
    restored = [wanted[index] for index in within_budget((estimate_tokens(e.definition) for e in wanted), budget)]
    pinned = (tool.id for tool in resident_tools(run.session, "reference"))
    loaded = (each.tool for each in state.loaded.values())
    current = unseen(run, _available(run, (*loaded, *pinned)), quotes_count=True)
    fresh = [each for each in current if each not in restored]

    notes = ["The tools that you were using are loaded again."] if restored else []
    if dropped := [each.name for each in wanted if each not in (*restored, *fresh)]:
        notes.append(f"Search for these by name before you call them again: {', '.join(dropped)}.")
    if fresh:
        notes.append(f"New or changed, and replacing any earlier form: {', '.join(each.name for each in fresh)}.")
    call_id = f"toolu_load_{len(run.conversation.entries)}"
    return Preload(call_id, (*restored, *fresh), " ".join([*notes, "Go on."])) if notes else None
