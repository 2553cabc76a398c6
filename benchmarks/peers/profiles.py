"""What a profile saves. Each fifth of the tasks runs with one that was learned from runs of the other four."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from peers.bills import Outcome, measure
from peers.systems import FLOOR, System
from peers.tables import table
from peers.workloads import Workload
from warmloop import Conversation, Profile

FOLDS = 5


def tables(pool: Executor, system: System, workloads: Sequence[Workload]) -> Iterator[str]:
    for workload in workloads:
        folds = [replace(workload, tasks=workload.tasks[fold::FOLDS]) for fold in range(FOLDS)]
        with TemporaryDirectory() as scratch:
            folders = [Path(scratch, str(fold)) for fold in range(FOLDS)]
            for folder in folders:
                folder.mkdir()
            plain = _run(pool, [system.with_options(save_to=str(folder)) for folder in folders], folds)
            learned = _run(pool, [system.with_options(profile=_learn(folders, but=each)) for each in folders], folds)
        floor = _run(pool, [FLOOR] * FOLDS, folds)
        both = [one.by_task.keys() & other.by_task.keys() for one, other in zip(plain, learned, strict=True)]
        rows = [
            [
                title,
                sum(each.finished for each in outcomes),
                f"${sum(each.by_task[task] for each, tasks in zip(outcomes, both, strict=True) for task in tasks):.3f}",
                f"${sum(map(Outcome.above, outcomes, floor, both)):.3f}",
                sum(each.searches for each in outcomes),
            ]
            for title, outcomes in (("No profile", plain), ("A profile", learned))
        ]
        caption = f"{workload.title}. Bills are of the tasks that both finished:"
        yield table(caption, ["", "Finished", "Bill", "Above the floor", "Searches"], rows)


def _run(pool: Executor, systems: Sequence[System], folds: Sequence[Workload]) -> list[Outcome]:
    futures = [pool.submit(measure, *each, is_told=False) for each in zip(systems, folds, strict=True)]
    return [future.result() for future in futures]


def _learn(folders: Sequence[Path], but: Path) -> str:
    files = (file for folder in folders if folder != but for file in folder.iterdir())
    path = but.with_suffix(".profile")
    Profile.learn(Conversation.from_json(file.read_bytes()) for file in files).save(path)
    return str(path)
