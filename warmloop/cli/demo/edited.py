"""The usual way to search for tools without deferral: add each one found to the request's tool list.

This baseline has warmloop's own search, system text and cache markers. Only the place of a found schema differs.
"""

from typing import Any

from anthropic import AsyncAnthropic

from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.entries import Prefix
from warmloop.tools.builtin import SEARCH_TOOLS
from warmloop.tools.catalog import Catalog
from warmloop.tools.search import worth_showing

_MARKER = {"cache_control": {"type": "ephemeral"}}


async def run_with_edited_list(client: AsyncAnthropic, catalog: Catalog, prefix: Prefix, prompt: str) -> None:
    tools = {SEARCH_TOOLS["name"]: SEARCH_TOOLS}
    system = [{"type": "text", "text": prefix.system}, {"type": "text", "text": prefix.directory, **_MARKER}]
    messages: list[Json] = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
    while True:
        last = {"role": "user", "content": [messages[-1]["content"][0] | _MARKER]}
        body = {"model": prefix.model, "max_tokens": 16_000, "tools": list(tools.values()), "system": system}
        reply: Any = await client.post("/v1/messages", body=body | {"messages": [*messages[:-1], last]}, cast_to=object)
        if reply["stop_reason"] != "tool_use":
            return
        call = reply["content"][-1]
        if tool := catalog.get(call["name"]):
            text = to_text(tool.handler(call["input"]))
        else:
            hits = worth_showing(catalog.rank(call["input"]["query"]))
            found = {hit.tool.wire_name: hit.tool.wire.definition for hit in hits}
            tools |= found
            text = f"Loaded: {', '.join(found)}"
        result = {"type": "tool_result", "tool_use_id": call["id"], "content": text}
        messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
