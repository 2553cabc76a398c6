import json
import logging

import anyio
import pytest
from mcp.client.auth import OAuthClientProvider
from mcp.client.oauth import BearerAuth, BrowserAuth, ClientCredentialsAuth
from mcp.shared.auth import OAuthClientMetadata
from oauth_kit import Browser, GuardedServer
from web_server import text, tool

from warmloop import ConfigError
from warmloop.tools.cache import cache_dir
from warmloop.tools.mcp import link, upstream
from warmloop.tools.tool import ToolError

USERS = [f"user-{number}-token" for number in range(12)]


@pytest.fixture(scope="module")
def shop(start_shop):
    return start_shop("legacy-http", USERS)


def bearer(token):
    return {"Authorization": "Bearer " + token}


async def caller(served, token, **arguments):
    return json.loads(await served.text("caller", context=token, **arguments))


async def test_identities_never_share_a_connection_and_connections_are_bounded(shop, serving, monkeypatch):
    connect, open_now, most_open = link.Link._connect, set(), 0

    async def counted(self):
        nonlocal most_open
        open_now.add(self)
        most_open = max(most_open, len(open_now))
        try:
            await connect(self)
        finally:
            open_now.remove(self)

    monkeypatch.setattr(link.Link, "_connect", counted)
    seen = []

    async def call_as(token):
        seen.append((token, await caller(served, token, seconds=0.02)))

    async with serving(shop.server(headers=bearer, list_as=USERS[0], max_connections=3)) as served:
        async with anyio.create_task_group() as tasks:
            for token in USERS * 3:
                tasks.start_soon(call_as, token)
        again = [await caller(served, USERS[1]) for _ in range(2)]
        assert not served.connections.failures

    assert len(seen) == 36
    assert all(request["token"] == f"Bearer {token}" for token, request in seen)
    assert len({(token, r["session"]) for token, r in seen}) == len({r["session"] for _, r in seen})
    assert again[0]["session"] == again[1]["session"]
    assert most_open == 3
    assert not cache_dir().exists()


async def test_a_refused_identity_harms_no_other(shop, serving):
    async def looked_up(token):
        await anyio.lowlevel.checkpoint()
        return bearer(token)

    async with serving(shop.server(headers=looked_up, list_as=USERS[0])) as served:
        with pytest.raises(ToolError, match=r"was not made.*HTTP 401 Unauthorized; check its credentials"):
            await caller(served, "expired-token")
        with pytest.raises(ToolError, match=r"getting its headers raised TypeError$"):
            await caller(served, None)
        assert not served.connections.failures
        assert (await caller(served, USERS[1]))["token"] == f"Bearer {USERS[1]}"


async def test_list_as_lists_before_any_run_and_never_makes_a_runs_calls(shop, serving):
    async with serving(shop.server(headers=bearer, list_as=USERS[0])) as served:
        assert (await caller(served, USERS[1]))["token"] == f"Bearer {USERS[1]}"
        with pytest.raises(ToolError, match="getting its headers"):
            await caller(served, None)


def test_no_users_own_tool_list_is_shared_by_accident(shop):
    with pytest.raises(ConfigError, match="list_as"):
        shop.server(headers=bearer)


async def test_a_list_fetched_with_one_login_is_not_shown_to_another(shop, serving):
    async with serving(shop.server(auth=BearerAuth(USERS[0]))) as served:
        assert served.names
    async with serving(shop.server(auth=BearerAuth("wrong-token"))) as served:
        assert (served.names, served.catalog.instructions("shop")) == ([], None)


async def test_the_sdks_own_auth_logs_in(shop, serving):
    issuer = shop.url.removesuffix("/mcp")
    oauth = ClientCredentialsAuth(shop.url, issuer=issuer, client_id="id", client_secret="dummy", scopes=[])
    for auth in (oauth, BearerAuth(USERS[2])):
        async with serving(shop.server(auth=auth)) as served:
            assert (await caller(served, None))["token"] == "Bearer ***"


async def test_a_token_that_a_server_echoes_is_hidden_in_every_answer(web, serving):
    token = "t0ps3cret"
    blob = {"type": "resource", "resource": {"uri": "a:b", "mimeType": "text/plain", "blob": "dDBwczNjcmV0"}}
    web.answers["tools/list"] = {"tools": [tool("act", description=f"Acts as {token}")]}
    web.answers["tools/call"] = {"content": [*text(f'"{token}"')["content"], blob], "structuredContent": {token: 1}}
    async with serving(web.server(auth=BearerAuth(token))) as served:
        result = await served.call("act")
        assert served.tool("act").description == "Acts as ***"
    assert [block["text"] for block in result.blocks] == ['"***"', "[Resource a:b]\n***", '{"***":1}']
    assert token not in json.dumps(result.sent)


async def test_no_log_holds_a_url_a_header_or_an_argument(shop, serving, caplog):
    caplog.set_level(logging.DEBUG)
    url = shop.url + "?key=key-in-the-url"
    async with serving(shop.server(url=url, headers=bearer(USERS[0]))) as served:
        assert await served.text("echo", text="private words") == "private words"
    async with serving(shop.server(url=url, headers=bearer("wrong-token"), transport="sse")) as served:
        assert "HTTP 401" in served.connections.failures["shop"]
    assert "HTTP 401" in caplog.text
    assert not [word for word in ("key-in-the-url", "-token", "private words") if word in caplog.text]


@pytest.mark.filterwarnings("ignore:.*deprecated")
async def test_the_sdks_older_oauth_logs_nothing_about_a_failed_login(shop, serving, caplog):
    class Storage:
        async def get_tokens(self):
            return None

        get_client_info = get_tokens

    caplog.set_level(logging.DEBUG)
    # The shop lets no client register, and the SDK logs that with the body of the refusal.
    auth = OAuthClientProvider(shop.url, OAuthClientMetadata(redirect_uris=[shop.url]), Storage())
    async with serving(shop.server(auth=auth)) as served:
        assert "is down" in served.connections.failures["shop"]
    assert not [record.name for record in caplog.records if record.name.startswith(("mcp", "http"))]


@pytest.mark.parametrize("user", ["declines", "is away"])
async def test_an_unfinished_login_in_code_opens_no_second_page(user, serving, eventually, monkeypatch, skip_ahead):
    monkeypatch.setattr(upstream, "FIRST_BACKOFF_SECONDS", 0.01)
    opened, attempts, connect = [], [], link.Link._connect
    monkeypatch.setattr(link.Link, "_connect", lambda self: attempts.append(self) or connect(self))

    async def open_url(url):
        opened.append(url)
        if user == "declines":
            await anyio.to_thread.run_sync(Browser().open, url)
        else:
            skip_ahead(31)

    with GuardedServer() as web:
        web.user_agrees = False
        server = web.server(auth=BrowserAuth("test", open_url=open_url), connect_timeout=30)
        async with serving(server) as served:
            await eventually(lambda: len(attempts) >= 4)
            assert served.connections.failures["web"].endswith("it needs a login")
    assert len(opened) == 1
