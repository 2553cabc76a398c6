"""The emulated input bill of recorded coding conversations, replayed through the agent under several policies.

    python benchmarks/long_traces.py DATA [--policies NAME ...] [--model NAME]

DATA/dev/coding-traces.jsonl.gz has the size and the time of each request, and filler stands for the text. Each trace
starts on a cold cache. The wait before a result passes inside the tool call, so the agent can refresh the cache.
The even and the odd traces are summed apart, which shows how much the figures depend on the sample.
"""

import argparse
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import anyio
import anyio.lowlevel
from long_replay import MODEL, PLAIN, Outcome, Rereader, client_of, filler
from recall import read

from warmloop import Agent, Compaction, Conversation, Tool, events
from warmloop.policies.cache.ttl import REFRESH_AHEAD, request_history
from warmloop.policies.clearing import plan
from warmloop.policies.compaction import context_size
from warmloop.runtime.context.compaction import compact_if_due
from warmloop.runtime.run import Run
from warmloop.testing import Call, Emulator, Reply, Say

SUMMARY_TOKENS = 2_000
CALL_TOKENS = 40
"""About what a call and its result take beside their text."""
API_TRIGGER, API_KEEPS = 100_000, 3


@dataclass(frozen=True)
class Policy:
    settings: dict[str, Any] = field(default_factory=dict)
    refreshes: bool = True
    reread: float = 0
    api_clears: bool = False


POLICIES = {
    "5m": Policy({"cache_ttl": "5m", "compaction": PLAIN}, refreshes=False),
    "1h": Policy({"cache_ttl": "1h", "compaction": PLAIN}, refreshes=False),
    "api-clearing": Policy({"cache_ttl": "5m", "compaction": PLAIN}, refreshes=False, api_clears=True),
    "default": Policy(),
    "rereading": Policy(reread=0.1),
    "not-early": Policy({"compaction": Compaction(early=False)}),
}


async def clear_like_the_api(run: Run) -> None:
    """The emulator has no `clear_tool_uses_20250919`, so its default rule is played by the client."""
    if context_size(run.state) > API_TRIGGER and (clearing := plan(run.state, API_KEEPS).clearing).results:
        await run.append(clearing)
    await compact_if_due(run)


async def let_others_run() -> None:
    """Nothing here waits for I/O, so a refresh that is due ends within a few turns of the event loop."""
    for _ in range(200):
        await anyio.lowlevel.checkpoint()


class Replay:
    def __init__(self, trace: dict[str, Any], policy: Policy) -> None:
        self._prefix, self._turns, self._policy = trace["prefix"], deque(trace["turns"]), policy
        self._conversation, self._rereader, self._has_reread = Conversation(), Rereader(policy.reread), False
        self._api = Emulator(self._reply, summary=Say(f"<summary>{filler(SUMMARY_TOKENS)}</summary>"))
        self._return_at = 0.0

    def _reply(self, _: object) -> Any:
        """Each reading again is one more request, before the next recorded one."""
        self._has_reread = bool(self._rereader.calls) and not self._has_reread
        if self._has_reread:
            return self._rereader.calls.popleft()
        tokens = self._turns.popleft()["output"]
        if self._turns and self._turns[0]["after"] == "result":
            return Reply(Say(filler(tokens - CALL_TOKENS)), Call("work", {"left": len(self._turns)}))
        return Say(filler(tokens))

    async def _work(self, _: dict[str, Any]) -> str:
        clock, turn = self._api.clock, self._turns[0]
        end = clock() + turn["gap"]
        while self._policy.refreshes and clock() < (due := self._next_refresh()) < end:
            await let_others_run()
            clock.advance(due - clock() + 0.001)
            await let_others_run()
        self._return_at = end
        return filler(turn["input"] - CALL_TOKENS)

    def _next_refresh(self) -> float:
        return request_history(self._conversation).expires - REFRESH_AHEAD

    def _listen(self, event: events.Event) -> None:
        self._rereader(event)
        if isinstance(event, events.CallFinished):  # too late for one more refresh
            self._api.clock.advance(max(self._return_at - self._api.clock(), 0))

    async def play(self, model: str) -> Outcome:
        with self._api as api:
            async with Agent(
                model=model,
                system=filler(self._prefix),
                tools=[Tool("work", "Do the next step.", {"type": "object"}, self._work)],
                client=client_of(api),
                clock=api.clock,
                max_turns=10_000,
                max_result_tokens=500_000,
                **self._policy.settings,
            ) as agent:
                while self._turns:
                    api.clock.advance(self._turns[0]["gap"])
                    prompt = f"{len(self._turns)} {filler(self._turns[0]['input'])}"
                    result = await agent.run(prompt, self._conversation, on_event=self._listen)
                    assert result.status == "completed", result.status
        return Outcome.of(api, model)


async def replay(traces: list[dict[str, Any]], policy: Policy, model: str = MODEL) -> Outcome:
    own_rule = "warmloop.runtime.context.preparation.compact_if_due"
    with patch(own_rule, clear_like_the_api) if policy.api_clears else nullcontext():
        return sum([await Replay(trace, policy).play(model) for trace in traces], Outcome())


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--policies", nargs="+", choices=POLICIES, default=list(POLICIES), metavar="NAME")
    parser.add_argument("--model", default=MODEL)
    options = parser.parse_args()

    traces = list(read(options.data, "dev/coding-traces"))
    print("policy        traces  input bill  with output  summaries  rewrites  refreshes")
    for name in options.policies:
        even, odd = [await replay(traces[start::2], POLICIES[name], options.model) for start in (0, 1)]
        for part, each in (("even", even), ("odd", odd), ("all", even + odd)):
            print(
                f"{name:13} {part:6} {each.input_bill:11.2f} {each.whole_bill:12.2f}",
                f"{each.summaries:10} {each.rewrites:9} {each.refreshes:10}",
                flush=True,
            )


if __name__ == "__main__":
    anyio.run(main)
