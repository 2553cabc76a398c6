"""warmloop with its defaults, but for any settings given on the command line."""

import runpy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anthropic import AsyncAnthropic

from peers.drivers.serving import KEY, MODEL, Ask, Json, Setup, serve
from warmloop import Agent, Compaction, Conversation, Profile, Tool


@asynccontextmanager
async def system(setup: Setup) -> AsyncIterator[Ask]:
    def tool(row: Json) -> Tool:
        handler = setup.handler(row["name"])

        async def answer(arguments: Json) -> str:
            return await handler(**arguments)

        return Tool(row["bare_name"], row["description"], row["input_schema"], answer, server=row["server"])

    path = setup.options.get("settings_file")
    settings = (runpy.run_path(path)["SETTINGS"] if path else {}) | setup.options.get("settings", {})
    if "compact_at" in setup.options:
        settings["compaction"] = Compaction(trigger_tokens=setup.options["compact_at"])
    if "profile" in setup.options:
        settings["profile"] = Profile.load(setup.options["profile"])
    conversation, number = Conversation(), -1

    async def ask(prompt: str, opens: bool) -> None:
        nonlocal conversation, number
        if opens:
            conversation, number = Conversation(), number + 1
        result = await agent.run(prompt, conversation)
        if folder := setup.options.get("save_to"):
            Path(folder, f"{number}.json").write_text(conversation.to_json(), encoding="utf-8")  # noqa: ASYNC240
        if result.status != "completed":
            raise RuntimeError(f"the run ended with the status {result.status}")

    async with (
        AsyncAnthropic(api_key=KEY, base_url=setup.url) as client,
        Agent(
            model=MODEL,
            system=setup.system,
            tools=[tool(row) for row in setup.tools()],
            client=client,
            clock=lambda: setup.order.get("now", 0),
            **settings,
        ) as agent,
    ):
        yield ask


if __name__ == "__main__":
    serve(system)
