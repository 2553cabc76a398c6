"""When to compact, and where to cut. The history gives way only to a whole summary, and the prefix is never touched."""

from warmloop.conversation.context import Round
from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Answer, Prompt, Reply, StepDown
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.cache.ttl import request_history
from warmloop.policies.compaction import (
    Compaction,
    context_size,
    cut,
    is_backing_off,
    is_worthwhile,
    item_sizes,
    share_of_trigger,
)
from warmloop.policies.delivery import Feature
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.options import update_options
from warmloop.runtime.context.prefix import update_prefix
from warmloop.runtime.context.summaries import summarise
from warmloop.runtime.run import Run
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_WORST_OVERESTIMATE = 1.5


async def compact_if_due(run: Run) -> None:
    state, policy, model = run.state, run.settings.compaction, run.session.model
    assert state.prefix
    if policy is None or state.mid_turn:
        return
    if "context_management" in state.prefix.settings:
        if not (evidence := _why_server_compaction_fails(state, policy.server_trigger(model))):
            return
        await run.append(StepDown(Feature.SERVER_COMPACTION.value, evidence))
        await update_prefix(run, state.prefix.wanted, run.lost)
    if context_size(state) <= _trigger(run, policy) or run.spending.turns < run.next_summary_turn:
        return
    sizes = item_sizes(state)
    total = render(state).prefix_tokens + sum(sizes)
    index = cut(state.context, sizes, policy.kept_tokens(model, total))
    returning = min(_schemas_in_use(state, index), policy.restored_tokens(model.window))
    if not is_worthwhile(_history_tokens(state, index) - returning, total) or is_backing_off(run.conversation.entries):
        return
    if fixed_tokens(state) > model.window:
        return  # no summary could make room, so the history is not to blame
    try:
        is_unsent = bool(state.reply and state.reply.is_imported)
        await summarise(run, index, overflowed=is_unsent and total > model.window)
    except RequestError as error:
        log.warning("A summary failed, and the history stays as it is.", status=error.status)
        run.next_summary_turn = 2 * run.spending.turns + 2  # an error costs no money, but its retries take time


async def compact_now(run: Run, *, overflowed: bool = False) -> bool:
    """Compact however small the context is. Returns whether a summary took the place of some of it."""
    state, policy, model = run.state, run.settings.compaction or Compaction(), run.session.model
    if state.mid_turn or state.prefix is None:
        return False
    if state.prefix.model != run.settings.model:  # the agent knows the window and the prices of its own model only
        await update_prefix(run, state.prefix.wanted, run.lost)
        await update_options(run, run.lost)
    sizes = item_sizes(state)
    kept_tokens = policy.kept_tokens(model, render(state).prefix_tokens + sum(sizes))
    index = cut(state.context, sizes, kept_tokens, overflowed=overflowed)
    if overflowed:
        if fixed_tokens(state) > model.window * _WORST_OVERESTIMATE:
            return False
        if _history_tokens(state, index) < _history_tokens(state, len(state.context)) / 2:
            index = len(state.context)  # the latest round is itself the trouble
    return _history_tokens(state, index) > 0 and await summarise(run, index, overflowed=overflowed)


def fixed_tokens(state: State) -> int:
    """What no summary can take away: the prefix, the current prompt and what the runtime writes."""
    return render(state).prefix_tokens + sum(item_sizes(state)) - _history_tokens(state, len(state.context))


def _trigger(run: Run, policy: Compaction) -> float:
    trigger = policy.trigger(run.session.model)
    if not policy.is_early(run.settings.cache_ttl):
        return trigger
    at_prompt = any(isinstance(item.entry, Prompt) for item in run.state.unanswered)
    return trigger * share_of_trigger(request_history(run.conversation), run.settings.clock(), at_prompt=at_prompt)


def _why_server_compaction_fails(state: State, trigger: int) -> str | None:
    """The API compacts whenever it is over the trigger, so where that doesn't help, it would do nothing else."""
    if state.reply and state.reply.stop_reason == "compaction" and not state.reply.blocks:
        return "the API wrote no summary"
    return (
        None
        if is_worthwhile(trigger - fixed_tokens(state), trigger)
        else "a summary would free too little of the context"
    )


def _history_tokens(state: State, index: int) -> int:
    """The tokens before a cut, but for the current request and what the runtime will write again afterwards."""
    older = zip(state.context[:index], item_sizes(state), strict=False)
    return sum(
        size for item, size in older if item is not state.prompt and isinstance(item.entry, Prompt | Reply | Round)
    )


def _schemas_in_use(state: State, index: int) -> int:
    """Of the history before a cut, the tokens of the schemas that will be loaded again at once."""
    carriers = (each for item in state.context[:index] for each in item.entries if isinstance(each, Reply | Answer))
    used = (found for each in carriers for found in each.found if found.tool in state.last_used)
    return sum(estimate_tokens(found.definition) for found in used)
