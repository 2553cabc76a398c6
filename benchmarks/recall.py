"""How often search finds the right tools, beside plain BM25 on the same queries.

    python benchmarks/recall.py DATA [--semantic]

DATA holds `catalogs/NAME.jsonl.gz`, with `{"server", "name", "description", "input_schema"}` on each line,
and `dev/NAME.jsonl.gz`, with `{"query", "gold": ["server/name", ...]}`. docs/search.md names the sources.
"""

import argparse
import gzip
import json
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from warmloop.tools.catalog import Catalog
from warmloop.tools.search import fields, worth_showing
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
    with gzip.open(data / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        yield from map(json.loads, lines)


def read_tools(data: Path, name: str, suffix: str = "") -> list[Tool]:
    """Read a catalog, less any tool that it repeats, with `suffix` added to the names of its servers."""
    tools: dict[str, Tool] = {}
    for row in read(data, f"catalogs/{name}"):
        tool = Tool(row["name"], row["description"], row["input_schema"], str, server=row["server"] + suffix)
        tools.setdefault(f"{tool.server}/{tool.name}", tool)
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


def measure(catalog: Catalog, queries: Sequence[dict[str, Any]]) -> dict[str, float]:
    plain = plain_bm25(list(catalog))
    rows = []
    for labelled in queries:
        hits = catalog.rank(labelled["query"])
        found = [hit.tool for hit in hits]
        shown = [hit.tool for hit in worth_showing(hits)]
        gold = set(labelled["gold"])
        rows.append(
            {
                "plain BM25": recall(plain(labelled["query"]), gold),
                "recall@5": recall(found[:5], gold),
                "top-1": 100 * (recall(found[:1], gold) > 0),
                "recall shown": recall(shown, gold),
                "schemas shown": len(shown),
            }
        )
    return {name: fmean(row[name] for row in rows) for name in rows[0]}


def recall(found: Sequence[Tool], gold: set[str]) -> float:
    return 100 * len(gold & {f"{tool.server}/{tool.name}" for tool in found}) / len(gold)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--semantic", action="store_true")
    options = parser.parse_args()

    @cache
    def catalog(name: str) -> Catalog:
        made = Catalog(read_tools(options.data, name), semantic=options.semantic)
        made.wait()
        return made

    table = {
        f"{queries} on {tools}": measure(catalog(tools), list(read(options.data, f"dev/{queries}")))
        for queries, tools in COLUMNS
    }
    names = list(next(iter(table.values())))
    table["mean"] = {name: fmean(row[name] for row in table.values()) for name in names}
    print(" " * 28, *(f"{name:>14}" for name in names))
    for title, row in table.items():
        print(f"{title:28}", *(f"{value:14.1f}" for value in row.values()))


if __name__ == "__main__":
    main()
