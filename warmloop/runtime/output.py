"""A typed answer. It is always validated here, whether or not the API constrained it."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.errors import ConfigError
from warmloop.tools.schema.arguments import describe_problems
from warmloop.tools.schema.strict import mark_strict

ATTEMPTS = 3


class Output:
    def __init__(self, kind: type[Any]) -> None:
        if isinstance(kind, dict):  # pydantic would read it as a schema of its own kind
            raise ConfigError("output must be a type, such as a pydantic model, not a dict")
        try:
            self._adapter = TypeAdapter(kind)
            schema = self._adapter.json_schema()
        except PydanticUserError as error:
            raise ConfigError(f"the output type {kind!r} has no JSON schema: {error.message}") from error
        self.name = getattr(kind, "__name__", str(kind))
        self.format: Json | None = None
        """For `output_config`, unless the API's grammar can't express the type."""
        [constrained] = mark_strict([{"input_schema": schema}])
        if constrained.get("strict") and schema.get("type") == "object":
            self.format = {"type": "json_schema", "schema": constrained["input_schema"]}
        self.instruction = f"Give your final answer as JSON alone, to this schema:\n{to_text(schema)}"
        self.value: Any = None
        self.failures = 0

    def read(self, text: str) -> str | None:
        """Take the value from the model's answer, or else say what the model should put right."""
        try:
            self.value = self._adapter.validate_json(_unfenced(text))
        except ValidationError as error:
            self.failures += 1
            problems = describe_problems([(problem["loc"], problem["msg"]) for problem in error.errors()])
            return f"That answer doesn't fit its schema:{problems.partition(':')[2]}\nGive it again, as JSON alone."
        return None


def _unfenced(text: str) -> str:
    """A model that is only asked for JSON often puts it in a code block, after a few words."""
    parts = text.split("```")
    if len(parts) < 3 or text.lstrip().startswith(("{", "[", '"')):
        return text
    return parts[-2].removeprefix("json")
