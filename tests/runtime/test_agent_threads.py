"""Repairing a schema can take milliseconds, and a catalog has thousands. The event loop leaves that to a thread."""

import threading

import pytest

from warmloop import Catalog
from warmloop.testing import Say, Search
from warmloop.tools import tool as tool_module


@pytest.fixture
def repairs(monkeypatch):
    """The thread in which each tool's schema was repaired."""
    threads, repair = [], tool_module.WireTool

    def watched(*arguments):
        threads.append(threading.current_thread())
        return repair(*arguments)

    monkeypatch.setattr(tool_module, "WireTool", watched)
    return threads


@pytest.fixture
def agent(make_agent, shop):
    catalog = Catalog([shop.tool("refund_order")])
    catalog.wait()
    return make_agent(tools=catalog, delivery="dispatch")


async def test_a_search_repairs_nothing_on_the_event_loop(api, agent, repairs):
    api.script = [Search("refund"), Say("Done")]
    await agent.run("Go")
    [thread] = repairs
    assert thread is not threading.current_thread()


async def test_an_overview_repairs_nothing_on_the_event_loop(agent, repairs):
    assert (await agent.overview()).unloaded == ("refund_order",)
    [thread] = repairs
    assert thread is not threading.current_thread()
