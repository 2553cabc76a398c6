"""Running a sub-agent: the same loop, on a conversation whose entries are nested in its parent's log.

Nothing about a child is kept outside that log, so any process can go on with it from where it stopped.
"""

from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from warmloop.conversation.blocks import is_server_search, text_block
from warmloop.conversation.calls import ToolCall
from warmloop.conversation.children import through_last_reply
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Entry, Prompt, Reply, Start, Terms, innermost
from warmloop.conversation.errors import ModelError
from warmloop.conversation.events import ChildEvent, Event
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import Result
from warmloop.conversation.usage import Bill, Total
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.calls.forks import begin_fork, fork_settings, warm_for_forks
from warmloop.runtime.calls.invocation import Outcome, run_tool
from warmloop.runtime.calls.results import failure
from warmloop.runtime.listener import Listeners
from warmloop.runtime.output import Output
from warmloop.runtime.run import Parent, Run
from warmloop.runtime.session import Session, open_session
from warmloop.runtime.spending import Spending
from warmloop.runtime.store import BillSoFar
from warmloop.runtime.sub_agent import SubAgent
from warmloop.tools.tool import ToolError

MAX_DEPTH = 5


async def run_child(run: Run, tool: SubAgent, call: ToolCall) -> Outcome | None:
    """Have a sub-agent work on a call. Returns `None` if it has paused, and the call stays open."""
    if len(run.lineage) > MAX_DEPTH or (run.parent and run.state.root and not tool.agent):
        return Outcome(call, failure("This task can't be passed on any further. Do it yourself."))
    assert run.drive
    async with AsyncExitStack() as stack:
        child = _child_run(run, tool, call.id, await _session(run, tool, stack))
        stack.push_async_callback(child.save)  # a cancellation may have come between a record and its save
        stack.callback(child.spending.end)
        try:
            with child.observer.run():
                child.observer.result(result := await run.drive(child, _begin(child, tool, call)))
        except ModelError as error:
            if isinstance(error, RequestError) and error.failure.is_transient:
                raise  # an outage fails the whole run, whose resume goes on inside the child
            stop = stopped_early(child.conversation, "the endpoint rejected its request")
            return Outcome(call, failure(stop), error)
    if result.status == "approval_required" or (result.status == "max_cost" and run.spending.is_over_budget()):
        if call.id in run.state.calls:
            return None
        why = "it needs approval, so call it directly and not from code" if result.pending else "the run is stopping"
        return Outcome(call, failure(stopped_early(child.conversation, why)))
    outcome = await run_tool(run, replace(tool, handler=partial(_answer, result, tool)), call)
    return replace(outcome, may_be_running=not tool.read_only and any(each.started for each in child.state.pending))


async def _answer(result: Result[Any], tool: SubAgent, _: Json) -> object:
    """A handler that hands the answer over, so that it passes hooks and limits like any result."""
    if result.status != "completed":
        last_words = f"\nIts last words: {result.text}" if result.text else ""
        raise ToolError(stopped_early(result.conversation, result.status) + last_words)
    return result.text if tool.output is None else result.output


def stopped_early(child: Conversation, why: str) -> str:
    """What the parent's model is told of a child that has no answer, and may have acted."""
    own = map(innermost, child.entries[child.state.inherited :])
    tools = ", ".join(dict.fromkeys(chain.from_iterable(map(_tools_called, own))))
    calls = f"It had called {tools}. Check what those did before you repeat them." if tools else "It had made no call."
    return f"The sub-agent stopped early: {why}. {calls}"


def _tools_called(entry: Entry) -> list[str]:
    if isinstance(entry, Reply):
        by_the_api = (
            block for block in entry.content if block and block["type"] in ("server_tool_use", "mcp_tool_use")
        )
        return [str(block.get("name")) for block in by_the_api if not is_server_search(block)]
    return [entry.tool] if isinstance(entry, Start) else []


async def _session(run: Run, tool: SubAgent, stack: AsyncExitStack) -> Session:
    parent = run.session.base or run.session
    if tool.agent is None:
        await warm_for_forks(run)
        return parent
    if session := parent.children.get(tool.agent):
        return session
    # It joined the catalog after the parent was made.
    return await stack.enter_async_context(open_session(tool.agent.as_child_of(parent.settings)))


def _child_run(run: Run, tool: SubAgent, call_id: str, session: Session) -> Run:
    if run.state.has_child(call_id):
        conversation = run.conversation.child(call_id)
    else:
        shared = () if tool.agent else through_last_reply(run.conversation.entries)
        conversation = Conversation.of_entries(shared, f"{run.conversation.id}/{call_id}")
    terms = _terms(run, tool, session, conversation)
    session = session.under(terms)
    if tool.agent is None:
        session = session.sibling(base=session.base or session, settings=fork_settings(session.settings, run))
    # Rules that match everything, since a resume without any would keep those of the run before.
    permissions = session.settings.narrowed(["*"] if run.permissions.only is None else run.permissions.only)
    denied = (*permissions.denied, *session.client_tools)  # the client wouldn't see a fork's calls

    def pass_up(event: Event) -> None:
        run.emit(ChildEvent(call_id, tool.id, event))

    return Run(
        session=session,
        conversation=conversation,
        permissions=replace(permissions, denied=denied, read_only=tool.read_only or run.permissions.read_only),
        spending=Spending(session),
        drive=run.drive,
        parent=Parent(run, call_id),
        terms=terms,
        context=run.context,
        output=None if tool.output is None else Output(tool.output),
        headers=run.headers if tool.agent is None or tool.agent.client in (None, run.settings.client) else {},
        tracker=run.tracker and _ChildTracker(run, call_id),
        emit=Listeners(pass_up if run.emit else None, outer=run.emit),
        first_position=len(conversation.entries),
        asking=run.asking,
        request_slots=run.request_slots or run.slots_for_children,
    )


def _terms(run: Run, tool: SubAgent, session: Session, conversation: Conversation) -> Terms:
    """Cost and time need no terms of their own: the parent counts the first, and cancels at the second."""
    if tool.agent is None:
        return replace(run.state.terms, output=None, output_schema=None)
    limits = filter(None, (session.settings.max_turns, run.settings.max_turns))
    metadata = run.state.terms.metadata
    return Terms(max_turns=min(limits, default=None), metadata=metadata, overloaded=conversation.state.terms.overloaded)


def _begin(child: Run, tool: SubAgent, call: ToolCall) -> Prompt | None:
    """The child's prompt, unless it has had it."""
    if tool.agent is None:
        return begin_fork(child, call)
    return None if child.state.prompt else Prompt((text_block(call.arguments["prompt"]),))


@dataclass(frozen=True, slots=True)
class _ChildTracker:
    """Shows the parent's store the replies that its children have in flight, as one bill."""

    parent: Run
    call_id: str

    def track_stream(self, bill_so_far: BillSoFar | None) -> None:
        streams = self.parent.child_streams
        streams.pop(self.call_id, None)
        if bill_so_far:
            streams[self.call_id] = bill_so_far
        if self.parent.tracker:
            self.parent.tracker.track_stream(self._sum if streams else None)

    def _sum(self) -> Bill | None:
        if not (bills := [bill for so_far in self.parent.child_streams.values() if (bill := so_far())]):
            return None
        total = Total.of(bills)
        return replace(bills[0], usage=total.usage, cost=total.cost)
