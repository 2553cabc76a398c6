"""CPU, bytes, start-up and memory as the catalog grows. One trial runs at a time, so that none disturbs another."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from statistics import fmean, median

from peers.systems import System
from peers.tables import figure, table
from peers.trial import Report, Trial, start
from peers.workloads import Exchange, Task, Workload

MOST_REPEATS = 15
ENOUGH_CPU_SECONDS = 2

CAPTIONS = {
    "at_once": "CPU per request in ms, with each stream sent at once",
    "paced": "CPU per request in ms, with streams paced",
    "wordy": "CPU per request in ms, with streams paced and ten times the text",
    "per_task": "CPU per task in ms, with each stream sent at once",
    "kilobytes": "KB per request",
    "first_request": "Seconds from the start of the process to the first turn's request",
    "first_task": "CPU seconds from the start of the process to the end of the first task",
    "megabytes": "Peak memory in MB",
}


@dataclass(frozen=True)
class Speed:
    at_once: float
    paced: float
    wordy: float
    per_task: float
    kilobytes: float
    first_request: float
    first_task: float
    megabytes: float


def measure(system: System, workload: Workload, repeats: int = MOST_REPEATS) -> Speed:
    """The first conversation pays for imports, indexes and probes, so it counts only towards start-up."""
    [task] = workload.tasks
    with start(system, workload) as trial:
        first = _finish(trial, task)
        first_request = trial.api.first_turn_arrived - trial.started
        at_once = _repeat(trial, task, repeats)
        sizes = [request.size for request in trial.api.requests]
        trial.api.paced = True
        paced = _repeat(trial, task, min(repeats, 5))
        wordy = _repeat(trial, tuple(map(_wordy, task)), min(repeats, 3))
    per_task, per_paced_task, per_wordy_task = (
        1000 * median(report.cpu for report in each) for each in (at_once, paced, wordy)
    )
    speed = Speed(
        at_once=per_task / len(sizes),
        paced=per_paced_task / len(sizes),
        wordy=per_wordy_task / len(sizes),
        per_task=per_task,
        kilobytes=fmean(sizes) / 1000,
        first_request=first_request,
        first_task=first.cpu_so_far,
        megabytes=at_once[0].megabytes,
    )
    print(f"  {speed}", file=sys.stderr)
    return speed


def _wordy(exchange: Exchange) -> Exchange:
    rounds = tuple(replace(each, chars=10 * each.chars) for each in exchange.rounds)
    return replace(exchange, rounds=rounds, answer_chars=10 * exchange.answer_chars)


def _finish(trial: Trial, task: Task) -> Report:
    trial.api.requests.clear()
    if (report := trial.play(task)).error:
        raise RuntimeError(f"the task failed, so its timing means nothing: {report.error}")
    return report


def _repeat(trial: Trial, task: Task, repeats: int) -> list[Report]:
    reports: list[Report] = []
    while len(reports) < repeats and sum(report.cpu for report in reports) < ENOUGH_CPU_SECONDS:
        reports.append(_finish(trial, task))
    return reports


def tables(systems: Sequence[System], workloads: Sequence[Workload]) -> Iterator[str]:
    by_size = [[measure(system, workload) for system in systems] for workload in workloads]
    for name, caption in CAPTIONS.items():
        columns = [list(map(attrgetter(name), speeds)) for speeds in by_size]
        rows = [[system.title, *map(figure, values)] for system, *values in zip(systems, *columns, strict=True)]
        if len(systems) > 1 and systems[0].is_ours:
            rows.append(["Best peer / warmloop", *(f"{min(peers) / ours:.2f}" for ours, *peers in columns)])
        yield table(f"{caption}:", ["", *(workload.title for workload in workloads)], rows)
