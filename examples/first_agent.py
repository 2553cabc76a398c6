"""An agent with one tool, a typed context and a typed answer."""

import asyncio
from dataclasses import dataclass

from pydantic import BaseModel

from warmloop import Agent, CallContext, ToolError, tool

ORDERS = {1182: {"owner": "customer-7", "status": "shipped", "total": 49.0}}


@dataclass
class User:
    id: str


class Answer(BaseModel):
    order: int
    status: str


@tool(read_only=True)
async def lookup_order(order: int, call: CallContext[User]) -> dict[str, object]:
    """Fetch one of the user's orders.

    Args:
        order: The number on the receipt.
    """
    found = ORDERS.get(order)
    if found is None or found["owner"] != call.context.id:
        raise ToolError(f"The user has no order {order}.")
    return found


async def main() -> None:
    async with Agent[User](system="You answer questions about orders.", tools=[lookup_order]) as agent:
        result = await agent.run("Where is order 1182?", context=User("customer-7"), output=Answer)
    if result.output:
        print(f"Order {result.output.order} is {result.output.status}.")
    print(result.status, result.usage, result.cost)


if __name__ == "__main__":
    asyncio.run(main())
