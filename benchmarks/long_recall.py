"""How much `search_history` finds of what summaries have lost, and how long a search takes.

    python benchmarks/long_recall.py

Facts are planted in prompts and results, among lines that use the same words, and no summary holds any of them.
A fact is found if one search shows its value. The plain query has other word forms and another order than the fact.
"""

import random
import time
from dataclasses import dataclass
from itertools import product
from statistics import median
from typing import Any

import anyio
from long_replay import client_of

from warmloop import Agent, Compaction, Conversation, Tool, events
from warmloop.conversation.blocks import text_of
from warmloop.runtime.calls.history import search_history
from warmloop.testing import Call, Emulator, Say

TOWNS = "Oslo Lima Cairo Perth Quito Hanoi Porto Dakar Tunis Osaka Leeds Turin Sofia Accra Malmo Basel".split()  # noqa: SIM905
THINGS = "pump boiler crane router turbine freezer conveyor generator scanner forklift".split()  # noqa: SIM905
EVENTS = [
    ("was inspected under permit", "permit for inspecting"),
    ("was replaced under order", "which order replaces"),
    ("is insured by policy", "what policy insures"),
    ("was shipped with waybill", "waybill for shipping"),
]


@dataclass(frozen=True)
class Fact:
    text: str
    query: str
    value: str


def facts(rng: random.Random, count: int) -> list[Fact]:
    values = (f"{rng.choice('ABC')}X-{number // 100}-{number % 100}" for number in rng.sample(range(10_000), count))
    subjects = rng.sample(list(product(TOWNS, THINGS, EVENTS)), count)
    return [
        Fact(f"The {thing} in {town} {said} {value}.", f"{asked} the {town} {thing}s?", value)
        for (town, thing, (said, asked)), value in zip(subjects, values, strict=True)
    ]


def noise(rng: random.Random, lines: int) -> list[str]:
    """Lines with the facts' towns, things and numbers, and now and then one of their other words."""
    words = ["idle", "running", "checked", "noisy", "due", "cleaned"] * 4 + ["order", "policy", "shipped", "inspected"]
    return [
        f"{rng.randrange(24)}:{rng.randrange(60)} {rng.choice(TOWNS)} {rng.choice(THINGS)} {rng.choice(words)}, "
        f"load {rng.randrange(100)}, batch {rng.getrandbits(32):x}"
        for _ in range(lines)
    ]


async def plant(planted: list[Fact], summaries: int, calls: int) -> Conversation:
    """A conversation with a run for each fact, and so many summaries."""
    rng, conversation, results = random.Random(2), Conversation(), []

    async def inspect(_: dict[str, Any]) -> str:
        return "\n".join(results.pop())

    with Emulator(summary=Say("<summary>Some machines were looked at.</summary>")) as api:
        tools = [Tool("inspect", "Read a log.", {"type": "object"}, inspect)]
        async with Agent(tools=tools, client=client_of(api), compaction=Compaction(prompt_tokens=0)) as agent:
            for number, fact in enumerate(planted, 1):
                results += (noise(rng, 30) for _ in range(calls))
                if number % 4:
                    rng.choice(results).insert(rng.randrange(30), fact.text)
                api.script = [*(Call("inspect", {"page": page}) for page in range(calls)), Say("Noted.")]
                await agent.run("Go on." if number % 4 else f"{fact.text} Go on.", conversation)
                if number % (len(planted) // summaries) == 0:
                    assert await agent.compact(conversation)
    return conversation


async def ask(conversation: Conversation, queries: list[str]) -> list[str]:
    """What the model gets for each query, through an agent that has only just loaded the log."""
    answers = []

    def collect(event: events.Event) -> None:
        if isinstance(event, events.CallFinished):
            answers.append(text_of(event.content))

    with Emulator([*(Call("search_history", {"query": query}) for query in queries), Say("Done.")]) as api:
        async with Agent(client=client_of(api), max_turns=len(queries) + 1) as agent:
            await agent.run("Look these up.", Conversation.from_json(conversation.to_json()), on_event=collect)
    return answers


async def milliseconds(conversation: Conversation, query: str) -> float:
    start = time.process_time()
    await search_history(conversation.state, query, 25_000)
    return 1000 * (time.process_time() - start)


async def main() -> None:
    planted = facts(random.Random(1), 200)
    conversation = await plant(planted, summaries=20, calls=4)
    for name, queries in (("a plain query", [f.query for f in planted]), ("the exact id", [f.value for f in planted])):
        answers = await ask(conversation, queries)
        found = sum(
            fact.text in answer or f"{fact.value}." in answer for fact, answer in zip(planted, answers, strict=True)
        )
        print(f"{name} finds {found} of {len(planted)}")
    first, *later = [await milliseconds(conversation, fact.query) for fact in planted]
    print(f"{len(planted) * 5:,} turns, {len(conversation.transcript()):,} characters")
    print(
        f"ms of CPU for a search: the first {first:.0f}, then a median of {median(later):.1f}, at most {max(later):.1f}"
    )


if __name__ == "__main__":
    anyio.run(main)
