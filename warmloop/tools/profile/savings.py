"""What a profile would have saved, on conversations that it wasn't learned from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from warmloop.conversation.encoding import digest, estimate_tokens
from warmloop.policies.preloading import worth_preloading
from warmloop.tools.catalog import Catalog
from warmloop.tools.profile.examples import Task
from warmloop.tools.profile.profile import Profile, with_matches
from warmloop.tools.tool import Tool

HELD_OUT_ONE_IN = 5


@dataclass(slots=True)
class Savings:
    conversations: int = 0
    searches: int = 0
    searches_with_profile: int = 0
    schema_tokens: int = 0
    schema_tokens_with_profile: int = 0
    preloads: int = 0
    preloads_used: int = 0


def estimate_savings(conversations: Sequence[Sequence[Task]]) -> Savings:
    """Learn from four conversations in five, and replay the fifth. Forks stay on the side of their parent."""
    tasks = [task for each in conversations for task in each]
    held_out = set(sorted({task.family for task in tasks}, key=digest)[HELD_OUT_ONE_IN - 1 :: HELD_OUT_ONE_IN])
    profile = Profile.from_tasks([task for task in tasks if task.family not in held_out])
    found = {each.tool: each.definition for task in tasks for search in task.searches for each in search.loaded}
    catalog = Catalog(
        Tool(tool, each.get("description", ""), each["input_schema"], str, third_party=True)
        for tool, each in sorted(found.items())
    )
    sizes, savings = {tool: estimate_tokens(each) for tool, each in found.items()}, Savings()
    for each in conversations:
        if each and each[0].family in held_out:
            _replay(each, profile, catalog, sizes, savings)
    return savings


def _replay(
    tasks: Sequence[Task], profile: Profile, catalog: Catalog, sizes: Mapping[str, int], total: Savings
) -> None:
    recorded, loaded, preloaded = set[str](), set[str](), set[str]()
    for task in tasks:
        chances = with_matches(profile.tools_for_prompt(task.prompt), task.prompt, catalog)
        new = [tool for tool in chances if tool in sizes and tool not in loaded]
        preloaded.update(new[index] for index in worth_preloading([(chances[tool], sizes[tool]) for tool in new]))
        loaded |= preloaded
        for searches, used in task.leads():
            found = {each.tool for search in searches for each in search.loaded}
            recorded |= found
            total.searches += len(searches)
            if not used or not used <= loaded:
                total.searches_with_profile += len(searches)
                loaded |= found | used
        if missing := (task.used & recorded) - loaded:  # they came with a search that the profile has saved
            total.searches_with_profile += 1
            loaded |= missing
    total.conversations += 1
    total.schema_tokens += sum(sizes[tool] for tool in recorded)
    total.schema_tokens_with_profile += sum(sizes.get(tool, 0) for tool in loaded)
    total.preloads += len(preloaded)
    total.preloads_used += len(preloaded.intersection(tool for task in tasks for tool in task.used))
