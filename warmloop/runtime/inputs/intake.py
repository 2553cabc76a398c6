"""The start of a run: logging what its caller gave it, which is a prompt, or the decisions that it was waiting for."""

from collections.abc import Iterator
from dataclasses import replace

from warmloop.conversation.entries import Note, Prompt, Repair, Resume, Terms
from warmloop.conversation.errors import ConversationError
from warmloop.policies.unanswered import input_to_withdraw
from warmloop.runtime.calls.approvals import Approvals, decisions_for
from warmloop.runtime.calls.scheduling import abandon_calls
from warmloop.runtime.output import JsonSchema, Output
from warmloop.runtime.run import Run
from warmloop.tools.tool import Content

_CANCELLED = Note("[The user cancelled the request above. Do no more of it, unless they ask for that again.]")


def take_input(run: Run, prompt: Prompt | None, approvals: Approvals) -> None:
    if prompt and not all(isinstance(each, Content) for each in approvals.values()):
        raise ConversationError("give a prompt or approvals, not both: a new prompt refuses the waiting calls")
    if not (prompt or run.output) and run.terms.output_schema:
        run.output = Output(JsonSchema(run.terms.output_schema))
    name, schema = (run.output.name, run.output.given_schema) if run.output else (None, None)
    terms = replace(run.terms, only_tools=run.permissions.only, output=name, output_schema=schema)
    if prompt:
        for decision in decisions_for(run.conversation, approvals, run.state.terms, run.settings.clock()):
            run.record(decision)
        _take_prompt(run, replace(prompt, terms=terms))
    else:
        _resume(run, terms, approvals)


def take_steers(run: Run) -> None:
    """Give the model what the user has said during the run, in the place of the calls that haven't started."""
    abandon_calls(run)
    if steers := run.state.steers.copy():
        _make_way(run, is_replaced=False)
    for steer in steers:
        run.record(Prompt(steer.content, steers=True))


def _take_prompt(run: Run, prompt: Prompt) -> None:
    """A new prompt takes the place of whatever was still to be done, and of input that could get no answer."""
    state = run.state
    if state.steers:  # their run ended before it could read them
        take_steers(run)
    last = state.prompt.entry if state.prompt else None
    is_same = isinstance(last, Prompt) and (last.content, last.tags) == (prompt.content, prompt.tags)
    is_within_child = any(call.nested for call in state.pending) and not run.conversation.pending
    if (state.needs_reply or is_within_child) and any(
        _is_repeat(prompt, earlier) for earlier in _prompts_of_last_run(run)
    ):
        run.record(replace(prompt, repeats=True))
        return
    abandon_calls(run)
    _make_way(run, is_replaced=is_same)
    if state.interruption and state.interruption.cause == "cancelled" and not is_same:
        run.record(_CANCELLED)
    run.record(prompt)


def _make_way(run: Run, *, is_replaced: bool) -> None:
    state = run.state
    if state.calls:
        return  # a client's results come first
    if state.awaits_server and state.interruption:
        run.record(Repair("the user spoke first", abandons_turn=True))  # or it would go on, deaf to the user
    if withdrawal := input_to_withdraw(state, is_replaced=is_replaced):
        run.record(withdrawal)


def _prompts_of_last_run(run: Run) -> Iterator[Prompt]:
    """Its own, and the messages that steered it."""
    for entry in reversed(run.conversation.entries):
        if isinstance(entry, Prompt):
            yield entry
            if not entry.steers:
                return


def _is_repeat(prompt: Prompt, earlier: Prompt) -> bool:
    return (prompt.content, prompt.background, prompt.tags) == (earlier.content, earlier.background, earlier.tags)


def _resume(run: Run, given: Terms, approvals: Approvals) -> None:
    """Go on with the last prompt's run. Its terms hold unless the caller gives new ones."""
    state = run.state
    if state.prompt is None:
        raise ConversationError("the conversation is empty, so the run needs a prompt")
    decisions = decisions_for(run.conversation, approvals, given, run.settings.clock())
    if state.terms.output and not (given.output or run.parent):  # a child's comes from its tool
        if not (state.needs_reply or state.pending) and state.reply and state.reply.blocks:
            return  # it has been answered
        raise ConversationError(f"this run owes an answer of the type {state.terms.output}, so give it `output` again")
    terms = replace(given, only_tools=state.terms.only_tools) if given.only_tools is None else given
    run.permissions = replace(run.permissions, only=run.settings.narrowed(terms.only_tools).only)
    if terms != state.terms or state.interruption:
        run.record(Resume(terms))
    for decision in decisions:
        run.record(decision)
