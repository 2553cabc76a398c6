"""The scripted model. It is never told which system it faces, and calls only tools whose schemas it has been shown.

For a tool that it lacks, it searches with the recorded query. It asks for a tool by name only once a search has
shown it that name. Otherwise it widens the search twice, and then the task has failed.
"""

import json
import re
from collections import deque
from dataclasses import replace

from peers.workloads import Exchange, Round, Step
from warmloop.testing import Call, Reply, Say, Search, Turn

LANGCHAIN_HITS = "Found tools. Run one with call_tool(name, arguments):\n"
SUMMARY_CHARS = 5_000
WIDER_LIMITS = (20, 100)
NAMES_BY_SERVER = re.compile(r"^([\w.-]+): ([\w., -]+)$", re.MULTILINE)

Request = tuple[str, int | None]
"""A query, and its limit."""


class ScriptedModel:
    """With `is_told`, a miss gets it the tool's name, for measures that need every system to do all the work."""

    def __init__(self, *, is_told: bool = False) -> None:
        self.samples = 0
        """How often it has been asked to write. A search on the server asks again within one request."""
        self.searches = 0
        self.summaries = 0
        self._is_told = is_told
        self._rounds: deque[Round] = deque()
        self._answer_chars = 0
        self._last: Round | None = None
        self._asked: set[Request] = set()
        self._listed: set[str] = set()
        """The tools shown in LangChain's layout, which the emulator doesn't read."""
        self._named: set[str] = set()
        """What may be names in the answers to searches: each word, and `server/name` from lists by server."""

    def begin(self, exchange: Exchange, *, opens: bool) -> None:
        self._rounds, self._answer_chars, self._last = deque(exchange.rounds), exchange.answer_chars, None
        self._asked.clear()
        if opens:
            self._listed.clear()
            self._named.clear()

    def forget(self, turn: Turn) -> Say:
        """Write a summary, which takes the searches so far out of the context."""
        self.summaries += 1
        self._asked.clear()
        self._listed.clear()
        self._named.clear()
        return Say(f"<summary>{self.summaries} {'s' * SUMMARY_CHARS}</summary>")

    def __call__(self, turn: Turn) -> Say | Reply:
        self.samples += 1
        self._read(turn)
        last, self._last = self._last, None
        failed = {result.name for result in turn.results if result.is_error}
        if last and (refused := tuple(step for step in last.steps if step.name in failed)):
            # A system may insist on a search even for a tool that the model can see.
            self._rounds.appendleft(replace(last, steps=refused))
            return self._search([(step, True) for step in refused], turn)
        if not self._rounds:
            return Say("a" * max(self._answer_chars, 1))
        steps = self._rounds[0].steps
        if missing := [step for step in steps if step.name not in turn.shown and step.name not in self._listed]:
            return self._search([(step, False) for step in missing], turn)
        self._last = self._rounds.popleft()
        words = [Say("w" * self._last.chars)] if self._last.chars else []
        return Reply(*words, *map(self._call, steps))

    def _read(self, turn: Turn) -> None:
        for result in turn.results:
            if result.text.startswith(LANGCHAIN_HITS):
                hits, _ = json.JSONDecoder().raw_decode(result.text, len(LANGCHAIN_HITS))
                self._listed |= {hit["name"] for hit in hits}
            if "search" in result.name:
                shown = (tool for tool in turn.body.get("tools", ()) if tool.get("name") in result.found)
                text = "\n".join([result.text, *(tool.get("description", "") for tool in shown)])
                self._named.update(re.findall(r"[\w-]+", text))
                for server, names in NAMES_BY_SERVER.findall(text):
                    self._named.update(f"{server}/{name}" for name in names.split(", "))

    def _request(self, step: Step, was_seen: bool, turn: Turn) -> Request | None:
        by_name: list[Request] = [(name, None) for name in (step.name, step.short_name) if name in self._named]
        last = [(step.name, None)] if was_seen or self._is_told else _wider(step.query, turn)
        return next((each for each in (*by_name[:1], (step.query, None), *last) if each not in self._asked), None)

    def _search(self, needs: list[tuple[Step, bool]], turn: Turn) -> Say | Reply:
        requests = dict.fromkeys(self._request(step, was_seen, turn) for step, was_seen in needs)
        if None in requests:
            self._rounds.clear()
            return Say("I found no tool for that.")
        self._asked.update(requests)
        self.searches += len(requests)
        return Reply(*(Search(query, limit=limit) if limit else Search(query) for query, limit in requests))

    def _call(self, step: Step) -> Call:
        if step.name in self._listed:
            return Call("call_tool", {"name": step.name, "arguments": step.arguments})
        return Call(step.name, step.arguments)


def _wider(query: str, turn: Turn) -> list[Request]:
    """Two more tries: with higher limits, or where the search takes none, with each half of the query."""
    if _takes_a_limit(turn):
        return [(query, limit) for limit in WIDER_LIMITS]
    words = query.split()
    return [(" ".join(half), None) for half in (words[: len(words) // 2], words[len(words) // 2 :]) if half]


def _takes_a_limit(turn: Turn) -> bool:
    """The API's own search does, and another does if its schema says so."""
    return any(
        tool.get("type", "").startswith("tool_search_tool") or "limit" in tool["input_schema"].get("properties", ())
        for tool in turn.body["tools"]
        if "search" in tool["name"] and not tool.get("defer_loading")
    )
