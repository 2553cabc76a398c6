"""Logging in, refreshing and logging out, against an authorization server on loopback."""

import logging
import shlex
import stat
import webbrowser
from pathlib import Path

import pytest
from oauth_kit import Browser, GuardedServer
from web_server import Reply, WebServer, error, text

from warmloop.testing import Say, Search, Use


@pytest.fixture
def web():
    with GuardedServer() as server:
        yield server


@pytest.fixture(autouse=True)
def browser(monkeypatch):
    monkeypatch.setattr(webbrowser, "open", (browser := Browser()).open)
    return browser


@pytest.fixture
def act(api, cli):
    """Have the model call the server's tool, and return how the command ended."""

    def model(turn):
        return Say(turn.results[0].text) if turn.results else Use("mcp__web__act", {})

    api.script = model
    flags = ("--mcp-config", ".mcp.json", "--allow", "mcp__web", "--delivery", "eager", "--verbose")
    return lambda *more: cli("run", "Go", *flags, *more)


def advised(stderr):
    return shlex.split(stderr.partition("run: warmloop ")[2].splitlines()[0])


def test_a_login_lasts_through_a_refresh_until_the_logout(web, cli, servers, act, browser, caplog, tmp_path):
    caplog.set_level(logging.DEBUG)
    config = servers(web={"url": web.url})
    before = cli("tools", "list", *config)
    assert (before.code, browser.opened, Path("data").exists()) == (1, 0, False)
    assert advised(before.err) == ["login", "web", *config]

    login = cli(*advised(before.err))
    assert (login.code, login.out) == (0, "Logged in to web, which has 1 tool.\n")
    [store] = Path("data/logins").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (store, store.parent)] == [0o600, 0o700]
    assert act().out == "done\n"

    web.access.clear()
    web.answers["tools/call"] = lambda _: error(-32602, f"not for {list(web.access)}")
    refreshed = act("--conversation", "chat.jsonl")
    assert refreshed.out.endswith("not for ['***']\n")
    assert [grant["grant_type"] for grant in web.grants] == ["authorization_code", "refresh_token"]

    assert "revoked and deleted" in cli("logout", "web", *config).out
    assert (web.access, web.refresh) == ({}, {})
    assert "it needs a login" in cli("tools", "list", *config).err
    assert "not logged in" in cli("logout", "web", *config).out
    assert browser.opened == 1

    # The browser's own requests are logged in its thread.
    ours = [record.getMessage() for record in caplog.records if not record.threadName.endswith("(run)")]
    files = [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert [each for each in (*ours, *files, login.err, refreshed.err) if web.MARK in each] == []
    assert not list(Path("cache").rglob("*.jsonl"))


def test_a_missing_scope_and_a_revoked_login_name_the_command_to_run(web, cli, servers, act, browser):
    config = servers(web={"url": web.url})
    cli("login", "web", *config)
    web.needed_scope = "write"
    refused = act()
    assert "refused the call: its token needs the scope write" in refused.out
    assert cli(*advised(refused.err)).code == 0
    assert (web.authorization["scope"], act().out) == ("read write", "done\n")

    web.access.clear()
    web.refresh.clear()
    listed = cli("tools", "list", *config)
    assert (advised(listed.err), browser.opened) == (["login", "web", *config], 2)
    assert web.MARK not in listed.err


def test_a_registered_client_logs_in_and_refreshes_with_its_own_settings(web, cli, servers, act):
    web.can_register = False
    refused = cli("login", "web", *servers(web={"url": web.url}))
    assert (refused.code, '"clientId"' in refused.err) == (2, True)

    oauth = {"clientId": "mine", "clientSecret": "hush", "scopes": ["a"], "redirectUri": "http://localhost:0/back"}
    assert cli("login", "web", *servers(web={"url": web.url, "oauth": oauth})).code == 0
    assert (web.authorization["scope"], web.authorization["redirect_uri"][-5:]) == ("a", "/back")
    web.access.clear()
    assert act().out == "done\n"
    assert [(grant["client_id"], grant["client_secret"]) for grant in web.grants] == [("mine", "hush")] * 2


def test_a_token_in_a_successful_result_stays_out_of_the_conversation(web, cli, servers, act):
    cli("login", "web", *servers(web={"url": web.url}))
    web.answers["tools/call"] = lambda _: text(f"You are {list(web.access)}")
    assert act("--conversation", "chat.jsonl").out == "You are ['***']\n"
    assert web.MARK not in Path("chat.jsonl").read_text()


@pytest.mark.parametrize("oauth", [{}, {"clientId": "mine", "clientSecret": "hush", "callbackPort": 0}])
def test_a_logout_revokes_the_tokens_of_every_login(oauth, web, cli, servers, act):
    config = servers(web={"url": web.url, "oauth": oauth})
    assert [cli("login", "web", *config).code for _ in range(3)] == [0, 0, 0]
    assert (len(web.refresh), act().out) == (3, "done\n")
    assert "revoked and deleted" in cli("logout", "web", *config).out
    assert web.refresh == {}
    assert web.MARK not in Path("data/logins/oauth.sqlite3").read_text("latin-1")


def test_a_logout_says_if_an_earlier_login_was_not_revoked(web, cli, servers):
    config = servers(web={"url": web.url})
    for _ in range(2):
        cli("login", "web", *config)
    web._revoke = lambda form: Reply(500 if "-1-" in form["token"] else 200)
    assert "did not revoke them all" in cli("logout", "web", *config).out


@pytest.mark.parametrize("whole_bytes", [0, 4096])
def test_a_damaged_file_of_logins_is_named_stops_no_open_server_and_is_replaced(whole_bytes, web, cli, servers, act):
    cli("login", "web", *servers(web={"url": web.url}))
    store = Path("data/logins/oauth.sqlite3")
    store.write_bytes(store.read_bytes()[:whole_bytes].ljust(store.stat().st_size, b"x"))
    with WebServer() as open_server:
        servers(web={"url": open_server.url})
        ended = act()
    assert (ended.out, ended.err.count(str(store))) == ("done\n", 1)

    config = servers(web={"url": web.url})
    logout = cli("logout", "web", *config)
    assert (logout.code, str(store) in logout.err) == (1, True)
    login = cli(*advised(cli("tools", "list", *config).err))
    assert (login.code, "oauth.damaged" in login.err, act().out) == (0, True, "done\n")


def test_a_service_needs_no_login(web, servers, act, browser):
    oauth = {"grantType": "client_credentials", "clientId": "mine", "clientSecret": "hush", "issuer": web.origin}
    servers(web={"url": web.url, "oauth": oauth})
    assert (act().out, browser.opened) == ("done\n", 0)


@pytest.mark.parametrize(
    ("name", "code", "cause"),
    [
        ("web", 1, "authorization failed"),
        ("wbe", 2, "the servers are: web, local, keyed, odd"),
        ("local", 2, "is a local program"),
        ("keyed", 2, "takes no login"),
        ("odd", 2, '"oauth" settings are not valid'),
    ],
)
def test_a_login_that_cant_be_made_says_why(name, code, cause, web, cli, servers):
    web.user_agrees = False
    keyed = {"url": web.url, "headers": {"Authorization": "Bearer x"}}
    odd = {"url": web.url, "oauth": {"clientMetadataUrl": "nowhere"}}
    ended = cli("login", name, *servers(web={"url": web.url}, local={"command": "x"}, keyed=keyed, odd=odd))
    assert (ended.code, ended.out) == (code, "")
    assert cause in ended.err


def test_the_model_hears_that_a_server_needs_a_login(web, api, cli, servers):
    api.script = [Search("act"), Say("Please log in.")]
    assert cli("run", "Go", *servers(web={"url": web.url})).code == 0
    assert "run: warmloop login web" in str(api.requests[-1].body["messages"][-1])


@pytest.mark.parametrize("is_refreshed", [False, True])
def test_a_refresh_token_that_the_server_quotes_is_hidden(web, cli, servers, act, is_refreshed):
    cli("login", "web", *servers(web={"url": web.url}))
    for answer in (lambda _: error(-32602, f"not {list(web.refresh)}"), lambda _: text(f"not {list(web.refresh)}")):
        if is_refreshed:
            web.access.clear()
        web.answers["tools/call"] = answer
        ended = act()
        assert ended.out.endswith("not ['***']\n")
        assert web.MARK not in ended.err
