"""Threads that are kept in files, and run in this process."""

import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic.alias_generators import to_snake
from pydantic_core import to_jsonable_python

from warmloop.ag_ui.adapter import RunEvents, Stored, through_prompt
from warmloop.ag_ui.planning import Plan
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import WarmloopError
from warmloop.conversation.events import Event, RunFinished
from warmloop.conversation.log import Conversation
from warmloop.runtime.agent import Agent
from warmloop.runtime.inputs.options import RunOptions, with_input
from warmloop.runtime.store import FileStore
from warmloop.telemetry.logs import get_logger
from warmloop.tools.threads import in_thread

log = get_logger(__name__)

_KEEP_ALIVE_SECONDS = 15.0


@dataclass(eq=False)
class LiveRun:
    """A run under way, with its events so far for whoever connects."""

    conversation: Conversation
    start: int
    """The length of the log before it."""
    is_resumed: bool
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    has_ended: anyio.Event = field(default_factory=anyio.Event)
    _events: list[tuple[str, Json]] = field(default_factory=list)
    _has_more: anyio.Event = field(default_factory=anyio.Event)

    def on_event(self, event: Event) -> None:
        if not isinstance(event, RunFinished):  # an exception's text may hold secrets
            self.publish(to_snake(type(event).__name__), to_jsonable_python(event, fallback=lambda _: None))

    def publish(self, name: str, data: Json) -> None:
        self._events.append((name, data))
        self._has_more.set()
        self._has_more = anyio.Event()

    async def follow(self) -> RunEvents:
        sent = 0
        while sent < len(self._events) or not self.has_ended.is_set():
            if sent == len(self._events):
                with anyio.move_on_after(_KEEP_ALIVE_SECONDS):
                    await self._has_more.wait()
            fresh, sent = self._events[sent:], len(self._events)
            for event in fresh or [("keep_alive", {})]:
                yield event


class FileThread:
    def __init__(
        self, file: Path, agent: Agent[Any], options: RunOptions[Any], runs: dict[Path, LiveRun], tasks: TaskGroup
    ) -> None:
        self._store, self._agent, self._options, self._runs, self._tasks = FileStore(file), agent, options, runs, tasks
        self._run: LiveRun | None = None
        self._loaded: Conversation | None = None

    async def load(self) -> Stored:
        if run := self._runs.get(self._store.path):
            self._run = run
            return Stored(
                run.conversation, run.start if run.is_resumed else through_prompt(run.conversation, run.start)
            )
        self._loaded = await in_thread(self._store.load)
        return Stored(self._loaded)

    async def stop(self) -> None:
        if run := self._runs.get(self._store.path):
            run.scope.cancel()
            await run.has_ended.wait()

    async def start(self, plan: Plan, conversation: Conversation) -> None:
        path = self._store.path
        if plan.fork_before is not None and self._loaded:
            await FileStore(path.with_suffix(f".{uuid.uuid4().hex[:8]}.jsonl")).save(self._loaded)
            await self._store.replace(conversation)
        self._run = self._runs[path] = LiveRun(conversation, len(conversation.entries), plan.content is None)
        self._tasks.start_soon(self._execute, plan, self._run)

    def follow(self) -> RunEvents:
        assert self._run
        return self._run.follow()

    async def _execute(self, plan: Plan, run: LiveRun) -> None:
        ending: Json = {"status": "cancelled"}
        try:
            with run.scope:
                options = with_input(self._options, {**plan.options, "approvals": plan.answers})
                options |= {"store": self._store, "on_event": run.on_event}
                ending = {"status": (await self._agent.run(plan.content, run.conversation, **options)).status}
        except Exception as error:
            # Only our own errors are written to be shown. The text of any other may hold secrets.
            log.error("The run failed with %s.", type(error).__name__)
            ending = {
                "status": "failed",
                "error": str(error) if isinstance(error, WarmloopError) else type(error).__name__,
            }
        finally:
            del self._runs[self._store.path]
            run.publish("run_finished", ending)
            run.has_ended.set()
