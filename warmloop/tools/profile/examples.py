"""What a log has to teach: the tools that each prompt went on to use, and the searches that led to them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from warmloop.conversation.blocks import text_of
from warmloop.conversation.entries import Answer, Prompt, Start
from warmloop.conversation.log import Conversation
from warmloop.conversation.searches import Search, searches_in
from warmloop.conversation.state import State

_END_CHARS = 300
_WORD = re.compile(r"[^\s,;`]+")


@dataclass(slots=True)
class Task:
    """One prompt, and what followed it."""

    family: str
    """The id of its conversation, or of the one that it was forked from."""
    prompt: str
    used: set[str] = field(default_factory=set)
    """The ids of the tools that were called with success."""
    searches: list[Search] = field(default_factory=list)

    def leads(self) -> Iterator[tuple[list[Search], set[str]]]:
        """Yield the searches in groups, each with the tools that it found and that were then used.

        A search by name belongs to the search that gave the name, and a fruitless one to the next try.
        """
        group: list[Search] = []
        for search, following in pairwise([*self.searches, None]):
            assert search
            group.append(search)
            used = self.used.intersection(tool for each in group for tool in each.tools)
            if following is None or (used and not is_by_name(following)):
                yield group, used
                group = []


def excerpt(text: str) -> str:
    """Return a long text's two ends, which is where a request stands around what is pasted into it."""
    return text if len(text) <= 2 * _END_CHARS else f"{text[:_END_CHARS]} {text[-_END_CHARS:]}"


def is_by_name(search: Search) -> bool:
    names = [word.rpartition("/")[2] for word in _WORD.findall(search.query.removeprefix("select:"))]
    return all(any(f"__{tool}".endswith(f"__{name}") for tool in search.tools) for name in names)


def tasks_in(conversation: Conversation) -> list[Task]:
    """Return a conversation's own tasks, without those that it imported or has from a parent."""
    tasks: list[Task] = []
    state, started = State(), dict[str, str]()
    for position, entry in enumerate(conversation.entries):
        is_own = position >= conversation.state.inherited
        if is_own and isinstance(entry, Prompt) and not (entry.repeats or entry.steers):
            tasks.append(Task(conversation.state.root or conversation.id, excerpt(text_of(entry.content))))
        elif tasks:
            tasks[-1].searches += searches_in(entry, state)
            if isinstance(entry, Start):
                started[entry.call_id] = entry.tool
            elif isinstance(entry, Answer) and entry.call_id in started and not entry.is_error:
                tasks[-1].used.add(started[entry.call_id])
        state.apply(position, entry)
    return tasks


def queries_in(task: Task) -> Iterable[tuple[str, set[str]]]:
    """Return each line that the model searched with, and the tools that it led to."""
    from warmloop.tools.search.terms import terms

    credited: dict[str, set[str]] = {}
    for group, used in task.leads():
        about = {each.tool: each.definition.get("description", "") for search in group for each in search.loaded}
        for search in group:
            lines = [] if is_by_name(search) else [excerpt(line) for line in search.query.splitlines()]
            for tool in used:
                # The log doesn't say which line found a tool, so it is the one most like the tool.
                own = set(terms(f"{tool} {excerpt(about.get(tool, ''))}")) if lines[1:] else set()
                shared = [len(own.intersection(terms(line))) for line in lines]
                for line, count in zip(lines, shared, strict=True):
                    if count == max(shared):
                        credited.setdefault(line, set()).add(tool)
    return credited.items()
