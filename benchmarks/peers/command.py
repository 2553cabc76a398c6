"""Run warmloop beside the SDK's tool runner, pydantic-ai and LangChain, and print the tables of docs/benchmarks.md.

    python benchmarks/peers [DATA] [--parts PART ...] [--systems NAME ...] [--set NAME=VALUE]

DATA is as for recall.py. Without it, the tools and tasks are generated, and `coding` is left out. Each peer is
installed under .integration/peers on first use. Progress goes to stderr.
"""

import argparse
import ast
import multiprocessing
import os
import platform
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from peers import bills, profiles, speed, workloads
from peers.drivers.serving import MODEL
from peers.systems import EVERYTHING, SYSTEMS, System

PARTS = ("speed", "tasks", "profile", "long", "coding", "proxies")


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="?")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    parser.add_argument("--sizes", nargs="+", type=int, default=[60, 1_000, 10_000], help="of catalog, for speed")
    parser.add_argument("--seed", type=int, default=1, help="of the long conversation's pauses, and of the traces")
    parser.add_argument("--traces", type=int, default=20, help="how many of the recorded coding traces to draw")
    parser.add_argument("--set", type=setting, action="append", default=[], help="a setting of warmloop's Agent")
    parser.add_argument("--settings", type=Path, help="a Python file whose SETTINGS go to warmloop's Agent")
    return parser.parse_args(arguments)


def conditions(systems: Sequence[System]) -> str:
    versions = dict.fromkeys(each for system in systems for each in system.versions())
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    memory, load = psutil.virtual_memory().total / 2**30, os.getloadavg()[0]
    return (
        f"{cpu}, {os.cpu_count()} cores, {memory:.0f} GB, {platform.system()}, load {load:.1f} at the start.\n"
        f"Python {platform.python_version()}; {', '.join(versions)}. Prices are those of `{MODEL}`.\n"
    )


def sections(options: argparse.Namespace) -> Iterator[str]:
    ours = {"settings": dict(options.set), "settings_file": options.settings and str(options.settings.resolve())}
    chosen = (system for name, system in SYSTEMS.items() if name in options.systems)
    systems = [system.with_options(**ours) if system.is_ours else system for system in chosen]
    for system in systems:
        system.install()
    yield conditions(systems)
    if options.set or options.settings:
        yield f"warmloop is not at its defaults: {ours}\n"
    if "speed" in options.parts:
        for workload in workloads.catalogs(options.data, options.sizes):
            yield speed.compare([system for system in systems if system != EVERYTHING], workload)
    if set(options.parts) != {"speed"}:
        # A thread changes no price, so each library is billed as it comes.
        yield from bill_tables(options, [system for system in systems if "thread" not in system.options])


def bill_tables(options: argparse.Namespace, systems: Sequence[System]) -> Iterator[str]:
    task_sets, searchers = workloads.task_sets(options.data), [system for system in systems if system != EVERYTHING]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        if "tasks" in options.parts:
            yield from bills.separate_tasks(pool, systems, task_sets)
        if "profile" in options.parts:
            for ours in (system for system in systems if system.is_ours):
                yield from profiles.tables(pool, ours, task_sets)
        if "long" in options.parts:
            yield bills.long_conversation(pool, searchers, task_sets[0], options.seed)
        if "coding" in options.parts and options.data:
            yield bills.coding(pool, searchers, workloads.coding_sample(options.data, options.traces, options.seed))
        if "proxies" in options.parts:
            yield bills.proxies(pool, searchers, task_sets[0])


def main(arguments: Sequence[str] | None = None) -> None:
    for section in sections(parse(arguments)):
        print(section, flush=True)
