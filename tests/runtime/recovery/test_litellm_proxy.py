"""The task through a real LiteLLM proxy, which is installed in an environment of its own on first use."""

import json
import socket
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest
from anthropic import AsyncAnthropic
from endpoint_task import SCRIPT, Task, delivery, losses, mixed_catalog, side_requests
from responses_upstream import prompt_of, responses_upstream

from warmloop import Agent
from warmloop.runtime.api import knowledge
from warmloop.runtime.recovery.doctor import diagnose_endpoint
from warmloop.testing import Emulator, Fault, assert_extends

pytestmark = pytest.mark.integration

VERSION = "1.108.22"
HOME = Path(__file__).parents[3] / ".integration" / f"litellm-{VERSION}"
KEY = "sk-dummy-0123456789abcdef0123456789"
# Without these, LiteLLM fetches its tables from the network.
BUNDLED = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


def install():
    if not (HOME / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", HOME], check=True)
        subprocess.run([HOME / "bin/pip", "install", "--quiet", f"litellm[proxy]=={VERSION}"], check=True)
        (HOME / "ready").touch()
    return HOME / "bin/litellm"


def wait_until_live(url, process, log):
    deadline = time.monotonic() + 180
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return httpx2.get(f"{url}/health/liveliness", trust_env=False).raise_for_status()
        except httpx2.TransportError:
            time.sleep(0.25)
    pytest.fail(f"LiteLLM did not start:\n{log.read_text()[-3_000:]}")


@pytest.fixture(scope="module")
def proxy(tmp_path_factory):
    program, folder = install(), tmp_path_factory.mktemp("litellm")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with Emulator(SCRIPT, thinking=True) as claude, responses_upstream() as openai:
        routes = [
            ("anth", "anthropic/claude-opus-5", claude.url),
            ("az", "azure_ai/claude-opus-5", f"{claude.url}/anthropic"),
            ("oai", "openai/gpt-4.1", openai.url),
            ("spread", "anthropic/claude-opus-5", claude.url),
            ("spread", "azure_ai/claude-opus-5", f"{claude.url}/anthropic"),
        ]
        config = {
            "model_list": [
                {"model_name": alias, "litellm_params": {"model": model, "api_base": url, "api_key": "dummy"}}
                for alias, model, url in routes
            ],
            "router_settings": {"optional_pre_call_checks": ["session_affinity"]},
            "litellm_settings": {"telemetry": False},
            "general_settings": {"master_key": KEY},
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        environment = {f"LITELLM_LOCAL_{table}": "True" for table in BUNDLED} | {
            "HOME": str(folder),
            "PATH": "/usr/bin:/bin",
            "ANTHROPIC_API_BASE": claude.url,
            "OPENAI_BASE_URL": openai.url,
        }
        command = [program, "--config", "config.yaml", "--host", "127.0.0.1", "--port", str(port)]
        url, log = f"http://127.0.0.1:{port}", folder / "log"
        with (
            log.open("w") as output,
            subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output) as process,
        ):
            try:
                wait_until_live(url, process, log)
                yield SimpleNamespace(url=url, claude=claude, openai=openai)
            finally:
                process.kill()


@pytest.fixture
async def client(proxy):
    proxy.claude.requests.clear()
    proxy.claude.faults.clear()
    async with AsyncAnthropic(base_url=proxy.url, api_key=KEY) as client:
        yield client
    knowledge._known.clear()


@pytest.fixture
def task(dataset):
    return Task(mixed_catalog(dataset))


def answered(proxy):
    return [request for request in proxy.claude.requests if request.usage and not request.is_probe]


@pytest.mark.parametrize("route", ["anth", "az"])
async def test_a_route_to_claude_keeps_references_and_the_cache(proxy, client, task, route):
    result = await Agent(tools=task.tools, client=client, model=route).run(f"Go by {route}")

    task.assert_done(result)
    assert (delivery(result), losses(result)) == ("reference", {})
    assert_extends(*answered(proxy))
    assert all(request.usage["cache_read_input_tokens"] for request in answered(proxy)[1:])
    assert result.cost == pytest.approx(sum(request.cost for request in proxy.claude.requests))


async def test_server_search_passes_through(proxy, client, task):
    result = await Agent(tools=task.tools, client=client, model="anth", delivery="server_bm25").run("Search there")

    task.assert_done(result)
    assert (delivery(result), losses(result)) == ("server_bm25", {})


async def test_a_conversation_stays_on_one_backend_of_a_spread_alias(proxy, client, task):
    agent = Agent(tools=task.tools, client=client, model="spread")
    for number in range(3):
        proxy.claude.requests.clear()
        await agent.run(f"Conversation {number}")
        assert len({request.path for request in answered(proxy)}) == 1


async def test_the_doctor_finds_nothing_missing_on_a_route_to_claude(client):
    checkup = await diagnose_endpoint(Agent(client=client, model="anth"), timeout=60)

    assert [check for check in checkup.features + checkup.assumptions if check.holds is False] == []
    assert (checkup.model, checkup.delivery) == ("claude-opus-5", "reference")


async def test_a_wrapped_refusal_from_foundry_is_read(proxy, client, task):
    proxy.claude.faults.add(Fault.REJECT_SERVER_SEARCH)
    result = await Agent(tools=task.tools, client=client, model="az", delivery="server_bm25").run("Search on Azure")

    task.assert_done(result)
    assert delivery(result) == "reference"
    assert "tool_search_server not supported" in losses(result)["server_search"]


async def test_a_route_to_openai_gets_the_dispatcher(proxy, client, task):
    agent = Agent(tools=task.tools, client=client, model="oai")
    first = await agent.run("Go")
    sent = proxy.openai.bodies[len(side_requests(first, "probe")) :]
    second = await agent.run("Again")

    task.assert_done(second, times=2)
    assert delivery(first) == delivery(second) == "dispatch"
    assert "deferred tools are" in losses(first)["deferral"]
    # The second probe rules out a long prompt of the gateway's own.
    assert (len(side_requests(first, "probe")), side_requests(second, "probe")) == (2, [])
    assert all(len(body["tools"]) == 3 for body in sent)
    assert all(prompt_of(later).startswith(prompt_of(earlier)) for earlier, later in pairwise(sent))
    assert first.usage.cache_read_input_tokens > 0
    assert (first.usage.cache_creation_input_tokens, first.cost) == (0, None)
