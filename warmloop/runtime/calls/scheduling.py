"""Answers the calls in a reply: neighbouring read-only ones together, and all others in the order given."""

from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, groupby
from typing import Literal, TypeAlias

from warmloop.conversation.blocks import SERVER_SEARCH, is_from_container, query_of, text_block, text_of
from warmloop.conversation.calls import UNKNOWN_OUTCOME, as_meant
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Answer, Fork, Note
from warmloop.conversation.open_calls import Call
from warmloop.conversation.result import ToolCall
from warmloop.policies.progress import with_repetition_noted
from warmloop.runtime.api.stream import CUT_OFF
from warmloop.runtime.calls import gate, results
from warmloop.runtime.calls.children import stopped_early
from warmloop.runtime.calls.gate import Cleared, Waiting
from warmloop.runtime.calls.history import search_history
from warmloop.runtime.calls.invocation import Outcome, failed
from warmloop.runtime.calls.results import failure
from warmloop.runtime.calls.scripts import run_script
from warmloop.runtime.calls.search import search
from warmloop.runtime.context.discovery import introductions, unseen
from warmloop.runtime.context.kept_results import keep
from warmloop.runtime.run import Run
from warmloop.runtime.sub_agent import SubAgent
from warmloop.runtime.tasks import task_group
from warmloop.tools import builtin, lookup
from warmloop.tools.schema.wire import InvalidArgumentsError, WireTool
from warmloop.tools.threads import in_own_thread
from warmloop.tools.tool import Tool, ToolError

_OWN = {
    each["name"]: each
    for each in (builtin.SEARCH_TOOLS, builtin.CALL_TOOL, builtin.READ_RESULT, builtin.SEARCH_HISTORY, builtin.RUN_CODE)
}
_SEARCH, _CALL, _READ, _HISTORY, _CODE = _OWN
_CUT_OFF = "This call was not run, because its input was cut off. Send it again, in smaller pieces if you can."


@dataclass(frozen=True, slots=True)
class _Job:
    logged: Call
    call: ToolCall
    tool: Tool | None
    denial: str | None = None

    @property
    def is_read_only(self) -> bool:
        return self.tool.read_only if self.tool else self.call.tool != _CODE


_Verdict: TypeAlias = Cleared | Outcome | Literal["search"]


async def answer_calls(run: Run) -> None:
    """Answer pending calls, as far as the first that awaits approval."""
    batches = iter(_batches([await _resolve(run, call) for call in run.state.pending]))
    may_race = False
    for batch in batches:
        admitted = [(job, await _admit(run, job, may_race)) for job in batch]
        decided = [(job, verdict) for job, verdict in admitted if not isinstance(verdict, Waiting)]
        may_race |= await _perform_together(run, decided)
        if any(job.logged.answer is None for job in batch):
            break
    for job in chain.from_iterable(batches):
        await _admit(run, job, may_race)  # only so that the user gets every question at once


async def _perform_together(run: Run, admitted: list[tuple[_Job, _Verdict]]) -> bool:
    if len(admitted) == 1:
        return await _perform(run, *admitted[0])
    async with task_group() as tasks:
        for job, verdict in admitted:
            tasks.start_soon(_perform, run, job, verdict)
    return False  # these are read-only


def abandon_calls(run: Run) -> None:
    """Answer the pending calls without running them. A result that a client has given is still to pass the gate."""
    for logged in run.state.pending:
        if logged.has_client_result:
            continue
        name, arguments = _unwrap(logged.block)
        call = ToolCall(logged.id, run.state.tools.id_of(name), arguments)
        is_denied = logged.request and not (logged.decision and logged.decision.approved)
        why = "The user refused this call." if is_denied else gate.SPOKE_FIRST
        may_have_run = logged.started or bool(logged.request and run.state.terms.is_clients(call.tool))
        if logged.nested:
            why = stopped_early(run.conversation.child(logged.id), "the user spoke first")
        elif may_have_run:
            why = UNKNOWN_OUTCOME
        outcome = Outcome(call, failure(why), may_be_running=may_have_run)
        gate.decline(run, outcome, _answer(run, _Job(logged, call, None), outcome))


def _batches(jobs: list[_Job]) -> list[list[_Job]]:
    batches: list[list[_Job]] = []
    for read_only, neighbours in groupby(jobs, lambda job: job.is_read_only):
        together = list(neighbours)
        batches += [together] if read_only else [[job] for job in together]
    return batches


async def _resolve(run: Run, logged: Call) -> _Job:
    name, arguments = _unwrap(logged.block)
    is_builtin = name in _OWN and (name != _CODE or run.session.sandbox is not None)
    tool = None if is_builtin else await gate.find_tool(run, name)
    if is_builtin and name != _CALL:
        arguments = _builtin(name).mend(arguments)
    denial = None
    if logged.started and not _may_run_again(logged, tool):
        denial = UNKNOWN_OUTCOME
    elif logged.is_void:
        denial = "This call was not run, because the model that made it was replaced."
    elif not logged.is_whole:
        was_cut = not logged.input_error or (run.state.reply and run.state.reply.stop_reason in CUT_OFF)
        denial = _CUT_OFF if was_cut else f"This call was not run, as its input is bad JSON: {logged.input_error}"
    elif run.state.reply and run.state.reply.stop_reason == "schema_enforcement_failed":
        denial = "This call was not run, because its reply didn't fit the schemas. Send it again."
    elif name == _CALL:
        denial = lookup.HOW_TO_CALL
    elif not (tool or is_builtin):
        own = [each["name"] for each in run.state.prefix.tools if each.get("name") in _OWN] if run.state.prefix else []
        advice = " Search for the tool that you need." if run.state.prefix and run.state.prefix.directory else ""
        denial = lookup.no_such_tool(name, run.session.catalog, run.permissions, own) + advice
    return _Job(logged, ToolCall(logged.id, tool.id if tool else name, arguments), tool, denial)


def _may_run_again(logged: Call, tool: Tool | None) -> bool:
    if logged.nested:  # a fork can't go on from another agent's log, nor the reverse
        return isinstance(tool, SubAgent) and isinstance(logged.nested[0], Fork) == (tool.agent is None)
    return tool is not None and (tool.idempotent or (tool.read_only and not tool.third_party))


def _unwrap(block: Json) -> tuple[str, Json]:
    """The name and arguments that the model meant."""
    name, given = block["name"], block["input"]
    if name.startswith(SERVER_SEARCH) and name in builtin.RESERVED_NAMES:
        # A gateway has turned the API's search into an ordinary tool.
        return _SEARCH, {"query": query_of(given), "regex": "pattern" in given}
    return as_meant(block)


async def _admit(run: Run, job: _Job, may_race: bool) -> _Verdict | Waiting:
    if job.denial:
        return Outcome(job.call, failure(job.denial), may_be_running=job.denial == UNKNOWN_OUTCOME)
    if may_race and not job.is_read_only:
        return Outcome(job.call, failure(gate.MAY_RACE))
    if job.tool:
        return await gate.admit(run, job.tool, job.call, job.logged)
    try:  # rules and hooks don't apply to the runtime's own tools
        _builtin(job.call.tool).check(job.call.arguments)
    except InvalidArgumentsError as error:
        return failed(job.call, error, "The call failed")
    if job.call.tool == _SEARCH:
        return "search"
    return Cleared(job.call, partial(_use_builtin, run, job.call), logs_start=job.call.tool == _CODE)


async def _perform(run: Run, job: _Job, verdict: _Verdict) -> bool:
    """Run a call if it may run, and log its answer. Returns whether it may still be running."""
    if isinstance(verdict, Cleared) and run.is_steered and not job.logged.has_client_result:
        return False
    if isinstance(verdict, str):
        try:
            await search(run, job.call.id, job.call.arguments)
            return False
        except ToolError as error:
            verdict = failed(job.call, error, "The call failed")
    outcome = await gate.complete(run, verdict, partial(_answer, run, job))
    return outcome is not None and outcome.may_be_running


@cache
def _builtin(name: str) -> WireTool:
    return WireTool(name, "", _OWN[name]["input_schema"])


async def _use_builtin(run: Run, call: ToolCall) -> Outcome:
    try:
        if call.tool == _CODE:
            return await run_script(run, call)
        limit = run.settings.max_result_tokens
        if call.tool == _HISTORY:
            return Outcome(call, await search_history(run.state, call.arguments["query"], limit))
        page = await in_own_thread(results.read_result, run.state.archive.records.copy(), call.arguments, limit)
    except ToolError as error:
        return failed(call, error, "The call failed")
    return Outcome(call, page)


def _answer(run: Run, job: _Job, outcome: Outcome) -> Answer:
    call, content = outcome.call, outcome.content
    edited = job.logged.edit.remark if job.logged.edit else ""
    if is_from_container(job.logged.block):
        if edited:  # the result goes to the model's code, and not to the model
            run.record(Note(f"{call.tool}: {edited}"))
        return Answer(call.id, (text_block(text_of(content.blocks) or "null"),), content.is_error)
    answer = results.answer(call.id, content, run.settings.max_result_tokens)
    if job.tool and job.tool.keeps_result(job.call.arguments):
        answer = keep(run.state, job.tool.id, job.call.arguments, answer)
    if job.tool and isinstance(outcome.exception, InvalidArgumentsError):
        answer = replace(answer, found=tuple(unseen(run.state, [job.tool], quotes_count=True)))
    # The API's own search loads a tool with no result of ours that could have introduced its server.
    servers = introductions(run.session.catalog, run.state, [job.tool]) if job.tool else ()
    if remark := "\n".join(filter(None, [outcome.remark, edited, *servers])):
        answer = replace(answer, remark=remark)
    return with_repetition_noted(run.state, answer)
