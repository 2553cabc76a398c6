"""CPU, bytes, start-up and memory for one catalog.

One system works at a time, and they take turns task by task, so that a slow spell of the machine falls on all alike.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import TypeVar

from peers.systems import System
from peers.tables import figure, table
from peers.trial import Report, Trial, start
from peers.workloads import Task, Workload

MOST_TASKS, TASK_SECONDS = 21, 2.5
MOST_STARTS, START_SECONDS = 3, 9.0
MOST_PACED_TASKS, MOST_PACED_TOOLS = 5, 100
"""Pacing adds the same to a request whatever the catalog, so it is measured on small ones only."""

Figures = dict[str, float]


@dataclass(frozen=True)
class Start:
    """A fresh process's first task, which pays for imports, indexes and probes."""

    first_request: float
    cpu: float


SampleT = TypeVar("SampleT", Start, Report)


def measure(systems: Sequence[System], workload: Workload, most: int = MOST_TASKS) -> list[Figures]:
    """A task's CPU is a median, which keeps the garbage collector in. A start does fixed work, so it is a minimum."""
    [task] = workload.tasks
    with ExitStack() as stack:
        trials, starts = [], []
        for system in systems:
            trials.append(stack.enter_context(start(system, workload)))
            starts.append([_first(trials[-1], task)])
        samplers = [partial(_finish, trial, task) for trial in trials]
        tasks = _take_turns(samplers, [[] for _ in trials], most, TASK_SECONDS)
        sizes = [[request.size for request in trial.api.requests] for trial in trials]
        for trial in trials:
            trial.api.paced = True
        most_paced = min(most, MOST_PACED_TASKS) if len(workload.tools) <= MOST_PACED_TOOLS else 0
        paced = _take_turns(samplers, [[] for _ in trials], most_paced, TASK_SECONDS)
    restarts = [partial(_restart, system, workload) for system in systems]
    starts = _take_turns(restarts, starts, min(most, MOST_STARTS), START_SECONDS)
    return list(map(_figures, starts, tasks, paced, sizes))


def _take_turns(
    samplers: Sequence[Callable[[], SampleT]], samples: list[list[SampleT]], most: int, seconds: float
) -> list[list[SampleT]]:
    """Add to each system's samples in turn, while one more is likely to fit in so many seconds of its CPU."""
    for _ in range(most):
        for sample, taken in zip(samplers, samples, strict=True):
            spent = [each.cpu for each in taken]
            if not spent or (len(spent) < most and sum(spent) + min(spent) <= seconds):
                taken.append(sample())
    return samples


def _figures(starts: list[Start], tasks: list[Report], paced: list[Report], sizes: list[int]) -> Figures:
    def milliseconds(reports: list[Report]) -> float:
        return 1000 * median(report.cpu for report in reports)

    return {
        "CPU per request, ms": milliseconds(tasks) / len(sizes),
        **({"Paced": milliseconds(paced) / len(sizes)} if paced else {}),
        "CPU per task, ms": milliseconds(tasks),
        "KB per task": sum(sizes) / 1000,
        "First request, s": min(each.first_request for each in starts),
        "First task, CPU s": min(each.cpu for each in starts),
        "Peak MB": tasks[0].megabytes,
    }


def _finish(trial: Trial, task: Task) -> Report:
    trial.api.requests.clear()
    if (report := trial.play(task)).error:
        raise RuntimeError(f"the task failed, so its timing means nothing: {report.error}")
    return report


def _first(trial: Trial, task: Task) -> Start:
    cpu = _finish(trial, task).cpu_so_far
    return Start(trial.api.first_turn_arrived - trial.started, cpu)


def _restart(system: System, workload: Workload) -> Start:
    with start(system, workload) as trial:
        return _first(trial, workload.tasks[0])


def compare(systems: Sequence[System], workload: Workload) -> str:
    print(f"Timing {workload.title}", file=sys.stderr)
    measured = measure(systems, workload)
    speeds = [each.values() for each in measured]
    rows = [[system.title, *map(figure, speed)] for system, speed in zip(systems, speeds, strict=True)]
    if len(systems) > 1 and systems[0].is_ours:
        ratios = (f"{min(peers) / ours:.2f}" for ours, *peers in zip(*speeds, strict=True))
        rows.append(["Best peer / warmloop", *ratios])
    return table("", [workload.title, *measured[0]], rows)
