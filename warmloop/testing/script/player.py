"""The scripted model: turns steps into content blocks, using only what the request really offers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.search import INPUTS
from warmloop.testing.api.wire import ApiError, Json, ScriptError
from warmloop.testing.script.progress import Checkpoint, Position
from warmloop.testing.script.steps import Call, Fail, Replay, Reply, Say, Script, Search, Step, Use
from warmloop.testing.script.turn import Turn

CLIENT_SEARCH_TOOLS = ("search_tools", "ToolSearch", "tool_search", *INPUTS)


@dataclass
class Sample:
    """What the model writes in one go, before a server tool runs or the reply ends."""

    content: list[Json]
    stop_reason: str | None = None
    cut: bool = False
    """Whether the last call stops in the middle of its JSON."""
    latency: float | None = None
    iterations: Sequence[Json] = ()
    fields: Json = field(default_factory=dict)
    search_errors: dict[str, str | None] = field(default_factory=dict)
    failure: Fail | None = None
    replay: Replay | None = None


class Player:
    """Plays one response, from its conversation's position in the script."""

    def __init__(
        self, script: Script, script_version: int, checkpoint: Checkpoint, new_id: Callable[[str], str]
    ) -> None:
        self.position = (
            checkpoint.position if checkpoint.position.script_version == script_version else Position(script_version)
        )
        self._script = script
        self._conversation = checkpoint.conversation
        self._key = checkpoint.key
        self._new_id = new_id

    def next(self, prompt: Prompt) -> Sample:
        while (
            not callable(self._script)
            and (self.position.script_version, self.position.step) in self._conversation.played_once
        ):
            self.position = Position(self.position.script_version, self.position.step + 1)
        turn = self.turn(prompt)
        step = self.position.unfinished or self._choose(turn)
        parts = step.parts if isinstance(step, Reply) else (step,)
        missing = [part for part in parts if isinstance(part, Use) and not _route(turn, part.name)]
        if missing:
            searches = [self._search_for(use, turn) for use in missing]
            self.position = replace(self.position, searches=self.position.searches + 1, unfinished=step)
            return self.perform(Reply(*searches), prompt, turn)
        self.position = Position(self.position.script_version, self.position.step + 1)
        return self.perform(step, prompt, turn)

    def never_replay(self) -> None:
        """Never play the last step again in this conversation."""
        self._conversation.played_once.add((self.position.script_version, self.position.step - 1))

    def screen(self, prompt: Prompt) -> None:
        """Let a function reject a request that asks for no reply. A guardrail reads those like any other."""
        if callable(self._script):
            try:
                step = ask(self._script, self.turn(prompt))
            except ScriptError:
                return  # it was written for whole turns
            if isinstance(step, Fail) and isinstance(step.how, int):
                raise step.as_error()

    def turn(self, prompt: Prompt, *, summary: bool = False) -> Turn:
        return Turn(
            prompt, self._conversation.name, self.position.step, self._conversation.attempts[self._key, summary]
        )

    def perform(self, step: Step, prompt: Prompt, turn: Turn) -> Sample:
        if isinstance(step, Replay):
            return Sample([], replay=step)
        if isinstance(step, Fail):
            during = Sample([]) if isinstance(step.how, int) else self.perform(step.during, prompt, turn)
            return replace(during, failure=step)
        reply = step if isinstance(step, Reply) else Reply(step)
        sample = Sample([], reply.stop_reason, latency=reply.latency, iterations=reply.iterations, fields=reply.fields)
        for part in reply.parts:
            sample.content.append(self._block(part, prompt, turn))
            if isinstance(part, Search):
                sample.search_errors[sample.content[-1]["id"]] = part.error
            sample.cut = reply.stop_reason == "max_tokens" and isinstance(part, Call | Use)
        return sample

    def _choose(self, turn: Turn) -> Step:
        if callable(self._script):
            return ask(self._script, turn)
        if self.position.step >= len(self._script):
            last = "; ".join(f"{result.name} gave {result.text[:200]!r}" for result in turn.results)
            unanswered = last or repr(turn.prompt[:200])
            raise ScriptError(f"all {len(self._script)} steps have been played, and nothing answers {unanswered}")
        return self._script[self.position.step]

    def _search_for(self, use: Use, turn: Turn) -> Search:
        queries = [query for query in dict.fromkeys((use.query, use.name)) if query]
        # A search that found other tools for a parallel call doesn't use up this one's last try.
        if self.position.searches >= max(len(queries), 2):
            answers = [result.text[:200] or result.found for result in turn.results]
            raise ScriptError(f"searching for {queries} did not show {use.name!r}; the last search gave {answers}")
        return Search(queries[min(self.position.searches, len(queries) - 1)])

    def _block(self, part: object, prompt: Prompt, turn: Turn) -> Json:
        match part:
            case Say():
                return {"type": "text", "text": part.text}
            case dict():
                return part
            case _ if prompt.settings["tool_choice"]["type"] == "none":
                raise ScriptError(f"{part} calls a tool, but the request's tool_choice is none")
            case Search():
                return self._search(part, prompt)
            case Call() | Use():
                return self._call(part, prompt, turn)
        raise ScriptError(f"{part!r} is not a step or a content block")

    def _call(self, call: Call | Use, prompt: Prompt, turn: Turn) -> Json:
        route = _route(turn, call.name)
        if route is None and isinstance(call, Call) and call.blind:
            route = "call_tool" if "call_tool" in turn.shown and call.name not in prompt.tools.by_name else call.name
        if route is None:
            raise ScriptError(f"the request has not shown {call.name!r} as a callable tool, only {[*turn.shown][:40]}")
        wrapped = {"name": call.name, "arguments": call.arguments}
        return self._tool_use(route, call.arguments if route == call.name else wrapped)

    def _search(self, search: Search, prompt: Prompt) -> Json:
        if name := prompt.tools.server_search:
            key, query = INPUTS[name][0], search.query
            if key == "pattern" and not search.more.get("regex"):
                query = _pattern(query, prompt)
            limit = {"limit": search.more["limit"]} if "limit" in search.more else {}
            call = {"id": self._new_id("srvtoolu"), "name": name, "input": {key: query, **limit}}
            return {"type": "server_tool_use", **call}
        for tool in prompt.tools.resident:
            if tool.data.get("name") in CLIENT_SEARCH_TOOLS:
                return self._tool_use(tool.data["name"], _search_arguments(tool.data, search.query) | search.more)
        raise ScriptError(f"the request offers no way to search for {search.query!r}")

    def _tool_use(self, name: str, arguments: Json) -> Json:
        call = {"id": self._new_id("toolu"), "name": name, "input": arguments}
        return {"type": "tool_use", **call, "caller": {"type": "direct"}}


def ask(script: Callable[[Turn], Step], turn: Turn) -> Step:
    try:
        return script(turn)
    except ApiError:
        raise
    except Exception as error:
        raise ScriptError(f"the script raised {error!r}") from error


def _route(turn: Turn, name: str) -> str | None:
    """The tool that the model has to name to reach this one."""
    if turn.shown.get(name) == "text":
        return "call_tool" if turn.shown.get("call_tool") == "resident" else None
    return name if name in turn.shown else None


def _pattern(query: str, prompt: Prompt) -> str:
    """What a model that must write a regular expression would make of a plain query."""
    if query in prompt.tools.by_name:
        return f"^{query}$"
    return ".*".join(re.escape(word) for word in query.split() if len(word) > 2) or re.escape(query)


def _search_arguments(tool: Json, query: str) -> Json:
    """Other runtimes name the query differently, and some take a list of them."""
    schema = tool.get("input_schema", {})
    properties = schema.get("properties", {})
    usual = INPUTS[tool["name"]][0] if tool["name"] in INPUTS else "query"
    key = usual if usual in properties else next(iter(schema.get("required") or properties), usual)
    return {key: [query] if properties.get(key, {}).get("type") == "array" else query}
