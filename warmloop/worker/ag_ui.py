"""AG-UI's threads as the worker's conversations. A thread's id is its conversation's."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import aclosing

import sqlalchemy as sa
from ag_ui.core import RunAgentInput
from starlette.requests import Request
from starlette.responses import Response

from warmloop.ag_ui.adapter import RunEvents, Stored, read_request, respond, through_prompt
from warmloop.ag_ui.planning import Plan
from warmloop.conversation.encoding import digest
from warmloop.conversation.entries import Decision
from warmloop.conversation.log import Conversation
from warmloop.runtime.agent import Agent
from warmloop.tools.threads import in_thread
from warmloop.worker import conversations as reading
from warmloop.worker import origins
from warmloop.worker.access import HttpError, Principal
from warmloop.worker.approvals import Approvers
from warmloop.worker.runs import Submission, run_with_key, unfinished_runs
from warmloop.worker.schema import Row, conversations
from warmloop.worker.shapes import NAME
from warmloop.worker.watch import Watch


async def serve(request: Request, caller: Principal, agent: Agent, approvers: Approvers, watch: Watch) -> Response:
    given = await read_request(request)
    if not re.fullmatch(NAME, given.thread_id):
        raise HttpError(422, f"threadId must match {NAME}")
    return await respond(given, _Thread(approvers, watch, caller, given), agent)


class _Thread:
    def __init__(self, approvers: Approvers, watch: Watch, caller: Principal, request: RunAgentInput) -> None:
        self._approvers, self._runs, self._database = approvers, approvers.runs, approvers.database
        self._watch, self._caller = watch, caller
        self._name, last = request.thread_id, [each.model_dump() for each in request.messages[-1:]]
        self._key = f"ag-ui:{digest([self._name, request.run_id, last])}"
        """So that copies of one request make one run."""
        self._unfinished: Sequence[Row] = ()
        self._log_id: str | None = None
        self._followed = "", 0
        """A run's id, and the number of its last event that isn't wanted."""

    async def load(self) -> Stored:
        if not (stored := await self._database.read(self._read)):
            return Stored(Conversation())
        conversation = await in_thread(Conversation.from_json, *stored)
        for each in [] if self._unfinished else list(conversation.waiting()):
            # Its run was cancelled, which the next run will log.
            conversation.append(each.nest(Decision(each.request.call_id, False)))
        if not self._unfinished or (run := self._unfinished[0]).status == "approval_required":
            return Stored(conversation)
        self._followed = run.id, 0
        return Stored(conversation, through_prompt(conversation) if run.has_begun else len(conversation.entries))

    def _read(self, connection: sa.Connection) -> tuple[str, Sequence[str]] | None:
        named = {"owner": self._caller.owner, "name": self._name}
        self._log_id = log_id = connection.scalar(reading.CONVERSATION_BY_NAME, named)
        self._unfinished = unfinished_runs(connection, log_id) if log_id else ()
        return reading.stored_log(connection, log_id) if log_id else None

    async def stop(self) -> None:
        """A message that waits here by another route keeps its place. One of AG-UI's is in the client's history."""
        if any(run.idempotency_key == self._caller.scoped(self._key) and not run.has_begun for run in self._unfinished):
            return
        stopping = [run for run in self._unfinished if run.has_begun or run.is_tagged]
        for run in reversed(stopping):
            await self._database.write(self._runs.cancel, self._caller, run.id)
        for run in stopping[:1]:
            async for _ in self._watch.pages(run.id, run.last_event):
                pass

    async def start(self, plan: Plan, conversation: Conversation) -> None:
        if plan.content is None:
            run = self._unfinished[0]
            await self._approvers.decide(self._caller, run.id, plan.answers)
            self._followed = run.id, run.last_event
        else:
            fork = None if plan.fork_before is None else await in_thread(conversation.entries_to_json, 0)
            message = Submission(
                self._caller, self._name, plan.content, self._key, {}, {**plan.options, "approvals": plan.answers}
            )
            self._followed = await self._database.write(self._submit, message, fork), 0
            self._runs.engine.wake()

    def _submit(self, connection: sa.Connection, message: Submission, fork: Sequence[str] | None) -> str:
        """The thread's id goes to a fork, and its parent stays under another."""
        if earlier := run_with_key(connection, self._caller.scoped(self._key)):
            return str(earlier.id)
        if fork is not None:
            parent = conversations.update().where(
                conversations.c.id == self._log_id, conversations.c.name == self._name
            )
            connection.execute(parent.values(name=f"{self._name[:119]}@{uuid.uuid4().hex[:8]}"))
            origins.insert(connection, self._caller, self._name, origins.NewLog(origins.log_id_for(self._name), fork))
        return self._runs.submit(connection, message)

    async def follow(self) -> RunEvents:
        async with aclosing(self._watch.pages(*self._followed)) as pages:
            async for page in pages:
                for event in [(name, json.loads(data)) for _, name, data in page] or [("keep_alive", {})]:
                    yield event
