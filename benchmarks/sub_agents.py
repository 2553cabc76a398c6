"""What ten sub-agents pay for a context that they fork, or are sent afresh, and what a sub-agent costs in CPU.

python benchmarks/sub_agents.py
"""

import asyncio
import time

from warmloop import Agent, Conversation, Tool, fork_tool
from warmloop.policies.models import model_named
from warmloop.testing import Emulator, Reply, Request, Say, Step, Turn, Use

CHILDREN = 10
LINE = "Parcel {} left the depot on time, and was signed for at the door.\n"


def context_of(tokens: int) -> str:
    return "".join(LINE.format(number) for number in range(round(tokens / 27.5)))


def model(turn: Turn) -> Step:
    if turn.prompt.startswith("Check part") or any("Check part" in each.text for each in turn.results):
        return Say("Nothing is amiss.")
    if turn.results:
        return Say("Done.")
    return Reply(*(Use("check", {"prompt": f"Check part {number}."}) for number in range(CHILDREN)))


async def compare_bills(fork: Tool) -> None:
    context = context_of(50_000)
    with Emulator(model, thinking=True) as api:
        agent = Agent(tools=[fork], client=api.client(), clock=api.clock)
        await agent.run(context)
        first, *forks, _ = api.requests
        for number in range(CHILDREN):
            await agent.run(f"Check part {number}.\n{context}")
        forked, afresh = input_cost(forks, agent.model), input_cost(api.requests[-CHILDREN:], agent.model)
    tokens = first.usage["cache_creation_input_tokens"]
    print(f"Input of {len(forks)} children on {tokens:,} tokens: ${forked:.3f} forked, ${afresh:.3f} afresh")
    print(f"Ratio: {forked / afresh:.3f}\n")


def input_cost(requests: list[Request], model_name: str) -> float:
    """The emulator's bill, less that for output."""
    prices = model_named(model_name).prices(0)
    assert prices
    return sum(each.cost - each.usage["output_tokens"] * prices.output / 1e6 for each in requests)


async def cpu_per_child(tool: Tool, earlier_turns: int) -> float:
    """In ms. The emulator is in another thread, so this one's time is the agent's."""
    said = [{"role": role, "content": LINE} for _ in range(earlier_turns) for role in ("user", "assistant")]
    with Emulator(model) as api:
        async with Agent(tools=[tool], client=api.client(), clock=api.clock) as agent:
            conversation = Conversation.from_messages(said) if said else Conversation()
            await agent.run(LINE, conversation)
            start = time.thread_time()
            await agent.run(LINE, conversation)
            return (time.thread_time() - start) * 1000 / CHILDREN


async def main() -> None:
    fork, fresh = fork_tool("check", "Checks.", read_only=True), Agent().as_tool("check", "Checks.")
    await compare_bills(fork)
    print("| CPU per child, after | 0 turns | 100 turns | 1,000 turns |\n|---|---|---|---|")
    for name, tool in (("`as_tool`", fresh), ("`fork_tool`", fork)):
        times = [min([await cpu_per_child(tool, turns) for _ in range(3)]) for turns in (0, 100, 1000)]
        print(f"| {name} | {' | '.join(f'{each:.1f} ms' for each in times)} |")


if __name__ == "__main__":
    asyncio.run(main())
