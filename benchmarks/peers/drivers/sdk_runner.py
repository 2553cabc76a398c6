"""The SDK's tool runner, with the API's BM25 search.

With `load`, it is a baseline that doesn't search. "all" puts every tool in the prefix. "needed" adds after each prompt
just the tools that it will use, so that the prefix stays cached from one task to the next.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from anthropic import AsyncAnthropic, beta_async_tool, omit

from peers.drivers.serving import KEY, MAX_TOKENS, MAX_TURNS, MODEL, Ask, Setup, serve

SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}


@asynccontextmanager
async def system(setup: Setup) -> AsyncIterator[Ask]:
    load = "all" if setup.is_coding else setup.options.get("load")
    tools = {
        row["name"]: beta_async_tool(
            setup.handler(row["name"]),
            name=row["name"],
            description=row["description"],
            input_schema=row["input_schema"],
            defer_loading=None if load == "all" else True,
        )
        for row in setup.tools()
    }
    marker = {"type": "ephemeral", "ttl": setup.ttl}
    extras = setup.compaction and {**setup.compaction, "betas": ["compact-2026-01-12"]}
    if load == "needed":
        extras = {"betas": ["mid-conversation-tool-changes-2026-07-01"]}
    messages: list[Any] = []
    added: list[str] = []

    def offered() -> list[Any]:
        if load == "needed":
            return [SEARCH, *(tools[name] for name in added)]
        return [*tools.values()] if load else [SEARCH, *tools.values()]

    def add_needed() -> None:
        if names := sorted({call["name"] for call in setup.order["calls"]} - set(added)):
            blocks = [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": name}} for name in names]
            messages.append({"role": "system", "content": blocks})
            added.extend(names)

    async def ask(prompt: str, opens: bool) -> None:
        if opens:
            messages.clear()
            added.clear()
        messages.append({"role": "user", "content": prompt})
        if load == "needed":
            add_needed()
        runner = client.beta.messages.tool_runner(
            model=MODEL,
            max_tokens=MAX_TOKENS,
            max_iterations=MAX_TURNS,
            system=[{"type": "text", "text": setup.system, "cache_control": marker}],
            tools=offered(),
            messages=list(messages),
            cache_control=marker,
            stream=True,
            thread=setup.options.get("thread", omit),
            **extras,
        )
        async for stream in runner:
            messages.append((await stream.get_final_message()).to_param())
            if results := await runner.generate_tool_call_response():
                messages.append(results)

    async with AsyncAnthropic(api_key=KEY, base_url=setup.url) as client:
        yield ask


if __name__ == "__main__":
    serve(system)
