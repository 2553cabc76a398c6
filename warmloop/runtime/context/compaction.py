"""Writing a summary. The history gives way only to one that is whole, and the prefix is never touched."""

import re
from collections.abc import Iterator, Sequence

from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import BYTES_PER_TOKEN, estimate_tokens, to_bytes
from warmloop.conversation.entries import Answer, Entry, Prompt, Reply, SideRequest, StepDown, Summary
from warmloop.conversation.rendering import render
from warmloop.conversation.state import Item, Round, State
from warmloop.conversation.transcript import transcript
from warmloop.policies.cache.ttl import request_history
from warmloop.policies.compaction import (
    SUMMARY_TOKENS,
    Compaction,
    context_tokens,
    cut,
    is_backing_off,
    is_worthwhile,
    share_of_trigger,
)
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.rejections import is_too_long
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.options import update_options
from warmloop.runtime.context.prefix import update_prefix
from warmloop.runtime.request import Request, headers, next_request, send
from warmloop.runtime.run import Run
from warmloop.telemetry import spans
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_INSTRUCTION = (
    "Stop here, and call no tool. This conversation is about to be replaced by your summary of it, from which you "
    "will have to go on. Give what the user asked for and ruled out, what has been done and found, what failed, "
    "and what remains. Keep names, ids, paths and numbers exact. Leave out tool schemas. {}"
    "Write the summary inside <summary></summary> tags."
)
_SMALLEST_PIECE = 1_000
_WORST_OVERESTIMATE = 1.5


def context_size(state: State) -> int:
    # A reply from before a rewrite measured another context.
    last = state.reply if any(item.entry is state.reply for item in state.context[state.stale :][-8:]) else None
    return context_tokens(render(state).tokens, last)


async def compact_if_due(run: Run) -> None:
    state, policy, window = run.state, run.settings.compaction, run.session.model.window
    assert state.prefix
    if policy is None or state.mid_turn:
        return
    if "context_management" in state.prefix.settings:
        if not (evidence := _why_server_compaction_fails(state, policy.server_trigger(window))):
            return
        await run.append(StepDown(Feature.SERVER_COMPACTION.value, evidence))
        await update_prefix(run, state.prefix.wanted, run.lost)
    if context_size(state) <= _trigger(run, policy) or run.spending.turns < run.next_summary_turn:
        return
    rendering = render(run.state)
    index = cut(state.context, rendering.sizes, policy.kept_tokens(window, rendering.tokens))
    if not is_worthwhile(
        _history_tokens(state, index) - min(_schemas_in_use(state, index), policy.restored_tokens(window)),
        rendering.tokens,
    ):
        return
    if is_backing_off(run.conversation.entries):
        return
    try:
        await _compact(run, index)
    except RequestError as error:
        log.warning("A summary failed, and the history stays as it is.", status=error.status)
        run.next_summary_turn = 2 * run.spending.turns + 2  # an error costs no money, but its retries take time


async def compact_now(run: Run, *, overflowed: bool = False) -> bool:
    """Compact however small the context is. Returns whether a summary took the place of some of it."""
    state, policy, window = run.state, run.settings.compaction or Compaction(), run.session.model.window
    if state.mid_turn or state.prefix is None:
        return False
    if state.prefix.model != run.settings.model:  # the agent knows the window and the prices of its own model only
        await update_prefix(run, state.prefix.wanted, run.lost)
        await update_options(run, run.lost)
    rendering = render(run.state)
    index = cut(state.context, rendering.sizes, policy.kept_tokens(window, rendering.tokens), overflowed=overflowed)
    if overflowed:
        everything = _history_tokens(state, len(state.context))
        if rendering.tokens - everything > window * _WORST_OVERESTIMATE:
            return False  # what can't be summarised is too long by itself, so the history is not to blame
        if _history_tokens(state, index) < everything / 2:
            index = len(state.context)  # the latest round is itself the trouble
    return _history_tokens(state, index) > 0 and await _compact(run, index, overflowed=overflowed)


def _trigger(run: Run, policy: Compaction) -> float:
    trigger = policy.trigger(run.session.model.window)
    if not policy.is_early(run.settings.cache_ttl):
        return trigger
    at_prompt = any(isinstance(item.entry, Prompt) for item in run.state.unanswered)
    return trigger * share_of_trigger(request_history(run.conversation), run.settings.clock(), at_prompt=at_prompt)


def _why_server_compaction_fails(state: State, trigger: int) -> str | None:
    """The API compacts whenever it is over the trigger, so where that doesn't help, it would do nothing else."""
    reply = state.reply
    if reply and reply.stop_reason == "compaction" and not reply.blocks:
        return "the API wrote no summary"
    staying = render(state).tokens - _history_tokens(state, len(state.context))
    return None if is_worthwhile(trigger - staying, trigger) else "a summary would free too little of the context"


def _has_expired(run: Run) -> bool:
    return request_history(run.conversation).has_expired(run.settings.clock())


def _history_tokens(state: State, index: int) -> int:
    """The tokens before a cut, but for the current request and what the runtime will write again afterwards."""
    older = zip(state.context[:index], render(state).sizes, strict=False)
    return sum(
        size for item, size in older if item is not state.prompt and isinstance(item.entry, Prompt | Reply | Round)
    )


def _schemas_in_use(state: State, index: int) -> int:
    """Of the history before a cut, the schemas that will be loaded again at once."""
    carriers = (each for each in _entries(state.context[:index]) if isinstance(each, Reply | Answer))
    used = (found for each in carriers for found in each.found if found.tool in state.last_used)
    return sum(estimate_tokens(found.definition) for found in used)


async def _compact(run: Run, index: int, *, overflowed: bool = False) -> bool:
    with spans.span("warmloop.compaction"):
        return await _write_summary(run, index, overflowed)


async def _write_summary(run: Run, index: int, overflowed: bool) -> bool:
    context, policy = run.state.context, run.settings.compaction or Compaction()
    instruction = _INSTRUCTION.format(f"{policy.instructions} " if policy.instructions else "")
    text = None
    if not overflowed:
        # Writing a lapsed history to the cache just before it is dropped would be a waste.
        request = next_request(run, aside=instruction, prefix_only=_has_expired(run))
        try:
            text = await _summarise(run, request, needs_tags=True)
        except RequestError as error:
            if not is_too_long(error.failure):
                raise
            overflowed = True
    if overflowed:
        text = await _summarise_in_pieces(run, context[:index], instruction)
    if text:
        await run.append(Summary(text, context[index].position if index < len(context) else None))
    return bool(text)


async def _summarise_in_pieces(run: Run, items: Sequence[Item], instruction: str) -> str | None:
    """Fold a history that fits in no request into one summary, as plain text and a piece at a time."""
    rest, summary = transcript(_entries(items)).encode(errors="replace"), ""
    window = run.session.model.window
    # Some endpoints count the room for the reply against the window, and the next piece has to hold that reply.
    piece_tokens, max_tokens = window // 2, min(max(run.settings.max_tokens, SUMMARY_TOKENS), window // 5)
    while rest:
        piece = rest[: int(piece_tokens * BYTES_PER_TOKEN)]
        so_far = f"Your summary of the part before:\n{summary}\n\n" if summary else ""
        text = f"{so_far}<conversation>\n{piece.decode(errors='ignore')}\n</conversation>\n\n{instruction}"
        body = {
            "model": run.settings.model,
            "max_tokens": max_tokens,
            "stream": True,
            "messages": [{"role": "user", "content": text}],
        }
        try:
            request = Request(to_bytes(body), headers(run, ()), estimate_tokens(text))
            if not (summary := await _summarise(run, request, needs_tags=False) or ""):
                return None
            rest = rest[len(piece) :]
        except RequestError as error:
            piece_tokens = min(piece_tokens, estimate_tokens(text)) // 2
            if not is_too_long(error.failure) or piece_tokens < _SMALLEST_PIECE:
                raise
    return summary


def _entries(items: Sequence[Item]) -> Iterator[Entry]:
    for _, entry in items:
        yield from entry.answers if isinstance(entry, Round) else [entry]


async def _summarise(run: Run, request: Request, *, needs_tags: bool) -> str | None:
    """Within the conversation, a reply without the tags is the model going on with its task."""
    message, bill, _ = await send(run, request)
    await run.append(SideRequest("summary", bill))
    text = text_of(message["content"], "")
    tagged = re.search(r"<summary>(.*)</summary>", text, re.DOTALL)
    if message.get("stop_reason") != "end_turn" or (needs_tags and not tagged):
        log.warning("A summary was not whole, and the history stays as it is.")
        return None
    return (tagged[1] if tagged else text).strip()
