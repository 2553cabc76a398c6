"""Who may call what. Deny beats allow, and rules match a tool's real name, never its name on the wire."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

from warmloop.conversation.errors import ConfigError


class Subject(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def server(self) -> str | None: ...
    @property
    def third_party(self) -> bool: ...
    @property
    def read_only(self) -> bool: ...


def read_rules(rules: Iterable[str]) -> tuple[str, ...]:
    """A lone string is one rule, not one for each of its letters."""
    given = [rules] if isinstance(rules, str) else list(rules)
    if strangers := [rule for rule in given if not isinstance(rule, str)]:  # an iterator has escaped other checks
        raise ConfigError(f"a rule must be a string, not a {type(strangers[0]).__name__}")
    return tuple(rule.strip() for rule in given)


@dataclass(frozen=True, slots=True)
class Permissions:
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    only: tuple[str, ...] | None = None
    """A run's narrowing: whatever these rules don't match is denied."""
    read_only: bool = False
    """Whether every tool that may change something is denied, as it is to a read-only sub-agent."""

    def __post_init__(self) -> None:
        for rule in self.allowed:
            if "*" in rule and not re.match(r"mcp__[^*]+__|(?!mcp__)[^*]", rule):
                raise ConfigError(
                    f"the allow rule {rule!r} would trust every server, even one added later; "
                    "name each server, as in 'mcp__git__*'"
                )
        for rule in self.denied:
            # A deny rule that matched nothing would fail open.
            if not rule or rule.endswith("__") or re.search(r"[,()]", rule):
                raise ConfigError(f"the deny rule {rule!r} can't match a tool; give one name or pattern to a rule")

    def denies(self, tool: Subject) -> bool:
        if self.denied and any(_grants(rule, tool) or _resembles(rule, tool) for rule in self.denied):
            return True
        if self.read_only and not tool.read_only:
            return True
        return self.only is not None and not any(rule == "*" or _grants(rule, tool) for rule in self.only)

    def allows(self, tool: Subject) -> bool:
        """Whether a tool that isn't denied may run without anybody being asked."""
        return not tool.third_party or any(_grants(rule, tool) for rule in self.allowed)

    def denies_name(self, name: str) -> bool:
        """For Anthropic's own tools, which have no server."""
        return any(_matches(rule, name) for rule in self.denied)

    def leaves_out(self, name: str) -> bool:
        return self.only is not None and not any(_matches(rule, name) for rule in self.only)

    def names_no_server(self, servers: Collection[str]) -> list[str]:
        """The deny rules that seem meant for a server, and can match the tools of none of these."""
        heads = [f"mcp__{name}__" for server in servers for name in (server, _plain(server))]

        def is_idle(rule: str) -> bool:
            if not re.match("mcp[^a-z]", rule, re.IGNORECASE):
                return any(re.match(f"{re.escape(name)}($|[.:/]|__)", rule) for name in servers)  # it lacks "mcp__"
            fixed, wildcard, _ = rule.partition("*")
            return not any(f"{rule}__".startswith(head) or (wildcard and head.startswith(fixed)) for head in heads)

        return list(filter(is_idle, self.denied))

    def denies_server(self, server: str) -> bool:
        return any(
            rule == f"mcp__{server}" or (rule.endswith("*") and _matches(rule, f"mcp__{server}__"))
            for rule in self.denied
        )


def _grants(rule: str, tool: Subject) -> bool:
    """The server must be named whole, so that `mcp__a__*` says nothing of a server called `a__b`."""
    if tool.server is None:
        return _matches(rule, tool.name)
    for server in (tool.server, _plain(tool.server)):
        head = f"mcp__{server}"
        if rule == head:
            return True
        if rule.startswith(f"{head}__"):
            return any(_matches(rule[len(head) + 2 :], name) for name in (tool.name, _plain(tool.name)))
    return False


def _resembles(rule: str, tool: Subject) -> bool:
    """A deny rule is read as widely as it could have been meant."""
    return any(_matches(rule, name) for name in (tool.id, _plain(tool.id), tool.name))


def _plain(name: str) -> str:
    """The spelling that Claude Code gives a name, and so the one in rules copied from it."""
    return re.sub(r"[^a-zA-Z0-9_-]", "_", name)


def _matches(pattern: str, name: str) -> bool:
    return _compiled(pattern).fullmatch(name) is not None


@lru_cache(maxsize=4096)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
