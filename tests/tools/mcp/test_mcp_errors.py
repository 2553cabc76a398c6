"""What the model and the user are told when a call over HTTP fails, and whether it is sent again."""

import gzip
import json

import anyio
import pytest
from mcp.types import jsonrpc_message_adapter
from pydantic import ValidationError
from web_server import LEGACY, MODERN, Reply, error, text

from warmloop.tools.mcp import channel, http
from warmloop.tools.tool import ToolError

LINK = {"mode": "url", "elicitationId": "1", "url": "https://sign-in.test/a", "message": "Link your account"}
ASKS = {"resultType": "input_required", "inputRequests": {"q": {"method": "elicitation/create", "params": LINK}}}
SCOPE = {"WWW-Authenticate": 'Bearer error="insufficient_scope", scope="files:write"'}


async def failure(served):
    with pytest.raises(ToolError) as caught:
        await served.call("act")
    return str(caught.value)


@pytest.mark.parametrize("revision", [LEGACY, MODERN])
@pytest.mark.parametrize(
    ("answer", "said", "may_have_run"),
    [
        (error(-32603, "lost the receipt"), "lost the receipt", True),
        (error(-32603, "lost the receipt", status=400), "lost the receipt", True),
        (error(-32000, "busy", {"retryAfter": 30}), 'busy {"retryAfter":30}', True),
        (error(-32602, "Output validation error"), "Output validation", True),
        (Reply(200, b"{"), "parse", True),
        (Reply(202), "202", True),
        (Reply(408), "HTTP 408", True),
        (error(-32602, "no such day"), "no such day", False),
        (error(-32602, "session_id is not a date", status=400), "session_id is not a date", False),
        (Reply(400, b"blocked by policy", {"Content-Type": "text/plain"}), "blocked by policy", False),
    ],
)
async def test_an_error_is_passed_on_and_the_call_is_sent_once(answer, said, may_have_run, revision, web, serving):
    web.revision, web.answers["tools/call"] = revision, answer
    async with serving(web.server()) as served:
        told = await failure(served)
        assert not served.connections.failures
    assert said in told
    assert ("outcome is unknown" in told, "refused" in told) == (may_have_run, not may_have_run)
    assert len(web.params_of("tools/call")) == 1


async def test_a_lost_session_is_replaced_whatever_words_the_server_has_for_it(web, serving):
    web.revision = LEGACY
    async with serving(web.server()) as served:
        web.sessions.clear()
        assert await served.text("act") == "done"
    assert len(web.params_of("initialize")) == 2


@pytest.mark.parametrize("ping", [lambda _: {}, error(-32601, "No"), error(-32600, "No pings", status=400)])
@pytest.mark.parametrize("words", ["Browser session expired", "Repository is not initialized", "No valid session ID"])
async def test_words_alone_never_send_a_call_again(words, ping, web, serving):
    web.revision = LEGACY
    web.answers |= {"tools/call": error(-32000, words, status=400), "ping": ping}
    async with serving(web.server()) as served:
        assert (await failure(served)).endswith(f"refused the call: it answered HTTP 400 Bad Request: {words}")
    assert [len(web.params_of(method)) for method in ("tools/call", "initialize")] == [1, 1]


@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        (error(-32042, "More is needed", {"elicitations": [LINK]}), LINK["url"]),
        (ASKS, LINK["url"]),
        (Reply(403, headers=SCOPE), "the scope files:write"),
        (Reply(429, headers={"Retry-After": "90"}), "wait 90 s"),
        (Reply(503, headers={"Retry-After": "Fri, 01 Jan 2100 00:00:00 GMT"}), " s before the next try"),
    ],
)
async def test_a_remedy_reaches_the_model_and_the_user(answer, remedy, web, serving, caplog):
    web.answers["tools/call"] = answer
    async with serving(web.server()) as served:
        assert remedy in await failure(served)
    assert remedy in caplog.text


async def test_a_server_that_asks_for_a_wait_is_left_alone_that_long(web, serving, skip_ahead, eventually):
    web.answers["server/discover"] = web.answers["initialize"] = Reply(429, headers={"Retry-After": "40"})
    async with serving(web.server()) as served:
        assert "wait 40 s" in served.connections.failures["web"]
        del web.answers["server/discover"]
        await anyio.sleep(0.05)
        skip_ahead(5)
        await anyio.sleep(0.2)
        assert len(web.params_of("server/discover")) == 1
        skip_ahead(35)
        await eventually(lambda: served.names)


@pytest.mark.parametrize("status", [200, 401, 500])
async def test_the_size_limit_counts_a_body_after_decompression(status, web, serving, monkeypatch):
    monkeypatch.setattr(http, "MAX_MESSAGE_BYTES", 1 << 20)

    def zipped(params):
        result = {"jsonrpc": "2.0", "id": web.received[-1]["id"], "result": text("x" * params["arguments"]["size"])}
        is_large = params["arguments"]["size"] > 5
        body = gzip.compress(json.dumps(result).encode())
        return Reply(status if is_large else 200, body, {"Content-Encoding": "gzip"})

    web.answers["tools/call"] = zipped
    async with serving(web.server()) as served:
        with pytest.raises(ToolError, match="it sent a message of over 1 MB"):
            await served.call("act", size=2 << 20)
        assert await served.text("act", size=5) == "xxxxx"


@pytest.mark.parametrize("event", ['{"jsonrpc": "2.0", "id": 7, "result": {"cut', '{"jsonrpc": "2.0", "id": 7}'])
async def test_an_event_that_the_sdk_cant_read_fails_its_request(event, monkeypatch):
    monkeypatch.setattr(channel, "UNREADABLE_GRACE_SECONDS", 0)
    with pytest.raises(ValidationError) as unreadable:
        jsonrpc_message_adapter.validate_json(event)
    stream = channel.Channel()
    async with stream.open():
        await stream.deliver(channel._rejected_text(unreadable.value))
        assert (await stream.received.receive()).message.id == 7


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
@pytest.mark.parametrize("answer", [error(-32042, "More", {"elicitations": [LINK]}), Reply(403, LINK["url"].encode())])
async def test_a_remedy_for_a_failed_connection_reaches_the_user(method, answer, web, serving):
    web.revision, web.answers[method] = LEGACY, answer
    async with serving(web.server()) as served:
        assert LINK["url"] in served.connections.failures["web"]
