"""One conversation of 1,000 turns in each delivery: whether it stays healthy, and its CPU against its length.

    python benchmarks/long_log.py [--turns N]

CPU is the whole process's, less that of the emulator's thread. Each column is a fifth of the conversation.
It needs Linux.
"""

import argparse
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args

import anyio

from warmloop import Agent, Compaction, Conversation, Tool, events
from warmloop.conversation.entries import Delivery
from warmloop.testing import Call, Emulator, Reply, Say, Use

SYSTEM = "You keep the records. " * 100
NOUNS = ["order", "customer", "ticket", "invoice", "coupon", "parcel", "review", "supplier", "shelf", "van"]
NAMES = [f"{verb}_{noun}" for verb in ("get", "create", "cancel", "list", "audit", "export") for noun in NOUNS]
SCHEMA = {"type": "object", "properties": {"words": {"type": "integer"}}}


@dataclass(frozen=True)
class Report:
    entries: int
    compactions: int
    clearings: int
    searches: int
    tools_used: int
    prefix_misses: int
    progress: list[tuple[int, float]]
    """The requests so far and the CPU seconds, after each run."""


async def answer(arguments: dict[str, Any]) -> str:
    return "word " * int(arguments["words"])


def next_task(rng: random.Random, used: set[str]) -> list[Any]:
    """A tool in use gets a plain `Call`, which the emulator refuses to play unless its schema is in the context."""

    def step(name: str) -> Call | Use:
        return (Call if name in used else Use)(name, {"words": rng.randint(50, 500)})

    steps = []
    for _ in range(rng.randint(1, 7)):
        names = set(rng.choices(NAMES, [1 / rank**1.5 for rank in range(1, len(NAMES) + 1)], k=rng.choice([1, 1, 3])))
        steps.append(Reply(*map(step, sorted(names))))
        used |= names
    return [*steps, Say("That is done.")]


def our_cpu() -> float:
    [emulator] = (thread for thread in threading.enumerate() if thread.name == "emulator")
    return time.process_time() - time.clock_gettime(time.pthread_getcpuclockid(emulator.ident or 0))


async def converse(delivery: Delivery, turns: int, compaction: Compaction, cpu: Callable[[], float] = float) -> Report:
    """Raises if a request is refused, fails to extend the last, or lacks the schema of a tool in use."""
    rng, conversation, progress = random.Random(1), Conversation(), []
    used: set[str] = set()
    seen: Counter[type] = Counter()
    tools = [Tool(name, f"{name.replace('_', ' ').capitalize()}.", SCHEMA, answer) for name in NAMES]

    def count(event: events.Event) -> None:
        if not (isinstance(event, events.ToolsFound) and event.query is None):
            seen[type(event)] += 1

    with Emulator(thinking=True) as api:
        settings = {"system": SYSTEM, "tools": tools, "compaction": compaction}
        async with Agent(**settings, delivery=delivery, client=api.client(), clock=api.clock) as agent:
            while seen[events.TurnFinished] < turns:
                api.script = next_task(rng, used)
                api.clock.advance(20)
                result = await agent.run(f"Task {len(progress)}", conversation, on_event=count)
                assert result.status == "completed"
                progress.append((len(api.requests), cpu()))
    api.assert_healthy(rewrites=seen[events.Compacted] + seen[events.Cleared])
    # The top level of a usage leaves the API's own compaction out.
    _, *later = (each.usage.get("iterations", [each.usage])[0] for each in api.requests if not each.is_probe)
    misses = sum(usage["cache_read_input_tokens"] < len(SYSTEM) / 2.5 for usage in later)
    return Report(
        len(conversation.entries),
        seen[events.Compacted],
        seen[events.Cleared],
        seen[events.ToolsFound],
        len(used),
        misses,
        progress,
    )


def milliseconds_by_fifth(progress: list[tuple[int, float]]) -> list[float]:
    marks = [progress[(len(progress) - 1) * fifth // 5] for fifth in range(6)]
    return [1000 * (end[1] - start[1]) / (end[0] - start[0]) for start, end in pairwise(marks)]


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=1_000)
    turns = parser.parse_args().turns
    print("delivery      entries  summaries  clearings  tools used  searches  prefix misses  ms of CPU, last/second")
    for delivery in get_args(Delivery):
        report = await converse(delivery, turns, Compaction(trigger_tokens=30_000), our_cpu)
        cpu = milliseconds_by_fifth(report.progress)
        print(
            f"{delivery:12} {report.entries:8} {report.compactions:10} {report.clearings:10}",
            f"{report.tools_used:11} {report.searches:9}",
            f"{report.prefix_misses:14} ",
            *(f"{each:.2f}" for each in cpu),
            f" {cpu[-1] / cpu[1]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    anyio.run(main)
