"""One AG-UI request, answered from a thread that is kept elsewhere. A run outlives the request that began it."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Protocol, TypeAlias

from ag_ui import core
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import StreamingResponse

from warmloop.ag_ui.messages import shown
from warmloop.ag_ui.planning import Plan, plan_for
from warmloop.ag_ui.translation import Events, Translator
from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.entries import Prompt
from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.conversation.history import messages_in
from warmloop.conversation.log import Conversation
from warmloop.runtime.client_tools import read_client_tools
from warmloop.runtime.settings import Settings
from warmloop.tools.content import prompt_content
from warmloop.tools.threads import in_thread

RunEvents: TypeAlias = AsyncGenerator[tuple[str, Json], None]
"""A run's events, named and shaped as the worker stores them. A `keep_alive` comes when it has been quiet."""

_DECISION = {
    "type": "object",
    "properties": {"approved": {"type": "boolean"}, "reason": {"type": "string"}},
    "required": ["approved"],
}


@dataclass(frozen=True, slots=True)
class Stored:
    conversation: Conversation
    events_from: int | None = None
    """If a run is under way, how much of the log comes before the events that `follow` gives."""

    @property
    def is_running(self) -> bool:
        return self.events_from is not None


def through_prompt(conversation: Conversation, since: int = 0) -> int:
    """The length of the log up to the latest run's prompt, if that is past `since`. Otherwise all of it."""
    entries = conversation.entries
    starts = (
        at for at in reversed(range(since, len(entries))) if isinstance(e := entries[at], Prompt) and not e.steers
    )
    return next(starts, len(entries) - 1) + 1


class Thread(Protocol):
    """Where one user's thread is kept and run."""

    async def load(self) -> Stored: ...
    async def stop(self) -> None:
        """End whatever would hold up a new prompt, and wait for that."""

    async def start(self, plan: Plan, conversation: Conversation) -> None: ...
    def follow(self) -> RunEvents:
        """The events of the run that was started, or else of the one that `load` found."""


async def read_request(request: Request) -> core.RunAgentInput:
    # Another site's form can't send this type, so a cookie alone starts no run.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HTTPException(422, "the body must be JSON, sent with `Content-Type: application/json`")
    try:
        return core.RunAgentInput.model_validate_json(await request.body())
    except ValidationError as error:
        fault = error.errors()[0]
        raise HTTPException(422, f"{'.'.join(map(str, fault['loc']))[:200]}: {fault['msg'][:300]}") from None


async def respond(request: core.RunAgentInput, thread: Thread, agent: Settings) -> StreamingResponse:
    stored = await thread.load()
    if (plan := await _checked_plan(request, stored, agent)).content is not None:
        await thread.stop()
        if stored.is_running:  # it may have logged more, which the client has not chosen to leave out
            later = await _checked_plan(request, stored := await thread.load(), agent)
            plan = later if plan.fork_before is not None else replace(later, fork_before=None)
    entries, run_events = stored.conversation.entries, None
    if plan.content is not None or plan.answers:
        conversation = stored.conversation
        conversation = conversation if plan.fork_before is None else conversation.fork(before=plan.fork_before)
        entries = list(conversation.entries)
        if plan.content is not None:
            entries.append(Prompt(tuple(plan.content), tags=plan.options["tags"]))
        await thread.start(plan, conversation)
        run_events = thread.follow()
    elif stored.is_running:
        entries, run_events = entries[: stored.events_from], thread.follow()
    body = _encoded(_events(request, thread, Translator(shown(messages_in(entries))), run_events, stored))
    return StreamingResponse(body, 200, {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}, "text/event-stream")


async def _checked_plan(request: core.RunAgentInput, stored: Stored, agent: Settings) -> Plan:
    """Bad input is refused before it can stop a run or fork a thread."""
    try:
        plan = plan_for(request, stored.conversation, is_running=stored.is_running)
        if plan.content is not None:
            await prompt_content(plan.content)
            await in_thread(read_client_tools, plan.options["client_tools"], agent)
    except (ConfigError, ConversationError) as error:
        raise HTTPException(422, str(error)) from None
    return plan


async def _events(
    request: core.RunAgentInput, thread: Thread, translator: Translator, run_events: RunEvents | None, stored: Stored
) -> AsyncIterator[core.BaseEvent | None]:
    yield core.RunStartedEvent(thread_id=request.thread_id, run_id=request.run_id)
    ending: Json | None = {}
    if run_events:
        ending = None
        yield translator.snapshot()
        async with aclosing(run_events):
            async for name, data in run_events:
                ending = data if name in ("run_finished", "run_paused") else None
                for event in [None] if name == "keep_alive" else translator.translate(name, data):
                    yield event
        stored = await thread.load()
    for event in _ending(request, translator, stored.conversation, ending):
        yield event


def _ending(
    request: core.RunAgentInput, translator: Translator, conversation: Conversation, run: Json | None
) -> Events:
    yield from translator.close()
    if run is None:
        yield core.RunErrorEvent(message="the stream was interrupted; connect again", code="interrupted")
        return
    for call in (each.call for each in conversation.waiting() if not each.path) if run else ():
        yield from translator.announce(call.id, call.tool, call.arguments)
    yield core.MessagesSnapshotEvent(messages=shown(messages_in(conversation.entries)))
    if run.get("status") == "failed":
        yield core.RunErrorEvent(message=run["error"], code="failed")
    else:
        result, outcome = {"status": run["status"]} if run else None, _outcome(conversation, run.get("status"))
        yield core.RunFinishedEvent(thread_id=request.thread_id, run_id=request.run_id, result=result, outcome=outcome)


def _outcome(conversation: Conversation, status: str | None) -> core.RunFinishedOutcome:
    if status == "cancelled":
        return core.RunFinishedCancelledOutcome()
    waiting = list(conversation.waiting())
    interrupts = [
        core.Interrupt(
            id=each.call.id,
            reason="tool_call",
            message=f"Run {each.call.tool}?",
            tool_call_id=each.path[0] if each.path else each.call.id,  # the client sees no call of a sub-agent's
            response_schema=_DECISION,
            metadata={"tool": each.call.tool, "arguments": each.call.arguments},  # as they would run, after any hook
        )
        for each in waiting
        if not each.is_clients
    ]
    if interrupts:
        return core.RunFinishedInterruptOutcome(interrupts=interrupts)
    return core.RunFinishedSuccessOutcome(pending_tool_call_ids=[each.call.id for each in waiting] or None)


async def _encoded(events: AsyncIterator[core.BaseEvent | None]) -> AsyncIterator[bytes]:
    """The protocol's own encoder fails on a lone surrogate."""
    async for event in events:
        yield b"data: %b\n\n" % to_bytes(event.model_dump(by_alias=True)) if event else b": keep-alive\n\n"
