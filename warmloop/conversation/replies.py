"""Mending a reply's calls. The outcome is stored with the reply, so a later rule can't change an old log."""

from collections.abc import Callable, Container

from warmloop.conversation.blocks import UNNAMED, before_fallback, unique
from warmloop.conversation.encoding import Json


def mended_calls(content: list[Json], used_ids: Container[str]) -> tuple[tuple[int, Json | None], ...]:
    """Return what `Reply.mended` holds for this content."""
    mended: dict[int, Json | None] = dict.fromkeys(before_fallback(content))
    calls: dict[str, Json] = {}
    for index, block in enumerate(content):
        if _is_unusable(block):
            mended[index] = None
        elif block["type"] == "tool_use" and index not in mended:
            if block.get("id") and block in calls.values():
                mended[index] = None  # a gateway has sent one call twice
                continue
            call = _legal_call(block, lambda name: name in used_ids or name in calls)
            calls[call["id"]] = block
            if call != block:
                mended[index] = call
    return tuple(mended.items())


def _is_unusable(block: Json) -> bool:
    """Whether one of the API's own blocks lacks what ties a call to its result, or a summary its text."""
    if block["type"] in ("server_tool_use", "mcp_tool_use"):
        return not all(isinstance(block.get(key), str) and block[key] for key in ("id", "name"))
    if block["type"] == "compaction":
        return not isinstance(block.get("content"), str | None)
    return not isinstance(block.get("tool_use_id", ""), str)


def _legal_call(block: Json, is_taken: Callable[[str], bool]) -> Json:
    """The call with every field that it needs. Its id is a key for approvals and for tools, so it has to be new."""
    call_id, name, arguments = block.get("id"), block.get("name"), block.get("input")
    fields = {key: value for key, value in block.items() if key != "caller" or isinstance(value, dict | None)}
    return fields | {
        "id": unique(call_id if call_id and isinstance(call_id, str) else "call", is_taken),
        "name": name if name and isinstance(name, str) else UNNAMED,
        "input": arguments if isinstance(arguments, dict) else {},
    }
