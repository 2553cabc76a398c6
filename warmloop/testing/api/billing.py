"""What a response costs, from its usage."""

from warmloop.testing.api.models import Model, find_model
from warmloop.testing.api.wire import Json

FAST_FACTOR, US_FACTOR = 2, 1.1
WEB_SEARCH_PRICE = 0.01
BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")


def price(model: Model, iterations: list[Json], usage: Json, message: Json) -> float:
    """The cost in USD of a response's iterations. `usage` is its true usage, whatever `message` reports."""
    tokens = 0.0
    for each in iterations:
        if each["output_tokens"] or not _is_free_refusal(each, iterations[-1], message):
            is_fast = usage.get("speed") == "fast" and each["type"] != "advisor_message"
            ran_on = find_model(each["model"]) if "model" in each else model
            tokens += ran_on.cost(each) * (FAST_FACTOR if is_fast else 1)
    searches: int = usage.get("server_tool_use", {}).get("web_search_requests", 0)
    return tokens * (US_FACTOR if usage.get("inference_geo") == "us" else 1) + searches * WEB_SEARCH_PRICE


def _is_free_refusal(iteration: Json, last: Json, message: Json) -> bool:
    """Whether an iteration with no output was declined in a category that isn't billed."""
    handovers = (block for block in message["content"] if block["type"] == "fallback")
    reasons = [block.get("trigger") for block in handovers if block["from"]["model"] == iteration.get("model")]
    if iteration is last and message.get("stop_reason") == "refusal":
        reasons = [message.get("stop_details")]
    return any(reason and reason.get("category") not in BILLED_REFUSALS for reason in reasons)
