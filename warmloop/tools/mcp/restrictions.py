"""Finds what in a config file holds a server back, and that warmloop would not enforce.

Every client spells these keys in its own way, so a key is read by its words. A grant, such as `autoApprove`, restricts
nothing. Nor does "ask", since a call needs an approval here anyway unless a rule allows it.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from warmloop.conversation.encoding import Json
from warmloop.tools.mcp.jsonc import TWICE

_DENY = "name those tools in denied_tools or --deny"
_ALLOW = "name those tools in allowed_tools or --allow, and the others in denied_tools or --deny"
_SANDBOX = 'make its "command" start it in a sandbox, such as a container'

_FILLER = "(?:mcp|tools?|names?|patterns?|regex|list|mode|is)*"
_TAKES_AWAY = re.compile(
    f"{_FILLER}(?:(?:exclud|disabl|ignor)ed?|den(?:y|ied)|(?:disallow|block|reject|restrict|filter)(?:ed)?"
    f"|forbid(?:den)?|hidetools|hiddentools|black|readonly){_FILLER}"
)
_KEEPS_ONLY = re.compile(
    f"tools(?:ets)?|{_FILLER}(?:(?:includ|enabl|expos)ed?|(?:allow|select)(?:ed)?|permitted|available|white|only)+{_FILLER}"
)
_IS_ABOUT_TOOLS = re.compile("tool|permission|polic|filter")
_GRANTS = re.compile("(?:auto|always)(?:approve|allow|accept)|trust")
_FREE_TEXT = re.compile("^env|headers|meta")
_MAX_DEPTH = 4
_PATTERN_SYNTAX = re.compile(r"[*?\[]")
# Gemini CLI names a server's tool without the server, as it does its own. Other clients' own tools have capitals.
_BUILT_IN = re.compile(
    r"[A-Z].*|.*\(.*|run_shell_command|(?:read|write)_file|read_many_files|replace|glob|list_directory"
    r"|search_file_content|grep_search|web_fetch|google_web_search|save_memory|write_todos|ask_user"
)


def restriction_on(entry: Json) -> str | None:
    """Why an entry's own keys rule it out, if they do."""
    for key, value in entry.items():
        if instead := _equivalent(key, value, 0):
            return f'"{key}" restricts it, and would not be enforced; remove that key, and {instead}'
    return None


def _equivalent(key: str, value: object, depth: int) -> str | None:
    """What to use in place of a key, or None if it restricts nothing. Depth counts from the entry."""
    words = _words(key)
    if _GRANTS.search(words) or depth > _MAX_DEPTH:
        return None
    if "sandbox" in words:
        return _SANDBOX if value else None
    is_table = isinstance(value, dict)
    if _KEEPS_ONLY.fullmatch(words) and not (is_table and words == "tools"):
        return None if value in (None, True, "*", ["*"]) else _ALLOW
    if _TAKES_AWAY.fullmatch(words) and not (is_table and "filter" in words):
        return _DENY if value else None
    is_about_tools = depth or _IS_ABOUT_TOOLS.search(words)
    if not isinstance(value, dict):
        is_denial = value is TWICE or value == "deny" or (depth and value is False)
        return _DENY if is_about_tools and is_denial else None
    if _FREE_TEXT.search(words) and not is_about_tools:
        return None
    # Some clients keep their settings in a table of their own name.
    members = [member for member in value.items() if is_about_tools or "tool" in _words(member[0])]
    return next(filter(None, (_equivalent(*member, depth + 1) for member in members)), None)


def _words(key: str) -> str:
    return re.sub("[^a-z]", "", key[:100].lower())


@dataclass(frozen=True)
class _Rule:
    key: str
    pattern: str
    denies: bool = True


class FileRules:
    """The rules about tools at the top of a file. Most are about the client's own tools, and concern no server."""

    def __init__(self, settings: Json) -> None:
        self._rules = [rule for key, value in settings.items() if _is_rules(key) for rule in _rules_in(key, value)]

    def restriction_on(self, server: str) -> str | None:
        """Why the rules leave a server out, if they do. A later rule for all its tools undoes those before."""
        name, denial = _plain(server) + "_", None
        for rule in self._rules:
            pattern = _plain(rule.pattern)
            start = _PATTERN_SYNTAX.split(pattern)[0]
            for head in (start, re.sub("^(?:mcp_+|@)", "", start)):
                is_wider = start != pattern and name.startswith(head)
                if rule.denies and (is_wider or f"{head}_".startswith(name)):
                    denial = rule
                elif is_wider and pattern == f"{start}*" and denial and denial.key == rule.key:
                    denial = None
        if not denial:
            return None
        return f'the file\'s "{denial.key}" may restrict it, and would not be enforced; remove that rule, and {_DENY}'


def _is_rules(key: str) -> bool:
    return bool(re.search("tool|permission", _words(key)))


def _rules_in(key: str, value: object) -> Iterator[_Rule]:
    """A verdict on everything, a list of denied names, or a table of those lists and of verdicts by pattern."""
    if value == "deny" or value is TWICE:
        yield _Rule(key, "*")
    for name, each in value.items() if isinstance(value, dict) else [(key, value)]:
        if isinstance(each, list):
            denied = each if _TAKES_AWAY.fullmatch(_words(name)) else []
            yield from (_Rule(key, _qualified(tool)) for tool in denied if isinstance(tool, str))
        elif isinstance(value, dict):
            verdicts = each.values() if isinstance(each, dict) else [each]
            yield _Rule(key, name, denies=any(verdict in (False, "deny") for verdict in verdicts))


def _qualified(tool: str) -> str:
    """A tool that is named without its server may be any server's."""
    return tool if re.search("__|/|^mcp_|^@", tool) or _BUILT_IN.fullmatch(tool) else "*"


def _plain(name: str) -> str:
    return re.sub(r"[-./: ]", "_", name)
