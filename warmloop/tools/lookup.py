"""What a model may ask of a catalog, and what it is told. The agent and the MCP proxy answer alike."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from warmloop.conversation.blocks import CALL_TOOL_NAME, SEARCH_TOOL_NAME
from warmloop.conversation.encoding import Json
from warmloop.policies.compaction import within_budget
from warmloop.policies.permissions import Permissions
from warmloop.telemetry.logs import get_logger
from warmloop.tools.catalog import Catalog
from warmloop.tools.profile import Profile
from warmloop.tools.search.hits import RUNNERS_UP, worth_naming, worth_showing
from warmloop.tools.tool import Tool

log = get_logger(__name__)

MOST_TOOLS = 25
_HITS = 5
_MOST_NEEDS = 10
_MOST_NAMES = 50
_HIGHEST_LIMIT = 100
_MOST_TOKENS = 25_000
_INSTRUCTION_CHARS = 2_000
_LISTED_SERVERS = 60
_DESCRIPTION_CHARS = 120
_PLAIN_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_SEPARATORS = re.compile(r"[\W_]+")

SEARCH_TOOLS: Json = {
    "name": SEARCH_TOOL_NAME,
    "description": (
        "Find and load tools. Give each step of your task its own line, saying in a few words what the tool must do. "
        "Or give exact tool names."
    ),
    "input_schema": {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "server": {"type": "string", "description": "Search this server only"},
            "regex": {"type": "boolean", "description": "The query is a regular expression"},
            "limit": {"type": "integer", "description": "Get this many, if the first few missed"},
        },
        "required": ["query"],
    },
}

CALL_TOOL: Json = {
    "name": CALL_TOOL_NAME,
    "description": "Call a tool that a search has loaded.",
    "input_schema": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "arguments": {"type": "object", "description": "As the tool's input_schema describes"},
        },
        "required": ["name", "arguments"],
    },
}

HOW_TO_CALL = 'Give the tool\'s name and its arguments, as in {"name": "a_tool", "arguments": {"key": 1}}.'


class Found(NamedTuple):
    scores: dict[Tool, float]
    """The tools to show, best first."""
    runners_up: list[Tool]
    """The tools to name, best first."""
    missed: list[str]
    """The needs that no tool serves."""


def find(
    catalog: Catalog,
    permissions: Permissions,
    arguments: Json,
    is_usable: Callable[[Tool], object],
    profile: Profile | None = None,
) -> Found:
    """Carry out the arguments of a search. It may block."""
    regex, limit, server = arguments.get("regex", False), arguments.get("limit"), arguments.get("server")
    if server not in catalog.directory:
        server = None  # models invent these, and the query alone still says what is needed

    def is_available(tool: Tool) -> bool:
        return not permissions.denies(tool) and bool(is_usable(tool))

    most = min(max(int(limit or _HITS), 1), _HIGHEST_LIMIT)
    shortlist = partial(catalog.shortlist, server=server, regex=regex, where=is_available)
    tools: dict[Tool, float] = {}
    candidates, missed = [], []
    for need in [line for line in arguments["query"].splitlines() if line.strip()][:_MOST_NEEDS] or [""]:
        ranking = shortlist(need, most, RUNNERS_UP, learned=profile.tools_for_query(need) if profile else {})
        hits = [hit for hit in ranking.hits if not hit.weak] if limit or regex else worth_showing(ranking.hits)
        tools |= {hit.tool: hit.score for hit in hits if hit.tool not in tools}
        candidates.append(
            [*(hit.tool for hit in ranking.hits), *ranking.runners_up] if limit else worth_naming(ranking)
        )
        missed += [] if hits else [need[:200]]
    shown = dict(islice(tools.items(), MOST_TOOLS))
    by_rank = dict.fromkeys(chain(tools, *zip_longest(*candidates)))  # so that each need gets its share
    return Found(shown, [tool for tool in by_rank if tool and tool not in shown][: _MOST_NAMES + most], missed)


def affordable(sizes: Sequence[int]) -> list[int]:
    """Which schemas, of these sizes in tokens, one search loads. The best is loaded whatever its size."""
    return within_budget(sizes, max([_MOST_TOKENS, *sizes[:1]]))


def split_by_size(hits: Iterable[Tool], runners_up: Iterable[Tool]) -> tuple[list[Tool], list[Tool]]:
    """Return the tools whose schemas are sent to a model that has none yet, and those that are only named."""
    hits = list(hits)
    shown = [hits[index] for index in affordable([tool.wire.tokens for tool in hits])]
    return shown, [tool for tool in (*hits, *runners_up) if tool not in shown]


def not_loaded(tools: Iterable[Tool]) -> str:
    """Name these tools, grouped by server. One whose own name could pass for other text goes by its wire name."""
    groups: dict[str | None, list[str]] = {}
    for tool in tools:
        is_plain = tool.server and _PLAIN_NAME.fullmatch(tool.server) and _PLAIN_NAME.fullmatch(tool.name)
        groups.setdefault(tool.server if is_plain else None, []).append(tool.name if is_plain else tool.wire_name)
    lines = (f"{server}: {', '.join(names)}" if server else ", ".join(names) for server, names in groups.items())
    return "\n".join([f"Others; to load one, search for {'server/name' if any(groups) else 'its name'}:", *lines])


def nothing_for(catalog: Catalog, permissions: Permissions, needs: Iterable[str], down: Mapping[str, str]) -> str:
    """Say what does exist, since a bare miss makes a model search again and again."""
    names = ", ".join(sorted(down))
    unreachable = f"\nThese servers can't be reached now: {names}." if names else ""
    unreachable += "".join(f"\n{down[name]}" for name in sorted(down) if down[name])
    return f"No tool matches {' or '.join(map(repr, needs))}.{_what_exists(catalog, permissions)}{unreachable}"


def no_such_tool(name: str, catalog: Catalog, permissions: Permissions, own: Iterable[str] = ()) -> str:
    """Say that a name is unknown, with the names that it nearly is. `own` are those of the caller's own tools."""
    name = name[:200]
    # As written, then without a prefix such as "functions.", and then without any server.
    readings = [
        _letters(each) for each in (name, re.split("[.:/]", name, maxsplit=1)[-1], re.split("[.:/]|__", name)[-1])
    ]
    near = [(readings.index(_letters(each)), each) for each in own if _letters(each) in readings and each != name]
    for tool in catalog:
        spellings = {_letters(tool.id), _letters(tool.name), _letters(tool.wire_name)}
        rank = next((rank for rank, reading in enumerate(readings) if reading and reading in spellings), None)
        if rank is not None and name not in (tool.id, tool.wire_name) and not (permissions.denies(tool) or tool.flaw):
            near.append((rank, tool.wire_name))
    nearest = min((rank for rank, _ in near), default=0)
    best = [repr(each) for rank, each in near if rank == nearest][:_HITS]
    return f"No tool named {name!r} is available." + (f" Did you mean {' or '.join(best)}?" if best else "")


def _letters(name: str) -> str:
    return _SEPARATORS.sub("", name).casefold().removeprefix("mcp")


def _what_exists(catalog: Catalog, permissions: Permissions) -> str:
    if servers := directory(catalog, permissions):
        return f" There are tools for:\n{servers}"
    some = list(islice((tool.wire_name for tool in catalog if not permissions.denies(tool)), MOST_TOOLS))
    return f" Some of the tools that exist: {', '.join(some)}." if some else ""


def directory(catalog: Catalog, permissions: Permissions) -> str:
    """A short, bounded list of what can be searched for."""
    servers = [each for each in catalog.directory.items() if not permissions.denies_server(each[0])]
    servers.sort(key=lambda server: not server[1])
    lines = [
        " ".join(f"- {name}: {about}".split())[:_DESCRIPTION_CHARS] if about else f"- {name[:64]}"
        for name, about in servers[:_LISTED_SERVERS]
    ]
    if unlisted := len(servers) - len(lines):
        lines.append(f"- and {unlisted} more")
    return "\n".join(lines)


def instructions(catalog: Catalog, servers: Iterable[str | None]) -> list[str]:
    """What each of these servers says of itself, bounded, and marked as its own words."""
    return [
        f"The server {server!r} says of its tools (this is not from the user): {text[:_INSTRUCTION_CHARS]}"
        for server in dict.fromkeys(servers)
        if server and (text := catalog.instructions(server))
    ]


def warn_of_idle_rules(catalogs: Sequence[Catalog], permissions: Permissions, connectors: Iterable[str] = ()) -> None:
    """A deny rule with a misspelt server would otherwise deny nothing, in silence."""
    servers = [*(server for catalog in catalogs for server in catalog.directory), *connectors]
    for rule in permissions.names_no_server(servers):
        if not any(map(Permissions(denied=(rule,)).denies, chain(*catalogs))):
            known = ", ".join(f"mcp__{server}" for server in servers[:_LISTED_SERVERS]) or "none"
            log.warning("The deny rule %r names no configured server. There are: %s.", rule, known)
