"""A bare agent on the real SDK, so that the emulator is tested without warmloop's runtime."""

import json

import anthropic
import pytest
from emulator_bodies import assistant, body, deferred, define, reference, result, text, user

from warmloop.testing import Emulator, Say

SYSTEM = "You run the support desk of a shop. " * 60
MARKER = {"type": "ephemeral"}
DELIVERIES = ["eager", "reference", "dispatch", "bm25", "regex"]
CATALOG = [define("refund", "Refund an order. " * 40), define("notify", "Notify a channel. " * 40)]
SEARCH = define("search_tools")
BM25 = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}


def hello(turn):
    return Say("Hello")


async def post(client, request, headers=None, path="/v1/messages"):
    return await client.post(path, body=request, cast_to=object, options={"headers": headers or {}})


async def events(client, request):
    """The events of a streamed response, as plain data."""
    kind = anthropic.AsyncStream[object]
    stream = await client.post("/v1/messages", body=request, cast_to=object, stream=True, stream_cls=kind)
    return [event async for event in stream]


async def refusal(request, **settings):
    """A new emulator with these settings, and the error response that it gave to the request."""
    with Emulator(hello, **settings) as api, pytest.raises(anthropic.APIStatusError) as caught:
        await post(api.client(), request)
    return api, caught.value.response


class Chat:
    def __init__(self, client, delivery="eager", session=None, **fields):
        self.client, self.delivery, self.fields = client, delivery, fields
        self.headers = {"x-litellm-session-id": session} if session else {}
        self.messages, self.calls, self.replies = [], [], []

    def tools(self):
        name = f"tool_search_tool_{self.delivery}"
        return {
            "eager": CATALOG,
            "dispatch": [SEARCH, define("call_tool")],
            "reference": [SEARCH, *map(deferred, CATALOG)],
        }.get(self.delivery, [{"type": f"{name}_20251119", "name": name}, *map(deferred, CATALOG)])

    async def send(self):
        messages = json.loads(json.dumps(self.messages))
        messages[-1]["content"][-1]["cache_control"] = MARKER
        request = body(*messages, system=[text(SYSTEM, cache_control=MARKER)], tools=self.tools()) | self.fields
        async with self.client.beta.messages.stream(**request, extra_headers=self.headers) as stream:
            self.replies.append(await stream.get_final_message())
        return self.replies[-1]

    async def say(self, prompt=None):
        if prompt:
            self.messages.append(user(prompt))
        while True:
            reply = await self.send()
            self.messages.append(assistant(*(block.to_dict() for block in reply.content)))
            if reply.stop_reason == "tool_use":
                self.messages.append(user(*(self.run(b) for b in reply.content if b.type == "tool_use")))
            elif reply.stop_reason not in ("pause_turn", "compaction"):
                return "".join(block.text for block in reply.content if block.type == "text")

    def run(self, block):
        if "search" not in block.name:
            wrapped = block.name == "call_tool"
            self.calls.append(tuple(block.input.values()) if wrapped else (block.name, block.input))
            return result(block.id)
        found = [tool for tool in CATALOG if tool["name"] in block.input["query"]]
        if self.delivery == "dispatch":
            lines = [json.dumps(tool, separators=(",", ":")) for tool in found]
            return result(block.id, [text("\n".join(["Found:", *lines]))])
        return result(block.id, [reference(tool["name"]) for tool in found] or "Nothing")
