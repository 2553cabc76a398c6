"""One client, used from several event loops, threads and processes."""

import asyncio
import gc
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import anthropic
import httpx2
import pytest

from warmloop import Agent, ConfigError, ModelError
from warmloop.runtime.api.pools import separate_by_loop
from warmloop.testing import Emulator, Say
from warmloop.tools.mcp import McpServer

SERVERS = Path(__file__).parents[2] / "servers"

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(autouse=True)
def echo(api):
    api.script = lambda turn: Say(turn.prompt)


class Wrapper(httpx2.AsyncBaseTransport):
    """An application's own transport, which notes the local port of each request."""

    def __init__(self):
        self.inner, self.ports, self.sockets = httpx2.AsyncHTTPTransport(verify=False), [], []

    async def handle_async_request(self, request):
        response = await self.inner.handle_async_request(request)
        stream = response.extensions["network_stream"]
        self.ports.append(stream.get_extra_info("client_addr")[1])
        self.sockets.append(stream.get_extra_info("socket"))
        return response

    async def aclose(self):
        await self.inner.aclose()


@pytest.fixture
def transport():
    return Wrapper()


@pytest.fixture
def agent(api, transport):
    agent = Agent(client=api.client(http_client=httpx2.AsyncClient(transport=transport)), max_retries=0)
    yield agent
    agent.close()


def ask(agent, prompt="Hi"):
    return asyncio.run(agent.run(prompt)).text


def in_child(work):
    """What `work` returns in a forked process."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(work()))
    process.start()
    sender.close()
    try:
        assert receiver.poll(120), "the child hangs"
        return receiver.recv()
    finally:
        process.kill()
        process.join()


@pytest.mark.parametrize("platform", ["anthropic", "foundry", "aws", "mantle", "bedrock", "vertex"])
def test_each_request_is_sent_once_whichever_loop_it_comes_from(api, platform):
    agent = Agent(client=api.client(platform), max_retries=0)
    answers = [ask(agent, "a"), ask(agent, "b"), agent.run_sync("c").text, ask(agent, "d"), agent.run_sync("e").text]
    agent.close()
    assert answers == list("abcde")
    assert len(api.requests) == 5


def test_runs_on_one_loop_share_a_connection_which_closes_with_the_loop(agent, transport):
    async def twice():
        await agent.run("a")
        await agent.run("b")

    asyncio.run(twice())
    asyncio.run(twice())
    assert transport.ports[::2] == transport.ports[1::2]
    assert [each.fileno() for each in transport.sockets] == [-1] * 4


async def test_closing_the_client_closes_its_connections(agent, transport):
    async with agent.client:
        await agent.run("a")
        assert transport.sockets[0].fileno() >= 0
    assert transport.sockets[0].fileno() == -1


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_client_that_the_application_has_used_on_a_loop_that_is_gone(api, agent):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(
        agent.client.messages.count_tokens(model=agent.model, messages=[{"role": "user", "content": "a"}])
    )
    loop.run_until_complete(agent.run("a"))
    loop.close()
    assert (ask(agent, "b"), len(api.requests)) == ("b", 2)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_clients_that_are_dropped_unclosed_cause_no_errors_on_the_loop(api, caplog):
    async def serve():
        for _ in range(2):
            await Agent(client=anthropic.AsyncAnthropic(api_key="dummy", base_url=api.url)).run("Hi")
            gc.collect()
        await Agent(client=api.client()).run("Hi")

    asyncio.run(serve())
    assert [record.getMessage() for record in caplog.records if record.name == "asyncio"] == []


def test_threads_with_their_own_loops_get_their_own_answers(api, agent):
    together = threading.Barrier(4)

    async def chat(name):
        answers = []
        for turn in range(3):
            together.wait(120)
            answers.append((await agent.run(f"{name}{turn}")).text)
        return answers

    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda name: asyncio.run(chat(name)), "abcd"))
    assert answers == [[f"{name}{turn}" for turn in range(3)] for name in "abcd"]
    assert len(api.requests) == 12


def test_a_forked_child_has_its_own_connection_and_leaves_its_parents_alone(agent, transport):
    def work():
        answers = agent.run_sync("child").text, ask(agent, "again")
        asyncio.run(agent.client.close())
        return answers, transport.ports

    agent.run_sync("before")
    answers, (parents, *own) = in_child(work)
    assert answers == ("child", "again")
    assert parents not in own
    assert (agent.run_sync("after").text, transport.ports) == ("after", [parents, parents])


def test_a_forked_child_can_drop_an_agent_that_its_parent_has_run(api):
    agents = [Agent(client=api.client())]
    agents[0].run_sync("before")
    assert in_child(lambda: (agents.clear(), gc.collect(), "dropped")[-1]) == "dropped"
    assert agents[0].run_sync("after").text == "after"
    agents[0].close()


@pytest.mark.parametrize("has_client", [True, False])
async def test_an_open_agent_serves_other_loops_and_processes(api, monkeypatch, has_client):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    async with Agent(client=api.client() if has_client else None, max_retries=0) as agent:
        await agent.run("here")
        assert await asyncio.to_thread(ask, agent, "thread") == "thread"
        assert in_child(lambda: ask(agent, "child")) == "child"
        assert (await agent.run("still here")).text == "still here"
    assert len(api.requests) == 4


async def test_a_forked_child_starts_its_own_servers(api, tmp_path):
    (settings := tmp_path / "settings.json").write_text("{}")
    server = McpServer("rough", command=sys.executable, args=[str(SERVERS / "rough.py"), str(settings)])
    async with Agent(client=api.client(), tools=[server]) as agent:
        await agent.run("here")
        assert in_child(lambda: len(asyncio.run(agent.list_tools()))) == len(await agent.list_tools()) > 0
    assert len((tmp_path / "pids").read_text().split()) == 2


def test_the_aiohttp_transport_gets_a_session_for_each_loop(api):
    pytest.importorskip("aiohttp")
    agent = Agent(client=api.client(http_client=anthropic.DefaultAioHttpClient(trust_env=False)), max_retries=0)
    assert [ask(agent, "a"), ask(agent, "b"), in_child(lambda: ask(agent, "c"))] == list("abc")


def test_a_proxy_and_hooks_stay_in_force_on_every_loop(api):
    hooked = []

    async def hook(request):
        hooked.append(request.url.path)

    # The emulator stands in for the proxy. It is asked for a whole URL, and only a proxy would be.
    http = anthropic.DefaultAsyncHttpxClient(proxy=api.url, verify=False, event_hooks={"request": [hook]})
    client = anthropic.AsyncAnthropic(api_key="dummy", base_url=api.url, http_client=http)
    for _ in range(2):
        with pytest.raises(ModelError, match="Not found: http://"):
            ask(Agent(client=client, max_retries=0))
    assert hooked == ["/v1/messages"] * 2


class Canned(httpx2.AsyncBaseTransport):
    async def handle_async_request(self, request):
        return httpx2.Response(200, json={"content": [{"type": "text", "text": "Hello"}]})


class Connected(Canned):
    async def aclose(self):
        """As a transport of another HTTP library would have."""


def agent_on(transport):
    return Agent(client=anthropic.AsyncAnthropic(api_key="dummy", http_client=httpx2.AsyncClient(transport=transport)))


@pytest.mark.parametrize("transport", [Canned(), httpx2.MockTransport(Canned().handle_async_request)])
def test_a_transport_with_no_connections_works_on_any_loop(transport):
    agent = agent_on(transport)
    assert [ask(agent), ask(agent)] == ["Hello", "Hello"]


def test_connections_of_an_unknown_kind_are_refused_on_a_second_loop():
    agent = agent_on(Connected())
    assert ask(agent) == "Hello"
    with pytest.raises(ConfigError, match="Connected, was first used in another event loop or process"):
        ask(agent)


class GatedServer:
    """A server that answers only once it is told to, and counts the connections that it has."""

    def __init__(self):
        self.opened = self.open = self.waiting = 0
        self.changed, self.gate = asyncio.Condition(), asyncio.Semaphore(0)

    async def serve(self, reader, writer):
        await self._count(opened=1, open=1)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while await reader.readuntil(b"\r\n\r\n"):
                await self._count(waiting=1)
                await self.gate.acquire()
                await self._count(waiting=-1)
                writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()
        await self._count(open=-1)

    async def _count(self, **changes):
        async with self.changed:
            vars(self).update({name: getattr(self, name) + change for name, change in changes.items()})
            self.changed.notify_all()

    async def until(self, fact):
        async with self.changed:
            await self.changed.wait_for(fact)

    async def burst(self, http, requests, at_once):
        async with asyncio.TaskGroup() as tasks:
            for _ in range(requests):
                tasks.create_task(http.get(self.url, timeout=None))
            await self.until(lambda: self.waiting >= at_once)
            for _ in range(requests):
                self.gate.release()


@pytest.fixture
async def server():
    server = GatedServer()
    async with await asyncio.start_server(server.serve, "127.0.0.1", 0, backlog=256) as listener:
        server.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield server


def sharded(most, most_idle):
    limits = httpx2.Limits(max_connections=most, max_keepalive_connections=most_idle, keepalive_expiry=3_600)
    separate_by_loop(http := httpx2.AsyncClient(limits=limits, verify=False, trust_env=False))
    return http


async def test_many_requests_at_once_keep_to_the_applications_limits(server):
    async with sharded(most=70, most_idle=70) as http:
        await server.burst(http, requests=100, at_once=70)
        assert server.opened == 70
    async with sharded(most=2_000, most_idle=10) as http:
        await server.burst(http, requests=70, at_once=70)
        await server.until(lambda: server.open == 10)
        await server.burst(http, requests=10, at_once=10)
        assert server.opened == 140
    await server.until(lambda: not server.open)


async def test_with_the_sdks_limits_a_burst_reuses_the_connections_of_the_last_until_they_expire(server, monkeypatch):
    async with sharded(most=1_000, most_idle=100) as http:
        for _ in range(2):
            await server.burst(http, requests=130, at_once=130)
        assert server.opened == 130
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 7_200)
        monkeypatch.setattr("httpcore2._async.http11.time", later)
        await server.burst(http, requests=1, at_once=1)
        await server.until(lambda: server.open == 1)
    await server.until(lambda: not server.open)


async def test_an_open_agent_follows_a_change_of_its_clients_base_url(api):
    api.script, client = [Say("Old")], api.client()
    with Emulator([Say("New")]) as other:
        async with Agent(client=client) as agent:
            assert (await agent.run("Hello")).text == "Old"
            client.base_url = other.url
            assert (await agent.run("Hello")).text == "New"
