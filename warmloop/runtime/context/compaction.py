"""When to shorten the context: by clearing old results if that frees enough, and otherwise by a whole summary."""

from warmloop.conversation.context import Round
from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Answer, Prompt, Reply, StepDown, Summary
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies import clearing
from warmloop.policies.cache.ttl import request_history
from warmloop.policies.compaction import (
    Compaction,
    context_size,
    cut,
    is_backing_off,
    is_dear_to_read,
    is_worthwhile,
    item_sizes,
    quote_tokens,
    quotes,
    share_of_trigger,
)
from warmloop.policies.delivery import Feature
from warmloop.policies.models import TYPICAL_PRICES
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
    if policy.is_early(run.settings.cache_ttl) or context_size(state) > policy.trigger(model):
        await _shorten(run, policy)


async def _shorten(run: Run, policy: Compaction) -> None:
    state, model, now = run.state, run.session.model, run.settings.clock()
    size, trigger, history = context_size(state), policy.trigger(model), request_history(run.conversation)
    at_prompt, is_warm = any(isinstance(item.entry, Prompt) for item in state.unanswered), history.is_warm(now)
    prices = model.prices(size) or TYPICAL_PRICES
    pays = policy.clear and is_warm and clearing.pays(state, size, prices, at_prompt=at_prompt)
    is_due = size > trigger * share_of_trigger(history, now, at_prompt=at_prompt) or (
        pays and is_dear_to_read(size - _restored_tokens(run, policy, len(state.context)), trigger)
    )
    is_wanted = policy.clear and (is_due or pays)
    if is_wanted and (entry := clearing.instead_of_summary(state, size, trigger, is_warm=is_warm)):
        await run.append(entry)
        return
    # With the cache lost it is free, and leaves a summary less to read at the full price.
    if policy.clear and not is_warm and (entry := clearing.if_substantial(state, trigger, is_warm=False)):
        await run.append(entry)
    if is_due and await _summarise_if_worthwhile(run, policy):
        return
    # Where there are pauses, a lapse or an early summary would come before so small a clearing had paid.
    if pays and (is_due or not history.has_pauses) and (entry := clearing.if_substantial(state, trigger, is_warm=True)):
        await run.append(entry)


async def _summarise_if_worthwhile(run: Run, policy: Compaction) -> bool:
    state, model = run.state, run.session.model
    if run.spending.turns < run.next_summary_turn:
        return False
    sizes = item_sizes(state)
    total = render(state).prefix_tokens + sum(sizes)
    index = cut(state.context, sizes, policy.kept_tokens(model, total))
    freed = _history_tokens(state, index) - _restored_tokens(run, policy, index)
    if not is_worthwhile(freed, total) or is_backing_off(run.conversation.entries):
        return False
    waiting = zip(reversed(state.unanswered), reversed(sizes), strict=False)
    if max([fixed_tokens(state), *(size for item, size in waiting if isinstance(item.entry, Prompt))]) > model.window:
        return False  # no summary could make room, so the history is not to blame
    budget = _quoted_tokens(run, policy)
    freed += _tokens_of_quotes(state) - sum(map(quote_tokens, quotes(state, index, budget)))
    if not is_worthwhile(freed, total):
        return False
    try:
        is_unsent = bool(state.reply and state.reply.is_imported)
        return await summarise(run, index, budget, overflowed=is_unsent and total > model.window)
    except RequestError as error:
        log.warning("A summary failed, and the history stays as it is.", status=error.status)
        run.next_summary_turn = 2 * run.spending.turns + 2  # an error costs no money, but its retries take time
        return False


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
    # After an overflow, the window may be smaller than we know.
    budget = min(_quoted_tokens(run, policy), kept_tokens) if overflowed else _quoted_tokens(run, policy)
    return _history_tokens(state, index) > 0 and await summarise(run, index, budget, overflowed=overflowed)


def fixed_tokens(state: State) -> int:
    """What no summary can take away: the prefix, the current prompt and what the runtime writes."""
    return render(state).prefix_tokens + sum(item_sizes(state)) - _history_tokens(state, len(state.context))


def _quoted_tokens(run: Run, policy: Compaction) -> int:
    return policy.quoted_tokens(run.session.model, fixed_tokens(run.state) - _tokens_of_quotes(run.state))


def _tokens_of_quotes(state: State) -> int:
    summaries = (item.entry for item in state.context[:1] if isinstance(item.entry, Summary))
    return sum(quote_tokens(text) for each in summaries for text in each.quotes)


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
        size for item, size in older if item not in state.prompts and isinstance(item.entry, Prompt | Reply | Round)
    )


def _restored_tokens(run: Run, policy: Compaction, index: int) -> int:
    """Of the history before a cut, the tokens of the schemas that will be loaded again at once."""
    state, budget = run.state, policy.restored_tokens(run.session.model.window)
    carriers = (each for item in state.context[:index] for each in item.entries if isinstance(each, Reply | Answer))
    used = (found for each in carriers for found in each.found if found.tool in state.tools.last_used)
    return min(sum(estimate_tokens(found.definition) for found in used), budget)
