"""warmloop with its defaults, but for any settings given on the command line."""

import asyncio
import runpy
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

from peers.drivers.serving import KEY, MAX_TURNS, MODEL, Ask, Json, Setup, serve
from warmloop import Agent, Compaction, Conversation, Profile, Tool


class Clock:
    """The emulator's time. A wait stops wherever the agent has asked to be woken, so that it can refresh its cache."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._alarm: tuple[float, asyncio.Event] | None = None
        self._has_sent = False

    def __call__(self) -> float:
        return self._setup.now()

    async def note_request(self, request: object) -> None:
        self._has_sent = True

    async def sleep(self, seconds: float) -> None:
        self._alarm = self() + seconds, asyncio.Event()
        try:
            await self._alarm[1].wait()
        finally:
            self._alarm = None

    async def wait(self, seconds: float) -> None:
        end = self() + seconds
        await self._settle()
        while self._alarm and self._alarm[0] < end:
            self._setup.jump_to(self._alarm[0])
            self._alarm[1].set()
            await self._settle()
        self._setup.jump_to(end)

    async def _settle(self) -> None:
        """Let the agent act. If it sends a refresh, it goes back to sleep once that is answered."""
        self._has_sent = False
        for _ in range(100):
            await asyncio.sleep(0)
        async with asyncio.timeout(60):
            while self._has_sent and not self._alarm:  # noqa: ASYNC110
                await asyncio.sleep(0.001)


@asynccontextmanager
async def system(setup: Setup) -> AsyncIterator[Ask]:
    clock = Clock(setup)

    def tool(row: Json) -> Tool:
        handler = setup.handler(row["name"], clock.wait)

        async def answer(arguments: Json) -> str:
            return await handler(**arguments)

        return Tool(row["bare_name"], row["description"], row["input_schema"], answer, server=row["server"])

    settings, http = {"clock": setup.now}, None
    if setup.is_coding:  # The recorded runs are played whole, as they are for the peers.
        settings = {"clock": clock, "max_turns": MAX_TURNS, "max_result_tokens": 500_000}
        http = DefaultAsyncHttpxClient(event_hooks={"request": [clock.note_request]})
    path = setup.options.get("settings_file")
    settings |= (runpy.run_path(path)["SETTINGS"] if path else {}) | setup.options.get("settings", {})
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
        AsyncAnthropic(api_key=KEY, base_url=setup.url, http_client=http) as client,
        Agent(
            model=MODEL,
            system=setup.system,
            tools=[tool(row) for row in setup.tools()],
            client=client,
            **settings,
        ) as agent,
    ):
        yield ask


if __name__ == "__main__":
    serve(system)
