"""pydantic-ai, with its default search (the API's BM25) and its caching, streaming, and not instrumented."""

from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pydantic_ai import Agent, RunContext, Tool, UsageLimits
from pydantic_ai.capabilities import Caching, ToolSearch
from pydantic_ai.models.anthropic import AnthropicCompaction, AnthropicModel
from pydantic_ai.providers.anthropic import AnthropicProvider

from peers.drivers.serving import KEY, MAX_TOKENS, MAX_TURNS, MODEL, Ask, Setup, serve


async def drain(context: RunContext[None], events: AsyncIterable[Any]) -> None:
    async for _ in events:
        pass


@asynccontextmanager
async def system(setup: Setup) -> AsyncIterator[Ask]:
    defers = not setup.is_coding
    tools = [
        Tool.from_schema(
            setup.handler(row["name"]), row["name"], row["description"], row["input_schema"], defer_loading=defers
        )
        for row in setup.tools()
    ]
    compaction = [AnthropicCompaction(token_threshold=setup.options["compact_at"])] if setup.compaction else []
    thread = {"anthropic_previous_message_id": "auto"} if setup.options.get("thread") else {}
    agent = Agent(
        AnthropicModel(MODEL, provider=AnthropicProvider(api_key=KEY, base_url=setup.url)),
        instructions=setup.system,
        tools=tools,
        capabilities=[*([ToolSearch()] if defers else []), Caching(setup.ttl), *compaction],
        model_settings={"max_tokens": MAX_TOKENS, **thread},
    )
    history: list[Any] = []

    async def ask(prompt: str, opens: bool) -> None:
        result = await agent.run(
            prompt,
            message_history=None if opens else history,
            event_stream_handler=drain,
            usage_limits=UsageLimits(request_limit=MAX_TURNS),
        )
        history[:] = result.all_messages()

    async with agent:
        yield ask


if __name__ == "__main__":
    serve(system)
