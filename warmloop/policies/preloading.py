"""Which predicted tools are cheaper to load before a prompt than to leave to a search. Costs are in tokens."""

from collections.abc import Sequence

SEARCH_TOKENS = 800
"""What a search wastes for one tool that it finds: its request, the schemas that go unused, and the list of names."""
PRELOAD_TOKENS = 50
"""Of the messages that carry a preload."""
MOST_TOOLS = 10


def worth_preloading(candidates: Sequence[tuple[float, int]]) -> list[int]:
    """The indexes of the tools to load, given each one's chance of use and its size, with the likeliest first.

    A tool that is used would have been loaded anyway, so its schema is a loss only if it is not.
    """
    gains = [chance * SEARCH_TOKENS - (1 - chance) * size for chance, size in candidates]
    chosen = [index for index, gain in enumerate(gains) if gain > 0][:MOST_TOOLS]
    return chosen if sum(gains[index] for index in chosen) > PRELOAD_TOKENS else []
