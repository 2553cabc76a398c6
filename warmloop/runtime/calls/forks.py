"""What keeps the first request of a sub-agent that forks an extension of its parent's last, and so in the cache."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from warmloop.conversation.blocks import text_block
from warmloop.conversation.calls import ToolCall
from warmloop.conversation.entries import Answer, Fork, Prompt, Repair
from warmloop.conversation.errors import ModelError
from warmloop.policies.cache.ttl import request_history
from warmloop.runtime.cache.refresh import refresh
from warmloop.runtime.run import Run
from warmloop.runtime.settings import Settings
from warmloop.runtime.spending import OverBudgetError

_LEFT_TO_THE_ORIGINAL = "The original sees to this call. Don't make it again."
_FORKS_TASK = (
    "This call has made a copy of you, and you are that copy. Do its task yourself, and nothing else. Only your last "
    "message goes back to the original, so put the whole answer in it. The task:\n{}"
)


async def warm_for_forks(run: Run) -> None:
    """If the cache has lapsed, as during an approval, one request writes the context again and not every fork."""
    async with run.warming:
        is_cold = request_history(run.conversation).has_expired(run.settings.clock())
        if is_cold and len(run.state.pending) > 1:
            with suppress(ModelError, OverBudgetError):
                await refresh(run)


def fork_settings(settings: Settings[Any], parent: Run) -> Settings[Any]:
    """Another TTL, or an early rewrite, would lose the cache that a fork is made to read."""
    compaction = settings.compaction and replace(settings.compaction, early=False)
    cache = {"cache_ttl": parent.state.ttl or settings.cache_ttl, "compaction": compaction}
    return settings.for_run({**cache, "max_cost": None, "max_seconds": None})


def begin_fork(child: Run, call: ToolCall) -> Prompt | None:
    """Close the turn that the parent has open, with the task as the result of the fork's own call.

    As the user's text it would invite an empty reply, and older models would drop their cached thinking for it.
    """
    assert child.parent
    parent, state, task = child.parent.run, child.state, _FORKS_TASK.format(call.arguments["prompt"])
    if output := child.output:  # a format is part of the cached bytes, so a fork is only told the schema
        task, output.format, output.instruction = f"{task}\n{output.instruction}", None, ""
    if not parent.state.has_child(call.id):
        child.record(Fork(parent.state.root or parent.conversation.id, keeps_steers=False))
    if state.prompt and state.prompt.position >= state.inherited:
        return None
    own_id = call.id if call.id in parent.state.calls else call.id.rpartition(".")[0]  # a script's
    for each in state.pending:
        child.record(Answer(each.id, (text_block(task if each.id == own_id else _LEFT_TO_THE_ORIGINAL),)))
    if state.awaits_server:
        child.record(Repair("the turn is the original's", abandons_turn=True))
    return Prompt((text_block(task),), is_in_result=True)
