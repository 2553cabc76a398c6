"""What the token counts of real responses prove about an endpoint.

Our own estimates can be out by a factor of two, and a cache can miss for many innocent reasons. So each judgement
either leaves that much room, or is only a doubt, which a probe or a token count then settles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from warmloop.conversation.blocks import SERVER_SEARCH, THINKING, is_server_search, text_of
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.entries import Answer, Entry, Note, Options, Preload, Prompt, Reply
from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import Bill, Usage
from warmloop.policies.models import HIDDEN_TOOL_PROMPT, Model

_LEAST_VISIBLE_SCHEMA = 40
_PLAIN_BLOCKS = THINKING | {"text", "tool_use"}


@dataclass(frozen=True, slots=True)
class Step:
    """Two requests, the second of which extends the first, and each of which took one pass of the model."""

    before: Bill
    after: Bill
    schema_tokens: int
    """Our estimate of the definitions that were found between them."""
    text_tokens: int = 0
    """And of the text that was added beside them."""

    @property
    def growth(self) -> int:
        return _total(self.after) - _total(self.before)


def step_to(reply: Reply, conversation: Conversation, model: Model) -> Step | None:
    """The step from the last reply in a log to the next one, if their counts can be compared."""
    schema_tokens, text_tokens, closes_turn = 0, 0, False
    earlier = conversation.entries
    for position in reversed(range(len(earlier))):
        match entry := earlier[position]:
            case Reply():
                comparable = all(is_one_pass(each) and _total(each.bill) for each in (entry, reply))
                was_edited = (reply.message.get("context_management") or {}).get("applied_edits")
                was_edited = was_edited or conversation.state.rewrites_since(position)
                if not comparable or was_edited or (closes_turn and _may_shed_thinking(earlier, model)):
                    return None
                return Step(entry.bill, reply.bill, schema_tokens, text_tokens)
            case Options():
                return None
            case Prompt() | Note() | Preload():
                closes_turn = True
            case Answer():
                text_tokens += estimate_tokens(text_of(entry.shown or entry.content))
                closes_turn |= bool(entry.found and entry.content)  # text can't share a result with references
        if isinstance(entry, Preload) or (isinstance(entry, Answer) and not entry.is_error):
            schema_tokens += sum(estimate_tokens(found.definition) for found in entry.found)
    return None


def _may_shed_thinking(earlier: Sequence[Entry], model: Model) -> bool:
    """Up to 4.5, user text takes earlier thinking out of the prompt, which then shrinks and misses the cache."""
    if model.version and model.version > (4, 5):
        return False
    replies = (entry for entry in reversed(earlier) if isinstance(entry, Reply))
    return any(block["type"] in THINKING for reply in replies for block in reply.blocks)


def is_one_pass(reply: Reply) -> bool:
    """With a server tool or a compaction, the counts are sums over several prompts."""
    return all(block["type"] in _PLAIN_BLOCKS for block in reply.message["content"])


def blanked(step: Step) -> Literal["surely", "perhaps"] | None:
    """Whether the prompt failed to grow by the definitions that its new references stand for."""
    if step.schema_tokens < _LEAST_VISIBLE_SCHEMA:
        return None
    if 0 <= step.growth < step.schema_tokens / 4:
        return "surely"
    # A gateway's own prompt inflates this ratio, and a gateway may count output in another way than input.
    scale = min(_total(step.before) / (step.before.estimated_tokens + HIDDEN_TOOL_PROMPT), 1)
    halfway = scale * ((step.before.usage.output_tokens or 0) + (step.text_tokens + step.schema_tokens) / 2)
    return "perhaps" if step.growth < halfway else None


def catalog_loaded(reply: Reply, catalog_tokens: int) -> bool:
    """Whether a catalog that was sent deferred, for the API's search, was in the prompt."""
    content = reply.message["content"]
    if not all(block["type"] in _PLAIN_BLOCKS or is_server_search(block) for block in content):
        return False
    passes = 1 + sum(block["type"] == "tool_search_tool_result" for block in content)
    expected = reply.bill.estimated_tokens + sum(estimate_tokens(found.definition) for found in reply.found)
    return _total(reply.bill) / passes > 2.2 * (expected + HIDDEN_TOOL_PROMPT) + 0.3 * catalog_tokens


def demoted_search(message: Json) -> bool:
    """Whether we are asked to run the API's own search tool."""
    return any(block["type"] == "tool_use" and block["name"].startswith(SERVER_SEARCH) for block in message["content"])


def dropped_ttl(reply: Reply) -> bool:
    """Whether a request marked for an hour was written for five minutes, as only the server's own markers are."""
    written = (reply.message.get("usage") or {}).get("cache_creation") or {}
    is_short = written.get("ephemeral_5m_input_tokens") and not written.get("ephemeral_1h_input_tokens")
    return bool(is_short) and is_one_pass(reply)


def looks_miscounted(reply: Reply) -> bool:
    """Whether the reported input is far enough from our estimate to be worth a second opinion."""
    total, estimate = _total(reply.bill), reply.bill.estimated_tokens
    return is_one_pass(reply) and total > 0 and not estimate / 5 < total < 1.25 * estimate + HIDDEN_TOOL_PROMPT


def miscounted(usage: Usage, counted: int, estimate: int) -> str | None:
    """How usage contradicts `count_tokens`. A gateway may count by another route, so to differ is not enough."""
    total, plain = usage.total_input_tokens or 0, usage.input_tokens or 0
    if abs(total - 2 * counted) <= counted / 50:
        return f"usage reported {total:,} input tokens, twice the {counted:,} that count_tokens gave"
    if abs(plain - counted) <= counted / 100 and total > counted * 1.1:
        return f"usage counted {total - plain:,} cached tokens as plain input too"
    if 0 < total < min(counted, estimate) / 5:
        return f"usage reported {total:,} input tokens, where count_tokens gave {counted:,}"
    return None


class CacheRecord(NamedTuple):
    """How an endpoint's cache has fared lately, in requests that should have hit it."""

    hits: int = 0
    misses: int = 0
    """With no discovery before them. Many of these mean that one alias is spread over several backends."""
    discovery_hits: int = 0
    streak: int = 0
    """Discoveries in a row that missed, while nothing else did."""
    held_meanwhile: bool = False
    unreported: int = 0
    """Requests in a row that reported neither a read nor a write."""

    @property
    def breaks_at_discoveries(self) -> bool:
        # Any cache evicts now and then, so a good past calls for a longer streak.
        needed = min(2 + self.discovery_hits // 2, 8)
        return self.streak >= needed and self.held_meanwhile and self.hits >= 4 * self.misses

    @property
    def is_off(self) -> bool:
        return self.unreported >= 3

    def after(self, step: Step) -> "CacheRecord":
        cache = step.after.cache
        has_expired = step.after.at - step.before.at >= step.before.cache.kept_seconds
        if not cache.expected_tokens or has_expired or cache.cause not in (None, "endpoint_lost", "caching_off"):
            return self
        changed = partial(self._replace, unreported=self.unreported + 1 if cache.cause == "caching_off" else 0)
        # Servers that cache by themselves keep whole pages only.
        is_hit = (cache.read_tokens or 0) >= 0.75 * cache.expected_tokens
        if step.schema_tokens and not is_hit:
            return changed(streak=self.streak + 1)
        if step.schema_tokens:
            return changed(discovery_hits=self.discovery_hits + 1, streak=0, held_meanwhile=False)
        if is_hit:
            return changed(hits=self.hits + 1, held_meanwhile=self.streak > 0)
        return changed(misses=self.misses + 1, streak=0, held_meanwhile=False)


def _total(bill: Bill) -> int:
    return bill.usage.total_input_tokens or 0
