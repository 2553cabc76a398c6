"""Consent covers what was shown and no more: the whole of a call's arguments, or exactly one tool."""

import json
import shlex
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import anyio

from warmloop.cli.terminal import one_line, say
from warmloop.conversation.result import ToolCall
from warmloop.policies.permissions import Permissions
from warmloop.runtime.agent import Agent
from warmloop.tools.tool import Tool


def asking(agent: Agent[Any]) -> Agent[Any]:
    """Have the agent ask about calls that need approval, if somebody is there and it has no way of its own."""
    if agent.approve or not (sys.stdin.isatty() and sys.stderr.isatty()):
        return agent
    return replace(agent, approve=_Questions().ask)


class _Questions:
    def __init__(self) -> None:
        self._trusted: set[str] = set()
        self._one_at_a_time = anyio.Lock()

    async def ask(self, call: ToolCall, _context: object) -> bool | str:
        async with self._one_at_a_time:
            if call.tool in self._trusted:
                return True
            say(f"approve {one_line(call.tool)}", "bold yellow")
            say(_in_full(call, indent=2))
            answer = (await _read_answer()).strip()
            if answer.lower() in ("a", "always"):
                self._trusted.add(call.tool)
                return True
            return {"y": True, "yes": True, "n": False, "no": False, "": False}.get(answer.lower(), answer)


def _in_full(call: ToolCall, indent: int | None = None) -> str:
    """The arguments, with invisible characters spelled out too, as they can carry a whole message."""
    text = json.dumps(call.arguments, indent=indent, ensure_ascii=False)
    return "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in text)


async def _read_answer() -> str:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input.typeahead import clear_typeahead
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr), interrupt_exception=InterruptedError)
    # What was typed before the question appeared is no answer to it.
    with session.input.raw_mode():
        while session.input.read_keys():
            pass
    clear_typeahead(session.input)
    try:
        return await session.prompt_async("[y]es, [N]o, [a]lways, or say why not: ", handle_sigint=False)
    except EOFError:
        return ""
    except InterruptedError:
        # The editor takes Ctrl-C as a key, and it should stop the run here as it does anywhere else.
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()
        raise


def allow_rule(call: ToolCall, agent: Agent[Any], tools: Sequence[Tool]) -> str | None:
    """The rule that would let this call run, unless it would permit any other tool too."""
    rule = call.tool
    if "*" in rule or not rule.isprintable() or rule != rule.strip():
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
