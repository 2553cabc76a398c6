"""Ranking tools your own way: here, by the words that your users have for them."""

import asyncio
from collections.abc import Sequence

from warmloop import Agent, Catalog, Tool, tool

JARGON = {"open_incident": {"sev1", "outage", "page"}, "roll_back": {"revert", "yank", "undo"}}


@tool
def open_incident(title: str) -> str:
    """Open an incident and alert whoever is on call."""
    return f"Opened: {title}"


@tool
def roll_back(service: str) -> str:
    """Deploy a service's previous release."""
    return f"{service} is back on its previous release."


def by_jargon(query: str, tools: Sequence[Tool]) -> list[float]:
    words = set(query.lower().split())
    return [len(words & JARGON.get(each.name, set())) for each in tools]


catalog = Catalog([open_incident, roll_back], ranker=by_jargon)


async def main() -> None:
    print([each.name for each in catalog.search("yank the deploy")])
    # A catalog this small would be loaded whole, so ask for search.
    result = await Agent(tools=catalog, delivery="reference").run("Yank the checkout deploy.")
    print(result.text)


if __name__ == "__main__":
    asyncio.run(main())
