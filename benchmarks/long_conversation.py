"""The emulated input bill of one long conversation, with default settings and with each fixed TTL.

    python benchmarks/long_conversation.py DATA [--patterns NAME ...] [--seed N] [--model NAME] [--early]

It replays the recorded tasks of DATA/dev/livemcp-traces.jsonl.gz three times over, with the tools of
DATA/catalogs/mixed-850.jsonl.gz, and pauses between tasks on the emulator's clock.
"""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import anyio
from recall import read, read_tools

from warmloop import Agent, Catalog, Compaction, Conversation
from warmloop.testing import Emulator, Reply, Say, Use
from warmloop.testing.api.models import find_model

MINUTE, HOUR = 60, 3600
SECONDS_PER_CALL = 5

Pauses = Callable[[random.Random, int], float]


def between(rng: random.Random, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def mixed(breaks: float, absences: float) -> Pauses:
    """Quick answers, but for a share of breaks that only an hour's TTL bridges, and of absences that none does."""

    def pause(rng: random.Random, _: int) -> float:
        ranges = [(5, 4 * MINUTE), (6 * MINUTE, 55 * MINUTE), (65 * MINUTE, 8 * HOUR)]
        return between(rng, *rng.choices(ranges, [1 - breaks - absences, breaks, absences])[0])

    return pause


PATTERNS: dict[str, Pauses] = {
    "none": lambda rng, task: 0,
    "human": mixed(0.3, 0.05),
    "rare breaks": mixed(0.04, 0),
    "some breaks": mixed(0.12, 0.02),
    "many breaks": mixed(0.33, 0),
    "always a break": mixed(1, 0),
    "absences only": mixed(0, 0.2),
    "log-normal": lambda rng, task: rng.lognormvariate(math.log(2 * MINUTE), 1.8),
    "heavy tail": lambda rng, task: 20 * rng.paretovariate(0.6),
    "exponential": lambda rng, task: rng.expovariate(1 / (4 * MINUTE)),
    "sittings": lambda rng, task: 16 * HOUR if task % 24 == 0 else 20 * MINUTE if task % 6 == 0 else 30,
    "busy, then slow": lambda rng, task: 10 if task < 70 else between(rng, 4 * MINUTE, 90 * MINUTE),
    "slow, then busy": lambda rng, task: 10 * MINUTE if task < 20 else 10,
    "one early break": lambda rng, task: 15 * MINUTE * (task == 4),
    "every two hours": lambda rng, task: 2 * HOUR,
    # The policy was chosen without these in view.
    "near the limits": lambda rng, task: rng.choice([5 * MINUTE, 5 * MINUTE, HOUR]) * rng.uniform(0.8, 1.1),
    "one late break": lambda rng, task: 25 * MINUTE * (task == 110),
    "slowing down": lambda rng, task: 5 * 1.055**task,
    "daily, in pairs": lambda rng, task: 24 * HOUR if task % 2 else 45,
}


@dataclass(frozen=True)
class Outcome:
    input_bill: float
    whole_bill: float
    summaries: int


class Replayer:
    """Plays the recorded calls against the real schemas, with filler of the recorded lengths for all text."""

    def __init__(self, data: Path, model: str) -> None:
        self.tasks = list(read(data, "dev/livemcp-traces")) * 3
        tools = [replace(tool, handler=self._answer) for tool in read_tools(data, "mixed-850")]
        self._names = {f"{tool.server}/{tool.name}": tool.wire_name for tool in tools}
        self._catalog, self._model = Catalog(tools), model
        self._api = Emulator()
        self._steps: list[dict[str, Any]] = []

    async def _answer(self, arguments: dict[str, Any]) -> str:
        self._api.clock.advance(SECONDS_PER_CALL)
        step = next(step for step in self._steps if step["arguments"] == arguments)
        self._steps.remove(step)
        return "r" * step["result_chars"]

    def _script(self, task: dict[str, Any]) -> list[Any]:
        script: list[Any] = []
        for _, group in groupby(task["steps"], lambda step: step["turn"]):
            steps = list(group)
            words = [Say("w" * chars)] if (chars := steps[0]["assistant_chars"]) else []
            uses = (Use(self._names[step["tool"]], step["arguments"], query=step["intent"]) for step in steps)
            script.append(Reply(*words, *uses))
        return [*script, Say("a" * max(task["answer_chars"], 1))]

    async def play(self, pauses: Sequence[float], **settings: Any) -> Outcome:
        conversation = Conversation()
        with Emulator() as self._api:
            api = self._api
            agent = Agent(model=self._model, tools=self._catalog, client=api.client(), clock=api.clock, **settings)
            async with agent:
                for task, pause in zip(self.tasks, pauses, strict=True):
                    api.clock.advance(pause)
                    api.script, self._steps = self._script(task), list(task["steps"])
                    result = await agent.run(task["task"], conversation)
                    assert result.status == "completed"
        summaries = sum(request.is_summary for request in api.requests)
        api.assert_healthy(rewrites=summaries)
        cost = find_model(self._model).cost
        return Outcome(sum(cost(each.usage | {"output_tokens": 0}) for each in api.requests), api.cost, summaries)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=list(PATTERNS), metavar="NAME")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--model", default="claude-sonnet-5-6")
    parser.add_argument("--early", action="store_true", help="let the fixed TTLs compact early too")
    options = parser.parse_args()

    replayer = Replayer(options.data, options.model)
    fixed = Compaction(early=options.early)
    columns = ["5m", "1h", "default", "to 5m", "to better", "with output", "summaries"]
    print(f"{'pauses':16}", *(f"{column:>11}" for column in columns))
    for name in options.patterns:
        rng = random.Random(f"{name} {options.seed}")
        pauses = [PATTERNS[name](rng, task) for task in range(len(replayer.tasks))]
        short, long = [await replayer.play(pauses, cache_ttl=ttl, compaction=fixed) for ttl in ("5m", "1h")]
        ours = await replayer.play(pauses)
        ratios = (
            ours.input_bill / short.input_bill,
            ours.input_bill / min(short.input_bill, long.input_bill),
            ours.whole_bill / min(short.whole_bill, long.whole_bill),
        )
        cells = [*(f"${each.input_bill:.2f}" for each in (short, long, ours)), *(f"{ratio:.3f}" for ratio in ratios)]
        cells.append(f"{short.summaries} > {ours.summaries}")
        print(f"{name:16}", *(f"{cell:>11}" for cell in cells), flush=True)


if __name__ == "__main__":
    anyio.run(main)
