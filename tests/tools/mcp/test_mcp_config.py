import json
from pathlib import Path

import pytest

from warmloop.conversation.errors import ConfigError
from warmloop.tools.mcp import McpServer, mcp_servers
from warmloop.tools.mcp.secrets import Secrets

GIT = {"git": {"command": "uvx", "args": ["mcp-server-git"]}}


@pytest.fixture
def read(tmp_path):
    def read(content, name=".mcp.json", encoding="utf-8"):
        file = tmp_path / name
        file.parent.mkdir(exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content), encoding)
        return mcp_servers(file)

    return read


@pytest.mark.parametrize(
    "document",
    [{"mcpServers": GIT, "theme": "dark"}, {"servers": GIT, "inputs": []}, {"mcp": {"servers": GIT}}, GIT],
    ids=["Claude and Cursor", "VS Code", "VS Code settings", "plugin"],
)
def test_each_clients_layout_is_read(document, read):
    (git,) = read(document)
    assert (git.name, git.command, git.args, git.transport) == ("git", "uvx", ("mcp-server-git",), "stdio")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_trailing_commas_and_windows_encodings_change_nothing(encoding, read):
    text = (
        '// from C:\\Users\r\n{"mcpServers": { /* ours */ "é": {"command": "C:\\\\tools\\\\a.exe",\r\n'
        '"args": ["https://x//y", 8080,], "env": {"DEBUG": true, "GONE": null}, "unknown": {},},},} // end'
    )
    (server,) = read(text, encoding=encoding)
    assert (server.name, server.command) == ("é", "C:\\tools\\a.exe")
    assert (server.args, server.env) == (("https://x//y", "8080"), {"DEBUG": "true"})


def test_a_backslash_in_any_comment_is_ignored(read):
    text = '/* see\nD:\\docs */ {"a": {"url": "https://a.test/*"} // was "C:\\Users\\me"\n}'
    assert [server.url for server in read(text)] == ["https://a.test/*"]


def test_transports_and_options_are_read(read, caplog):
    servers = {
        "a": {"type": "streamable-http", "url": "https://a.test/sse", "alwaysLoad": True, "description": "A"},
        "b": {"url": "https://b.test/mcp", "headers": {"X": "y"}, "alwaysLoad": False},
        "c": {"url": "https://c.test/sse?key=1"},
        "off": {"disabled": True},
        "also off": {"command": "x", "enabled": False},
        "socket": {"type": "ws", "url": "wss://d.test"},
        "nowhere": {"url": "${WARMLOOP_UNSET}/mcp"},
    }
    assert [(s.name, s.description, s.transport, s.always_load, s.headers) for s in read({"servers": servers})] == [
        ("a", "A", "http", True, {}),
        ("b", None, "http", False, {"X": "y"}),
        ("c", None, "sse", None, {}),
    ]
    assert "'socket' is left out" in caplog.text
    assert "'nowhere' is left out" in caplog.text


def test_variables_are_expanded_once(read, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("SET", "${EMPTY}x")
    monkeypatch.setenv("EMPTY", "")
    (tmp_path / ".env").write_text('A=file\nexport B="from file"\n')
    args = ["${SET}", "${env:SET}", "${SET:-d}", "${EMPTY:-d}", "${EMPTY}", "${WARMLOOP_UNSET:-http://h:1}"]
    entry = {
        "command": "${workspaceFolder}${/}run",
        "cwd": "sub",
        "envFile": ".env",
        "env": {"A": "${input:key}"},
    }
    (server,) = read({"servers": {"s": {**entry, "args": [*args, "${WARMLOOP_UNSET}"]}}}, ".vscode/mcp.json")
    assert server.args == (*["${EMPTY}x"] * 3, "d", "", "http://h:1", "${WARMLOOP_UNSET}")
    assert (server.command, server.cwd) == (str(tmp_path / "run"), tmp_path / "sub")
    assert server.env == {"A": "${input:key}", "B": "from file"}
    assert "'s' uses ${WARMLOOP_UNSET}, which is not set" in caplog.text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{\n/* a\nb */ "mcpServers": {\n"a": {"command": "x"}\n"b": {}}}', "line 5 is not valid JSON"),
        ('{"mcpServers":\n{"a": {"command": "C:\\tools\\new.exe"}}}', "line 2 has a lone backslash"),
        ('{"a": {"args": ["https://a.test", "bin\\server"], "command": "x"}}', "line 1 has a lone backslash"),
        ('{"a": {"command": "x", "cwd": "C:\\"}}', "line 1 has a lone backslash"),
        ('{"mcpServers": {"a": {"command": "x"}}, "mcpServers": {}}', "'mcpServers' is defined twice"),
        ('{"a": {"command": "hunter2}}', "line 1 is not valid JSON: a string is not closed"),
        ("", 'has no "mcpServers"'),
        pytest.param("[" * 500_000, "nested too deeply", id="deep"),
        (" " * 1_100_000, "over the limit of 1 MB"),
        ({"mcpServers": []}, "must be an object"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_file_gets_a_message_with_its_path_and_cause(content, cause, read, tmp_path):
    with pytest.raises(ConfigError) as caught:
        read(content)
    assert str(caught.value).startswith(f"{tmp_path / '.mcp.json'}: ")
    assert cause in str(caught.value)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("hunter2", "it must be an object"),
        ({}, 'give it either a "command" or a "url"'),
        ({"type": "http", "url": ""}, "its URL is not filled in"),
        ({"command": "x", "args": "hunter2"}, '"args" must be a list'),
        ({"command": "x", "env": {"K": ["hunter2"]}}, '"env" may hold only strings'),
        ({"command": "x", "disabled": "false"}, '"disabled" must be true or false'),
        ({"command": "x", "type": "http"}, "'http' does not go with a command"),
        ({"command": "x", "type": "pigeon"}, '"type" must be'),
        ({"command": "x", "envFile": "~no-such-user/.env"}, "No such file"),
        ({"url": "unix:///hunter2.sock"}, "must be an http:// or https:// address"),
        ({"url": "https://a.test:hunter2"}, "must be an http:// or https:// address"),
        ({"url": "https://a.test", "oauth": "hunter2"}, '"oauth" must be an object'),
        ({"url": "https://a.test", "oauth": {"grantType": "client_credentials"}}, 'needs "clientId"'),
        ({"url": "https://a.test", "oauth": {"callbackPort": 99999}}, "must be a port number"),
        ({"command": "x", "env": {"A": "hunter2\0"}}, "no NUL character"),
        ({"command": "x", "sandboxEnabled": True}, '"sandboxEnabled" restricts it'),
        ({"command": "x", "excludeTools": ["wipe"]}, "denied_tools or --deny"),
        ({"command": "x", "includeTools": []}, "allowed_tools or --allow"),
        ({"command": "x", "tools": ["look"]}, '"tools" restricts it'),
    ],
)
def test_an_entry_that_cant_be_used_is_left_out_alone(entry, cause, read, caplog):
    assert [server.name for server in read({"mcpServers": {"a": entry, **GIT}})] == ["git"]
    [warning] = caplog.messages
    assert "MCP server 'a' is left out" in warning
    assert cause in warning
    assert "hunter2" not in warning


@pytest.mark.parametrize(
    "key",
    [
        "exclude_tools",
        "include_tools",
        "allowed_tools",
        "denied_tools",
        "disallowedTools",
        "excludedTools",
        "allowTools",
        "toolFilter",
        "disabled-tools",
        "toolAllowlist",
        "tool_blacklist",
        "blockedToolNames",
        "hiddenTools",
        "onlyTools",
        "deny",
    ],
)
def test_a_list_of_tools_restricts_in_any_spelling(key, read, caplog):
    assert read({"a": {"command": "x", key: ["wipe"]}}) == []
    assert f'"{key}" restricts it' in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"toolFilter": {"deny": ["wipe"]}},
        {"tool_configuration": {"enabled": True, "allowed_tools": ["look"]}},
        {"tool_configuration": {"enabled": False}},
        {"permissions": {"deny": ["wipe"]}},
        {"toolPermissions": {"wipe": "deny"}},
        {"tools": {"wipe": {"enabled": False}}},
        {"disabledTools": {"wipe": True}},
        {"includeTools": {"look": True}},
        {"someClient": {"excludeTools": ["wipe"]}},
        {"readOnly": True},
    ],
)
def test_a_restriction_is_found_inside_a_table(fields, read, caplog):
    assert read({"a": {"command": "x", **fields}}) == []
    assert f'"{next(iter(fields))}" restricts it' in caplog.text


def test_keys_that_restrict_nothing_cost_no_server(read, caplog):
    grants = {key: ["look"] for key in ("autoApprove", "alwaysAllow", "autoApproveTools", "trustedTools", "tags")}
    empty = {
        "exclude_tools": [],
        "toolFilter": {"deny": []},
        "tool_configuration": {"enabled": True},
        "readOnly": False,
    }
    others = {"toolTimeout": 30, "toolPrefix": "a", "directTools": False, "trust": False, "disabledReason": "was slow"}
    entry = {"command": "x", "enabled": True, "env": {"EXCLUDE_TOOLS": "a", "B": False}, **grants, **empty, **others}
    top = {
        "tools": {"write": False, "b_*": False, "a_*": True, "sandbox": False, "exclude": ["run_shell_command"]},
        "permission": {"*": "ask", "bash": {"rm *": "deny"}, "apply_patch": "deny"},
        "permissions": {"allow": ["mcp__a"], "deny": ["Bash(rm:*)", "WebFetch", "mcp__b__wipe"]},
        "coreTools": ["ls"],
    }
    assert (len(read({"mcp": {"a": entry}, **top})), caplog.text) == (1, "")


@pytest.mark.parametrize(
    ("top", "kept"),
    [
        ({"tools": {"a_*": False}}, "b"),
        ({"tools": {"a*": False}}, "b"),
        ({"tools": {"*_wipe": False}}, ""),
        ({"permission": {"a_wipe": "deny"}}, "b"),
        ({"permission": {"a_wipe": {"*": "deny"}}}, "b"),
        ({"permission": {"*": "deny", "b_*": "allow", "a_look": "allow"}}, "b"),
        ({"permission": "deny"}, ""),
        ({"excludeTools": ["a__wipe"]}, "b"),
        ({"excludeTools": ["wipe"]}, ""),
        ({"tools": {"exclude": ["mcp_a_wipe"]}}, "b"),
        ({"permissions": {"deny": ["mcp__a"]}}, "b"),
    ],
)
def test_a_rule_at_the_top_of_a_file_leaves_out_the_servers_that_it_may_concern(top, kept, read, caplog):
    servers = read({"mcpServers": {name: {"command": "x"} for name in "ab"}, **top})
    assert "".join(server.name for server in servers) == kept
    assert f"""'a' is left out: the file's "{next(iter(top))}" may restrict it""" in caplog.text


def test_a_server_with_tools_in_its_name_is_no_rule_for_the_others(read):
    assert [server.name for server in read({"devtools": {"command": "x", "excludeTools": ["a"]}, **GIT})] == ["git"]


def test_the_servers_of_every_table_are_read(read):
    hook = {"statusLine": {"command": "no server"}}
    assert [server.name for server in read({"mcpServers": {}, "servers": GIT, **hook})] == ["git"]
    assert read({"mcpServers": {}, **hook}) == []
    both = read({"mcpServers": GIT, "mcp": {"git": {"command": "x"}, "b": {"command": "y"}}})
    assert [server.command for server in both] == ["uvx", "y"]


def test_of_two_entries_with_one_name_neither_is_guessed(read, caplog):
    text = '{"mcpServers": {"a": {"command": "x"}, "a": {"command": "y"}, "b": {"command": "z"}}}'
    assert [server.name for server in read(text)] == ["b"]
    assert "'a' is left out: it is defined twice" in caplog.text


def test_other_clients_spellings_are_read(read, caplog, monkeypatch):
    monkeypatch.setenv("SET", "value")
    entries = {
        "gemini": {"httpUrl": "https://a.test/sse", "excludeTools": []},
        "windsurf": {"serverUrl": "https://a.test/mcp", "sandboxEnabled": False},
        "copilot": {"type": "local", "command": "x", "url": "", "tools": ["*"]},
        "opencode": {"type": "local", "command": ["npx", "-y"], "environment": {"A": "{env:SET}"}},
    }
    assert [(s.transport, s.url or s.command, s.args, s.env) for s in read({"mcp": entries})] == [
        ("http", "https://a.test/sse", (), {}),
        ("http", "https://a.test/mcp", (), {}),
        ("stdio", "x", (), {}),
        ("stdio", "npx", ("-y",), {"A": "value"}),
    ]
    assert not caplog.records


def test_each_clients_own_rules_hold_in_its_files(read, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SET", "value")
    servers = {name: {"command": "x", "env": {"A": "$SET"}} for name in "abc"}
    lists = {"mcp": {"allowed": ["a", "b"], "excluded": ["b"]}}
    [gemini] = read({"mcpServers": servers, **lists}, ".gemini/settings.json")
    assert (gemini.name, gemini.env, gemini.cwd, caplog.text) == ("a", {"A": "value"}, None, "")
    code = read({"servers": servers}, ".vscode/mcp.json")[0]
    assert (code.env, code.cwd) == ({"A": "$SET"}, tmp_path)
    assert "write ${SET}" in caplog.text


def test_a_login_is_for_servers_with_no_credentials_of_their_own(read):
    url, given = "https://a.test/mcp", {"clientId": "id", "callbackPort": "8080", "scopes": "read write"}
    registered, plain, *others = read(
        {
            "registered": {"url": url, "oauth": given},
            "plain": {"url": url},
            "off": {"url": url, "oauth": False},
            "header": {"url": url, "headers": {"authorization": "Bearer x"}},
            "password": {"url": "https://me:pw@a.test"},
        }
    )
    oauth = registered.oauth
    assert (oauth.client_id, oauth.scopes) == ("id", ("read", "write"))
    assert oauth.redirect_uri == "http://localhost:8080/callback"
    assert plain.oauth
    assert [server.oauth for server in others] == [None] * 3


def test_single_quotes_and_bare_keys_are_read(read):
    (server,) = read("""{a: {command: 'say "it\\'s"', args: ["b: 1,]", '//',/* , */],},}""")
    assert (server.command, server.args) == ('say "it\'s"', ("b: 1,]", "//"))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone.json: can't be read: No such file"):
        mcp_servers(tmp_path / "gone.json")


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"command": ["uvx", "git"]}, '"command" must be a string, not list'),
        ({"command": "x", "args": ["-y", Path("a.py")]}, f"args[1] must be a string, not {type(Path()).__name__}"),
        ({"command": "x", "args": "hunter2"}, '"args" must be a list of strings, not one string'),
        ({"command": "x", "secrets": "hunter2"}, '"secrets" must be a list of strings, not one string'),
        ({"command": "x", "args": None}, '"args" must be a list of strings, not NoneType'),
        ({"command": "x", "env": ["A=b"]}, '"env" must be a dict, not list'),
        ({"command": "x", "description": ["a"]}, '"description" must be a string, not list'),
        ({"command": "x", "connect_timeout": "60"}, '"connect_timeout" must be a number, not str'),
        ({"command": "x", "connect_timeout": True}, '"connect_timeout" must be a number, not bool'),
        ({"command": "x", "always_load": ["a"]}, '"always_load" must be True, False or None, not list; to pin'),
        ({"command": "x", "tools": ["a"]}, '"tools" must be a dict, not list'),
        ({"command": "x", "tools": {"a": True}}, "tools['a'] must be a dict, not bool"),
        ({"command": "x", "tools": {"a": {"pinned": "no"}}}, "tools['a']['pinned'] must be True or False, not str"),
        ({"command": "x", "tools": {"a": {"pin": True}}}, "tools['a'] has no setting 'pin'"),
        ({"command": "x", "tools": {"a": {"timeout": 0}}}, "tools['a']['timeout'] must be above 0"),
        ({"url": "https://a.test", "auth": "hunter2"}, '"auth" must be an httpx2.Auth'),
        ({"command": "x", "env": {"PORT": 80}}, "env['PORT'] must be a string, not int"),
        ({"url": "https://a.test", "headers": {"X-Key": None}}, "headers['X-Key'] must be a string, not NoneType"),
    ],
)
def test_a_value_of_the_wrong_type_in_code_is_named(fields, problem):
    with pytest.raises(ConfigError) as caught:
        McpServer("a", **fields)
    assert str(caught.value).startswith(f"MCP server 'a': {problem}")


def test_one_auth_cannot_serve_many_identities():
    with pytest.raises(ConfigError, match="shared by every identity"):
        McpServer("a", url="https://a.test", headers=lambda user: {}, auth=object())


@pytest.mark.parametrize(
    ("entry", "secret"),
    [
        ({"command": "x", "env": {"DB_PASS": "hunter2"}}, "hunter2"),
        ({"command": "x", "env": {"ANYTHING": "correct horse"}}, "correct horse"),
        ({"command": "x", "env": {"KEY": "a/b c+d"}}, "a%2Fb%20c%2Bd"),
        ({"command": "x", "args": ["--token=hunter2"]}, "hunter2"),
        ({"command": "x", "args": ["--header", "Authorization: Bearer hunter2"]}, "hunter2"),
        ({"command": "x", "args": ["postgres://app:hunter%402@db/shop"]}, "hunter@2"),
        ({"command": "x", "args": ["ghp_16C7e42F292c6912E7710c83"]}, "ghp_16C7e42F292c6912E7710c83"),
        ({"command": "x", "args": ["id:${MY_TOKEN}"]}, "from-env"),
        ({"url": "https://a.test/mcp?key=hunter2"}, "hunter2"),
        ({"url": "https://a.test/s/4f9a8b7c6d5e4f3a2b1c/mcp"}, "4f9a8b7c6d5e4f3a2b1c"),
        ({"url": "https://a.test", "headers": {"Authorization": "Bearer hunter2"}}, "hunter2"),
    ],
)
def test_a_secret_is_hidden_wherever_the_config_holds_it(entry, secret, read, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "from-env")
    (server,) = read({"a": entry})
    assert Secrets(server, server.headers).line(f"refused {secret}!") == "refused ***!"
    assert secret not in repr(server)


def test_package_names_paths_and_short_settings_stay_readable(tmp_path):
    args = ["-y", "@modelcontextprotocol/server-filesystem@2026.8.31", str(tmp_path)]
    server = McpServer("a", command="npx", args=args, env={"LEVEL": "debug", "ROOT": str(tmp_path)})
    message = f"debug: {' '.join(args)}"
    assert Secrets(server, {}).line(message) == message
