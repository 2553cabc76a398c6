"""The CPU that a profile takes to learn, and adds to a prompt, on generated conversations.

python benchmarks/profile_scale.py
"""

import random
import time
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio
from peers.workloads import generated_tools

from warmloop import Agent, Conversation, Profile, Tool
from warmloop.conversation.entries import Answer, Discovery, Prompt, Reply, Start
from warmloop.testing import Emulator, Say

TOOLS = generated_tools(1_000)
WORDS = [f"word{number:x}".translate(str.maketrans("0123456789", "ghjklmnpqr")) for number in range(20_000)]
FREQUENCIES = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))
PROMPTS = 300


def request(rng: random.Random) -> tuple[str, Tool]:
    tool = rng.choice(TOOLS)
    return " ".join([tool.description or "", *rng.choices(WORDS, cum_weights=FREQUENCIES, k=20)]), tool


def conversations(count: int, sample: Conversation) -> Iterator[Conversation]:
    """Each has a prompt, a search and a call."""
    rng, prefix, reply = random.Random(1), sample.state.prefix, sample.state.reply
    assert prefix
    assert reply

    def calling(call_id: str, name: str, **arguments: object) -> Reply:
        call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
        return Reply({"content": [call], "stop_reason": "tool_use"}, reply.bill)

    for number in range(count):
        (text, tool), conversation = request(rng), Conversation(str(number))
        for entry in (
            Prompt(({"type": "text", "text": text},)),
            prefix,
            calling("a", "search_tools", query=tool.description),
            Answer("a", (), found=(Discovery(tool.id, tool.wire.definition),)),
            calling("b", tool.wire_name),
            Start("b", tool.id, {}),
            Answer("b", ()),
            reply,
        ):
            conversation.append(entry)
        yield conversation


async def milliseconds_to_answer(api: Emulator, profile: Profile) -> tuple[float, float]:
    """The median CPU of a one-request run without the profile, and with it. The emulator's share is included."""
    rng, times = random.Random(2), (list[float](), list[float]())
    plain, learned = (Agent(tools=TOOLS, client=api.client(), profile=each) for each in (None, profile))
    async with plain, learned:
        for _ in range(PROMPTS):
            text, _ = request(rng)
            for agent, taken in zip((plain, learned), times, strict=True):
                start = time.process_time()
                await agent.run(text)
                taken.append(1000 * (time.process_time() - start))
    return median(times[0]), median(times[1])


def main() -> None:
    print("| Conversations | Learning | File | A run without it | With it |\n|---|---|---|---|---|")
    with Emulator(lambda turn: Say("Done")) as api, TemporaryDirectory() as folder:
        sample = anyio.run(Agent(tools=TOOLS, client=api.client()).run, "Hello").conversation
        for count in (10_000, 100_000):
            start = time.process_time()
            profile = Profile.learn(conversations(count, sample))
            seconds = time.process_time() - start
            profile.save(path := Path(folder, "profile.json"))
            megabytes, (plain, learned) = path.stat().st_size / 1e6, anyio.run(milliseconds_to_answer, api, profile)
            print(f"| {count:,} | {seconds:.0f} s | {megabytes:.1f} MB | {plain:.1f} ms | {learned:.1f} ms |")


if __name__ == "__main__":
    main()
