"""A typed answer. It is always validated here, whether or not the API constrained it."""

from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from warmloop.conversation.encoding import Json, from_model, to_text
from warmloop.conversation.errors import ConfigError
from warmloop.tools.schema.arguments import describe_problems
from warmloop.tools.schema.strict import mark_strict
from warmloop.tools.schema.wire import InvalidArgumentsError, UnusableToolError, WireTool

ATTEMPTS = 3


class JsonSchema:
    """An output type that is given as data. It is mended and checked as a tool's schema is."""

    def __init__(self, given: Json) -> None:
        if given.get("type") != "object":
            raise ConfigError("an output schema must have the type `object`")
        try:
            self.given, self.wire = given, WireTool("output", "", given)
        except UnusableToolError as error:
            raise ConfigError(f"the output schema can't be used: {error}") from None

    def validate_json(self, text: str) -> Json:
        try:
            value = from_model(text)
        except (ValueError, RecursionError):
            value = None
        return self.wire.check(value)


class Output:
    def __init__(self, kind: type[Any] | JsonSchema) -> None:
        if isinstance(kind, dict):  # pydantic would read it as a schema of its own kind
            raise ConfigError("output must be a type, such as a pydantic model, not a dict")
        self._adapter: TypeAdapter[Any] | JsonSchema
        self.given_schema: Json | None = None
        if isinstance(kind, JsonSchema):
            self._adapter, self.given_schema, self.name = kind, kind.given, "object"
            schema = kind.wire.definition["input_schema"]
        else:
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
            problems = describe_problems([(problem["loc"], problem["msg"]) for problem in error.errors()])
        except InvalidArgumentsError as error:
            problems = str(error)
        else:
            return None
        self.failures += 1
        return f"That answer doesn't fit its schema:{problems.partition(':')[2]}\nGive it again, as JSON alone."


def _unfenced(text: str) -> str:
    """A model that is only asked for JSON often puts it in a code block, after a few words."""
    parts = text.split("```")
    if len(parts) < 3 or text.lstrip().startswith(("{", "[", '"')):
        return text
    return parts[-2].removeprefix("json")
