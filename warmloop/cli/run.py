"""One task from start to end. The exit code says how it ended, and stdout holds only the answer."""

import json
import sys
from collections.abc import Mapping
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

from warmloop.cli.approvals import allow_rule, explain_pending, with_terminal_prompts
from warmloop.cli.display import Display, noting_what_is_kept
from warmloop.cli.exits import exit_code
from warmloop.cli.options import AgentFlags, build_agent
from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import Result
from warmloop.runtime.inputs.options import RunOptions
from warmloop.runtime.store import FileStore

_MOST_PROMPT_BYTES = 32_000_000  # the API's limit on a request


def read_prompt(given: str | None, *, add_stdin: bool, may_resume: bool) -> str | None:
    """Beside a prompt, stdin is read only on request: a pipe that nobody closes would hang the command."""
    parts = [] if given in (None, "-") else [given]
    if add_stdin or given == "-" or (given is None and not sys.stdin.isatty()):
        parts.append(_read_stdin())
    prompt = "\n\n".join(filter(None, parts))
    if prompt.strip():
        return prompt
    if given is None and may_resume:
        return None
    raise ConfigError("there is no prompt; give one as an argument or on stdin")


def _read_stdin() -> str:
    data = sys.stdin.buffer.read(_MOST_PROMPT_BYTES + 1)
    if len(data) > _MOST_PROMPT_BYTES:
        raise ConfigError("stdin is over the limit of 32 MB")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").rstrip()
    except UnicodeDecodeError as error:
        raise ConfigError(f"stdin is not UTF-8 text, at byte {error.start}") from None


async def run_task(
    flags: AgentFlags,
    prompt: str | None,
    file: Path | None,
    approvals: Mapping[str, bool],
    *,
    as_json: bool,
    verbose: bool,
) -> int:
    agent = with_terminal_prompts(build_agent(flags))
    display = Display(streaming=sys.stdout.isatty() and not as_json, verbose=verbose)
    options: RunOptions[Any] = {"approvals": approvals, "on_event": display.show}
    conversation = Conversation()
    if file:
        options["store"] = store = FileStore(file)
        conversation = store.load()
    async with agent.client or nullcontext(), agent:
        with display:
            with (
                redirect_stdout(sys.stderr),  # what a tool prints is no part of the answer
                noting_what_is_kept(conversation, "run with no prompt") if file else nullcontext(),
            ):
                result = await agent.run(prompt, conversation, **options)
            if not as_json:
                display.print_answer(result)
            # This waits for servers that are still starting, so one that fails is reported even after a quick answer.
            tools = await agent.list_tools()
            rules = {call.id: allow_rule(call, agent, tools) for call in result.pending}
            if as_json:
                print(json.dumps(_as_json(result, rules)), flush=True)
            for call in result.pending:
                explain_pending(call, rules[call.id], is_saved=file is not None, quotes=display.quotes)
    return exit_code(result.status)


def _as_json(result: Result[Any], rules: Mapping[str, str | None]) -> Json:
    return {
        "status": result.status,
        "text": result.text,
        "usage": asdict(result.usage),
        "cost": result.cost,
        "conversation_id": result.conversation.id,
        "pending": [asdict(call) | {"allow": rules[call.id]} for call in result.pending],
    }
