"""A profile is learned offline and never changes. All that it gives a run is tool ids, each with a chance."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Self

from pydantic import ConfigDict, TypeAdapter, ValidationError

from warmloop.conversation.encoding import to_bytes
from warmloop.conversation.errors import ConfigError
from warmloop.conversation.log import Conversation
from warmloop.conversation.typecheck import check_types
from warmloop.tools.catalog import Catalog
from warmloop.tools.profile.examples import Task, excerpt, queries_in, tasks_in
from warmloop.tools.profile.regression import Example, Regression, Term, fit

FORMAT = "warmloop.profile"
VERSION = 1
MATCH_BONUS = 0.3  # to the chance of the tool that best matches the prompt's own words
LEAST_CHANCE = 0.02


@dataclass(frozen=True, repr=False)
class Profile:
    """What earlier conversations say about the tools that a prompt will need, and that a query means."""

    _prompts: Regression
    _queries: Regression

    @classmethod
    def learn(cls, conversations: Iterable[Conversation]) -> Self:
        """Learn from saved conversations. The same ones, in any order, give the same profile."""
        if isinstance(conversations, str) or not isinstance(conversations, Iterable):
            raise ConfigError(
                f"a profile is learned from a list of conversations, not a {type(conversations).__name__}"
            )
        tasks = []
        for conversation in conversations:
            check_types(tasks_in, conversation=conversation)
            tasks += tasks_in(conversation)
        return cls.from_tasks(tasks)

    @classmethod
    def from_tasks(cls, tasks: Sequence[Task]) -> Self:
        prompts = (Example(task.family, task.prompt, task.used) for task in tasks)
        queries = (Example(task.family, line, tools) for task in tasks for line, tools in queries_in(task))
        return cls(fit(prompts), fit(queries))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the profile as JSON."""
        document = {
            "format": FORMAT,
            "version": VERSION,
            "prompts": self._prompts.terms,
            "queries": self._queries.terms,
        }
        try:
            Path(path).write_bytes(to_bytes(document))
        except OSError as error:
            raise ConfigError(f"{path} can't be written: {error.strerror}") from error

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Read what `save` wrote."""
        try:
            document = json.loads(Path(path).read_bytes())
        except OSError as error:
            raise ConfigError(f"the profile {path} can't be read: {error.strerror}") from error
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"the profile {path} is not valid JSON: {error}") from error
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise ConfigError(f"{path} is not a profile; make one with `warmloop tools learn`")
        if document.get("version") != VERSION:
            raise ConfigError(f"the profile {path} is from another version of warmloop; learn it again")
        reader = TypeAdapter(dict[str, Term], config=ConfigDict(allow_inf_nan=False))
        try:
            return cls(*(Regression(reader.validate_python(document.get(part))) for part in ("prompts", "queries")))
        except ValidationError as error:
            raise ConfigError(f"the profile {path} is damaged: {error.errors()[0]['msg']}") from error

    def tools_for_query(self, query: str) -> dict[str, float]:
        """Return, by id, the chance that a line of a search is after each tool."""
        return self._queries.predict(excerpt(query))

    def tools_for_prompt(self, prompt: str) -> dict[str, float]:
        """Return, by id, the chance that a prompt goes on to use each tool."""
        chances = self._prompts.predict(excerpt(prompt))
        return {tool: chance for tool, chance in chances.items() if chance >= LEAST_CHANCE}


def with_matches(chances: dict[str, float], prompt: str, catalog: Catalog) -> dict[str, float]:
    """Raise the chances of the tools that match the prompt's words, and put the likeliest first. It may block."""
    matches = catalog.keyword_matches(excerpt(prompt))
    raised = {tool: min(chance + MATCH_BONUS * matches.get(tool, 0) ** 3, 1.0) for tool, chance in chances.items()}
    return dict(sorted(raised.items(), key=lambda each: (-each[1], each[0])))
