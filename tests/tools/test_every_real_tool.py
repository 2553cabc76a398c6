"""Real tools, faults included, from the model's search to the handler. `make integration` runs all 9,100."""

import re
from functools import cache, partial
from itertools import chain, combinations
from random import Random

import pytest
from hypothesis import Phase, find, settings
from hypothesis.strategies import characters, from_regex

from warmloop import Catalog, Tool
from warmloop.testing import Call, Reply, Say, Search
from warmloop.tools.schema.wire import InvalidArgumentsError

PER_CONVERSATION = 50
NOT_JSON = {f"mcp__homeassistant-mcp__control_{thing}" for thing in ("climate", "cover", "light")}


class Published:
    """A catalog whose handlers note what they are given."""

    def __init__(self, rows):
        self.received = {}
        tools = [
            Tool(row["name"], row["description"], row["input_schema"], partial(self.note, row), server=row["server"])
            for row in {(row["server"], row["name"]): row for row in rows}.values()
        ]
        self.catalog = Catalog(tools)
        self.usable = [tool for tool in tools if not tool.flaw]

    async def note(self, row, arguments):
        self.received[row["server"], row["name"]] = arguments
        return "ok"

    def sample(self):
        """Each kind of repair, each tool with a renamed key, and a spread of the rest."""
        kinds = {repair.split()[0] + repair.split()[-1]: tool for tool in self.usable for repair in tool.wire.repairs}
        renamed = [tool for tool in self.usable if aliased_keys(tool)]
        aliased = [tool for tool in self.usable if tool.wire_name != tool.id]
        return list(dict.fromkeys([*list(kinds.values())[:30], *renamed, *aliased[::20], *self.usable[::400]]))


@pytest.fixture(scope="module")
def large(dataset):
    return Published(dataset("catalogs/large"))


def aliased_keys(tool):
    """For each published key that the API forbids, by the key that the model sees in its place."""
    published = tool.input_schema.get("properties") if isinstance(tool.input_schema, dict) else None
    shown = tool.wire.definition["input_schema"].get("properties", {})
    if not isinstance(published, dict):
        return {}
    illegal = [key for key in published if not re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key)]
    return dict(zip((key for key in shown if key not in published), illegal, strict=True)) if illegal else {}


@cache
def matching(pattern, least, most):
    texts = from_regex(pattern, alphabet=characters(codec="ascii")).map(lambda text: text.ljust(least, "0"))
    quick = settings(database=None, phases=[Phase.generate])
    return find(
        texts,
        lambda text: text.isprintable() and re.search(pattern, text) and len(text) <= most,
        settings=quick,
        random=Random(0),
    )


def value_for(schema, root):
    """The least that a model could send for a schema."""
    if not isinstance(schema, dict):
        return "x"
    if "$ref" in schema:
        return value_for(root["$defs"][schema["$ref"].rpartition("/")[2]], root)
    if options := [schema["const"]] if "const" in schema else schema.get("enum"):
        return options[0]
    if parts := schema.get("allOf") or (schema.get("anyOf") or schema.get("oneOf") or [])[:1]:
        merged = {key: value for key, value in schema.items() if not key.endswith("Of")}
        return value_for(merged | {key: value for part in parts for key, value in part.items()}, root)
    kinds = schema.get("type", "string")
    match kinds if isinstance(kinds, str) else kinds[0]:
        case "object":
            keys = schema.get("required") or list(schema.get("properties") or "x")[: schema.get("minProperties", 0)]
            return {key: value_for(schema.get("properties", {}).get(key), root) for key in keys}
        case "array":
            return [value_for(schema.get("items"), root)] * schema.get("minItems", 0)
        case "integer" | "number":
            return schema.get("minimum", min(schema.get("exclusiveMinimum", 0) + 1, schema.get("maximum", 1e9)))
        case "string" if "pattern" in schema:
            return matching(schema["pattern"], schema.get("minLength", 0), schema.get("maxLength", 1000))
        case "string":
            return "x" * schema.get("minLength", 1)
        case kind:
            return True if kind == "boolean" else None


@cache
def arguments_for(tool):
    """A rule at the root is only in the description, so add optional arguments until it is met."""
    schema = tool.wire.definition["input_schema"]
    needed, keys = [*schema.get("required", []), *aliased_keys(tool)], list(schema.get("properties", {}))
    for more in chain.from_iterable(combinations(keys, count) for count in range(4)):
        arguments = value_for(schema | {"required": [*needed, *more]}, schema)
        try:
            tool.wire.check(arguments)
        except InvalidArgumentsError:
            continue
        return arguments
    raise AssertionError(f"no arguments fit {tool.id}")


async def use(published, tools, api, agent):
    published.received.clear()
    sent = {tool: arguments_for(tool) for tool in tools}
    async with agent:
        for start in range(0, len(tools), PER_CONVERSATION):
            batch = tools[start : start + PER_CONVERSATION]
            name = (lambda tool: tool.id) if agent.delivery in ("reference", "dispatch") else lambda t: t.wire_name
            searches = [Reply(*(Search(name(tool)) for tool in batch))] if agent.delivery != "eager" else []
            api.script = [*searches, Reply(*(Call(tool.wire_name, sent[tool]) for tool in batch)), Say("Done")]
            assert (await agent.run("Go")).text == "Done"
    assert published.received == {
        (tool.server, tool.name): {aliased_keys(tool).get(key, key): value for key, value in arguments.items()}
        for tool, arguments in sent.items()
    }


def test_only_three_tools_are_beyond_repair(large):
    assert {tool.id for tool in large.catalog if tool.flaw} == NOT_JSON
    assert len(large.usable) == 9096
    assert sum(bool(aliased_keys(tool)) for tool in large.sample()) >= 10


@pytest.mark.parametrize("delivery", ["reference", "dispatch"])
@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.integration)])
async def test_tools_are_found_by_name_and_called_with_their_own_keys(everything, delivery, large, api, make_agent):
    agent = make_agent(tools=large.catalog, delivery=delivery, compaction=None)
    await use(large, large.usable if everything else large.sample(), api, agent)


@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.integration)])
async def test_tools_are_accepted_when_loaded_eagerly(everything, large, api, make_agent):
    tools = large.usable if everything else large.sample()
    for start in range(0, len(tools), 100):
        loaded = tools[start : start + 100]
        await use(large, loaded, api, make_agent(tools=loaded, delivery="eager", compaction=None))


@pytest.mark.parametrize("delivery", ["server_bm25", "server_regex"])
@pytest.mark.parametrize("everything", [False, pytest.param(True, marks=pytest.mark.integration)])
async def test_tools_are_accepted_for_the_apis_search(everything, delivery, large, api, make_agent):
    offered = large.usable if everything else large.sample()
    called = [tool for tool in offered if aliased_keys(tool)][:5]
    agent = make_agent(tools=large.catalog if everything else offered, delivery=delivery, step_down=False)
    await use(large, called, api, agent)
    assert {tool.wire_name for tool in offered} <= {tool["name"] for tool in api.requests[-1].body["tools"]}
