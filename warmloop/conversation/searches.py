"""Searches as the log records them, whether the runtime or the API ran them. Spans and reports share this reading."""

from dataclasses import dataclass

from warmloop.conversation.blocks import SEARCH_TOOL_NAME, SERVER_SEARCH, is_server_search, query_of
from warmloop.conversation.entries import Answer, Discovery, Entry, Reply
from warmloop.conversation.state import State


@dataclass(frozen=True, slots=True)
class Search:
    query: str
    tools: tuple[str, ...]
    """The ids of its hits."""
    loaded: tuple[Discovery, ...]
    """The hits whose schemas were not in the context before."""
    missed: tuple[str, ...]
    """The lines of the query that matched nothing."""
    is_server: bool = False


def searches_in(entry: Entry, before: State) -> list[Search]:
    """The searches that an entry ends, given the state before it. One that failed is left out."""
    if isinstance(entry, Reply):
        return _server_searches(entry, before)
    if not isinstance(entry, Answer) or entry.is_error or (call := before.calls.get(entry.call_id)) is None:
        return []
    name, given = call.block["name"], call.block["input"]
    if name != SEARCH_TOOL_NAME and not name.startswith(SERVER_SEARCH):
        return []
    query, tools = str(query_of(given)), (*(each.tool for each in entry.found), *entry.recalled)
    return [Search(query, tools, entry.found, entry.missed if tools else (query,))]


def _server_searches(reply: Reply, before: State) -> list[Search]:
    if not (blocks := list(filter(is_server_search, filter(None, reply.content)))):
        return []
    # A result can come a response later than its call.
    earlier = filter(None, before.reply.content) if before.reply else ()
    calls = (each for each in (*earlier, *blocks) if each["type"] == "server_tool_use")
    queries = {each["id"]: str(query_of(each.get("input", {}))) for each in calls}
    found, seen = {each.name: each for each in reply.found}, set(before.tools.loaded)
    searches = []
    for block in blocks:
        match block:
            case {"tool_use_id": call_id, "content": {"tool_references": list(references)}}:
                query, names = queries.get(call_id, ""), [each["tool_name"] for each in references]
                tools = tuple(found[name].tool if name in found else name for name in names)
                loaded = tuple(found[name] for name in names if name in found and name not in seen)
                searches.append(Search(query, tools, loaded, () if tools else (query,), is_server=True))
                seen.update(names)
    return searches
