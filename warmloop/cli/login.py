"""`warmloop login` and `warmloop logout`. No other command opens a browser."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from warmloop.cli.exits import Exit
from warmloop.cli.options import Files
from warmloop.cli.terminal import one_line, say
from warmloop.conversation.errors import ConfigError, WarmloopError

if TYPE_CHECKING:
    from warmloop.tools.mcp import McpServer

Scopes = Annotated[tuple[str, ...], Parameter(metavar="SCOPE", show_default=False)]


async def login(server: str, /, *, mcp_config: Files, scope: Scopes = ()) -> int:
    """Log in to a remote MCP server, in a browser.

    Args:
        server: Its name in the file.
        mcp_config: A file of MCP servers, such as .mcp.json. May be repeated.
        scope: Ask for this scope too. May be repeated.
    """
    from warmloop.cli.catalogs import list_tools
    from warmloop.policies.permissions import Permissions
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.mcp.login import log_in

    chosen = _find(server, mcp_config)
    with _oauth_errors_explained(chosen):
        await log_in(chosen, scope)
    catalog = Catalog([chosen])
    if await list_tools(catalog, Permissions()):
        say("The login is stored, but the server's tools could not be listed with it.", "red")
        return Exit.FAULT
    print(f"Logged in to {one_line(server)}, which has {len(catalog):,} tool{'s' * (len(catalog) != 1)}.")
    return Exit.OK


async def logout(server: str, /, *, mcp_config: Files) -> None:
    """Revoke and delete the tokens for an MCP server.

    Args:
        server: Its name in the file.
        mcp_config: A file of MCP servers, such as .mcp.json. May be repeated.
    """
    from warmloop.tools.mcp.login import log_out

    chosen = _find(server, mcp_config)
    with _oauth_errors_explained(chosen):
        revoked = await log_out(chosen)
    if revoked is None:
        print(f"You were not logged in to {one_line(server)}.")
    else:
        fate = "revoked and deleted" if revoked else "deleted here, but the server did not revoke them all"
        print(f"Logged out of {one_line(server)}. The tokens are {fate}.")


def _find(name: str, files: Files) -> McpServer:
    from warmloop.tools.mcp import mcp_servers

    servers = {server.name: server for file in files for server in mcp_servers(file)}
    if not (server := servers.get(name)):
        raise ConfigError(f"there is no MCP server {name!r}; the servers are: {', '.join(servers) or 'none'}")
    if server.command:
        raise ConfigError(f'MCP server {name!r} is a local program, which takes its credentials in "env"')
    if not (server.oauth and server.oauth.needs_user):
        raise ConfigError(f'MCP server {name!r} takes no login: its entry has credentials, or "oauth" is off')
    return server


@contextmanager
def _oauth_errors_explained(server: McpServer) -> Iterator[None]:
    """Turn the SDK's errors into ours, and mute its logs and spans."""
    from mcp.client.oauth import OAuthError, PreRegistrationRequiredError

    from warmloop.tools.mcp.faults import login_cause
    from warmloop.tools.mcp.muting import filter_logs, muted
    from warmloop.tools.mcp.secrets import Secrets

    filter_logs()
    try:
        with muted():
            yield
    except PreRegistrationRequiredError as error:
        raise ConfigError(
            f"{error.issuer} doesn't let clients register themselves. Register one there with the redirect URI "
            'http://localhost:PORT/callback, and add to the entry: "oauth": {"clientId": "...", "callbackPort": PORT}'
        ) from None
    except OAuthError as error:
        cause = Secrets(server, {}).line(login_cause(error, server))
        raise WarmloopError(f"MCP server {server.name!r}: {cause}") from None
