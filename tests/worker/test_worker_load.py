"""No one request, reader, result or tool can cost the worker without bound, or hold up other runs."""

import asyncio
import json
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import anyio.to_thread
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from worker_kit import TOKEN, query, until

from warmloop import ToolCall, tool
from warmloop.conversation.entries import Answer
from warmloop.conversation.events import CallFinished
from warmloop.testing import Say, Use
from warmloop.worker import Worker, limits, pages, shapes, stored_conversations

sqlite_only = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
JSON = {"Content-Type": "application/json"}


@sqlite_only
async def test_a_request_that_is_dear_to_parse_is_refused_unparsed(served):
    many = limits.MAX_JSON_VALUES
    keys = {str(n): 0 for n in range(many)}
    bodies = [{"approvals": keys}, {"content": "a", **keys}, {"content": [{}] * many}, {"content": [1.5] * many}]
    texts = [*map(json.dumps, bodies), "[" * many + "]" * many, '{"a":' * many, '""' * 3 * many]
    async with served() as client:
        for path in ("/v1/runs/none/approvals", "/v1/conversations/c/messages"):
            for text in texts:
                response = await client.post(path, content=text, headers=JSON)
                assert (response.status_code, response.json()["detail"]) == (
                    413,
                    "the body has more than 10000 JSON values",
                )
            assert (await client.post(path, content=texts[0].encode("utf-16"), headers=JSON)).status_code == 400
            for text in ('{"content": [{"type": ' + "[" * 900 + "]" * 900 + "}]}", "[" * 9000 + "]" * 9000, "9" * 5000):
                response = await client.post(path, content=text, headers=JSON)
                assert (response.status_code in (400, 422), len(response.content) < 1000) == (True, True)

        headers = {f"x-{n}": "" for n in range(limits.MAX_HEADERS)}
        assert (await client.get("/v1/runs/none/events", headers=headers)).status_code == 431
        assert (await client.get("/v1/conversations", params={str(n): "" for n in range(1000)})).status_code == 414
        response = await client.get(f"/v1/runs/{'a' * 30_000}")
        assert (response.status_code, len(response.content) < 1000) == (422, True)

        # Within a string, the same characters are only text.
        assert (await client.offer("c", json.dumps(bodies[0]) + "\\")).status_code == 202


def count(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count, inner))


TRICKY = st.text('"\\,[{:a', max_size=5)
VALUES = st.recursive(
    TRICKY | st.integers(), lambda each: st.lists(each, min_size=1) | st.dictionaries(TRICKY, each, min_size=1)
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(VALUES)
def test_values_are_counted_exactly_whatever_strings_hold(value):
    for limit, is_over in ((count(value), False), (count(value) - 1, True)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(limits, "MAX_JSON_VALUES", limit)
            assert limits._has_too_many_values(json.dumps(value).encode()) == is_over


def image(size):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "A" * size}}


def text(words):
    return {"type": "text", "text": words}


def shown(*blocks):
    data = shapes.stored_event(CallFinished(ToolCall("1", "export", {}), blocks, False)).data
    assert len(data.encode()) < shapes.MAX_RESULT_BYTES + 200
    return json.loads(data)["content"], json.loads(data)["truncated"]


def test_an_event_has_as_much_of_a_result_as_fits():
    assert shown(text("Hi"), image(100)) == ([text("Hi"), image(100)], False)
    assert shown(image(200_000), text("A chart.")) == ([text("A chart.")], True)
    for letter in ("x", "😀", "\x01"):
        [start], is_truncated = shown(text(letter * 200_000), text("The end."))
        assert (set(start["text"]), is_truncated) == ({letter}, True)
        assert len(json.dumps(start, ensure_ascii=False).encode()) > 0.9 * shapes.MAX_RESULT_BYTES
    assert shown(*[text("x")] * 20_000)[1]


async def test_a_large_conversation_is_sent_in_small_pieces(served, database, make_agent, api):
    @tool(pinned=True)
    async def export() -> str:
        """Export."""
        return "é" * 500_000

    prompts = [f"{n} " + "😀" * size for n, size in enumerate((1, 30_000, 5000, 1))]
    api.script = lambda turn: Say(f"Done with {turn.prompt[0]}.") if turn.step % 3 == 2 else Use("export", {})
    agent = make_agent(tools=[export], max_result_tokens=100)
    async with served(agent) as client:
        runs = [await client.ending(await client.say("c", each)) for each in prompts]
        events = await client.events(runs[0]["id"])

    async def pieces(path):
        sent, scope = [], {"type": "http", "method": "GET", "path": path, "query_string": b""}

        async def send(message):
            sent.append(message.get("body", b""))

        await worker(scope | {"headers": [(b"authorization", f"Bearer {TOKEN}".encode())]}, anyio.sleep_forever, send)
        return sent

    async with Worker(agent, database=database) as worker:
        stream, detail = await pieces(f"/v1/runs/{runs[0]['id']}/events"), await pieces("/v1/conversations/c")

    assert [each.id for each in events] == list(range(1, len(events) + 1))
    assert [each.data["truncated"] for each in events if each.name == "call_finished"] == [True, True]
    assert max(piece.count(b"event: call_finished") for piece in stream) == 1
    assert max(map(len, detail)) <= pages.PAGE_CHARACTERS + 1
    whole, [log] = shapes.ConversationDetail.model_validate_json(b"".join(detail)), stored_conversations(database)
    blocks = [each.content[0] for each in whole.messages]
    assert [len(each["content"][0]["text"]) for each in blocks if each["type"] == "tool_result"] == [500_000] * 8
    assert [each["text"] for each in blocks if each["type"] == "text"] == [
        said for each in prompts for said in (each, f"Done with {each[0]}.")
    ]
    assert [each.model_dump(mode="json") for each in whole.runs] == runs
    assert (whole.usage, whole.cost) == (log.usage, pytest.approx(log.cost))
    assert {len(each.content[0]["text"]) for each in log.entries if isinstance(each, Answer)} == {500_000}


async def test_a_stream_of_many_pages_has_every_event_once(served, database):
    async with served() as client:
        run = await client.ending(await client.say("c", "hello"))
        query(database, "UPDATE warmloop_events SET number = 301 WHERE name = 'run_finished'")
        query(database, "DELETE FROM warmloop_events WHERE number < 301")
        query(database, "UPDATE warmloop_runs SET last_event = 301")
        texts = ["é" * (4094 + n % 3 - 1 if n > 250 else n) for n in range(1, 301)]
        rows = ", ".join(f"('{run['id']}', {n}, 'text_delta', '\"{each}\"')" for n, each in enumerate(texts, 1))
        query(database, f"INSERT INTO warmloop_events VALUES {rows}")
        assert [each.data for each in await client.events(run["id"])] == [*texts, run]


@sqlite_only
async def test_tools_that_take_every_thread_hold_up_no_other_run(served, make_agent, api):
    loop, released, taken = asyncio.get_running_loop(), threading.Event(), []
    host_pool = ThreadPoolExecutor(1, "host")
    loop.set_default_executor(host_pool)

    def block():
        taken.append(threading.current_thread())
        released.wait()

    @tool
    async def charge(plan: str, step: int) -> str:
        """Ask for more threads than there are."""
        await asyncio.gather(*(run(block) for run in (asyncio.to_thread, anyio.to_thread.run_sync) for _ in range(50)))
        return "charge done"

    @tool
    async def fetch(plan: str, step: int) -> str:
        """Look up a name, as a new connection does."""
        await loop.getaddrinfo("127.0.0.1", 80)
        return await asyncio.to_thread(str, "fetch done")

    async with served(make_agent(tools=[charge, fetch], delivery="reference")) as client:
        try:
            greedy = await client.say("a", "charge")
            hosts_own = loop.run_in_executor(None, block)
            await until(lambda: len(taken) == 32 + 40 + 1)
            assert (await client.ending(await client.say("b", "fetch")))["text"] == "fetch done"
            assert "search_tools" in str(api.requests[-1].body["messages"])
        finally:
            released.set()
        await hosts_own
        assert (await client.ending(greedy))["text"] == "charge done"
        assert sum(each.name.startswith("host") for each in taken) == 1
        await until(lambda: not any(each.is_alive() for each in taken if each.name.startswith("warmloop-run")))


@sqlite_only
async def test_a_deleted_conversation_is_in_no_file(served, tmp_path):
    def files_with_it():
        # In another process: closing a file that SQLite has open in this one would drop its locks.
        return subprocess.run(["grep", "-l", "swordfish", *tmp_path.glob("warmloop.db*")], capture_output=True).stdout

    async with served() as client:
        await client.ending(await client.say("c", "My password is swordfish."))
        assert files_with_it()
        await client.delete("/v1/conversations/c")
        assert not files_with_it()


MOUNTED = """
import ctypes, sys, anthropic, anyio
from warmloop import Agent
from warmloop.worker import Worker

async def main():
    client = anthropic.AsyncAnthropic(api_key="dummy", base_url=sys.argv[1])
    async with Worker(Agent(client=client), database=sys.argv[2]):
        ctypes.CDLL(None).malloc_stats()

anyio.run(main)
"""


@pytest.mark.integration
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc has a heap for each thread")
@sqlite_only
def test_a_mounted_workers_threads_share_one_heap(api, database, monkeypatch):
    monkeypatch.delenv("MALLOC_ARENA_MAX", raising=False)
    done = subprocess.run(
        [sys.executable, "-c", MOUNTED, api.url, database], capture_output=True, text=True, check=True
    )
    assert done.stderr.count("Arena ") == 1
