"""One agent as another's tool. The specialist's searches and results stay out of the lead's context."""

import asyncio

from warmloop import Agent, tool


@tool(read_only=True)
def stock_level(product: str) -> int:
    """Count the units of a product in the warehouse."""
    return {"lamp": 12}.get(product, 0)


warehouse = Agent(name="warehouse", model="claude-haiku-5-5", tools=[stock_level], max_turns=10)
sales = Agent(name="sales", tools=[warehouse.as_tool("ask_warehouse", "Ask the warehouse about stock and deliveries.")])


async def main() -> None:
    print((await sales.run("Can we ship ten lamps today?")).text)


if __name__ == "__main__":
    asyncio.run(main())
