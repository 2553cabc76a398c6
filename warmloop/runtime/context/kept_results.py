"""Results of tools with `keep_results`, such as a skill's instructions: shown once, and again after a summary."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from warmloop.conversation.blocks import READ_TOOL_NAME, text_block, text_of
from warmloop.conversation.encoding import Json, estimate_tokens, to_text
from warmloop.conversation.entries import Answer, Preload, Reply
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.compaction import within_budget
from warmloop.runtime.context.discovery import available
from warmloop.runtime.run import Run

_UNCHANGED = "[The same as the last time that you made this call, which is still in your context.]"
_SHORTEST_REPEAT = 400
_MOST_NAMED = 20
_CALL_CHARS = 200


class _Kept(NamedTuple):
    call_id: str
    tool: str
    call: str
    """The tool's id with the arguments."""
    text: str
    """Empty if the result has more than text."""

    @property
    def quote(self) -> str:
        return f"You called {self.call[:_CALL_CHARS]} earlier. It has not been run again. Its result was:\n{self.text}"


def keep(state: State, tool: str, arguments: Json, answer: Answer) -> Answer:
    """Mark an answer as kept. No clearing will take a copy away, so one that the model has already isn't shown."""
    new = _Kept(answer.call_id, tool, _describe(tool, arguments), _only_text(answer.content))
    is_known = len(new.text) >= _SHORTEST_REPEAT and not answer.is_error and _is_in_context(state, new)
    if is_known and (last := _latest(state).get(new.call)) and last.text == new.text:
        return replace(answer, shown=(text_block(_UNCHANGED),), is_kept=True)
    return replace(answer, is_kept=True)


def are_due(state: State) -> bool:
    """Whether there are kept results, and neither a reply nor a preload has followed the latest compaction."""
    compactions = (each.position for each in reversed(state.rewrites) if each.reason == "compaction")
    if not state.archive.kept or (position := next(compactions, None)) is None:
        return False
    recent = takewhile(lambda item: item.position >= position, reversed(state.context))
    since = (entry for at, entry in recent if at > position)
    return not any(isinstance(each, Reply) or (isinstance(each, Preload) and not each.is_predicted) for each in since)


def restored(run: Run, budget: int) -> list[str]:
    """Remarks that give back the kept results which left the context: the latest that fit, and the ids of others."""
    state = run.state
    results = [each for each in reversed(_latest(state).values()) if available(run, [each.tool])]
    quotable = [each for each in results if each.text and not state.archive.was_withdrawn(each.quote)]
    # Those that are still there count too, or each summary could add a budget's worth.
    chosen = [quotable[at] for at in within_budget((estimate_tokens(each.quote) for each in quotable), budget)]
    remarks = [each.quote for each in reversed(chosen) if not _is_in_context(state, each)]
    others = [each for each in results if each not in chosen][:_MOST_NAMED]
    if lines := [f'"{each.call_id}": {each.call[:_CALL_CHARS]}' for each in others if not _is_in_context(state, each)]:
        remarks.append("\n".join([f"These results have left your context. {READ_TOOL_NAME} has them by id:", *lines]))
    return remarks


def _latest(state: State) -> dict[str, _Kept]:
    """The last kept result of each distinct call, oldest first."""
    latest: dict[str, _Kept] = {}
    for call_id, arguments in state.archive.kept.items():
        record = state.archive.records[call_id]
        tool = state.tools.id_of(record.tool)
        latest.pop(call := _describe(tool, arguments), None)
        if record.blocks:  # or it was withdrawn
            latest[call] = _Kept(call_id, tool, call, _only_text(record.blocks))
    return latest


def _only_text(blocks: Sequence[Json]) -> str:
    return text_of(blocks) if all(block["type"] == "text" for block in blocks) else ""


def _describe(tool: str, arguments: Json) -> str:
    return f"{tool} with {to_text(dict(sorted(arguments.items())))}" if arguments else tool


def _is_in_context(state: State, kept: _Kept) -> bool:
    answers = (each for item in state.context for each in item.entries if isinstance(each, Answer) and each.is_kept)
    whole = (each for each in answers if each.shown is None)
    if not kept.text:
        return any(each.call_id == kept.call_id for each in whole)
    return any(text_of(each.content) == kept.text for each in whole) or render(state).contains(kept.quote)
