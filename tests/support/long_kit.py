"""Tools, scripts and views of the emulator's record that the tests of long conversations share."""

import json

from warmloop import Tool
from warmloop.testing import Use

DELIVERIES = ["reference", "dispatch", "eager", "server_bm25", "server_regex"]
SYSTEM = "You keep the records. " * 100  # long enough to be cached by itself


def filler(tokens):
    return "word " * (tokens // 2)


def reader(name, *, description=None, **options):
    """A tool whose result has as many tokens as it is asked for."""

    async def read(arguments):
        return f"{name} says: {filler(arguments.get('tokens', 0))}"

    schema = {"type": "object", "properties": {"tokens": {"type": "integer"}}}
    return Tool(name, description or f"Read the {name}.", schema, read, **options)


TOOLS = [reader(name) for name in ("ledger", "diary", "atlas", "menu")]


def read(name, tokens=0):
    return Use(name, {"tokens": tokens})


def turns(api):
    return [each for each in api.requests if not (each.is_probe or each.is_refresh or each.is_summary)]


def summaries(api):
    return [each for each in api.requests if each.is_summary]


def refreshes(api):
    return [each for each in api.requests if each.is_refresh]


def said(request):
    return json.dumps(request.body["messages"])


def was_read(request):
    return request.usage["cache_read_input_tokens"]


def was_written(request):
    return request.usage["cache_creation_input_tokens"]


def size(request):
    return request.usage["input_tokens"] + was_read(request) + was_written(request)


def ttl(request):
    return request.body["system"][-1]["cache_control"].get("ttl", "5m")


def logged(conversation, kind):
    return [entry for entry in conversation.entries if isinstance(entry, kind)]
