"""LangChain's agent, with its tool search and prompt caching middleware. `loading` chooses the mode of search."""

import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import ToolSearchMiddleware, wrap_tool_call
from langchain_anthropic import ChatAnthropic
from langchain_anthropic.middleware import AnthropicPromptCachingMiddleware
from langchain_core._api import LangChainBetaWarning
from langchain_core.tools import StructuredTool

from peers.drivers.serving import KEY, MAX_TOKENS, MODEL, Ask, Setup, serve


@asynccontextmanager
async def system(setup: Setup) -> AsyncIterator[Ask]:
    warnings.simplefilter("ignore", LangChainBetaWarning)
    tools = [
        StructuredTool(
            name=row["name"],
            description=row["description"],
            args_schema=row["input_schema"],
            coroutine=setup.handler(row["name"]),
            extras=None if setup.is_coding else {"defer_loading": True},
        )
        for row in setup.tools()
    ]
    compaction = setup.compaction and {**setup.compaction, "betas": ["compact-2026-01-12"]}
    model = ChatAnthropic(
        model=MODEL, api_key=KEY, base_url=setup.url, max_tokens=MAX_TOKENS, streaming=True, **compaction
    )
    by_name = {tool.name: tool for tool in tools}

    @wrap_tool_call
    async def run_unregistered(request: Any, handler: Any) -> Any:
        return await handler(request.override(tool=request.tool or by_name.get(request.tool_call["name"])))

    # A catalog given as a function, with a hook to run its tools, is much faster than registering them all.
    search = ToolSearchMiddleware(loading=setup.options["loading"], searchable_tools=lambda state, runtime: tools)
    registered, middleware = (tools, []) if setup.is_coding else ([], [run_unregistered, search])
    middleware.append(AnthropicPromptCachingMiddleware(ttl=setup.ttl))
    agent = create_agent(model, registered, system_prompt=setup.system, middleware=middleware)
    history: list[Any] = []

    async def ask(prompt: str, opens: bool) -> None:
        state = await agent.ainvoke({"messages": [*(() if opens else history), {"role": "user", "content": prompt}]})
        history[:] = state["messages"]

    yield ask


if __name__ == "__main__":
    serve(system)
