"""What a response cost: each pass of a model at that model's prices, times what its usage says of the service."""

from collections.abc import Callable

from warmloop.conversation.encoding import Json
from warmloop.conversation.usage import Total, Usage
from warmloop.policies.models import Model

_FAST = 2.0
_US_ONLY = 1.1
_BATCH = 0.5
_FREE_REFUSALS = (None, "cyber", "cryptanalysis", "general_harms")
"""The categories in which a refusal isn't billed, if it comes before any output."""


def price_factor(usage: Json, *, is_fast_model: bool = False) -> float:
    """What every price for tokens is multiplied by. A fast model's usage needn't say that it was fast."""
    speed = usage.get("speed") or ("fast" if is_fast_model else "standard")
    return (
        (_FAST if speed == "fast" else 1.0)
        * (_US_ONLY if usage.get("inference_geo") == "us" else 1.0)
        * (_BATCH if usage.get("service_tier") == "batch" else 1.0)
    )


def priced_passes(message: Json, usage: Json, factor: float, model_for: Callable[[str | None], Model]) -> list[Total]:
    """What each pass used and cost. `model_for` gives the model that a pass names, or the request's own."""
    entries, passes = usage.get("iterations") or [usage], Usage.iterations(usage)
    free = _free_passes(message, entries)
    costs = []
    for index, (entry, used) in enumerate(zip(entries, passes, strict=True)):
        # Fast mode is a setting of the request's own model, and not of its advisor.
        own_factor = price_factor(usage | {"speed": None}) if entry.get("type") == "advisor_message" else factor
        model = model_for(entry.get("model")).scaled(0 if index in free else own_factor)
        costs.append(Total(used, model.cost(used)))
    return costs


def _free_passes(message: Json, entries: list[Json]) -> set[int]:
    """The indexes of passes that a model declined before any output, for a reason that isn't billed."""
    content = message.get("content") or ()
    triggers = [block.get("trigger") for block in content if block["type"] == "fallback"]
    if not triggers and message.get("stop_reason") != "refusal":
        return set()
    # A model's last pass is the one that it declined. Each has its `fallback` block, except the final model's.
    last_passes = {entry.get("model"): i for i, entry in enumerate(entries) if entry.get("type") != "advisor_message"}
    reasons = [*triggers, message.get("stop_details") if message.get("stop_reason") == "refusal" else None]
    return {
        index
        for index, reason in zip(last_passes.values(), reasons, strict=False)
        if entries[index].get("output_tokens") == 0 and reason and reason.get("category") in _FREE_REFUSALS
    }
