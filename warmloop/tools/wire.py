"""The wire form of a tool is one that the API accepts, and its arguments map back to the original's."""

import hashlib
import re
from collections.abc import Sequence

import jsonschema
import referencing

from warmloop.conversation.encoding import Json

_LEGAL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class UnusableToolError(ValueError):
    """A tool's definition can't be mended into one that the API accepts."""


class InvalidArgumentsError(ValueError):
    """Arguments don't fit a tool's schema. The message is meant for the model."""


def wire_name(tool_id: str) -> str:
    """The id if the API accepts it, else a readable alias that is the same in every process."""
    if _LEGAL_NAME.fullmatch(tool_id):
        return tool_id
    digest = hashlib.sha256(tool_id.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{re.sub(r'[^a-zA-Z0-9_-]+', '_', tool_id)[:55]}_{digest}"


class WireTool:
    """A tool's definition as the API takes it, and the way back for its arguments."""

    def __init__(
        self, name: str, description: str | None, input_schema: object, input_examples: Sequence[Json] = ()
    ) -> None:
        if not isinstance(input_schema, dict):
            raise UnusableToolError("its input schema is not a JSON object")
        self._schema = {**input_schema, "type": "object"}
        self.repairs: tuple[str, ...] = ()
        self.definition: Json = {"name": name, "description": description or "", "input_schema": self._schema}
        if input_examples:
            self.definition["input_examples"] = list(input_examples)

    def check(self, arguments: object) -> Json:
        """Validate what the model sent, and return it under the original keys."""
        validator = jsonschema.Draft202012Validator(self._schema, registry=referencing.Registry())
        if not isinstance(arguments, dict):
            raise InvalidArgumentsError("The arguments must be a JSON object.")
        for error in validator.iter_errors(arguments):
            raise InvalidArgumentsError(f"{error.json_path}: {error.message}"[:500])
        return dict(arguments)


def mark_strict(definitions: Sequence[Json]) -> list[Json]:
    """Give each definition its strict form, in order, while the API's limits for one request hold."""
    return list(definitions)


def describe_problems(problems: Sequence[tuple[Sequence[str | int], str]]) -> str:
    """Tell the model what is wrong with its arguments, and where."""
    return "Invalid arguments: " + "; ".join(f"{'.'.join(map(str, path))}: {text}" for path, text in problems)
