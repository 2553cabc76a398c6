"""MCP servers that the API connects to. Their tools run past our gate, so only allowed ones are enabled."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.typecheck import check_fields
from warmloop.policies.permissions import Permissions
from warmloop.tools.mcp.secrets import secrets_of
from warmloop.tools.mcp.server import McpServer

BETA = "mcp-client-2025-11-20"


@dataclass(frozen=True)
class Connector:
    """A server for the API's MCP connector. `default_config` and `configs` are those of an `mcp_toolset`."""

    name: str
    url: str = field(repr=False)
    _: KW_ONLY
    authorization_token: str | None = field(default=None, repr=False)
    default_config: Json = field(default_factory=dict)
    configs: Mapping[str, Json] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_fields(self, Connector)
        # Any other name has a second spelling in rules, and a deny rule in that one would be missed.
        if not re.fullmatch(r"[a-zA-Z0-9_-]+", self.name):
            raise ConfigError(f"A connector's name may hold only letters, digits, _ and -, unlike {self.name!r}")
        self._as_server()  # checks the URL

    def server(self) -> Json:
        """Its entry in `mcp_servers`. This holds secrets, so it never enters a log."""
        token = {"authorization_token": self.authorization_token} if self.authorization_token else {}
        return {"type": "url", "name": self.name, "url": self.url, **token}

    def secrets(self) -> set[str]:
        """What to hide in errors and spans, since a gateway may quote the request."""
        return secrets_of(self._as_server(), {})

    def toolset(self, permissions: Permissions, may_defer: bool) -> Json:
        """Its entry in `tools`. Only the API's own search can find a deferred tool, hence `may_defer`."""
        all_allowed, allowed = self._named_by(permissions.allowed)
        _, denied = self._named_by(permissions.denied)
        all_denied = permissions.denies_server(self.name)

        def config(given: Json, permitted: bool) -> Json:
            kept = {key: value for key, value in given.items() if may_defer or key != "defer_loading"}
            wanted = (self.default_config | given).get("enabled", True)
            return kept | {"enabled": bool(wanted) and permitted and not all_denied}

        configs = {
            name: config(self.configs.get(name, {}), (all_allowed or name in allowed) and name not in denied)
            for name in sorted({*self.configs, *allowed, *denied})
        }
        return {
            "type": "mcp_toolset",
            "mcp_server_name": self.name,
            "default_config": config(self.default_config, all_allowed),
            "configs": configs,
        }

    def check(self, permissions: Permissions) -> None:
        """Refuse rules that the toolset can't honour. It is in the prefix, so one run can't narrow it."""
        toolset = self.toolset(permissions, may_defer=False)
        if permissions.only is None or "*" in permissions.only:
            return
        everything, named = self._named_by(permissions.only)
        enabled = {name for name, config in toolset["configs"].items() if config["enabled"]}
        if not everything and (toolset["default_config"]["enabled"] or enabled - named):
            raise ConfigError(
                f"only_tools leaves out tools of the connector {self.name!r}, which the API would still run; "
                f"add 'mcp__{self.name}' to it, or use an agent without that connector"
            )

    def _named_by(self, rules: tuple[str, ...]) -> tuple[bool, set[str]]:
        """Whether the rules cover the whole server, and which tools they name."""
        head = f"mcp__{self.name}__"
        whole = head[:-2] in rules or f"{head}*" in rules
        for rule in rules:
            fixed, star, rest = rule.partition("*")
            may_match = star and (fixed.startswith(head) or head.startswith(fixed))
            if may_match and (rest or len(fixed) > len(head)):
                raise ConfigError(
                    f"the rule {rule!r} can't be applied to the connector {self.name!r}, whose tools we never "
                    "see; name the whole server, or each tool"
                )
        return whole, {rule.removeprefix(head) for rule in rules if rule.startswith(head) and "*" not in rule}

    def _as_server(self) -> McpServer:
        return McpServer(self.name, url=self.url, secrets=[self.authorization_token or ""])
