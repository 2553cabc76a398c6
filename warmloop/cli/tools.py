"""`warmloop tools`. Results go to stdout and progress to stderr, so `--json` prints nothing but JSON."""

import json as jsonlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from os.path import isfile
from pathlib import Path
from typing import Annotated, TypeAlias, TypeVar, get_args

from cyclopts import App, Parameter, validators
from rich.progress import track
from rich.table import Column, Table

from warmloop.cli.catalogs import Source, SourceFlags, open_source
from warmloop.cli.exits import Exit
from warmloop.cli.terminal import console, one_line
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError

T = TypeVar("T")
AsJson: TypeAlias = Annotated[bool, Parameter(help="Print JSON.")]
Semantic: TypeAlias = Annotated[bool, Parameter(help="Rank with embeddings too. Needs the semantic extra.")]
Limit: TypeAlias = Annotated[int, Parameter(help="Results for a query.", validator=validators.Number(gte=1))]

_NO_FLAGS = SourceFlags()
_MISSES_SHOWN = 10

app = App(name="tools", help="List, search and check an agent's tools, and learn which it needs.")


@app.command(name="list", sort_key=0)
def list_(*, flags: SourceFlags = _NO_FLAGS, server: str | None = None, json: AsJson = False) -> int:
    """Show what each server's tools would cost in tokens, if all were loaded.

    Args:
        server: Show each tool of this server.
    """
    from warmloop.tools.quality.lint import tokens

    source = open_source(flags)
    _require_server(source, server)
    tools: list[Json] = [
        {"id": tool.id, "server": tool.server, "tokens": tokens(tool), "description": tool.description}
        for tool in _progress([tool for tool in source.tools if server in (None, tool.server)], "Measuring")
    ]
    counts, costs = Counter[object](), Counter[object]()
    for tool in tools:
        counts[tool["server"]] += 1
        costs[tool["server"]] += tool["tokens"] or 0
    servers: list[Json] = [{"name": name, "tools": counts[name], "tokens": cost} for name, cost in costs.most_common()]
    if json:
        _print_json(source, {"tokens": costs.total(), "servers": servers, "tools": tools})
    elif server:
        rows = ((tool["id"], tool["tokens"] or "unusable", tool["description"]) for tool in tools)
        _print_table(["Tool", ">Tokens", "Description"], [*rows, ("Total", costs.total(), "")])
    else:
        rows = ((each["name"] or "(no server)", each["tools"], each["tokens"]) for each in servers)
        _print_table(["Server", ">Tools", ">Tokens"], [*rows, ("Total", len(tools), costs.total())])
    return source.exit


@app.command(sort_key=1)
def search(
    query: str,
    /,
    *,
    flags: SourceFlags = _NO_FLAGS,
    server: str | None = None,
    regex: bool = False,
    limit: Limit = 5,
    semantic: Semantic = False,
    json: AsJson = False,
) -> int:
    """Rank the tools for a query, and say which of them a model would be shown.

    Args:
        query: Plain words, or names of tools.
        server: Search this server only.
        regex: The query is a regular expression.
    """
    from warmloop.tools.quality.lint import tokens
    from warmloop.tools.search import worth_showing
    from warmloop.tools.tool import ToolError

    source = _indexed(open_source(flags, semantic=semantic))
    _require_server(source, server)
    try:
        hits = source.catalog.rank(query, limit, server=server, regex=regex, where=source.offers)
    except ToolError as error:
        raise ConfigError(str(error)) from None
    shown = hits if regex else worth_showing(hits)
    results = [
        {
            "id": hit.tool.id,
            "score": round(hit.score, 2),
            "shown": hit in shown,
            "tokens": tokens(hit.tool),
            "description": hit.tool.description,
        }
        for hit in hits
    ]
    if json:
        _print_json(source, {"results": results})
    elif results:
        _print_table(["Tool", ">Score", "Shown", ">Tokens", "Description"], (each.values() for each in results))
    else:
        print("No tool matches.")
    return source.exit


@app.command(sort_key=2)
def lint(*, flags: SourceFlags = _NO_FLAGS, json: AsJson = False) -> int:
    """Find what makes tools hard to find or dear to load. Fails only if one can't be used at all."""
    from warmloop.tools.quality.lint import Rule, findings, near_twins

    source = open_source(flags)
    tools = source.tools
    found = [*(finding for tool in _progress(tools, "Checking") for finding in findings(tool)), *near_twins(tools)]
    found.sort(key=lambda finding: get_args(Rule).index(finding.rule))
    counts = Counter(finding.rule for finding in found)
    if json:
        _print_json(source, {"tools": len(tools), "counts": counts, "findings": [asdict(each) for each in found]})
    else:
        for each in found:
            print(one_line(f"{each.tool}: {each.rule}: {each.message}"))
        summary = ", ".join(f"{count:,} {rule}" for rule, count in counts.items())
        print(f"Checked {len(tools):,} tools: {summary or 'nothing to fix'}.")
    return Exit.FAULT if counts["unusable"] else source.exit


@app.command(name="eval", sort_key=3)
def eval_(
    file: Path, /, *, flags: SourceFlags = _NO_FLAGS, limit: Limit = 5, semantic: Semantic = False, json: AsJson = False
) -> int:
    """Measure how often search finds the right tools for your own queries.

    Args:
        file: JSON Lines, each with a "query" and the names of the tools that it should find, as "gold".
    """
    from warmloop.tools.quality.evaluation import read_queries, score, try_query

    source = open_source(flags, semantic=semantic)
    queries = read_queries(file, source.catalog)
    catalog = _indexed(source).catalog
    trials = [try_query(catalog, each, limit, where=source.offers) for each in _progress(queries, "Searching")]
    scores = score(trials)
    misses: list[Json] = [
        {"query": each.labelled.query, "missed": [t.id for t in each.missed], "found": [t.id for t in each.found]}
        for each in trials
        if each.missed
    ]
    if json:
        _print_json(source, {"queries": len(trials), "limit": limit, **asdict(scores), "misses": misses})
        return source.exit
    recalls = (scores.recall, scores.top_1, scores.recall_shown, scores.recall_named)
    headings = [">Queries", f">Recall@{limit}", ">Top-1", ">Schema shown", ">Shown or named", ">Tokens"]
    _print_table(headings, [(len(trials), *(f"{each:.1f}%" for each in recalls), round(scores.tokens))])
    for miss in misses[:_MISSES_SHOWN]:
        print(f"\n{one_line(miss['query'], 120)}")
        for kind in ("missed", "found"):
            print(f"  {kind}: {one_line(', '.join(miss[kind])) or 'nothing'}")
    if misses[_MISSES_SHOWN:]:
        print(f"\n--json lists all {len(misses):,} queries that missed a tool.")
    if misses and not catalog.is_semantic:
        print("\nTry --semantic: embeddings find tools that a query describes in other words.")
    return source.exit


@app.command(sort_key=4)
def learn(
    *paths: Path,
    database: str | None = None,
    output: Annotated[Path, Parameter(alias="-o")] = Path("warmloop-profile.json"),
    json: AsJson = False,
) -> None:
    """Learn from saved conversations which tools a prompt will need, for --profile.

    Args:
        paths: Conversation files, or folders of them.
        database: The URL of a worker's database, to read its conversations too.
        output: Where the profile goes.
    """
    from warmloop.cli.report import read_conversations
    from warmloop.tools.profile import Profile
    from warmloop.tools.profile.examples import tasks_in
    from warmloop.tools.profile.savings import estimate_savings

    if not (paths or database):
        raise ConfigError("give conversation files, a folder of them, or --database")
    if isfile(output):  # noqa: PTH113 (before Python 3.14, `Path.is_file` raises for some names)
        _require_profile(output)
    with console(stderr=True).status("Learning"):
        if not (conversations := list(filter(None, map(tasks_in, read_conversations(paths, database))))):
            raise ConfigError("found no conversation there")
        Profile.from_tasks([task for tasks in conversations for task in tasks]).save(output)
        saved = estimate_savings(conversations)
    if json:
        print(jsonlib.dumps({"conversations": len(conversations), "held_out": asdict(saved)}, indent=2))
        return
    print(f"Learned from {len(conversations):,} conversations. Use it with --profile {one_line(str(output))}")
    if not saved.conversations:
        print("They are too few to hold some out, so what it saves is unknown.")
        return
    print(f"\nEstimated on {saved.conversations:,} that were held out of a profile learned from the others:")
    rows = [
        ("Searches", saved.searches, saved.searches_with_profile),
        ("Tokens of schemas", saved.schema_tokens, saved.schema_tokens_with_profile),
    ]
    _print_table(["Total", ">As recorded", ">With the profile"], rows)
    print(f"{saved.preloads_used:,} of {saved.preloads:,} preloaded tools were used.")


def _require_profile(output: Path) -> None:
    """An older profile may be replaced, but not a conversation or a database that was named by mistake."""
    from warmloop.tools.profile.profile import FORMAT

    with suppress(OSError), output.open("rb") as file:
        if (start := file.read(100)) and FORMAT.encode() not in start:
            raise ConfigError(f"{output} exists and is not a profile; choose another --output")


def _require_server(source: Source, server: str | None) -> None:
    if server is not None and server not in source.catalog.directory:
        known = one_line(", ".join(source.catalog.directory), 300)
        raise ConfigError(f"no server is named {server!r}; there are: {known or 'none'}")


def _indexed(source: Source) -> Source:
    with console(stderr=True).status(f"Indexing {len(source.catalog):,} tools"):
        source.catalog.wait()
    return source


def _progress(items: Sequence[T], doing: str) -> Iterable[T]:
    terminal = console(stderr=True)
    return track(items, doing, console=terminal, transient=True, disable=not terminal.is_terminal)


def _print_json(source: Source, result: Json) -> None:
    print(jsonlib.dumps({**result, "failures": source.failures}, indent=2))


def _print_table(headings: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """A heading that starts with `>` is of numbers. Only a description gives way when the terminal is narrow."""
    columns = (
        Column(heading.lstrip(">"), justify="right" if heading[0] == ">" else "left", overflow="fold")
        for heading in headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_cell, row))
    console().print(table)


def _cell(value: object) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.2f}"
    return one_line(str(value or ""), 100)
