"""The emulated bills. They don't depend on timing, so trials run side by side."""

import json
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

from long_conversation import PATTERNS

from peers.systems import FLOOR, System
from peers.tables import table
from peers.trial import start
from peers.workloads import Workload
from warmloop.testing import Fault

TRIGGERS = (150_000, 50_000)
TTLS = {"5m": "5 minutes", "1h": "1 hour"}
PROXIES = {"Rejects deferral": Fault.REJECT_DEFERRAL, "Strips deferral": Fault.SILENT_STRIP}
TASKS_BEHIND_PROXIES = 12


@dataclass(frozen=True)
class Outcome:
    tasks: int
    finished: int
    bill: float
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


def measure(system: System, workload: Workload, faults: Sequence[Fault] = (), *, is_told: bool = True) -> Outcome:
    errors, by_task = [], {}
    with start(system, workload, is_told=is_told, faults=faults, thinking=True) as trial:
        for number, task in enumerate(workload.tasks):
            before = trial.api.cost
            if error := trial.play(task).error:
                errors.append(error)
            else:
                by_task[number] = trial.api.cost - before
    if errors:
        print(f"{system.title} failed {len(errors)}, the first with {json.dumps(errors[0][:300])}", file=sys.stderr)
    model, tasks = trial.model, len(workload.tasks)
    outcome = Outcome(tasks, len(by_task), trial.api.cost, model.samples, model.searches, model.summaries, by_task)
    print(f"{system.title}, {workload.title}: {outcome}", file=sys.stderr)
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
            rows.append([system.title, each.finished, *bills, each.samples, each.searches])
        calls = sum(len(exchange.steps) for task in workload.tasks for exchange in task)
        caption = f"{workload.title}: {len(workload.tasks)} tasks, {calls} calls, {len(workload.tools):,} tools:"
        bill_columns = ["Bill", "Above the floor", "warmloop / this"]
        yield table(caption, ["", "Finished", *bill_columns, "Model calls", "Searches"], rows)


def long_conversation(pool: Executor, systems: Sequence[System], workload: Workload, seed: int) -> str:
    rng = random.Random(f"human {seed}")
    exchanges = (exchange for task in workload.tasks for exchange in task)
    conversation = tuple(replace(each, pause=PATTERNS["human"](rng, index)) for index, each in enumerate(exchanges))
    pauses = [each.pause for each in conversation]
    breaks, absences = sum(300 < pause < 3600 for pause in pauses), sum(pause >= 3600 for pause in pauses)
    caption = (
        f"{len(pauses)} prompts in one conversation, with {breaks} pauses of 5 to 60 minutes and {absences} longer:"
    )
    return _by_setting(pool, systems, replace(workload, title="one conversation", tasks=[conversation]), caption)


def coding(pool: Executor, systems: Sequence[System], workload: Workload) -> str:
    """Nothing is searched for, so one mode of each library stands for all."""
    libraries: dict[str, System] = {}
    for system in systems:
        libraries.setdefault(system.driver, replace(system, title=system.title.partition(" `")[0]))
    requests = sum(len(exchange.rounds) + 1 for task in workload.tasks for exchange in task)
    caption = f"{len(workload.tasks)} of {workload.title}, with {requests:,} recorded requests:"
    return _by_setting(pool, list(libraries.values()), workload, caption)


def _by_setting(pool: Executor, systems: Sequence[System], workload: Workload, caption: str) -> str:
    """Each system at each trigger of compaction, and each peer with each TTL. Equal rows are joined."""
    entrants = [
        system.with_options(ttl=ttl) if ttl else system
        for system in systems
        for ttl in (TTLS if system.is_peer else [None])
    ]
    started = [
        [pool.submit(measure, each.with_options(compact_at=at), workload) for at in TRIGGERS] for each in entrants
    ]
    results = [(each, [future.result() for future in futures]) for each, futures in zip(entrants, started, strict=True)]
    alike: dict[tuple[object, ...], list[str]] = {}
    for system, outcomes in results:
        cells = (cell for each in outcomes for cell in (each.cost, each.summaries))
        alike.setdefault((TTLS.get(system.options.get("ttl"), "its own"), *cells), []).append(system.title)
    rows = [[", ".join(titles), *cells] for cells, titles in alike.items()]
    for ttl, title in TTLS.items():
        rivals = [(system, outcomes) for system, outcomes in results if system.options.get("ttl", ttl) == ttl]
        shares = [_share_of_best((system, each[at]) for system, each in rivals) for at in range(len(TRIGGERS))]
        if any(shares):
            rows.append(["warmloop / best peer", title, *(cell for share in shares for cell in (share, ""))])
    columns = (column for at in TRIGGERS for column in (f"Bill, compacting at {at // 1000}K", "Summaries"))
    return table(caption, ["", "Cache", *columns], rows)


def proxies(pool: Executor, systems: Sequence[System], workload: Workload) -> str:
    workload = replace(workload, tasks=workload.tasks[:TASKS_BEHIND_PROXIES])
    started = [[pool.submit(measure, system, workload, [fault]) for fault in PROXIES.values()] for system in systems]
    rows = [
        [system.title, *(future.result().cost for future in futures)]
        for system, futures in zip(systems, started, strict=True)
    ]
    caption = f"The first {len(workload.tasks)} of {workload.title}. A bill means that all of them were finished:"
    return table(caption, ["", *PROXIES], rows)
