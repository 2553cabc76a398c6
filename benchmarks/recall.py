"""How often search finds the right tools, beside plain BM25 on the same queries.

    python benchmarks/recall.py DATA [--semantic] [--budget TOKENS]

DATA holds `catalogs/NAME.jsonl.gz`, with `{"server", "name", "description", "input_schema"}` on each line,
and `dev/NAME.jsonl.gz`, with `{"query", "gold": ["server/name", ...]}`. docs/benchmarks.md names the sources.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from warmloop.tools.catalog import Catalog
from warmloop.tools.quality.evaluation import read_queries, score, try_query
from warmloop.tools.quality.jsonl import read_catalog, read_lines
from warmloop.tools.search import fields, hits
from warmloop.tools.tool import Tool

COLUMNS = [
    ("livemcp-agent", "livemcp"),
    ("livemcp-agent", "large"),
    ("livemcp-tasks", "livemcp"),
    ("livemcp-tasks", "large"),
    ("metatool-single", "metatool"),
    ("metatool-multi", "metatool"),
    ("bfcl-live", "bfcl-live"),
    ("acebench-zh", "acebench-zh"),
]


def read(data: Path, name: str) -> Iterator[dict[str, Any]]:
    return read_lines(data / f"{name}.jsonl.gz", dict)


def read_tools(data: Path, name: str, suffix: str = "") -> list[Tool]:
    """Read a catalog, less any tool that it repeats, with `suffix` added to the names of its servers."""
    tools: dict[str, Tool] = {}
    for tool in read_catalog(data / f"catalogs/{name}.jsonl.gz"):
        tools.setdefault(tool.id, replace(tool, server=f"{tool.server}{suffix}", third_party=False))
    return list(tools.values())


def plain_bm25(tools: Sequence[Tool]) -> Callable[[str], list[Tool]]:
    """bm25s with its defaults, over the same text as ours."""
    import bm25s  # here, since catalog_scale.py times this import

    texts = [f"{tool.name} {fields.description(tool)} {fields.arguments(tool)}" for tool in tools]
    index = bm25s.BM25()
    index.index(bm25s.tokenize(texts, show_progress=False), show_progress=False)

    def search(query: str) -> list[Tool]:
        words = bm25s.tokenize(query, return_ids=False, show_progress=False)
        [rows], [scores] = index.retrieve(words, k=5, show_progress=False)
        return [tools[row] for row, score in zip(rows, scores, strict=True) if score > 0]

    return search


def measure(catalog: Catalog, path: Path) -> dict[str, float]:
    queries, plain = read_queries(path, catalog), plain_bm25(list(catalog))
    scores = score([try_query(catalog, each) for each in queries])
    return {"plain BM25": 100 * fmean(each.recall(plain(each.query)) for each in queries), **asdict(scores)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--semantic", action="store_true")
    parser.add_argument("--budget", type=int, default=hits.TOKENS_PER_NEED, help="tokens of schemas shown for a query")
    options = parser.parse_args()
    hits.TOKENS_PER_NEED = options.budget

    @cache
    def catalog(name: str) -> Catalog:
        made = Catalog(read_tools(options.data, name), semantic=options.semantic)
        made.wait()
        return made

    table = {
        f"{queries} on {tools}": measure(catalog(tools), options.data / f"dev/{queries}.jsonl.gz")
        for queries, tools in COLUMNS
    }
    names = list(next(iter(table.values())))
    table["mean"] = {name: fmean(row[name] for row in table.values()) for name in names}
    print(" " * 28, *(f"{name:>14}" for name in names))
    for title, row in table.items():
        print(f"{title:28}", *(f"{value:14.1f}" for value in row.values()))


if __name__ == "__main__":
    main()
