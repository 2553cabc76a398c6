"""Who may see and decide the calls that await approval. Every route that decides one passes through here."""

import json
import time
from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import sqlalchemy as sa

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.result import ToolCall
from warmloop.runtime.calls.approvals import decisions_for
from warmloop.runtime.inputs.options import with_input
from warmloop.tools.threads import in_thread
from warmloop.worker.access import HttpError, Principal, call_hook
from warmloop.worker.database import Database
from warmloop.worker.origins import load_log
from warmloop.worker.pages import PagedQuery
from warmloop.worker.runs import Runs
from warmloop.worker.schema import IS_PAUSED, Row, conversations, runs
from warmloop.worker.shapes import ApprovalPage, PausedRun

MayApprove: TypeAlias = Callable[[Any, Any, ToolCall], bool | Awaitable[bool]]

_RUN = sa.select(*runs.c["conversation", "status", "principal", "ending"]).where(runs.c.id == sa.bindparam("run"))
_NAME = sa.select(conversations.c.name).where(conversations.c.id == runs.c.conversation).scalar_subquery()
_PAUSED = sa.select(*runs.c["principal", "created_at"], _NAME.label("name")).where(IS_PAUSED)
_ALL_PAUSED = PagedQuery(_PAUSED, runs.c.id, runs.c.ending)
_OWN_PAUSED = PagedQuery(_PAUSED.where(runs.c.owner == sa.bindparam("owner")), runs.c.id, runs.c.ending)


@dataclass(frozen=True, slots=True)
class Approvers:
    may_approve: MayApprove | None
    database: Database
    runs: Runs

    async def awaiting(self, caller: Principal, after: str, limit: int) -> ApprovalPage:
        """Only the hook knows whose calls a caller may see, so it is asked about each until the page is full.

        A run on which it fails must not hide the others, so that is an error only if there is nothing else to show.
        """
        query, listed = _ALL_PAUSED if self.may_approve else _OWN_PAUSED, list[PausedRun]()
        failure: HttpError | None = None
        while True:
            page = await self.database.read(query.page, {"owner": caller.owner}, after)
            for row, text in page.rows:
                owner, after = Principal(row.principal), row.key
                try:
                    calls = await self._decidable(caller, owner, json.loads(text))
                except HttpError as error:
                    calls, failure = [], error
                if calls and len(listed) == limit:
                    return ApprovalPage(runs=listed, next=listed[-1].id)
                if calls:
                    where = {"id": row.key, "conversation_id": row.name, "created_at": row.created_at}
                    listed.append(PausedRun(**where, owner=owner.value, pending=calls))
            if not page.is_full:
                break
        if failure and not listed:
            raise failure
        return ApprovalPage(runs=listed, next=None)

    async def decide(self, caller: Principal, run_id: str, answers: Mapping[str, bool | str | Json]) -> None:
        """Queue a paused run with verdicts, or with the results of client tools, as `with_input` takes them."""
        run = await self.database.read(_find, run_id)
        owner, ending = Principal(run.principal), json.loads(run.ending)
        decidable = {call.id: call for call in await self._decidable(caller, owner, ending)}
        if caller != owner and not decidable:
            raise HttpError(404, "there is no such run")
        if run.status != "approval_required":
            raise HttpError(409, f"the run awaits no approval: it is {run.status}")
        # The owner sees them all, and could refuse any by steering.
        visible = {call["id"] for call in ending["pending"]} if caller == owner else decidable.keys()
        if unknown := answers.keys() - visible:
            raise HttpError(409, f"no call awaits approval under the id {min(unknown)[:200]!r}")

        signed = {call_id: _signed(answer, caller) for call_id, answer in answers.items()}
        for call_id, verdict in signed.items():
            if not verdict.get("approved"):
                continue
            if call_id in ending.get("for_client", ()):
                raise HttpError(409, f"the call {call_id} awaits a result from its client, and no approval")
            if call_id not in decidable:
                raise HttpError(403, f"you may not approve the call {call_id}")
        if edits := {key: each["arguments"] for key, each in signed.items() if each.get("arguments") is not None}:
            await self._check_arguments(run, signed)
        for call_id, arguments in edits.items():
            if not await self._may(caller, owner, replace(decidable[call_id], arguments=arguments)):
                raise HttpError(403, f"you may not approve the call {call_id} with these arguments")
        await self.database.write(self.runs.approve, owner, run_id, run.ending, signed)
        self.runs.engine.wake()

    async def _check_arguments(self, run: Row, verdicts: Mapping[str, Json]) -> None:
        """Make the check that the next attempt will, where an approver's slip would fail the run."""
        conversation = await load_log(self.database, run.conversation)
        approvals = with_input({}, {"approvals": verdicts})["approvals"]
        try:
            await in_thread(decisions_for, conversation, approvals, conversation.state.terms, time.time())
        except ConversationError as error:
            raise HttpError(422, str(error)) from None

    async def _decidable(self, caller: Principal, owner: Principal, ending: Json) -> list[ToolCall]:
        calls = (
            ToolCall(**call) for call in ending.get("pending", ()) if call["id"] not in ending.get("for_client", ())
        )
        return [call for call in calls if await self._may(caller, owner, call)]

    async def _may(self, caller: Principal, owner: Principal, call: ToolCall) -> bool:
        if self.may_approve is None:
            return caller == owner
        copy = replace(call, arguments=deepcopy(call.arguments))
        return await call_hook("may_approve", self.may_approve, caller.value, owner.value, copy) is True


def _find(connection: sa.Connection, run_id: str) -> Row:
    if run := connection.execute(_RUN, {"run": run_id}).first():
        return run
    raise HttpError(404, "there is no such run")


def _signed(answer: bool | str | Json, caller: Principal) -> Json:
    """A verdict with who gave it and when. A client tool's result stays as it is."""
    match answer:
        case bool():
            answer = {"approved": answer}
        case str():
            answer = {"approved": False, "reason": answer}
    return answer | {"by": caller.name, "at": time.time()} if "approved" in answer else answer
