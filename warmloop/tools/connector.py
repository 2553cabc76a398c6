"""MCP servers that the API connects to. Their tools run past our gate, so only allowed ones are enabled."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.policies.permissions import Permissions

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

    def server(self) -> Json:
        """Its entry in `mcp_servers`. This holds secrets, so it never enters a log."""
        token = {"authorization_token": self.authorization_token} if self.authorization_token else {}
        return {"type": "url", "name": self.name, "url": self.url, **token}

    def toolset(self, permissions: Permissions, may_defer: bool) -> Json:
        all_allowed, allowed = self._named_by(permissions.allowed)
        all_denied, denied = self._named_by(permissions.denied)
        all_denied = all_denied or permissions.denies_server(self.name)

        def config(given: Json, enabled: bool) -> Json:
            kept = {key: value for key, value in given.items() if may_defer or key != "defer_loading"}
            return kept | {"enabled": enabled and not all_denied and given.get("enabled", True)}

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

    def _named_by(self, rules: tuple[str, ...]) -> tuple[bool, set[str]]:
        """Whether the rules cover the whole server, and which tools they name."""
        head = f"mcp__{self.name}__"
        whole = any(rule in (head[:-2], f"{head}*") for rule in rules)
        for rule in rules:
            fixed, star, rest = rule.partition("*")
            may_match = star and (fixed.startswith(head) or head.startswith(fixed))
            if may_match and (rest or len(fixed) > len(head)):
                raise ConfigError(
                    f"the rule {rule!r} can't be applied to the connector {self.name!r}, whose tools we never "
                    "see; name the whole server, or each tool"
                )
        return whole, {rule.removeprefix(head) for rule in rules if rule.startswith(head) and "*" not in rule}
