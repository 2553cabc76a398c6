"""An endpoint that rejects whatever holds a marker, and histories with a marker in each of their items."""

import json
import re
from itertools import count

from warmloop import Content, Tool
from warmloop.testing import Call, Fail, Reply, Say

WORDS = """blocked policy image strict thinking signature container tools cache_control deferred max_tokens ttl
violation schema the of request field document messages model not permitted system tool_reference 🙂"""


def marked_blocks(body):
    """Each block of a request with its path, those within results included."""
    for m, message in enumerate(body["messages"]):
        for b, block in enumerate(message["content"] if isinstance(message["content"], list) else ()):
            if block["type"] == "tool_result":
                yield from (
                    (f"messages.{m}.content.{b}.tool_result.content.{i}", each)
                    for i, each in enumerate(block["content"])
                )
            else:
                yield f"messages.{m}.content.{b}", block


def markers_in(body):
    return set(re.findall(r"<m\d+>", json.dumps(body)))


class Guardrail:
    """The model and its tools. A prompt says how many calls to make in each round, as in `calls 2 1`."""

    def __init__(self):
        self.banned, self.words, self.path, self.status = set(), "Blocked.", None, 400
        self._numbers = count()
        self.tools = [Tool("look", "Look.", {"type": "object"}, self._look, read_only=True)]

    def marker(self):
        return f"<m{next(self._numbers)}>"

    def _look(self, arguments):
        return Content(
            [{"type": "text", "text": f"{self.marker()} " + "word " * 40} for _ in range(arguments["blocks"])]
        )

    def reject(self, turn):
        for path, block in marked_blocks(turn.body):
            if markers_in(block) & self.banned:
                paths = {"details": [path], "wrong": ["messages.0.content.0"]}.get(self.path, ())
                return Fail(
                    self.status, message=f"{path}: {self.words}" if self.path == "text" else self.words, paths=paths
                )
        return None

    def summarise(self, turn):
        return self.reject(turn) or Say("<summary>Much was done.</summary>")

    def __call__(self, turn):
        if rejection := self.reject(turn):
            return rejection
        plan = [int(word) for word in turn.prompt.partition("calls")[2].split()]
        done = turn.results[0].arguments.get("round", len(plan)) + 1 if turn.results else 0
        if done >= len(plan) or turn.body["max_tokens"] == 1:
            return Say(f"Done {self.marker()}")
        calls = (Call("look", {"round": done, "blocks": 1 + n % 2, "about": self.marker()}) for n in range(plan[done]))
        return Reply(Say(f"Looking {self.marker()}"), *calls)


def random_prompts(rng, guardrail, number):
    for _ in range(number):
        plan = " ".join(str(rng.randint(1, 3)) for _ in range(rng.randint(0, 2)))
        yield f"{guardrail.marker()} calls {plan}"


def ban_one(rng, guardrail, present):
    guardrail.banned = {rng.choice(sorted(present))}
    guardrail.words = " ".join(rng.choices(WORDS.split(), k=rng.randint(1, 5)))
    guardrail.path = rng.choice([None, None, "details", "text", "wrong"])
    guardrail.status = rng.choice([400, 400, 400, 403, 422])


def most_extra_requests(items):
    """Two for each halving, and a constant for the guesses at features, the controls and making sure."""
    return 2 * items.bit_length() + 18
