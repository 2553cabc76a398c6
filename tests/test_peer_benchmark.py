"""The parts of benchmarks/peers that need no peer: the SDK's runner is in this environment too."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from warmloop import Tool
from warmloop.testing import Call, Fault, Say, Search

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

from peers import bills, speed, workloads
from peers.model import LANGCHAIN_HITS, ScriptedModel
from peers.systems import FLOOR, SYSTEMS
from peers.trial import start
from peers.workloads import Exchange, Round, Step

WARMLOOP, SDK = SYSTEMS["warmloop"], replace(SYSTEMS["sdk"], pins=None)
REFUND = Step("refund", {"order": 1}, "give money back", 10)


@pytest.fixture(scope="module")
def workload():
    return workloads.generated(tool_count=80, task_count=3)


def model_that_needs(*steps):
    model = ScriptedModel()
    model.begin(Exchange("Go", (Round(steps),)), opens=True)
    return model


def turn(*shown, takes=("query", "limit"), **result):
    body = {"tools": [{"name": "search_tools", "input_schema": {"properties": takes}}]}
    return SimpleNamespace(shown=shown, body=body, results=[SimpleNamespace(found=(), **result)] if result else [])


@pytest.mark.parametrize(
    ("takes", "wider"),
    [
        (("query", "limit"), [Search("give money back", limit=20), Search("give money back", limit=100)]),
        (("query",), [Search("give"), Search("money back")]),
    ],
)
def test_a_search_that_misses_is_widened_twice_and_then_the_model_gives_up(takes, wider):
    model = model_that_needs(REFUND, replace(REFUND, arguments={"order": 2}))

    searches = [model(turn("another", takes=takes)).parts for _ in range(3)]
    assert searches == [(each,) for each in (Search("give money back"), *wider)]
    assert model(turn("another", takes=takes)) == Say("I found no tool for that.")


@pytest.mark.parametrize(
    ("text", "then"),
    [("shop: pay, refund", Search("shop/refund")), ("bank: refund\nshop: refund_all", Search("give", limit=20))],
)
def test_the_model_asks_only_for_a_name_that_it_was_shown(text, then):
    model = model_that_needs(Step("mcp__shop__refund", {}, "give", 10, "shop/refund"))
    model(turn())
    assert model(turn(name="search_tools", text=text, is_error=False)).parts == (then,)


def test_a_tool_in_langchains_layout_is_dispatched_until_a_summary_takes_it():
    model = model_that_needs(REFUND)
    text = f"{LANGCHAIN_HITS}{json.dumps([{'name': 'refund'}], indent=1)}\n\nOr search again."

    reply = model(turn(name="tool_search", text=text, is_error=False))
    assert reply.parts == (Call("call_tool", {"name": "refund", "arguments": {"order": 1}}),)

    model.begin(Exchange("Again", (Round((REFUND,)),)), opens=False)
    model.forget(turn())
    assert model(turn()).parts == (Search("give money back"),)


def test_a_refused_call_is_made_again_after_a_search():
    model = model_that_needs(REFUND)
    call = model(turn("refund")).parts

    assert model(turn("refund", name="refund", text="Search first", is_error=True)).parts == (Search(REFUND.query),)
    assert model(turn("refund")).parts == call == (Call("refund", {"order": 1}),)


def test_every_system_gets_schemas_that_the_api_takes_and_calls_that_fit_them():
    published = {"type": "object", "title": "Kept", "required": ["id"]}
    tools = [Tool("good", "", published, str, server="s"), Tool("odd", "", {"type": "dict"}, str, server="s")]
    calls = [("good", {}), ("good", {"id": 1}), ("odd", {})]
    steps = [{"tool": f"s/{name}", "intent": "do\nit", "arguments": arguments} for name, arguments in calls]

    made = workloads.recorded("", tools, [{"task": "Go", "steps": steps}])

    good, odd = (row["input_schema"] for row in made.tools)
    assert (good, odd["type"]) == (published, "object")
    [[exchange]] = made.tasks
    assert exchange.steps == [
        Step("mcp__s__good", {"id": 1}, "do it", 200, "s/good"),
        Step("mcp__s__odd", {}, "do it", 200, "s/odd"),
    ]


def test_the_floor_never_searches_and_each_search_costs_one_model_call(workload):
    floor, ours = bills.measure(FLOOR, workload), bills.measure(WARMLOOP, workload, is_told=False)

    assert (floor.finished, ours.finished, floor.searches) == (3, 3, 0)
    assert floor.samples == sum(len(exchange.rounds) + 1 for [exchange] in workload.tasks)
    assert ours.samples == floor.samples + ours.searches
    assert 0 < floor.bill < ours.bill


def test_a_system_that_fails_behind_a_proxy_is_shown_no_bill(workload):
    assert bills.measure(SDK, workload, faults=[Fault.REJECT_DEFERRAL]).cost == "finished 0 of 3"


def test_settings_reach_the_agent_and_show_in_the_bytes_sent():
    [catalog] = workloads.catalogs(None, [60])
    system = WARMLOOP.with_options(settings={"delivery": "eager"})

    [measured] = speed.measure([system], catalog, most=1)

    schemas = json.dumps([row["input_schema"] for row in catalog.tools], separators=(",", ":"))
    requests = measured["CPU per task, ms"] / measured["CPU per request, ms"]
    assert 1000 * measured["KB per task"] > requests * len(schemas)


def test_a_thread_sends_a_fraction_of_the_bytes():
    [catalog] = workloads.catalogs(None, [150])

    threaded, plain = speed.measure([SDK, SDK.with_options(thread=False)], catalog, most=1)

    assert 5 * threaded["KB per task"] < plain["KB per task"]


def test_a_recorded_wait_lapses_a_peers_cache_and_lets_warmloop_refresh_its_own():
    turns = [("prompt", 0, 20_000, 100), ("result", 10, 540, 140), ("result", 400, 1_040, 60), ("prompt", 30, 10, 20)]
    trace = {"prefix": 1_000, "turns": [dict(zip(("after", "gap", "input", "output"), t, strict=True)) for t in turns]}
    workload = workloads.coding([trace])

    def play(system):
        with start(system, workload, thinking=True) as trial:
            assert trial.play(workload.tasks[0]).error is None
        trial.api.assert_healthy()
        requests = [each for each in trial.api.requests if each.usage and not each.is_probe]
        return [(each.time - requests[0].time, each.usage["cache_read_input_tokens"] > 20_000) for each in requests]

    assert play(SDK) == [(0, False), (10, True), (410, False), (440, True)]
    first, second, (refreshed_at, was_warm), *rest = play(WARMLOOP.with_options(settings={"cache_ttl": "5m"}))
    assert [first, second, *rest] == [(0, False), (10, True), (410, True), (440, True)]
    assert was_warm
    assert 110 < refreshed_at < 310
