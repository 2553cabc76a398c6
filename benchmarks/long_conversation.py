"""The emulated input bill of one long conversation, with default settings and with each fixed TTL.

    python benchmarks/long_conversation.py DATA [--patterns NAME ...] [--seed N] [--model NAME]

It replays the recorded tasks of DATA/dev/livemcp-traces.jsonl.gz three times over, with the tools of
DATA/catalogs/mixed-850.jsonl.gz, and pauses between tasks on the emulator's clock.
"""

import argparse
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import anyio
from long_replay import MODEL, PLAIN, Outcome, Rereader, client_of
from recall import read, read_tools

from warmloop import Agent, Catalog, Conversation
from warmloop.testing import Emulator, Reply, Say, Use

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
    "log-normal": lambda rng, task: rng.lognormvariate(math.log(2 * MINUTE), 1.8),
    "always a break": mixed(1, 0),
    "every two hours": lambda rng, task: 2 * HOUR,
}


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

    async def play(self, pauses: Sequence[float], reread: float = 0, **settings: Any) -> Outcome:
        """What the model reads again, it reads at the start of its next task, with a request for each result."""
        conversation, rereader = Conversation(), Rereader(reread)
        with Emulator() as self._api:
            api = self._api
            agent = Agent(model=self._model, tools=self._catalog, client=client_of(api), clock=api.clock, **settings)
            async with agent:
                for task, pause in zip(self.tasks, pauses, strict=True):
                    api.clock.advance(pause)
                    api.script, self._steps = [*rereader.calls, *self._script(task)], list(task["steps"])
                    rereader.calls.clear()
                    result = await agent.run(task["task"], conversation, on_event=rereader)
                    assert result.status == "completed"
        return Outcome.of(api, self._model)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--patterns", nargs="+", choices=PATTERNS, default=list(PATTERNS), metavar="NAME")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()

    replayer = Replayer(options.data, options.model)
    policies: dict[str, dict[str, Any]] = {
        "5m": {"cache_ttl": "5m", "compaction": PLAIN},
        "1h": {"cache_ttl": "1h", "compaction": PLAIN},
        "default": {},
        "rereading": {"reread": 0.1},
    }
    print("pauses           policy     input bill  summaries  rewrites")
    for name in options.patterns:
        rng = random.Random(f"{name} {options.seed}")
        pauses = [PATTERNS[name](rng, task) for task in range(len(replayer.tasks))]
        for policy, settings in policies.items():
            each = await replayer.play(pauses, **settings)
            print(f"{name:16} {policy:10} {each.input_bill:10.2f} {each.summaries:10} {each.rewrites:9}", flush=True)


if __name__ == "__main__":
    anyio.run(main)
