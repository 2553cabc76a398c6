"""Writing a summary. The history gives way only to one that is whole, and the prefix is never touched."""

import re
from collections.abc import Iterator, Sequence

from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import BYTES_PER_TOKEN, estimate_tokens, to_bytes
from warmloop.conversation.entries import Entry, SideRequest, Summary
from warmloop.conversation.state import Item, Round
from warmloop.conversation.transcript import transcript
from warmloop.policies.compaction import Compaction, context_tokens, cut, is_worthwhile
from warmloop.policies.fallback import is_too_long
from warmloop.runtime.endpoint import RequestError
from warmloop.runtime.model import Request, headers, next_request, send
from warmloop.runtime.rendering import render
from warmloop.runtime.run import Run
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_INSTRUCTION = (
    "Stop here, and call no tool. This conversation is about to be replaced by your summary of it, from which you "
    "will have to go on. Give what the user asked for and ruled out, what has been done and found, what failed, "
    "and what remains. Keep names, ids, paths and numbers exact. Leave out tool schemas. {}"
    "Write the summary inside <summary></summary> tags."
)
_SMALLEST_PIECE = 1_000


def context_size(run: Run) -> int:
    state = run.state
    # A reply from before a rewrite measured another context.
    last = state.reply if any(item.speech is state.reply for item in state.context[state.stale :][-8:]) else None
    return context_tokens(render(run.conversation).tokens, last)


async def compact_if_due(run: Run) -> None:
    state, policy, window = run.state, run.settings.compaction, run.session.model.window
    assert state.prefix
    if policy is None or state.mid_turn or "context_management" in state.prefix.settings:
        return
    if context_size(run) <= policy.trigger(window) or run.turns < run.next_summary_turn:
        return
    rendering = render(run.conversation)
    index = cut(state.context, rendering.sizes, policy.kept_tokens(window))
    if not is_worthwhile(_freed(run, index), rendering.tokens):
        return
    try:
        compacted = await _compact(run, index)
    except RequestError as error:
        log.warning("A summary failed, and the history stays as it is.", status=error.status)
        compacted = False
    if not compacted:
        run.next_summary_turn = 2 * run.turns + 2  # each try costs a request, so they thin out


async def compact_now(run: Run, *, overflowed: bool = False) -> bool:
    """Compact however small the context is. Returns whether it got shorter."""
    state, policy = run.state, run.settings.compaction or Compaction()
    if state.mid_turn or state.prefix is None:
        return False
    sizes = render(run.conversation).sizes
    kept_tokens = min(policy.kept_tokens(run.session.model.window), sum(sizes) // 4)
    index = cut(state.context, sizes, kept_tokens)
    if overflowed and sum(sizes[index:]) > sum(sizes) / 2:
        index = len(state.context)  # the latest round is itself the trouble
    return _freed(run, index) > 0 and await _compact(run, index, overflowed=overflowed)


def _freed(run: Run, index: int) -> int:
    """The tokens before a cut, but for those that will be there afterwards too."""
    older = zip(run.state.context[:index], render(run.conversation).sizes, strict=False)
    prompt = run.state.prompt
    freed = [size for item, size in older if item != prompt and not isinstance(item.speech, Summary)]
    return sum(freed) if any(size > 20 for size in freed) else 0


async def _compact(run: Run, index: int, *, overflowed: bool = False) -> bool:
    context, policy = run.state.context, run.settings.compaction or Compaction()
    instruction = _INSTRUCTION.format(f"{policy.instructions} " if policy.instructions else "")
    text = None
    if not overflowed:
        try:
            text = await _summarise(run, next_request(run, aside=instruction), needs_tags=True)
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
    piece_tokens = run.session.model.window // 2
    while rest:
        piece = rest[: int(piece_tokens * BYTES_PER_TOKEN)]
        so_far = f"Your summary of the part before:\n{summary}\n\n" if summary else ""
        text = f"{so_far}<conversation>\n{piece.decode(errors='ignore')}\n</conversation>\n\n{instruction}"
        body = {
            "model": run.settings.model,
            "max_tokens": run.settings.max_tokens,
            "stream": True,
            "messages": [{"role": "user", "content": text}],
        }
        try:
            request = Request(to_bytes(body), headers(run, ()), estimate_tokens(text))
            if not (summary := await _summarise(run, request, needs_tags=False) or ""):
                return None
            rest = rest[len(piece) :]
        except RequestError as error:
            piece_tokens = estimate_tokens(text) // 2 if piece_tokens > estimate_tokens(text) else piece_tokens // 2
            if not is_too_long(error.failure) or piece_tokens < _SMALLEST_PIECE:
                raise
    return summary


def _entries(items: Sequence[Item]) -> Iterator[Entry]:
    for _, speech in items:
        yield from speech.answers if isinstance(speech, Round) else [speech]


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
