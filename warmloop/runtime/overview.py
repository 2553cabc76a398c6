"""What fills a conversation's window. Looking sends no request, and adds nothing to the log."""

from dataclasses import dataclass, replace

import anyio.to_thread

from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.rendering import render
from warmloop.policies.compaction import context_size
from warmloop.runtime.context.prefix import update_prefix, wanted_delivery
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session
from warmloop.tools.tool import Tool


@dataclass(frozen=True, slots=True)
class Overview:
    """In tokens. The parts are estimates, scaled to add up to the size that the endpoint last reported."""

    window: int
    system: int
    """The system prompt and the directory."""
    pinned: int
    """The tools in the prefix, the runtime's own among them."""
    found: int
    messages: int
    deferred: int
    """What the tools in `unloaded` would add."""
    loaded: tuple[str, ...]
    """The ids of the tools whose schemas are in the context."""
    unloaded: tuple[str, ...]

    @property
    def used(self) -> int:
        return self.system + self.pinned + self.found + self.messages

    @property
    def free(self) -> int:
        return max(self.window - self.used, 0)


async def available_tools(run: Run) -> list[Tool]:
    await run.session.connections.settled()
    return [tool for tool in run.session.catalog if not run.permissions.denies(tool)]


async def overview(run: Run) -> Overview:
    tools = await available_tools(run)
    if run.state.prefix is None:
        run = replace(run, conversation=run.conversation.copy(), store=None)
        await update_prefix(run, await wanted_delivery(run.session, None), run.lost)
    state, rendering = run.state, render(run.state)
    assert state.prefix
    system = estimate_tokens(state.prefix.system + state.prefix.directory)
    found = sum(
        estimate_tokens(each.definition) for name, each in state.tools.loaded.items() if not state.prefix.holds(name)
    )
    loaded = tuple(dict.fromkeys(each.tool for each in state.tools.loaded.values()))
    unloaded = await anyio.to_thread.run_sync(_sizes, run.session, tools, set(loaded), abandon_on_cancel=True)
    scale = context_size(state) / max(rendering.tokens, 1)
    parts = (system, rendering.prefix_tokens - system, found, rendering.tokens - rendering.prefix_tokens - found)
    system, pinned, found, messages = (round(max(part, 0) * scale) for part in parts)
    window = run.session.model.window
    return Overview(window, system, pinned, found, messages, sum(unloaded.values()), loaded, tuple(unloaded))


def _sizes(session: Session, tools: list[Tool], but: set[str]) -> dict[str, int]:
    """The first time, this repairs every schema."""
    return {tool.id: tool.wire.tokens for tool in tools if tool.id not in but and session.definition(tool)}
