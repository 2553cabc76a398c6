"""Consent covers what was shown and no more: the whole of a call's arguments, or exactly one tool."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import anyio

from warmloop.cli import questions
from warmloop.cli.keyboard import is_interactive, read_answer
from warmloop.cli.terminal import one_line, say
from warmloop.conversation.result import ToolCall
from warmloop.policies.permissions import Permissions
from warmloop.runtime.agent import Agent
from warmloop.tools.mcp.question import Question, Response
from warmloop.tools.tool import Tool


def with_terminal_prompts(agent: Agent[Any]) -> Agent[Any]:
    """Bring approvals and servers' questions to the terminal, if somebody is there and the agent has no other way."""
    return _User(agent).agent if is_interactive() else agent


class _User:
    def __init__(self, agent: Agent[Any]) -> None:
        self.agent = replace(agent, approve=agent.approve or self._approve, elicit=agent.elicit or self._answer)
        self._trusted: set[str] = set()
        self._one_at_a_time = anyio.Lock()

    async def _approve(self, call: ToolCall, _context: object) -> bool | str:
        async with self._one_at_a_time:
            if call.tool in self._trusted and not _is_nested(call):
                return True
            say(f"approve {one_line(call.tool)}{', for a sub-agent' * _is_nested(call)}", "bold yellow")
            say(_in_full(call, indent=2))
            answer = await read_answer("[y]es, [N]o, [a]lways, or say why not: ") or ""
            if answer.lower() in ("a", "always"):
                await self._trust(call)
                return True
            return {"y": True, "yes": True, "n": False, "no": False, "": False}.get(answer.lower(), answer)

    async def _trust(self, call: ToolCall) -> None:
        if _is_nested(call):
            say("This is a sub-agent's call, so you will be asked again.", "yellow")
        elif any(t.id == call.tool and t.third_party and t.needs_approval for t in await self.agent.list_tools()):
            say("This tool needs consent for each call, so you will be asked again.", "yellow")
        else:
            self._trusted.add(call.tool)

    async def _answer(self, question: Question, _context: object) -> Response:
        async with self._one_at_a_time:
            return await questions.ask(question)


def _is_nested(call: ToolCall) -> bool:
    """A sub-agent's tool may have the name of one of this agent's, and no allow rule reaches it."""
    return "/" in call.id


def _in_full(call: ToolCall, indent: int | None = None) -> str:
    """The arguments, with invisible characters spelled out too, as they can carry a whole message."""
    text = json.dumps(call.arguments, indent=indent, ensure_ascii=False)
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


def allow_rule(call: ToolCall, agent: Agent[Any], tools: Sequence[Tool]) -> str | None:
    """The rule that would let this call run, unless it would permit any other tool too."""
    rule = call.tool
    if _is_nested(call) or "*" in rule or not rule.isprintable() or rule != rule.strip():
        return None
    if any(rule == f"mcp__{server}" for server in agent.catalog.directory):
        return None
    permissions = Permissions(allowed=(rule,))
    permitted = [tool for tool in tools if tool.third_party and permissions.allows(tool)]
    return rule if [(tool.id, tool.needs_approval) for tool in permitted] == [(call.tool, False)] else None


def explain_pending(call: ToolCall, rule: str | None, *, is_saved: bool, quotes: bool) -> None:
    arguments = _in_full(call) if quotes else "(--verbose shows the arguments)"
    say(f"approval needed: {one_line(call.tool)} {arguments}", "yellow")
    if rule:
        say(f"  to permit this tool, add: --allow {shlex.quote(rule)}")
    else:
        say("  no --allow rule permits just this; on a terminal you would be asked")
    if is_saved and call.id.isprintable():
        say(f"  to permit this call, leave out the prompt and add: {shlex.quote(f'--approve={call.id}')}")
