"""Answering `search_tools`."""

from functools import partial

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.entries import Answer
from warmloop.conversation.events import ToolsFound
from warmloop.policies.progress import with_repetition_noted
from warmloop.runtime.context.discovery import introductions, is_unseen, is_usable, loaded_name, unseen
from warmloop.runtime.run import Run
from warmloop.telemetry import spans
from warmloop.tools import lookup
from warmloop.tools.threads import in_thread


async def search(run: Run, call_id: str, arguments: Json) -> None:
    with spans.span("warmloop.search"):
        await _search(run, call_id, arguments)
    await run.save()


async def _search(run: Run, call_id: str, arguments: Json) -> None:
    session, state, catalog = run.session, run.state, run.session.catalog
    await session.connections.settled()
    find = partial(
        lookup.find, catalog, run.permissions, arguments, partial(is_usable, session, state), run.settings.profile
    )
    hits, runners_up, missed = await in_thread(find, abandon_on_cancel=True)

    # Nothing is awaited from here until the answer is recorded, so searches made together never load a tool twice.
    new = unseen(state, hits)
    found = [new[index] for index in lookup.affordable([estimate_tokens(each.definition) for each in new])]
    new_ids = {each.tool for each in new} | {tool.id for tool in runners_up if is_unseen(state, tool)}
    found_ids = {each.tool for each in found}
    recalled = [tool for tool in hits if tool.id not in new_ids]
    remarks = introductions(catalog, state, hits)
    if recalled:
        remarks.append(f"Already loaded: {', '.join(loaded_name(state, tool) for tool in recalled)}")
    if left_out := [tool for tool in (*hits, *runners_up) if tool.id in new_ids and tool.id not in found_ids]:
        remarks.append(lookup.not_loaded(left_out))
    if missed:
        remarks.append(lookup.nothing_for(catalog, run.permissions, missed, session.connections.down))
    text, ids = "\n".join(remarks), tuple(tool.id for tool in recalled)
    content, remark = ((), text) if found or not text else ((text_block(text),), "")
    answer = Answer(call_id, content, found=tuple(found), recalled=ids, missed=tuple(missed), remark=remark)
    run.record(with_repetition_noted(state, answer))
    loaded = tuple(each.tool for each in found)
    event = ToolsFound(arguments["query"], tuple(tool.id for tool in hits), loaded, tuple(hits.values()))
    run.observer.scores(event)
    run.emit(event)
