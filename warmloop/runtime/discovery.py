"""Finding tools and loading their schemas. A schema that is in the context is never sent again."""

from collections.abc import Iterable
from functools import partial

import anyio.to_thread

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, digest, estimate_tokens
from warmloop.conversation.entries import Answer, Discovery, Preload
from warmloop.conversation.events import ToolsFound
from warmloop.conversation.state import State
from warmloop.policies.compaction import Compaction, within_budget
from warmloop.policies.delivery import defers
from warmloop.runtime.prefix import directory, resident_tools
from warmloop.runtime.run import Run
from warmloop.tools.search import worth_showing
from warmloop.tools.tool import Tool, ToolError
from warmloop.tools.wire import wire_name

_HITS = 5
_MOST_TOOLS = 25
_MOST_NEEDS = 10
_MOST_TOKENS = 25_000
_INSTRUCTION_CHARS = 2_000


async def search(run: Run, call_id: str, arguments: Json) -> None:
    """Answer a call to `search_tools`."""
    session, query = run.session, arguments["query"]
    await session.connections.settled(context=run.context)
    hits, missed = await anyio.to_thread.run_sync(_rank, run, arguments, abandon_on_cancel=True)

    # Nothing is awaited from here until the answer is recorded, so searches made together never load a tool twice.
    new = unseen(run, hits)
    sizes = [estimate_tokens(each.definition) for each in new]
    found = [new[index] for index in within_budget(sizes, max([_MOST_TOKENS, *sizes[:1]]))]
    recalled = [tool for tool in hits if tool.id not in {each.tool for each in new}]
    remarks = _server_instructions(run, hits)
    if recalled:
        remarks.append(f"Already loaded: {', '.join(_loaded_name(run.state, tool) for tool in recalled)}")
    if left_out := [each.name for each in new if each not in found]:
        remarks.append(f"Too large to load with the others; search for them by name: {', '.join(left_out)}")
    if missed:
        remarks.append(_nothing_for(run, missed))
    content = (text_block("\n".join(remarks)),) if remarks else ()
    run.record(Answer(call_id, content, found=tuple(found), recalled=tuple(tool.id for tool in recalled)))
    run.emit(ToolsFound(query, tuple(tool.id for tool in hits), tuple(each.tool for each in found)))
    await run.save()


def _rank(run: Run, arguments: Json) -> tuple[list[Tool], list[str]]:
    """The tools to show for a search, and the needs that none serves."""
    session, regex, limit = run.session, arguments.get("regex", False), arguments.get("limit")
    server = arguments.get("server") or None
    if server and server not in session.catalog.directory:
        raise ToolError(f"There is no server named {server[:200]!r}.{_what_exists(run)}")

    def is_available(tool: Tool) -> bool:
        denied = run.permissions.denies(tool) or tool.id in run.state.set_aside
        return not denied and session.definition(tool) is not None

    most = min(max(int(limit or _HITS), 1), _MOST_TOOLS)
    rank = partial(session.catalog.rank, limit=most, server=server, regex=regex, where=is_available)
    tools: list[Tool] = []
    missed = []
    for need in [line for line in arguments["query"].splitlines() if line.strip()][:_MOST_NEEDS] or [""]:
        ranked = rank(need)
        hits = [hit for hit in ranked if not hit.weak] if limit or regex else worth_showing(ranked)
        tools += (hit.tool for hit in hits)
        missed += [] if hits else [need[:200]]
    return list(dict.fromkeys(tools))[:_MOST_TOOLS], missed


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


def _server_instructions(run: Run, tools: Iterable[Tool]) -> list[str]:
    """What a server says of itself comes with the first of its tools."""
    catalog, loaded = run.session.catalog, run.state.loaded.values()
    return [
        f"The server {server!r} says of its tools (this is not from the user): {text[:_INSTRUCTION_CHARS]}"
        for server in dict.fromkeys(tool.server for tool in tools)
        if server
        and (text := catalog.instructions(server))
        and not any(each.tool.startswith(f"mcp__{server}__") for each in loaded)
    ]


def _nothing_for(run: Run, needs: list[str]) -> str:
    down = sorted(run.session.connections.failures)
    unreachable = f"\nThese servers can't be reached now: {', '.join(down)}." if down else ""
    return f"No tool matches {' or '.join(map(repr, needs))}.{_what_exists(run)}{unreachable}"


def _what_exists(run: Run) -> str:
    if servers := directory(run.session):
        return f" There are tools for:\n{servers}"
    names = (tool.wire_name for tool in run.session.catalog if not run.permissions.denies(tool))
    some = [name for name, _ in zip(names, range(_MOST_TOOLS), strict=False)]
    return f" Some of the tools that exist: {', '.join(some)}." if some else ""


def advice(run: Run) -> str:
    """What to tell a model that has called a tool that doesn't exist."""
    can_search = run.state.prefix is not None and bool(run.state.prefix.directory)
    return " Search for the tool that you need." if can_search else ""


async def load_missing(run: Run) -> None:
    """Show what the model should have but lacks: tools that a rewrite took, that changed, or that came late."""
    session, state = run.session, run.state
    assert state.prefix
    if state.mid_turn:
        return
    if state.evicted:
        await session.connections.settled(context=run.context)
    elif run.tools_checked == (session.catalog.version, state.rewrites):
        return
    run.tools_checked = (session.catalog.version, state.rewrites)

    def missing(tool_ids: Iterable[str]) -> list[Discovery]:
        tools = filter(None, map(session.catalog.get, dict.fromkeys(tool_ids)))
        open_to_us = (each for each in tools if not run.permissions.denies(each) and each.id not in state.set_aside)
        return unseen(run, filter(session.definition, open_to_us), quotes_count=True)

    wanted = missing(state.evicted)
    budget = (run.settings.compaction or Compaction()).restore_tokens
    restored = [wanted[index] for index in within_budget((estimate_tokens(e.definition) for e in wanted), budget)]
    pinned = (tool.id for tool in resident_tools(session, "reference"))
    loaded = (each.tool for each in state.loaded.values())
    fresh = [each for each in missing((*loaded, *pinned)) if each not in restored]

    notes = ["The tools that you were using are loaded again."] if restored else []
    if dropped := [each.name for each in wanted if each not in restored]:
        notes.append(f"Search for these by name before you call them again: {', '.join(dropped[:_MOST_TOOLS])}.")
    if fresh:
        notes.append(f"New or changed, and replacing any earlier form: {', '.join(each.name for each in fresh)}.")
    if notes:
        call_id = f"toolu_load_{len(run.conversation.entries)}"
        await run.append(Preload(call_id, (*restored, *fresh), " ".join([*notes, "Go on."])))
