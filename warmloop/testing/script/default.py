"""The script of `warmloop emulate`. Its tools are the user's real ones, so on a guess it calls only one that reads."""

import json
import re

from warmloop.testing.api.wire import Json
from warmloop.testing.script.guesses import fit, keywords, only_reads, value_for
from warmloop.testing.script.player import CLIENT_SEARCH_TOOLS
from warmloop.testing.script.steps import Say, Search, Step, Use
from warmloop.testing.script.turn import Turn

_ORDER = re.compile(r"use\s+(\S+)\s*(\{.*\})?", re.DOTALL)
_RUNTIME_TOOL = re.compile(
    "|".join([*CLIENT_SEARCH_TOOLS, "call_tool|read_result|search_history|run_code|about_the_servers|note_[0-9a-f]{8}"])
)
_PROMPT_CHARS = 1_000
_QUERY_CHARS = 200


def default_script(turn: Turn) -> Step:
    """Search with the prompt, call the tool that fits best, and say its result. `use TOOL {ARGUMENTS}` calls any."""
    order = _ORDER.fullmatch(turn.prompt.strip())
    step = _obey(turn, order[1], order[2] or "{}") if order else _guess(turn, turn.prompt[:_PROMPT_CHARS])
    schema = (turn.body.get("output_config", {}).get("format") or {}).get("schema")
    if schema and isinstance(step, Say):
        return Say(json.dumps(value_for(schema, turn.prompt[:_PROMPT_CHARS])))
    return step


def _obey(turn: Turn, name: str, arguments: str) -> Step:
    if turn.results:
        return Say("\n".join(result.text for result in turn.results) or "Done.")
    try:
        return Use(name, json.loads(arguments))
    except ValueError as error:
        return Say(f"The arguments are not valid JSON: {error}")


def _guess(turn: Turn, prompt: str) -> Step:
    if calls := [result for result in turn.results if result.name not in CLIENT_SEARCH_TOOLS]:
        call = calls[0]
        return Say(f"The emulator guessed {call.name} {_as_text(call.arguments)}, and got:\n{call.text}")
    if keywords(prompt) and turn.body.get("tool_choice", {}).get("type") != "none":
        if not turn.results and turn.shown.keys() & CLIENT_SEARCH_TOOLS:
            return _search(turn, prompt)
        if tool := _best_tool(turn, prompt):
            name, arguments = tool["name"], value_for(tool["input_schema"], prompt)
            if only_reads(name):
                return Use(name, arguments)
            advice = f"To call it, send:\nuse {name} {_as_text(arguments)}"
            return Say(f"{name} fits, but it may change something, so the emulator won't guess. {advice}")
    return Say(f"You said: {prompt}")


def _search(turn: Turn, prompt: str) -> Search:
    if "tool_search_tool_regex" in turn.shown:
        return Search("|".join(sorted(keywords(prompt)))[:_QUERY_CHARS].strip("|"), regex=True)
    return Search(" ".join(prompt.split())[:_QUERY_CHARS])


def _best_tool(turn: Turn, prompt: str) -> Json | None:
    """The shown tool whose words match best. What the search found counts even with no word in common."""
    found = [name for result in turn.results for name in result.found]
    tools = [turn.definitions.get(name, {}) for name in (*found, *turn.shown) if not _RUNTIME_TOOL.fullmatch(name)]
    fitting = [tool for tool in tools if "input_schema" in tool and (tool["name"] in found or fit(tool, prompt))]
    return max(fitting, key=lambda tool: (fit(tool, prompt), only_reads(tool["name"])), default=None)


def _as_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
