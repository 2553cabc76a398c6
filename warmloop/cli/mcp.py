"""`warmloop mcp`. Its stdout belongs to the client. A config that lists the proxy itself is an error, not a loop."""

import os
import signal
from dataclasses import replace
from pathlib import Path

import anyio

from warmloop.cli.options import File, Files, Folders, Rules
from warmloop.cli.terminal import say
from warmloop.conversation.encoding import digest
from warmloop.conversation.errors import ConfigError
from warmloop.policies.permissions import Permissions, read_rules

_SERVED_ABOVE = "WARMLOOP_MCP_ANCESTORS"


def mcp(
    *,
    mcp_config: Files = (),
    skills: Folders = (),
    allow: Rules = (),
    deny: Rules = (),
    list_found: bool = False,
    semantic: bool = False,
    profile: File = None,
) -> None:
    """Put many MCP servers behind one that searches them, over stdio.

    Args:
        mcp_config: A file of MCP servers, such as .mcp.json. May be repeated.
        skills: A folder of Agent Skills, which need no --allow. May be repeated.
        allow: Let these tools run, as in `'mcp__git__*'`. No others do. May be repeated.
        deny: Neither find nor run these tools. May be repeated.
        list_found: Add found tools to the client's list. Each addition may cost the client its prompt cache.
        semantic: Rank with embeddings too. Needs the semantic extra.
        profile: A file from `warmloop tools learn`, whose queries help to find tools.
    """
    from warmloop.tools import skill
    from warmloop.tools.catalog import Catalog
    from warmloop.tools.mcp import mcp_servers
    from warmloop.tools.mcp.proxy import Proxy
    from warmloop.tools.profile import Profile

    if not (mcp_config or skills):
        raise ConfigError("say what to serve with --mcp-config or --skills")
    permissions = Permissions(read_rules(allow), read_rules(deny))
    lineage = _lineage(mcp_config) if mcp_config else {}
    servers = [
        replace(server, env={**server.env, **lineage}) if server.command else server
        for path in mcp_config
        for server in mcp_servers(path)
    ]
    proxy = Proxy(
        Catalog([*servers, *skill.skills(*skills)], semantic=semantic),
        permissions,
        list_found=list_found,
        profile=Profile.load(profile) if profile else None,
    )
    if servers and not allow:
        say("warning: tools can be found but not called, since there is no --allow rule", "yellow")
    # A read of stdin can't be cancelled. Dying is safe, since each server's watchdog then stops it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(proxy.serve_stdio)


def _lineage(configs: tuple[Path, ...]) -> dict[str, str]:
    """Tell our servers which configs the proxies above them serve. A proxy that finds its own among those stops."""
    above, own = os.environ.get(_SERVED_ABOVE, "").split(), digest([str(path.resolve()) for path in configs])
    if own in above:
        raise ConfigError(f"{configs[0]} lists the proxy that serves it; move the other servers to a file of their own")
    return {_SERVED_ABOVE: " ".join([*above, own])}
