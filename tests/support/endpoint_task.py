"""One task with three discoveries, for any endpoint and any catalog."""

from collections import Counter

import pytest

from warmloop import Tool
from warmloop.conversation.entries import SideRequest, StepDown
from warmloop.testing import Say, Use

NEEDS = {"refund_order": "refund an order", "post_message": "post a message", "close_ticket": "close a ticket"}
SCRIPT = [*(Use(name, {"id": 1}, query=need) for name, need in NEEDS.items()), Say("Done")]


class Task:
    """The three tools that the script needs, among others. `calls` counts how often each one ran."""

    def __init__(self, others=None):
        self.calls = Counter()
        others = [self._tool(f"gauge_{n}", f"read gauge {n}") for n in range(60)] if others is None else others
        self.tools = [*others, *(self._tool(name, need) for name, need in NEEDS.items())]

    def _tool(self, name, need):
        async def handler(arguments):
            self.calls[name] += 1
            return "ok"

        identifier = {"type": "integer", "description": "The number that the record was given. " * 12}
        return Tool(name, f"Use it to {need}.", {"type": "object", "properties": {"id": identifier}}, handler)

    def assert_done(self, result, times=1):
        assert (result.status, result.text) == ("completed", "Done")
        assert self.calls == dict.fromkeys(NEEDS, times)


def delivery(result):
    return result.conversation.state.prefix.delivery


def losses(result):
    return {entry.feature: entry.evidence for entry in result.conversation.entries if isinstance(entry, StepDown)}


def side_requests(result, kind):
    return [entry for entry in result.conversation.entries if isinstance(entry, SideRequest) and entry.kind == kind]


def probes(api):
    return [request for request in api.requests if request.is_probe]


def turns(api, result):
    """The requests of a conversation that were answered."""
    return [request for request in api.requests if request.conversation == result.conversation.id and request.usage]


def mixed_catalog(dataset):
    """853 real tools, or where the data sets are absent, `None`, for the task's own."""
    try:
        rows = dataset("catalogs/mixed-850")
    except pytest.skip.Exception:
        return None
    return [Tool(row["name"], row["description"], row["input_schema"], str, server=row["server"]) for row in rows]
