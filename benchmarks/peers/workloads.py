"""The tools and the tasks, which are the same for every system.

Each tool is one that the API accepts and each call fits its schema, so that a system that repairs schemas or
checks arguments has the same work to do as one that doesn't.
"""

import json
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice, pairwise, product, starmap
from pathlib import Path
from statistics import median
from typing import Any

import catalog_size
from recall import read, read_tools

from warmloop import Tool
from warmloop.testing.api.toolset import read_tool
from warmloop.testing.api.wire import BYTES_PER_TOKEN, ApiError
from warmloop.tools.schema.wire import InvalidArgumentsError, UnusableToolError

Json = dict[str, Any]

SYSTEM = "Answer briefly. " * 500
SECONDS_PER_PROMPT = 20
LONGER_THAN_ANY_CACHE = 2 * 3600
CALL_TOKENS = 40
"""About what a call and its result take beside their text."""
UNRECORDED_CHARS = 200
LONGEST_QUERY = 500  # The API's search takes no more.


@dataclass(frozen=True)
class Step:
    name: str
    arguments: Json
    query: str
    result_chars: int
    short_name: str = ""
    """As `server/name`."""
    seconds: float = 0


@dataclass(frozen=True)
class Round:
    """One reply of the model: some words, and calls that run together."""

    steps: tuple[Step, ...]
    chars: int = 0


@dataclass(frozen=True)
class Exchange:
    """A prompt, and what the model does until it answers."""

    prompt: str
    rounds: tuple[Round, ...]
    answer_chars: int = UNRECORDED_CHARS
    pause: float = SECONDS_PER_PROMPT
    """The seconds before the prompt."""

    @property
    def steps(self) -> list[Step]:
        return [step for each in self.rounds for step in each.steps]


Task = tuple[Exchange, ...]


@dataclass(frozen=True)
class Workload:
    title: str
    tools: Sequence[Json]
    tasks: Sequence[Task]
    system: str = SYSTEM
    is_coding: bool = False


def as_row(tool: Tool) -> Json:
    definition = {"name": tool.wire_name, "description": tool.description or "", "input_schema": tool.input_schema}
    return definition | {"server": tool.server, "bare_name": tool.name}


def acceptable(tools: Iterable[Tool]) -> Iterator[Tool]:
    """Each tool as published, or repaired if the API would refuse it, or not at all if it is past repair."""
    for tool in tools:
        try:
            repaired = tool.wire.definition["input_schema"]
            read_tool(json.dumps({"name": "a", "input_schema": tool.input_schema}).encode())
        except UnusableToolError:
            continue
        except ApiError:
            yield replace(tool, input_schema=repaired)
        else:
            yield replace(tool, input_schema=repaired) if tool.wire.repairs else tool


def recorded(title: str, catalog: Iterable[Tool], traces: Iterable[Json]) -> Workload:
    """Traces have either several user turns and no sizes, or one task with the size of every text."""
    tools = {f"{tool.server}/{tool.name}": tool for tool in acceptable(catalog)}

    def fits(step: Json) -> bool:
        try:
            tools[step["tool"]].wire.check(step["arguments"])
        except InvalidArgumentsError:
            return False
        return True

    def as_round(steps: list[Json]) -> Round:
        return Round(tuple(map(as_step, steps)), steps[0].get("assistant_chars", 0))

    def as_step(step: Json) -> Step:
        name = tools[step["tool"]].wire_name
        query = " ".join(step["intent"].split())[:LONGEST_QUERY] or name
        return Step(name, step["arguments"], query, step.get("result_chars", UNRECORDED_CHARS), step["tool"])

    def exchanges(trace: Json) -> Iterator[Exchange]:
        numbered = [{"turn": index} | step for index, step in enumerate(trace["steps"]) if fits(step)]
        for index, prompt in enumerate(trace.get("user_turns", [trace["task"]])):
            steps = (step for step in numbered if step.get("user_turn", 0) == index)
            rounds = (as_round(list(group)) for _, group in groupby(steps, lambda step: step["turn"]))
            yield Exchange(prompt, tuple(rounds), trace.get("answer_chars", UNRECORDED_CHARS))

    return Workload(title, [*map(as_row, tools.values())], [tuple(exchanges(trace)) for trace in traces])


def generated_tools(count: int) -> list[Tool]:
    verbs = ["get", "list", "create", "update", "delete", "export", "archive", "audit"]
    nouns = ["order", "customer", "ticket", "invoice", "coupon", "parcel", "review", "supplier", "shelf", "van"]
    tools = []
    for server, verb, noun in islice(product(range(count), verbs, nouns), count):
        fields = ("id", "owner", "region", "status", "note", "cursor")
        properties = {key: {"type": "string", "description": f"The {key} of the {noun} to {verb}."} for key in fields}
        description = f"{verb.capitalize()} a {noun} in the records of shop{server}."
        schema = {"type": "object", "properties": properties}
        tools.append(Tool(f"{verb}_{noun}", description, schema, str, server=f"shop{server}"))
    return tools


def generated(tool_count: int = 850, task_count: int = 47) -> Workload:
    rng, tools = random.Random(1), generated_tools(tool_count)

    def trace(number: int) -> Json:
        used = rng.sample(tools, rng.randint(1, 4))
        steps = [
            {"tool": f"{tool.server}/{tool.name}", "intent": tool.description, "arguments": {"id": str(number)}}
            | {"result_chars": rng.randint(100, 6_000)}
            for tool in (*used, *rng.choices(used, k=2))
        ]
        return {"task": " ".join([f"Case {number}.", *(each.description for each in used)]), "steps": steps}

    return recorded("generated tasks", tools, map(trace, range(task_count)))


def task_sets(data: Path | None) -> list[Workload]:
    if data is None:
        return [generated()]
    return [
        recorded(f"`{traces}`", read_tools(data, catalog), read(data, f"dev/{traces}"))
        for traces, catalog in (("livemcp-traces", "mixed-850"), ("bfcl-multiturn-traces", "bfcl-multiturn"))
    ]


def coding(traces: Sequence[Json]) -> Workload:
    """Traces have the size and the time of each request. One tool does all of the work, behind the median prefix."""

    def chars(tokens: float) -> int:
        return max(int(tokens * BYTES_PER_TOKEN), 1)

    def as_round(call: Json, result: Json) -> Round:
        step = Step("work", {}, "", chars(result["input"] - CALL_TOKENS), seconds=result["gap"])
        return Round((step,), chars(call["output"] - CALL_TOKENS))

    def exchanges(number: int, trace: Json) -> Iterator[Exchange]:
        starts = [index for index, turn in enumerate(trace["turns"]) if turn["after"] == "prompt"]
        for start, end in pairwise([*starts, None]):
            turns = trace["turns"][start:end]
            prompt = f"{number}.{start} ".ljust(chars(turns[0]["input"]), "p")
            pause = turns[0]["gap"] if start else LONGER_THAN_ANY_CACHE
            yield Exchange(prompt, tuple(starmap(as_round, pairwise(turns))), chars(turns[-1]["output"]), pause)

    tool = as_row(Tool("work", "Do the next step.", {"type": "object"}, str))
    tasks = [tuple(exchanges(*each)) for each in enumerate(traces)]
    system = "s" * chars(median(trace["prefix"] for trace in traces))
    return Workload("`coding-traces`", [tool], tasks, system, is_coding=True)


def coding_sample(data: Path, count: int, seed: int) -> Workload:
    traces = list(read(data, "dev/coding-traces"))
    return coding(random.Random(seed).sample(traces, min(count, len(traces))))


def catalogs(data: Path | None, sizes: Sequence[int]) -> Iterator[Workload]:
    """The task of catalog_size.py, among more and more tools."""
    if data is None:
        named = ((*name.split("__")[1:], query) for name, _, query, _ in catalog_size.TASK)
        pool = [Tool(name, query, {"type": "object"}, str, server=server) for server, name, query in named]
        pool += generated_tools(max(sizes))
    else:
        pool = read_tools(data, "large") + read_tools(data, "lark-zh", "-zh")
    rounds = tuple(
        Round((Step(name, arguments, query, len(catalog_size.RESULT)),))
        for name, arguments, query, calls in catalog_size.TASK
        for _ in range(calls)
    )
    shuffled = catalog_size.sample(pool, len(pool))
    for size in sizes:
        tools = [as_row(tool) for tool in islice(acceptable(shuffled), size)]
        # Each call comes with a few sentences, which make a stream of some 25 events.
        task = (Exchange("Go", tuple(replace(each, chars=400) for each in rounds), 600),)
        yield Workload(f"{len(tools):,} tools", tools, [task])
