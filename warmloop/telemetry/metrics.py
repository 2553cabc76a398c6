"""The instruments. Every label comes from a closed set, or through a `Bounded` one."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

from opentelemetry.metrics import Histogram, get_meter

from warmloop.telemetry.spans import error_type

_meter = get_meter("warmloop")

_SECONDS = [0.01 * 2**power for power in range(16)]
_TOKENS = [4**power for power in range(11)]
_CALLS = [0, *(2**power for power in range(9))]


class Bounded:
    """Lets the first so many distinct values of a label through, and pools the rest."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._seen: set[str] = set()

    def __call__(self, value: str) -> str:
        if len(self._seen) < self._most:
            self._seen.add(value)
        return value if value in self._seen else "_OTHER"


tool_label = Bounded(100)
model_label = Bounded(20)
agent_label = Bounded(50)


@contextmanager
def timed(histogram: Histogram, labels: dict[str, str]) -> Iterator[None]:
    """Record how long a block takes, under the labels as they are at its end."""
    started = perf_counter()
    try:
        yield
    except BaseException as error:
        labels["error.type"] = error_type(error)
        raise
    finally:
        histogram.record(perf_counter() - started, labels)


def _histogram(name: str, unit: str, bounds: list[float] | list[int]) -> Histogram:
    return _meter.create_histogram(f"gen_ai.{name}", unit, explicit_bucket_boundaries_advisory=bounds)


tokens = {
    f"gen_ai.usage.{kind}": _meter.create_counter(f"gen_ai.client.inference.usage.{kind}", "{token}")
    for kind in ("input_tokens", "output_tokens", "cache_read.input_tokens", "cache_write.input_tokens")
}
"""By the span attribute that each one sums."""
tokens_per_call = {
    f"gen_ai.usage.{kind}": _histogram(f"client.inference.operation.{kind}", "{token}", _TOKENS)
    for kind in ("input_tokens", "output_tokens")
}
chat_duration = _histogram("client.inference.duration", "s", _SECONDS)
first_chunk = _histogram("client.inference.time_to_first_chunk", "s", _SECONDS)
tool_duration = _histogram("execute_tool.duration", "s", _SECONDS)
run_duration = _histogram("invoke_agent.duration", "s", _SECONDS)
run_requests = _histogram("invoke_agent.inference_calls", "{call}", _CALLS)
run_calls = _histogram("invoke_agent.tool_calls", "{call}", _CALLS)

cost = _meter.create_counter("warmloop.cost", "{USD}", "The cost of requests whose prices are known")
misses = _meter.create_counter("warmloop.cache.misses", "{request}", "Requests short of a cache hit")
lost = _meter.create_counter("warmloop.cache.lost", "{USD}", "Money paid beyond the price of a cache hit")
searches = _meter.create_counter("warmloop.searches", "{search}", "Searches for tools")
empty_searches = _meter.create_counter("warmloop.searches.empty", "{search}", "Searches that found nothing")
unused_tools = _meter.create_counter("warmloop.tools.unused", "{tool}", "Tools that a run found and didn't call")
clearings = _meter.create_counter("warmloop.clearings", "{clearing}", "Rewrites that cleared old results")
compactions = _meter.create_counter("warmloop.compactions", "{compaction}", "Summaries that replaced a history")
steps_down = _meter.create_counter("warmloop.steps_down", "{step}", "Features that a conversation gave up")
