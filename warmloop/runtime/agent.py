"""The public face of the runtime. One agent serves many conversations at once, and holds the state of none."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Generic, Self, TypeAlias, Unpack, overload

import anyio
from anyio.streams.memory import MemoryObjectReceiveStream

from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Prompt, Steer
from warmloop.conversation.errors import ConversationError, WarmloopError
from warmloop.conversation.events import Event, RunFinished
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import OutputT, Result
from warmloop.conversation.typecheck import check_types
from warmloop.conversation.usage import Bill
from warmloop.runtime import blocking
from warmloop.runtime.api.pools import Loop
from warmloop.runtime.cache.refresh import refresh
from warmloop.runtime.inputs.options import RunOptions
from warmloop.runtime.inputs.steering import Inbox
from warmloop.runtime.inputs.terms import chosen_terms
from warmloop.runtime.listener import Listeners
from warmloop.runtime.loop import drive, drive_child
from warmloop.runtime.output import JsonSchema, Output
from warmloop.runtime.overview import Overview, available_tools, overview
from warmloop.runtime.recovery.attempts import compact_despite_rejections
from warmloop.runtime.run import Run
from warmloop.runtime.session import Session, open_session
from warmloop.runtime.settings import Settings
from warmloop.runtime.spending import OverBudgetError, Spending
from warmloop.runtime.store import StreamTracker
from warmloop.runtime.sub_agent import SubAgentOptions, sub_agent
from warmloop.runtime.tasks import background_tasks
from warmloop.runtime.turn import adopt_history, prepare_prefix
from warmloop.tools.content import prompt_content
from warmloop.tools.tool import ContextT, Tool

UserInput: TypeAlias = str | Sequence[Json] | None


@dataclass(eq=False)
class EventStream(Generic[OutputT]):
    """A run's events. Leaving the `async with` block before the last one cancels the run."""

    conversation: Conversation
    _events: MemoryObjectReceiveStream[Event | Exception]
    _inbox: Inbox
    _result: Result[OutputT] | None = None

    async def steer(self, prompt: str | Sequence[Json]) -> None:
        """Add a message from the user, which the model reads before any further call starts.

        It is in the log when this returns. If the run has ended, this raises `ConversationError` and logs nothing.
        """
        if not await self._inbox.put(Steer(await prompt_content(prompt))):
            raise ConversationError("the run has ended, so send this message as the next prompt")

    @property
    def result(self) -> Result[OutputT]:
        if self._result is None:
            raise RuntimeError("there is no result until the last event has been read")
        return self._result

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event = await anext(self._events)
        if isinstance(event, Exception):
            raise event
        if isinstance(event, RunFinished):
            self._result = event.result
        return event


class Agent(Settings[ContextT]):
    """A model with tools. Every argument has a default; see `Settings`.

    Within `async with agent`, runs share their connections. Outside it, or on another event loop or in another
    process, each opens and closes its own.
    """

    _session: Session | None = None
    _opened: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._opened:
            raise WarmloopError("the agent is open already")
        self._opened = stack = AsyncExitStack()
        try:
            self._session = await stack.enter_async_context(open_session(self))
        except BaseException:
            self._opened = None
            raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        stack, self._opened, self._session = self._opened, None, None
        return await stack.__aexit__(kind, error, traceback) if stack else None

    @overload
    async def run(
        self,
        prompt: UserInput = None,
        conversation: Conversation | None = None,
        **options: Unpack[RunOptions[ContextT]],
    ) -> Result[None]: ...
    @overload
    async def run(
        self,
        prompt: UserInput = None,
        conversation: Conversation | None = None,
        *,
        output: type[OutputT],
        **options: Unpack[RunOptions[ContextT]],
    ) -> Result[OutputT]: ...
    async def run(
        self,
        prompt: UserInput = None,
        conversation: Conversation | None = None,
        *,
        output: type[Any] | None = None,
        **options: Unpack[RunOptions[ContextT]],
    ) -> Result[Any]:
        """Run until the model has answered. With no prompt, go on from wherever the conversation stopped."""
        return await self._drive(self._session, prompt, _or_new(conversation), output, options)

    @asynccontextmanager
    async def stream(
        self,
        prompt: UserInput = None,
        conversation: Conversation | None = None,
        *,
        output: type[OutputT] | None = None,
        **options: Unpack[RunOptions[ContextT]],
    ) -> AsyncIterator[EventStream[OutputT]]:
        """Like `run`, with its events as they happen. A fault is raised in its place among them."""
        sender, receiver = anyio.create_memory_object_stream[Event | Exception](float("inf"))
        events: EventStream[OutputT] = EventStream(_or_new(conversation), receiver, inbox := Inbox())

        listeners = Listeners(options.get("on_event"), sender.send_nowait)

        async def produce() -> None:
            with sender:
                try:
                    await self._drive(self._session, prompt, events.conversation, output, options, listeners, inbox)
                except Exception as error:
                    sender.send_nowait(error)
                finally:
                    inbox.close()

        with sender, receiver:
            async with background_tasks() as tasks:
                tasks.start_soon(produce)
                yield events

    def run_sync(
        self,
        prompt: UserInput = None,
        conversation: Conversation | None = None,
        *,
        output: type[OutputT] | None = None,
        **options: Unpack[RunOptions[ContextT]],
    ) -> Result[OutputT]:
        """Like `run`, for code that isn't async. Servers stay connected until `close`, or the program's end."""
        session = blocking.session_for(self)
        return blocking.block_on(lambda: self._drive(session, prompt, _or_new(conversation), output, options))

    def close(self) -> None:
        """Stop what `run_sync` has started."""
        blocking.close(self)

    def as_tool(self, name: str, description: str, **options: Unpack[SubAgentOptions]) -> Tool:
        """A tool that gives a prompt to this agent, in a conversation of its own, and returns only the answer."""
        runs_elsewhere = self.connectors or self.api_tools  # their calls pass no gate of ours
        only_reads = not (runs_elsewhere or self.catalog.servers) and all(tool.read_only for tool in self.own_tools)
        task = "The task, with all that is needed for it. The agent sees nothing else of this conversation."
        return sub_agent(self, name, description, task, {"read_only": only_reads, **options})

    async def compact(self, conversation: Conversation, **options: Unpack[RunOptions[ContextT]]) -> bool:
        """Summarise the older part of a conversation now. Returns whether its context got shorter."""
        async with self._running(self._session, conversation, options) as run:
            rewrites = len(run.state.rewrites)
            try:
                await adopt_history(run)
                return await compact_despite_rejections(run)
            except OverBudgetError:
                return len(run.state.rewrites) > rewrites

    async def warm(
        self, conversation: Conversation | None = None, **options: Unpack[RunOptions[ContextT]]
    ) -> Bill | None:
        """Renew a conversation's cache, or with none, write the prefix ahead of traffic.

        Returns what that cost, or `None` if the API has no way to do it for these settings.
        """
        async with self._running(self._session, _or_new(conversation), options) as run:
            if run.state.prefix is None:
                run = replace(run, conversation=Conversation(), store=None)  # its prompt is made up
                await prepare_prefix(run)
            with suppress(OverBudgetError):
                return await refresh(run)
        return None

    async def list_tools(self, **options: Unpack[RunOptions[ContextT]]) -> list[Tool]:
        """The tools that aren't denied, after a short wait for servers that are still starting."""
        async with self._running(self._session, Conversation(), options) as run:
            return await available_tools(run)

    async def overview(
        self, conversation: Conversation | None = None, **options: Unpack[RunOptions[ContextT]]
    ) -> Overview:
        """What fills a conversation's window, by part, and what deferral keeps out. It sends no request."""
        async with self._running(self._session, _or_new(conversation), options) as run:
            return await overview(run)

    async def _drive(
        self,
        session: Session | None,
        given: UserInput,
        conversation: Conversation,
        output: type[Any] | JsonSchema | None,
        options: RunOptions[Any],
        listeners: Listeners | None = None,
        inbox: Inbox | None = None,
    ) -> Result[Any]:
        content = None if given is None else await prompt_content(given)
        approvals, inbox = options.get("approvals") or {}, inbox or Inbox()
        async with self._running(session, conversation, options, is_new=content is not None) as run:
            background, tags = options.get("background") or "", dict(options.get("tags") or {})
            prompt = None if content is None else Prompt(content, background, tags=tags)
            run.output, run.emit = None if output is None else Output(output), listeners or run.emit
            with run.observer.run():
                result = await drive(run, prompt, approvals, options.get("resumed_after"), inbox)
                run.observer.result(result)
        # Only now is the conversation free, for a listener that starts the next run at once.
        run.emit(RunFinished(result))
        run.emit.raise_fault()
        return result

    @asynccontextmanager
    async def _running(
        self, session: Session | None, conversation: Conversation, options: RunOptions[Any], *, is_new: bool = False
    ) -> AsyncIterator[Run]:
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"a run takes no argument named {min(unknown)!r}")
        check_types(RunOptions, **{name: value for name, value in options.items() if value is not None})
        check_types(Agent.compact, conversation=conversation)
        permissions = self.narrowed(options.get("only_tools"))
        if session and session.loop != Loop.current():
            session = None  # the agent was opened on another loop, or before a fork
        with conversation.claimed():
            async with AsyncExitStack() as stack:
                session = session or await stack.enter_async_context(open_session(self))
                terms = chosen_terms(conversation, options, self.clock(), is_new=is_new)
                session = session.under(terms)
                run = Run(
                    terms=terms,
                    session=session,
                    spending=Spending(session),
                    drive=drive_child,
                    conversation=conversation,
                    first_position=len(conversation.entries),
                    permissions=permissions,
                    context=options.get("context"),
                    headers=options.get("extra_headers") or {},
                    store=(store := options.get("store")),
                    tracker=store if store is not None and isinstance(store, StreamTracker) else None,
                    emit=Listeners(options.get("on_event")),
                )
                stack.push_async_callback(run.save)  # a cancellation may have come between a record and its save
                stack.callback(run.spending.end)
                yield run
                run.emit.raise_fault()


async def run_durably(
    agent: Agent[Any],
    prompt: UserInput,
    conversation: Conversation,
    options: RunOptions[Any],
    output: JsonSchema | None,
    inbox: Inbox,
) -> Result[Any]:
    """`Agent.run` for a caller whose input is all data, and who steers without a stream."""
    return await agent._drive(agent._session, prompt, conversation, output, options, inbox=inbox)


def _or_new(conversation: Conversation | None) -> Conversation:
    return Conversation() if conversation is None else conversation
