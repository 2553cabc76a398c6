import threading
from types import SimpleNamespace

import pytest

from warmloop import Catalog, Tool
from warmloop.policies.permissions import Permissions
from warmloop.tools import lookup

TOOLS = [Tool("refund_order", "Refund an order.", {"type": "object"}, str)]


async def ran_in_a_thread(catalog, rules=None, **arguments):
    threads = []

    def is_usable(tool):
        threads.append(threading.current_thread())
        return True

    found = await lookup.find(catalog, Permissions(**rules or {}), {"query": "refund", **arguments}, is_usable)
    assert list(found.scores) == TOOLS
    return threading.current_thread() not in threads


async def test_only_a_search_that_builds_the_index_needs_a_thread():
    catalog = Catalog(TOOLS)
    assert [await ran_in_a_thread(catalog) for _ in range(2)] == [True, False]
    catalog.replace("late", [])
    assert await ran_in_a_thread(catalog)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"regex": True}),
        ({}, {"query": "refund " * 50}),
        ({}, {"rules": {"denied": ("mcp__other",)}}),
        ({}, {"rules": {"only": ("refund_order",)}}),
        ({"ranker": lambda query, tools: [1.0]}, {}),
        ({"semantic": SimpleNamespace(name="flat", embed=lambda texts: [[1.0, 0.0]] * len(texts))}, {}),
    ],
)
async def test_a_search_that_may_be_slow_never_holds_up_the_event_loop(options, arguments):
    catalog = Catalog(TOOLS, **options)
    catalog.wait()
    assert await ran_in_a_thread(catalog, **arguments)
