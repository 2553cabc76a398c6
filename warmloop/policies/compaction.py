"""When to compact, where to cut, and which tools to give back."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from warmloop.conversation.context import Item, Round
from warmloop.conversation.encoding import estimate_tokens
from warmloop.conversation.entries import Answer, Entry, Prompt, Reply, SideRequest, Summary
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.conversation.typecheck import check_fields
from warmloop.conversation.usage import Usage
from warmloop.policies.cache.ttl import RequestHistory
from warmloop.policies.models import Model

DEFAULT_TRIGGER = 150_000
SUMMARY_TOKENS = 8_000
"""The room that a summary gets at the least, however short the agent keeps its replies."""

_LOWEST_SERVER_TRIGGER = 50_000
_SAFE_SHARE_OF_WINDOW = 0.75  # leaves room for one more round, and then for the summary
_EARLY_SHARE = 0.6
_OFTEN_EXPIRED_SHARE, _HABITUAL_PAUSES = 0.4, 2
_RESTORED_SHARE_OF_WINDOW = 0.25
_KEPT_SHARE = 0.05
_WORTHWHILE_SHARE = 0.3
_MOST_DOUBLINGS = 6
_TAGS_TOKENS = 35


@dataclass(frozen=True, slots=True, kw_only=True)
class Compaction:
    """How a long context is shortened. The log keeps everything."""

    trigger_tokens: int | None = None
    """Compact above this size, or above three quarters of the model's window if that is less.

    By default it is 150,000, or three quarters of the size at which the model's prices rise.
    """
    restore_tokens: int = 15_000
    """The budget for the schemas of the tools that were in use, or a quarter of the window if that is less."""
    prompt_tokens: int | None = None
    """The budget for the user's earlier messages, which stay word for word. By default, 5% of the trigger."""
    clear: bool = True
    """Clear old results, and summarise only when that doesn't free enough."""
    instructions: str = ""
    """What the summary must preserve, beyond the usual."""
    early: bool | None = None
    """Clear and summarise below the trigger where that is cheaper. By default, unless `cache_ttl` is fixed."""
    server: bool = False
    """Let the API compact, on endpoints where it can."""

    def __post_init__(self) -> None:
        check_fields(self, Compaction)
        lowest = _LOWEST_SERVER_TRIGGER if self.server else 1
        if self.trigger_tokens is not None and self.trigger_tokens < lowest:
            raise ConfigError(f"trigger_tokens must be at least {lowest:,}, not {self.trigger_tokens:,}")
        for name, budget in (("restore_tokens", self.restore_tokens), ("prompt_tokens", self.prompt_tokens)):
            if budget and budget < 0:
                raise ConfigError(f"{name} can't be negative, but is {budget:,}")

    def trigger(self, model: Model) -> int:
        below_tiers = (int(start * _SAFE_SHARE_OF_WINDOW) for start, _ in model.tiers if start)
        wanted = self.trigger_tokens or min([DEFAULT_TRIGGER, *below_tiers])
        return min(wanted, int(model.window * _SAFE_SHARE_OF_WINDOW))

    def server_trigger(self, model: Model) -> int:
        return max(self.trigger(model), _LOWEST_SERVER_TRIGGER)

    def is_early(self, cache_ttl: str) -> bool:
        return cache_ttl == "auto" if self.early is None else self.early

    def restored_tokens(self, window: int) -> int:
        """Schemas that came back to fill the window would crowd out every new tool, however often it is found."""
        return min(self.restore_tokens, int(window * _RESTORED_SHARE_OF_WINDOW))

    def quoted_tokens(self, model: Model, fixed: int) -> int:
        """The user's earlier messages get at most a third of the room that the prefix and the request leave."""
        wanted = int(self.trigger(model) * _KEPT_SHARE) if self.prompt_tokens is None else self.prompt_tokens
        return min(wanted, int(model.window * _SAFE_SHARE_OF_WINDOW - fixed) // 3)

    def kept_tokens(self, model: Model, size: int) -> int:
        return int(min(self.trigger(model), size) * _KEPT_SHARE)


def share_of_trigger(history: RequestHistory, now: float, *, at_prompt: bool) -> float:
    """The share of the trigger from which to compact.

    If the cache has expired, the context must be paid for again anyway, and if pauses are a habit, it soon will be
    once more. A user who takes breaks will sooner or later outstay the cache, and a summary before then is cheap, and
    least in the way between two prompts.
    """
    if history.has_expired(now):
        return _OFTEN_EXPIRED_SHARE if history.pauses > _HABITUAL_PAUSES else _EARLY_SHARE
    return _EARLY_SHARE if at_prompt and history.has_pauses else 1


def is_dear_to_read(tokens: int, trigger: int) -> bool:
    """Whether reads alone warrant a summary. They cost the same under a low trigger, so it comes no sooner."""
    return tokens > max(trigger, DEFAULT_TRIGGER) * _EARLY_SHARE


def context_size(state: State) -> int:
    return render(state).tokens + state.once(_uncounted_tokens, version=(len(state.rewrites), len(state.context)))


def _uncounted_tokens(state: State) -> int:
    """What the endpoint last reported beyond our estimate, which may be negative. We can't measure a PDF."""
    sizes = render(state).sizes
    for index in reversed(range(state.stale, len(state.context))):  # an earlier reply measured another context
        if not isinstance(reply := state.context[index].entry, Reply):
            continue
        if reply.bill.usage.total_input_tokens is None:
            return 0
        reported, estimate = (
            Usage.iterations(reply.message["usage"])[-1].total_input_tokens or 0,
            reply.bill.estimated_tokens,
        )
        if results := sum("tool_use_id" in block for block in reply.message["content"]):
            # Usage adds up the passes of a server's loop, of which there is at most one after each result.
            return max(reported // (results + 1) - estimate - sizes[index], 0)
        if reported < estimate / 3:
            # Some gateways report only what they didn't cache, so only documents may explain so few.
            certain = estimate - sum(sizes[at] for at in _with_documents(state) if at < index)
            return reported - estimate if reported >= certain / 3 else 0
        return reported - estimate
    return 0


def item_sizes(state: State) -> list[int]:
    """The tokens of each item of the context. Our error is put down to the items with documents, by their sizes."""
    sizes, uncounted = render(state).sizes, _uncounted_tokens(state)
    documents = _with_documents(state) if uncounted else set()
    total = sum(sizes[index] for index in documents)
    return [max(size + uncounted * size // total, 1) if at in documents else size for at, size in enumerate(sizes)]


def _with_documents(state: State) -> set[int]:
    return {index for index, item in enumerate(state.context) if _has_document(item)}


def _has_document(item: Item) -> bool:
    carriers = (each for each in item.entries if isinstance(each, Prompt | Answer))
    return any(block["type"] == "document" for each in carriers for block in each.content)


def cut(context: Sequence[Item], sizes: Sequence[int], kept_tokens: int, *, overflowed: bool = False) -> int:
    """The index from which to keep the context: as much as fits, and at least the latest round.

    Unless the window is full, that includes the reply which a new prompt answers.
    """
    chosen, kept = len(context), 0
    replies = [index for index, item in enumerate(context) if isinstance(item.entry, Reply) and item.entry.blocks]
    latest = replies[-1] if replies and not overflowed else len(context) - 1
    for index in range(len(context) - 1, 0, -1):
        kept += sizes[index]
        if kept > kept_tokens and chosen <= latest:
            break
        # The API's own compaction leaves the user's request on both sides of its block, under one position.
        if starts_round(context[index - 1], context[index]) and context[index] is not context[0]:
            chosen = index
    return chosen if chosen < len(context) else 0


def starts_round(before: Item, item: Item) -> bool:
    continues_turn = isinstance(before.entry, Reply) or (isinstance(before.entry, Round) and before.entry.exclusive)
    return isinstance(item.entry, Prompt) or (isinstance(item.entry, Reply) and not continues_turn)


def is_worthwhile(freed: int, total: int) -> bool:
    """Without this, a large prefix would bring on a summary at every turn."""
    return freed >= total * _WORTHWHILE_SHARE


def is_backing_off(log: Sequence[Entry]) -> bool:
    """Each summary that was paid for in vain doubles the number of replies until the next try."""
    failures = replies = 0
    for entry in reversed(log):
        match entry:
            case Summary():
                break
            case SideRequest("summary"):
                failures += 1
            case Reply() if not failures:
                replies += 1
    return failures > 0 and replies < 2 ** min(failures + 1, _MOST_DOUBLINGS)


def quotes(state: State, index: int, budget: int) -> tuple[str, ...]:
    """The user's texts from before a cut that fit a budget: the first message, and then the latest, in their order.

    A request that was cancelled is left out, since nothing beside it would say so.
    """
    kept = {item.position for item in (*state.context[index:], *state.prompts)}
    records = state.archive.records.values()
    prompts = [each for each in records if each.kind == "prompt" and not (each.is_cancelled or each.position in kept)]
    texts = [(each.position, block["text"]) for each in prompts for block in each.blocks if block["type"] == "text"]
    order = sorted(range(len(texts)), key=lambda at: (texts[at][0] != texts[0][0], -at))
    chosen = within_budget((quote_tokens(texts[at][1]) for at in order), budget)
    return tuple(texts[at][1] for at in sorted(order[each] for each in chosen))


def quote_tokens(text: str) -> int:
    return estimate_tokens(text) + _TAGS_TOKENS


def within_budget(sizes: Iterable[int], budget: int) -> list[int]:
    """The indexes of what fits a budget, given the sizes with the most wanted first."""
    chosen = []
    for index, size in enumerate(sizes):
        if size <= budget:
            budget -= size
            chosen.append(index)
    return chosen
