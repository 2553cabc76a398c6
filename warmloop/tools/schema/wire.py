"""The wire form of a tool is one that the API accepts, and its arguments map back to the original's.

It depends on the definition alone, so the same tool gives the same bytes in every process.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.tools.schema.arguments import InvalidArgumentsError, Problem, describe_problems, find_problems
from warmloop.tools.schema.coercion import mend
from warmloop.tools.schema.repair import repair
from warmloop.tools.schema.root import fit_root, hashed_alias
from warmloop.tools.schema.vocabulary import MAX_BYTES, UnusableToolError, bounded_copy

__all__ = ["InvalidArgumentsError", "UnusableToolError", "WireTool", "wire_name"]

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def wire_name(tool_id: str) -> str:
    """The id if every endpoint accepts it, else a readable alias."""
    return tool_id if _LEGAL_NAME.fullmatch(tool_id) else hashed_alias(tool_id)


class WireTool:
    """A tool's definition as the API takes it, and the way back for its arguments."""

    definition: Json
    repairs: tuple[str, ...]
    """What was mended, a line each. Dropping noise is not a repair."""

    def __init__(
        self, name: str, description: str | None, input_schema: object, input_examples: Sequence[Json] = ()
    ) -> None:
        """Raises `UnusableToolError` if the tool can't be mended."""
        description = (description or "").strip()
        if len(description) > MAX_BYTES:
            raise UnusableToolError(f"its description has more than {MAX_BYTES:,} characters")
        self._schema, repairs = repair(input_schema)
        schema, self._aliases, root_repairs = fit_root(self._schema)
        self._originals = {alias: key for key, alias in self._aliases.items()}
        self.repairs = (*repairs, *root_repairs)
        self.definition = {"name": name, "description": description, "input_schema": schema}
        if input_examples:
            examples = bounded_copy(list(input_examples), "its list of input examples")
            self.definition["input_examples"] = [self._example(*each) for each in enumerate(examples)]

    @cached_property
    def tokens(self) -> int:
        """An estimate of what the definition costs once it is loaded."""
        return estimate_tokens(self.definition)

    def check(self, arguments: object) -> Json:
        """What the model sent, under the original keys. Raises `InvalidArgumentsError` if it doesn't fit."""
        if not isinstance(arguments, dict):
            raise InvalidArgumentsError("Invalid arguments: they must be a JSON object.")
        restored = _renamed(arguments, self._originals)
        problems: list[Problem] = [
            ([key], f"given twice, also as {key}")
            for key, alias in self._aliases.items()
            if key in arguments and alias in arguments
        ]
        if problems := problems or find_problems(self._schema, restored):
            raise InvalidArgumentsError(describe_problems(problems, self._aliases))
        return restored

    def mend(self, arguments: Json) -> Json:
        """What the model sent, under the same keys, with the mistakes mended that have only one reading."""
        if not isinstance(arguments, dict) or len(restored := _renamed(arguments, self._originals)) < len(arguments):
            return arguments
        return _renamed(mend(self._schema, restored), dict(zip(restored, arguments, strict=True)))

    def read(self, arguments: Json) -> Json:
        """Like `check`, after mending arguments that don't fit as they are."""
        with suppress(InvalidArgumentsError):
            return self.check(arguments)
        return self.check(self.mend(arguments))

    def _example(self, index: int, example: object) -> Json:
        try:
            shown = _renamed(self.check(example), self._aliases)
            # The API checks it against the wire form, and refuses the whole request if it fails.
            if problems := find_problems(self.definition["input_schema"], shown):
                raise InvalidArgumentsError(describe_problems(problems))
        except InvalidArgumentsError as error:
            raise UnusableToolError(f"input_examples[{index}] doesn't fit its schema. {error}") from None
        return shown


def _renamed(arguments: Json, names: dict[str, str]) -> Json:
    return {names.get(key, key): value for key, value in arguments.items()}
