"""Runs the demo, and prints what the endpoint billed, in 80 columns."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add
from pathlib import Path
from typing import Any

from warmloop.cli.clients import client_from_environment
from warmloop.cli.demo.company import company
from warmloop.cli.demo.edited import run_with_edited_list
from warmloop.cli.demo.task import LATER_TASKS, SYSTEM, TASK, model
from warmloop.cli.display import Display, count
from warmloop.cli.exits import Exit, exit_code
from warmloop.cli.terminal import console, one_line
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Reply, SideRequest
from warmloop.conversation.events import CallStarted, Event, ToolsFound
from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import Usage
from warmloop.runtime.agent import Agent
from warmloop.telemetry.legible import dollars
from warmloop.telemetry.report.page import NEEDS_EXTRA, has_extra, write_report
from warmloop.testing import Emulator, Request
from warmloop.tools.builtin import SEARCH_TOOLS

_EMULATED = "The model is scripted and the tokens are emulated, by the API's cache rules."
_LIVE_COST_LIMIT = 0.50


@dataclass(frozen=True)
class _Column:
    title: str
    requests: Sequence[tuple[str, Usage]]
    """The step that each request led to, and what it used."""
    costs: Mapping[str, float | None]
    """By the name of each task."""


async def emulated(model_name: str | None, report: Path) -> int:
    agent = _agent(model_name)
    print(f"{_EMULATED}\nThe search, the tools and the requests are real. No key is used.\n")
    _introduce(agent)
    conversation = Conversation()

    async def with_search(api: Emulator, prompt: str) -> None:
        async with api.client() as client:
            searching = replace(agent, client=client)
            if prompt == TASK:
                result = await searching.run(prompt, conversation, on_event=_narrate)
                print(f"  answer  {result.text}\n", flush=True)
            else:
                await searching.run(prompt)

    async def with_everything(api: Emulator, prompt: str) -> None:
        async with api.client() as client:
            await replace(agent, client=client, delivery="eager", tools=company()).run(prompt)

    async def with_edited_list(api: Emulator, prompt: str) -> None:
        assert conversation.state.prefix
        async with api.client() as client:
            await run_with_edited_list(client, agent.catalog, conversation.state.prefix, prompt)

    ways = {"warmloop": with_search, "everything loaded": with_everything, "list edited per turn": with_edited_list}
    _print_table([await _measure(title, way) for title, way in ways.items()])
    print(
        "\nwarmloop appends each schema that it finds, so every request reads the last\n"
        "from the cache. Loading everything saves the searches, but carries every schema\n"
        "in every request. Editing the tool list writes the whole conversation again at\n"
        "each discovery; it does well only on short tasks that repeat the same searches.\n"
        "The probe is sent once, and only to an endpoint that isn't Anthropic's own.\n"
    )
    _report(conversation, report, _EMULATED)
    print("To give the task to a real model, on your own key: warmloop demo --live")
    return Exit.OK


async def on_a_real_model(model_name: str | None, report: Path) -> int:
    agent = replace(_agent(model_name), client=client_from_environment(), max_turns=20, max_cost=_LIVE_COST_LIMIT)
    print(f"This calls {one_line(agent.model)} on your key, and stops at ${_LIVE_COST_LIMIT:.2f}.")
    print("The two baselines are left out, as they would cost more.\n")
    _introduce(agent)
    with Display(streaming=False, verbose=True) as display:
        result = await agent.run(TASK, on_event=display.show)
        display.print_answer(result)
    if requests := list(_rows_in(result.conversation)):
        print()
        _print_table([_Column("warmloop", requests, {"this task": result.cost})])
        _report(result.conversation, report, "")
    return exit_code(result.status)


def _agent(model_name: str | None) -> Agent[Any]:
    return Agent(model=model_name or Agent.model, system=SYSTEM, tools=company())


def _introduce(agent: Agent[Any]) -> None:
    print(f"A sample company has {len(agent.catalog)} tools on {len(agent.catalog.directory)} servers. The task:")
    console().print(f"  {TASK}\n", style="bold")


def _narrate(event: Event) -> None:
    match event:
        case ToolsFound():
            print(f'  search  "{event.query}" loads {len(event.loaded)} schemas')
        case CallStarted(call):
            print(f"  call    {call.tool}")


async def _measure(title: str, way: Callable[[Emulator, str], Awaitable[None]]) -> _Column:
    """Each way has an emulator of its own, and so starts on a cold cache."""
    with Emulator(model) as api:
        await way(api, TASK)
        requests, costs = list(map(_row_of, api.requests)), {"this task, on a cold cache": api.cost}
        for name, prompt in LATER_TASKS.items():
            before = api.cost
            await way(api, prompt)
            costs[name] = api.cost - before
    return _Column(title, requests, costs)


def _row_of(request: Request) -> tuple[str, Usage]:
    assert request.response
    return "probe" if request.is_probe else _step(request.response), sum(Usage.iterations(request.usage), Usage())


def _rows_in(conversation: Conversation) -> Iterator[tuple[str, Usage]]:
    for entry in conversation.entries:
        if isinstance(entry, Reply):
            yield _step(entry.message), entry.bill.usage
        elif isinstance(entry, SideRequest):
            yield "probe" if entry.kind == "probe" else "other", entry.bill.usage


def _step(message: Json) -> str:
    names = {block["name"] for block in message["content"] if block["type"] == "tool_use"}
    return "search" if SEARCH_TOOLS["name"] in names else "call" if names else "answer"


def _print_table(columns: Sequence[_Column]) -> None:
    """The first column sets the rows. One that had no need of a step leaves its row blank."""
    heading = partial(console().print, style="bold", soft_wrap=True)
    print("Input tokens for each request: read from the cache, written to it, or uncached")
    heading(_line("", [column.title for column in columns]))
    print(_line("", [_cells("read", "written", "uncached")] * len(columns)))
    waiting = [list(column.requests) for column in columns]
    for step, _ in columns[0].requests:
        print(_line(step, [_counts(rest.pop(0)[1]) if rest[0][0] == step else "" for rest in waiting]))
    heading(_line("total", [_counts(reduce(add, (usage for _, usage in each.requests))) for each in columns]))
    print()
    heading(f"{'Cost, output included':26}" + "".join(f"   {each.title}" for each in columns))
    for task in columns[0].costs:
        print(f"{task:26}" + "".join(dollars(each.costs[task]).rjust(len(each.title) + 3) for each in columns))


def _counts(usage: Usage) -> str:
    return _cells(*map(count, (usage.cache_read_input_tokens, usage.cache_creation_input_tokens, usage.input_tokens)))


def _cells(read: str, written: str, uncached: str) -> str:
    return f"{read:>7}{written:>8}{uncached:>9}"


def _line(label: str, cells: Sequence[str]) -> str:
    return f"{label:6}{' '.join(f'{cell:>24}' for cell in cells)}".rstrip()


def _report(conversation: Conversation, path: Path, note: str) -> None:
    if not has_extra():
        print(NEEDS_EXTRA)
        return
    write_report(conversation, path, note=note)
    print(f"A report of warmloop's run is in {one_line(str(path))}")
