"""The emulated bills. They don't depend on timing, so trials run side by side."""

import json
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

from long_conversation import PATTERNS

from peers.systems import EVERYTHING, FLOOR, System
from peers.tables import table
from peers.trial import start
from peers.workloads import Workload
from warmloop.testing import Fault
from warmloop.testing.api.wire import count_tokens

DEFAULT_TRIGGER = 150_000
PEER_SETTINGS = {
    "5 minutes, at 150K (default)": {"ttl": "5m", "compact_at": DEFAULT_TRIGGER},
    "1 hour, at 150K": {"ttl": "1h", "compact_at": DEFAULT_TRIGGER},
    "1 hour, at 50K": {"ttl": "1h", "compact_at": 50_000},
}
OUR_SETTINGS = {"its own, at 150K (default)": {}, "its own, at 50K": {"compact_at": 50_000}}
PROXIES = {"Rejects deferral": Fault.REJECT_DEFERRAL, "Strips deferral": Fault.SILENT_STRIP}
TASKS_BEHIND_PROXIES = 12


@dataclass(frozen=True)
class Outcome:
    tasks: int
    finished: int
    bill: float
    requests: int
    samples: int
    searches: int
    summaries: int
    by_task: Mapping[int, float] = field(repr=False)
    """The bill for each task that was finished, by its number."""

    def above(self, floor: "Outcome", tasks: Iterable[int]) -> float:
        return sum(self.by_task[number] - floor.by_task[number] for number in tasks)

    @property
    def cost(self) -> str:
        """A bill for less than all of the work is never shown as if it were one for all of it."""
        if self.finished < self.tasks:
            return f"finished {self.finished} of {self.tasks}"
        return f"${self.bill:.2f}"


def measure(
    system: System,
    workload: Workload,
    pauses: Sequence[float] = (),
    faults: Sequence[Fault] = (),
    *,
    is_told: bool = True,
) -> Outcome:
    errors, by_task = [], {}
    with start(system, workload, faults, is_told=is_told) as trial:
        for number, task in enumerate(workload.tasks):
            before = trial.api.cost
            if error := trial.play(task, pauses).error:
                errors.append(error)
            else:
                by_task[number] = trial.api.cost - before
    if errors:
        print(f"{system.title} failed {len(errors)}, the first with {json.dumps(errors[0][:300])}", file=sys.stderr)
    api, model, tasks = trial.api, trial.model, len(workload.tasks)
    outcome = Outcome(
        tasks, len(by_task), api.cost, len(api.requests), model.samples, model.searches, model.summaries, by_task
    )
    print(f"  {outcome}", file=sys.stderr)
    return outcome


def _share_of_best(results: Iterable[tuple[System, Outcome]]) -> str:
    """warmloop's bill as a share of the lowest of the peers, among the systems that finished every task."""
    finished = [(system, outcome.bill) for system, outcome in results if outcome.finished == outcome.tasks]
    ours = [bill for system, bill in finished if system.is_ours]
    peers = [bill for system, bill in finished if system.is_peer]
    return f"{ours[0] / min(peers):.2f}" if ours and peers else ""


def separate_tasks(pool: Executor, systems: Sequence[System], workloads: Sequence[Workload]) -> Iterator[str]:
    """A failed task is cheap, so warmloop is compared with each peer on the tasks that both finished."""
    systems = [*systems, FLOOR]
    started = [[pool.submit(measure, system, each, is_told=False) for system in systems] for each in workloads]
    for workload, futures in zip(workloads, started, strict=True):
        outcomes = [future.result() for future in futures]
        first, floor, rows = outcomes[0], outcomes[-1], []
        for system, each in zip(systems, outcomes, strict=True):
            both, share = first.by_task.keys() & each.by_task.keys(), ""
            if systems[0].is_ours and system.is_peer and both:
                share = f"{first.above(floor, both) / each.above(floor, both):.2f}"
            bills = f"${each.bill:.2f}", f"${each.above(floor, each.by_task):.3f}", share
            rows.append([system.title, each.finished, *bills, each.samples, each.requests, each.searches])
        calls = sum(len(exchange.steps) for task in workload.tasks for exchange in task)
        caption = f"{workload.title}: {len(workload.tasks)} tasks, {calls} calls, {len(workload.tools):,} tools:"
        bill_columns = ["Bill", "Above the floor", "warmloop / this"]
        yield table(caption, ["", "Finished", *bill_columns, "Model calls", "Requests", "Searches"], rows)


def long_conversation(pool: Executor, systems: Sequence[System], workload: Workload, seed: int) -> str:
    conversation = tuple(exchange for task in workload.tasks for exchange in task)
    workload = replace(workload, title="one conversation", tasks=[conversation])
    rng = random.Random(f"human {seed}")
    pauses = [PATTERNS["human"](rng, index) for index in range(len(conversation))]
    past_the_tools = {"ttl": "1h", "compact_at": DEFAULT_TRIGGER + count_tokens(list(workload.tools))}
    entrants = []
    for system in systems:
        own = {"1 hour, at 150K past the tools": past_the_tools} if system == EVERYTHING else OUR_SETTINGS
        settings = PEER_SETTINGS if system.is_peer else own
        entrants += [(name, system.with_options(**options), pauses) for name, options in settings.items()]
    entrants.append(("never lapses, at 150K", FLOOR.with_options(compact_at=DEFAULT_TRIGGER), [0] * len(pauses)))
    futures = [pool.submit(measure, system, workload, waits) for _, system, waits in entrants]
    results = [(name, system, future.result()) for (name, system, _), future in zip(entrants, futures, strict=True)]
    rows = [[system.title, name, each.cost, each.samples, each.summaries] for name, system, each in results]
    default, hour, _ = PEER_SETTINGS
    our_default, our_tuned = OUR_SETTINGS
    comparisons = {
        "defaults": (our_default, default),
        "our default, their best at 150K": (our_default, default, hour),
        "our default, their best of all": (our_default, *PEER_SETTINGS),
        "ours at 50K, their best of all": (our_tuned, *PEER_SETTINGS),
    }
    for title, names in comparisons.items():
        if share := _share_of_best((system, each) for name, system, each in results if name in names):
            rows.append(["warmloop / best peer", title, share, "", ""])
    breaks, absences = sum(300 < pause < 3600 for pause in pauses), sum(pause >= 3600 for pause in pauses)
    caption = (
        f"{len(pauses)} prompts in one conversation, with {breaks} pauses of 5 to 60 minutes and {absences} longer:"
    )
    return table(caption, ["", "Cache, and compaction", "Bill", "Model calls", "Summaries"], rows)


def proxies(pool: Executor, systems: Sequence[System], workload: Workload) -> str:
    workload = replace(workload, tasks=workload.tasks[:TASKS_BEHIND_PROXIES])
    started = [
        [pool.submit(measure, system, workload, (), [fault]) for fault in PROXIES.values()] for system in systems
    ]
    rows = [
        [system.title, *(future.result().cost for future in futures)]
        for system, futures in zip(systems, started, strict=True)
    ]
    caption = f"The first {len(workload.tasks)} of {workload.title}. A bill means that all of them were finished:"
    return table(caption, ["", *PROXIES], rows)
