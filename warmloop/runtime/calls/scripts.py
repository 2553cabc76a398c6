"""Calls that a script makes pass the same gate as any other. They are logged, but never enter the context."""

import json
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

import anyio

from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.entries import Answer
from warmloop.conversation.open_calls import Call
from warmloop.conversation.result import ToolCall
from warmloop.runtime.calls import gate
from warmloop.runtime.calls.gate import Cleared, Waiting
from warmloop.runtime.calls.invocation import Outcome
from warmloop.runtime.calls.results import failure
from warmloop.runtime.run import Run
from warmloop.tools import lookup
from warmloop.tools.content import Data
from warmloop.tools.schema.wire import InvalidArgumentsError
from warmloop.tools.tool import Tool, ToolError


async def run_script(run: Run, script: ToolCall) -> Outcome:
    assert run.session.sandbox
    numbers, asking, changing = count(1), anyio.Lock(), anyio.Lock()
    unfinished: set[str] = set()
    edits: list[str] = []

    async def call_tool(name: str, arguments: Json) -> Any:
        if (tool := await gate.find_tool(run, name)) is None:
            raise ToolError(lookup.no_such_tool(name, run.session.catalog, run.permissions))
        call = ToolCall(f"{script.id}.{next(numbers)}", tool.id, arguments)
        async with nullcontext() if tool.read_only else changing:
            if unfinished and not tool.read_only:
                raise ToolError(gate.MAY_RACE)
            async with asking:
                verdict = await gate.admit(run, tool, call, logged := Call({}, is_whole=True))
            if logged.edit and logged.edit.remark:
                edits.append(f"{tool.id}: {logged.edit.remark}")
            if run.is_steered:
                verdict = Outcome(call, failure(gate.SPOKE_FIRST))
            elif isinstance(verdict, Waiting):
                verdict = Outcome(call, failure("This call needs approval. Make it directly, not from code."))
            elif isinstance(verdict, Cleared) and not tool.read_only:
                unfinished.add(call.id)  # and stays so if the script ends first
            outcome = await gate.complete(run, verdict, _whole_answer)
            assert outcome  # a sub-agent that a script calls can't pause
            if not outcome.may_be_running:
                unfinished.discard(call.id)
        return _value(tool, outcome)

    printed = await run.session.sandbox.run(script.arguments["code"], list(run.state.tools.loaded), call_tool)
    return Outcome(script, printed, may_be_running=bool(unfinished), remark="\n".join(edits))


def _whole_answer(outcome: Outcome) -> Answer:
    return Answer(outcome.call.id, tuple(outcome.content.blocks), outcome.content.is_error)


def _value(tool: Tool, outcome: Outcome) -> Any:
    text = text_of(outcome.content.blocks)
    if isinstance(outcome.exception, InvalidArgumentsError):
        raise ToolError(f"{text} The schema is {to_text(tool.wire.definition['input_schema'])}")
    if outcome.content.is_error:
        raise ToolError(text)
    if outcome.value is None or isinstance(outcome.value, str):
        return outcome.value and text
    if isinstance(outcome.value, Data) or text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text
