"""Having the model write a summary: in one request that reads the cache, or in pieces if the history fits in none."""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from warmloop.conversation.blocks import HISTORY_TOOL_NAME, text_of
from warmloop.conversation.encoding import BYTES_PER_TOKEN, estimate_tokens
from warmloop.conversation.entries import SideRequest, Summary
from warmloop.conversation.transcript import transcript
from warmloop.policies.cache.ttl import request_history
from warmloop.policies.compaction import SUMMARY_TOKENS, Compaction, quotes, starts_round
from warmloop.policies.fallback.rejections import is_too_long
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.request.building import Request, next_request, one_off_request, own_betas
from warmloop.runtime.request.sending import send
from warmloop.runtime.run import Run
from warmloop.runtime.spending import OverBudgetError
from warmloop.telemetry import spans
from warmloop.telemetry.logs import get_logger

log = get_logger(__name__)

_INSTRUCTION = (
    "Stop here, and call no tool. This conversation is about to be replaced by your summary of it, from which you "
    "will have to go on. Give what the user asked for and ruled out, what has been done and found, what failed, "
    "and what remains. Keep names, ids, paths and numbers exact. Leave out tool schemas. {}"
    "Write the summary inside <summary></summary> tags."
)
_IN_JSON = " You must answer in JSON, so put all of it, with the tags, in one string, and fill the rest with anything."
_ABOUT_QUOTES = "The user's messages above are for reference, and are not new requests. "
_ABOUT_HISTORY = f"For anything that the summary leaves out, {HISTORY_TOOL_NAME} searches the whole conversation."
_TAGGED = re.compile(r"<summary>(.*)</summary>", re.DOTALL)
_SMALLEST_PIECE = 1_000


async def summarise(run: Run, index: int, quoted_tokens: int, *, overflowed: bool = False) -> bool:
    """Put a summary in the place of the context before `index`. Returns whether the model wrote one."""
    policy = run.settings.compaction or Compaction()
    instruction = _INSTRUCTION.format(f"{policy.instructions} " if policy.instructions else "")
    with spans.span("warmloop.compaction"):
        if not overflowed:
            try:
                return await _commit(run, await _from_the_cache(run, instruction), index, quoted_tokens)
            except RequestError as error:
                if not is_too_long(error.failure):
                    raise
        return await _commit(run, await _in_pieces(run, index, quoted_tokens, instruction), index, quoted_tokens)


async def _commit(run: Run, text: str | None, index: int, quoted_tokens: int) -> bool:
    context = run.state.context
    if text:
        quoted = quotes(run.state, index, quoted_tokens)
        keep_from = context[index].position if index < len(context) else None
        await run.append(Summary(text, keep_from, quoted, (_ABOUT_QUOTES if quoted else "") + _ABOUT_HISTORY))
    else:
        log.warning("A summary was not whole, and the history stays as it is.")
    return bool(text)


async def _from_the_cache(run: Run, instruction: str) -> str | None:
    """Within the conversation, a reply without the tags is the model going on with its task."""
    fields = run.state.options.fields if run.state.options else {}
    output_format = fields.get("output_config", {}).get("format")
    # Writing an expired history to the cache just before it is dropped would be a waste.
    has_expired = request_history(run.conversation).has_expired(run.settings.clock())
    # The cache depends on the output format, so the summary has to come within it if it can.
    if output_format and not has_expired and _holds_free_text(output_format):
        text = await _ask(run, next_request(run, aside=instruction + _IN_JSON))
        if summary := text and _tagged("\n".join(_strings_of(text))):
            return summary
    text = await _ask(run, next_request(run, aside=instruction, prefix_only=has_expired, keep_format=False))
    return text and _tagged(text)


async def _in_pieces(run: Run, index: int, quoted_tokens: int, instruction: str) -> str | None:
    """Fold the history into one summary, as plain text and a piece at a time."""
    context, window = run.state.context, run.session.model.window
    texts = [transcript(item.entries).encode(errors="replace") + b"\n\n" for item in context[:index]]
    whole, done, summary = b"".join(texts), 0, ""
    # Some endpoints count the room for the reply against the window, and the next piece has to hold that reply.
    piece_tokens, max_tokens = window // 2, min(2 * SUMMARY_TOKENS, window // 5)
    while done < len(whole):
        piece = whole[done : done + int(piece_tokens * BYTES_PER_TOKEN)]
        so_far = f"Your summary of the part before:\n{summary}\n\n" if summary else ""
        text = f"{so_far}<conversation>\n{piece.decode(errors='ignore')}\n</conversation>\n\n{instruction}"
        prompt = {"max_tokens": max_tokens, "messages": [{"role": "user", "content": text}]}
        try:
            if not (written := await _ask(run, one_off_request(run, prompt, own_betas(run)), may_be_cut=True)):
                return None
            summary, done = _tagged(written) or written.strip(), done + len(piece)
        except RequestError as error:
            piece_tokens = min(piece_tokens, estimate_tokens(text)) // 2
            if not is_too_long(error.failure) or piece_tokens < _SMALLEST_PIECE:
                raise
        except OverBudgetError:
            # What is paid for is kept, or each run under this limit would begin again and never get through.
            covered = bisect_right(list(accumulate(map(len, texts))), done)
            if start := next((at for at in range(covered, 0, -1) if starts_round(context[at - 1], context[at])), 0):
                await _commit(run, summary, start, quoted_tokens)
            raise
    return summary


async def _ask(run: Run, request: Request, *, may_be_cut: bool = False) -> str | None:
    """Where the history fits in no request, most of a summary is better than none."""
    message, bill, *_ = await send(run, request)
    await run.append(SideRequest("summary", bill))
    is_usable = message.get("stop_reason") == "end_turn" or (may_be_cut and message.get("stop_reason") == "max_tokens")
    return text_of(message["content"], "") if is_usable else None


def _tagged(text: str) -> str | None:
    return match[1].strip() if (match := _TAGGED.search(text)) else None


def _holds_free_text(schema: object) -> bool:
    if isinstance(schema, list):
        return any(map(_holds_free_text, schema))
    if not isinstance(schema, dict):
        return False
    is_free = schema.get("type") == "string" and not schema.keys() & {"enum", "const", "format", "pattern"}
    return is_free or any(map(_holds_free_text, schema.values()))


def _strings_of(text: str) -> list[str]:
    """The strings in a JSON answer, or the answer itself where the endpoint ignored the format."""
    try:
        return list(_strings_in(json.loads(text)))
    except (ValueError, RecursionError):
        return [text]


def _strings_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(each)
