"""One agent as another's tool. The specialist's searches and results stay out of the lead's context."""

import asyncio

from warmloop import Agent, ToolError, tool


@tool(read_only=True)
def stock_level(product: str) -> int:
    """Count the units of a product in the warehouse."""
    return {"lamp": 12}.get(product, 0)


warehouse = Agent(name="warehouse", model="claude-haiku-5-5", tools=[stock_level], max_turns=10)


@tool(read_only=True)
async def ask_warehouse(question: str) -> str:
    """Ask the warehouse about stock and deliveries."""
    result = await warehouse.run(question)
    if result.status != "completed":
        raise ToolError(f"The warehouse stopped early: {result.status}.")
    return result.text


async def main() -> None:
    async with warehouse, Agent(name="sales", tools=[ask_warehouse]) as sales:
        print((await sales.run("Can we ship ten lamps today?")).text)


if __name__ == "__main__":
    asyncio.run(main())
