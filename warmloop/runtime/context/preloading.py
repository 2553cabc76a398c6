"""Loading tools that the model didn't search for: those that a rewrite took, that changed, or that came late."""

from warmloop.conversation.blocks import HISTORY_TOOL_NAME
from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Discovery, Preload
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.compaction import Compaction, within_budget
from warmloop.runtime.context import kept_results
from warmloop.runtime.context.discovery import available, introductions, unseen
from warmloop.runtime.context.prefix import resident_tools
from warmloop.runtime.run import Run
from warmloop.tools import builtin


async def load_missing(run: Run) -> None:
    session, state = run.session, run.state
    if state.mid_turn:
        return
    if state.tools.evicted:
        await session.connections.settled_for(state.tools.evicted)
    elif run.tools_checked == _versions(run):
        return
    if preload := _preload(run):
        run.record(preload)
    run.tools_checked = _versions(run)
    await run.save()


def _versions(run: Run) -> object:
    return run.session.catalog.version, len(run.state.rewrites), len(run.state.tools.loaded)


def _history_tool(state: State) -> list[Discovery]:
    """The definition of `search_history`, if there is something for it to find and the model can't see it."""
    assert state.prefix
    name = HISTORY_TOOL_NAME
    is_missing = not (name in state.tools.loaded or name in state.tools.set_aside or state.prefix.holds(name))
    return [Discovery(name, builtin.SEARCH_HISTORY)] if state.is_shortened and is_missing else []


def _preload(run: Run) -> Preload | None:
    state, budget = run.state, (run.settings.compaction or Compaction()).restored_tokens(run.session.model.window)
    wanted = unseen(state, available(run, state.tools.evicted), quotes_count=True)
    restored = [wanted[index] for index in within_budget((estimate_tokens(e.definition) for e in wanted), budget)]
    pinned = (tool.id for tool in resident_tools(run.session, "reference"))
    loaded = (each.tool for each in state.tools.loaded.values())
    current = unseen(state, available(run, (*loaded, *pinned)), quotes_count=True)
    fresh = [each for each in current if each not in restored]

    notes = ["The tools that you were using are loaded again."] if restored else []
    if dropped := [each.name for each in wanted if each not in (*restored, *fresh)]:
        notes.append(f"Search for these by name before you call them again: {', '.join(dropped)}.")
    if fresh:
        notes.append(f"New or changed, and replacing any earlier form: {', '.join(each.name for each in fresh)}.")
    if recall := _history_tool(state):
        notes.append(f"{HISTORY_TOOL_NAME} finds whatever has left your context.")
    call_id = f"toolu_load_{len(run.conversation.entries)}"
    found = (*restored, *fresh, *recall)
    remarks = introductions(run.session.catalog, state, available(run, (each.tool for each in found)))
    if kept_results.are_due(state):
        room = run.session.model.window // 2 - render(state).tokens - sum(estimate_tokens(e.definition) for e in found)
        if results := kept_results.restored(run, min(budget, room)):
            remarks += results
            notes.append("Some earlier results are given again, for reference. Don't repeat work that is done.")
    return Preload(call_id, found, " ".join([*notes, "Go on."]), "\n".join(remarks)) if notes else None
