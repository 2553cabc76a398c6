"""How the time and memory of keyword search grow with the catalog. Each size runs in a fresh process.

    python benchmarks/catalog_scale.py DATA

DATA is as for recall.py. The first size is real tools. The second is ten copies of them under other server
names, so its vocabulary grows less than that of as many real tools would.
"""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

from recall import read, read_tools

from warmloop.tools.catalog import Catalog


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def longest_stall(work: Callable[[], object]) -> float:
    """Run `work` in a thread, and return the longest that this thread was kept waiting, in milliseconds."""
    naps = [0.0]
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(work)
        while not future.done():
            naps.append(milliseconds(partial(time.sleep, 0.001)))
        future.result()
    return max(naps)


def measure(data: Path, copies: int) -> dict[str, float]:
    tools = []
    for copy in range(copies):
        tools += read_tools(data, "large", f"-{copy}") + read_tools(data, "lark-zh", f"-zh-{copy}")
    queries = [row["query"] for row in read(data, "dev/livemcp-agent")]
    noisy = [replace(tool, server="noisy") for tool in tools if tool.server == "github-0"]
    before = peak_megabytes()

    start = time.perf_counter()
    catalog = Catalog(tools)
    catalog.search(queries[0])
    figures = {
        "tools": len(catalog),
        "to the first result, imports included (ms)": 1000 * (time.perf_counter() - start),
        "peak memory beyond the definitions (MB)": peak_megabytes() - before,
        "median query (ms)": median(milliseconds(partial(catalog.search, query)) for query in queries),
        "regular expression (ms)": milliseconds(partial(catalog.search, "(get|list).*issue", regex=True)),
        f"replace a server's {len(noisy)} tools (ms)": milliseconds(partial(catalog.replace, "noisy", noisy)),
        "the search after that (ms)": milliseconds(partial(catalog.search, queries[0])),
    }
    catalog.replace("noisy", [])
    return figures | {"longest stall of other threads, reindexing (ms)": longest_stall(catalog.wait)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        small, large = pool.map(partial(measure, parser.parse_args().data), [1, 10])
    for name in small:
        print(f"{name:48} {small[name]:10.1f} {large[name]:10.1f} {large[name] / small[name]:6.1f}x")


if __name__ == "__main__":
    main()
