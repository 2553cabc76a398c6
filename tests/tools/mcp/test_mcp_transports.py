import json
import shutil
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from opentelemetry.sdk.trace import TracerProvider

from warmloop.tools.mcp import McpServer
from warmloop.tools.tool import ToolError


@pytest.fixture(scope="module", params=["stdio", "http", "legacy-http", "sse"])
def shop(request, start_shop):
    return start_shop(request.param)


async def test_a_server_is_called_changed_killed_and_called_again(shop, serving, eventually):
    async with serving(shop.server()) as served:
        echo = served.tool("echo")
        assert (echo.id, echo.third_party, echo.read_only) == ("mcp__shop__echo", True, True)
        assert served.catalog.instructions("shop") == "Prices are in cents."
        assert await served.text("echo", text="héllo") == "héllo"
        assert await served.text("echo", text="x" * 1_100_000) == "x" * 1_100_000
        assert json.loads(await served.text("order", region="eu")) == {"region": "eu", "state": "paid"}
        assert (await served.call("echo")).is_error

        with TracerProvider().get_tracer("test").start_as_current_span("call") as span:
            request = json.loads(await served.text("caller"))
        assert f"{span.get_span_context().trace_id:032x}" in request["traceparent"]
        assert (request["revision"] < "2026") == (shop.transport in ("legacy-http", "sse"))

        await served.call("stock", name="refund")
        await eventually(lambda: "refund" in served.names)
        assert await served.text("refund") == "refund"

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: served.call("charge", then="hang"))
            await eventually(lambda: shop.charges)
            tasks.cancel_scope.cancel()
        with pytest.raises(ToolError, match="The outcome is unknown"):
            await served.call("charge", then="die")
        shop.kill()
        if shop.transport != "stdio":
            with pytest.raises(ToolError, match=r"was not made. MCP server 'shop' is down: can't reach 127"):
                await served.call("charge")
            assert "can't reach" in served.connections.failures["shop"]
        assert "refund" in served.names

        shop.start()
        assert await served.text("charge") == "charged"
        assert shop.charges == ["hang", "die", "answer"]
        assert "refund" not in served.names
        assert served.tool("echo") is echo
        assert not served.connections.failures


async def test_a_status_from_a_gateway_says_whether_the_call_may_have_run(shop, serving):
    if shop.transport == "stdio":
        pytest.skip("stdio has no gateway")
    async with serving(shop.server()) as served:
        before = shop.charges
        shop.answer_next_post_with(502)
        with pytest.raises(ToolError, match=r"HTTP 502 Bad Gateway: From the gateway. The outcome is unknown"):
            await served.call("charge")
        assert shop.charges == before

        assert await served.text("echo", text="still here") == "still here"
        for status in (404, 400):
            before = shop.charges
            shop.answer_next_post_with(status)
            if shop.transport == "http" or status == 400:
                with pytest.raises(ToolError, match=f"refused the call: .*HTTP {status} .*: From the gateway"):
                    await served.call("charge")
                assert shop.charges == before
            else:  # the session has expired, so the call goes to a new one
                assert await served.text("charge") == "charged"
                assert shop.charges == [*before, "answer"]


@pytest.mark.skipif(not shutil.which("git"), reason="the git server needs git")
async def test_the_reference_git_and_time_servers_work(serving, tmp_path):
    await anyio.run_process(["git", "init", "-q", str(tmp_path)])
    (tmp_path / "notes.txt").touch()
    programs = Path(sys.executable).parent
    git = McpServer("git", command=str(programs / "mcp-server-git"), args=["--repository", str(tmp_path)])
    time = McpServer("time", command=str(programs / "mcp-server-time"))
    async with serving(git, time) as served:
        assert "notes.txt" in await served.text("git_status", repo_path=str(tmp_path))
        assert json.loads(await served.text("get_current_time", timezone="UTC"))["timezone"] == "UTC"
        assert served.tool("git_status").read_only
        assert not served.tool("git_commit").read_only


def test_importing_the_package_leaves_the_sdk_unimported():
    code = "import sys, warmloop.tools.mcp; print(sorted({'mcp', 'httpx2', 'PIL'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
