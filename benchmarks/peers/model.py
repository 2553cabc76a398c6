"""The scripted model. It is never told which system it faces, and calls only tools whose schemas it has been shown.

For a tool that it lacks, it searches with the recorded query, and then by the tool's name. So a search that
misses costs one more turn, in every system.
"""

import json
from collections import deque
from dataclasses import replace

from peers.workloads import Exchange, Round, Step
from warmloop.testing import Call, Reply, Say, Search, Turn

LANGCHAIN_HITS = "Found tools. Run one with call_tool(name, arguments):\n"


class ScriptedModel:
    def __init__(self) -> None:
        self.samples = 0
        """How often it has been asked to write. A search on the server asks again within one request."""
        self.searches = 0
        self.summaries = 0
        self._rounds: deque[Round] = deque()
        self._answer_chars = 0
        self._last: Round | None = None
        self._asked: set[str] = set()
        self._listed: set[str] = set()
        """The tools shown in LangChain's layout, which the emulator doesn't read."""

    def begin(self, exchange: Exchange, *, opens: bool) -> None:
        self._rounds, self._answer_chars, self._last = deque(exchange.rounds), exchange.answer_chars, None
        self._asked.clear()
        if opens:
            self._listed.clear()

    def forget(self, turn: Turn) -> None:
        """A summary takes the searches so far out of the context."""
        self.summaries += 1
        self._asked.clear()
        self._listed.clear()

    def __call__(self, turn: Turn) -> Say | Reply:
        self.samples += 1
        for result in turn.results:
            if result.text.startswith(LANGCHAIN_HITS):
                hits, _ = json.JSONDecoder().raw_decode(result.text, len(LANGCHAIN_HITS))
                self._listed |= {hit["name"] for hit in hits}
        last, self._last = self._last, None
        failed = {result.name for result in turn.results if result.is_error}
        if last and (refused := tuple(step for step in last.steps if step.name in failed)):
            # A system may insist on a search even for a tool that the model can see.
            self._rounds.appendleft(replace(last, steps=refused))
            return self._search([self._query(step) for step in refused])
        if not self._rounds:
            return Say("a" * max(self._answer_chars, 1))
        steps = self._rounds[0].steps
        if missing := [step for step in steps if step.name not in turn.shown and step.name not in self._listed]:
            return self._search([self._query(step) for step in missing])
        self._last = self._rounds.popleft()
        words = [Say("w" * self._last.chars)] if self._last.chars else []
        return Reply(*words, *map(self._call, steps))

    def _query(self, step: Step) -> str:
        for query in (step.query, step.name):
            if query not in self._asked:
                return query
        raise LookupError(f"no search made {step.name} callable")

    def _search(self, queries: list[str]) -> Reply:
        distinct = dict.fromkeys(queries)
        self._asked.update(distinct)
        self.searches += len(distinct)
        return Reply(*map(Search, distinct))

    def _call(self, step: Step) -> Call:
        if step.name in self._listed:
            return Call("call_tool", {"name": step.name, "arguments": step.arguments})
        return Call(step.name, step.arguments)
