"""`@tool`: a function's signature gives both the schema and the conversion, so the two can't disagree.

The model can set only what the schema shows: never the call's context, nor what a partial has bound.
"""

import inspect
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from types import SimpleNamespace, UnionType, WrapperDescriptorType
from typing import Annotated, Any, TypedDict, Unpack, overload

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from warmloop.conversation.encoding import Json, to_bytes
from warmloop.conversation.errors import ConfigError, WarmloopError
from warmloop.tools.docstrings import read_docstring
from warmloop.tools.schema.arguments import describe_problems
from warmloop.tools.sdk import SdkTool, from_sdk
from warmloop.tools.tool import CallContext, NeedsApproval, Tool, ToolError, running_call


class ToolOptions(TypedDict, total=False):
    """The options of `Tool`, and a name and description in place of the function's own."""

    name: str
    description: str
    server: str | None
    pinned: bool
    read_only: bool
    idempotent: bool
    keep_results: bool
    timeout: float | None
    needs_approval: NeedsApproval
    strict: bool
    input_examples: Sequence[Json]
    allowed_callers: Sequence[str]


@overload
def tool(function: Callable[..., object] | SdkTool, /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., object]], Tool]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Tool | Callable[[Callable[..., object]], Tool]:
    """Make a `Tool` of a function, a bound method or a partial, from its type hints and docstring.

    It also takes one of the SDK's tools, to give it options.
    """
    # Postponed annotations may name types that are local to the caller.
    scope = sys._getframe(1).f_locals
    define = partial(_define, options=options, scope=scope)
    return define if function is None else define(function)


def _define(function: Callable[..., object], options: Mapping[str, Any], scope: Mapping[str, Any]) -> Tool:
    if unknown := options.keys() - ToolOptions.__annotations__.keys():
        raise ConfigError(f"@tool has no option {min(unknown)!r}")
    if adapted := from_sdk(function):
        return replace(adapted, **options)
    if not callable(function) or isinstance(function, type):
        raise ConfigError(f"@tool takes a function, not {function!r}. Give options by keyword: @tool(name=...)")
    source = function
    while isinstance(source, partial):
        source = source.func
    label = getattr(source, "__qualname__", type(source).__qualname__)
    try:
        if inspect.isgeneratorfunction(source) or inspect.isasyncgenfunction(source):
            raise ConfigError("it is a generator, and a tool returns one result")
        settings = {"name": getattr(source, "__name__", "<lambda>"), **options}
        if settings["name"] == "<lambda>":
            raise ConfigError("it has no name, so pass name=...")
        signature = _Signature(*_parameters(function, source, scope))
    except ConfigError as error:
        raise ConfigError(f"{label} can't be a tool: {error}") from error.__cause__

    settings.setdefault("description", _describe(source, signature))
    return Tool(input_schema=signature.schema, handler=_handler(function, signature), **settings)


def _parameters(
    function: Callable[..., object], source: Callable[..., object], scope: Mapping[str, Any]
) -> tuple[list[Parameter], set[str]]:
    """The parameters left to fill, with their annotations evaluated, and the names of those already bound."""
    try:
        parameters = inspect.signature(function).parameters
        bound = inspect.signature(source).parameters.keys() - parameters.keys()
    except (ValueError, NameError) as error:
        raise ConfigError(f"its signature can't be read ({error})") from error
    while isinstance(function, partial):
        bound.update(function.keywords)
        function = function.func
    module = getattr(inspect.unwrap(source), "__globals__", None) or vars(inspect.getmodule(source) or sys)
    resolved = []
    for parameter in (parameter for parameter in parameters.values() if parameter.name not in bound):
        name, unannotated = parameter.name, parameter.annotation is Parameter.empty
        if parameter.kind is Parameter.VAR_POSITIONAL:
            raise ConfigError(f"the model passes arguments by name, so it can't fill *{name}")
        if name in ("self", "cls") and unannotated:
            raise ConfigError(f"parameter {name!r} is unbound, so pass the bound method: tool(instance.method)")
        # One at a time, since the return type and bound parameters may be for the type checker only.
        holder = SimpleNamespace(__annotations__={name: Any if unannotated else parameter.annotation})
        try:
            hint = typing.get_type_hints(holder, module, {**scope, **module}, include_extras=True)[name]
        except Exception as error:
            raise ConfigError(f"the type of parameter {name!r} can't be evaluated ({error})") from error
        if _mentions_context(hint) and not _is_context(hint):
            raise ConfigError(f"parameter {name!r} holds a CallContext inside another type")
        resolved.append(parameter.replace(annotation=hint))
    return resolved, bound


def _describe(source: Callable[..., object], signature: "_Signature") -> str:
    """Put the docstring's note on each parameter into the schema, and return the rest of it."""
    documented = [source] if inspect.isroutine(source) else [source, type(source).__call__]
    texts = (inspect.getdoc(each) for each in documented if not isinstance(each, WrapperDescriptorType))
    description, notes = read_docstring("\n\n".join(filter(None, texts)), signature.is_typed)
    # By position, since a field's alias may differ from its parameter's name.
    for name, field in zip(signature.shown, signature.schema["properties"].values(), strict=False):
        if (note := notes.get(name, "")) not in (own := field.get("description", "")):
            field["description"] = f"{own}\n{note}".lstrip()
    return description


def _is_context(hint: object) -> bool:
    origin = typing.get_origin(hint) or hint
    if origin in (Annotated, typing.Union, UnionType):
        return any(map(_is_context, typing.get_args(hint)))
    if type(origin).__name__ == "TypeAliasType":  # typing's class, or that of typing_extensions
        return _is_context(getattr(origin, "__value__", None))
    return origin is CallContext


def _mentions_context(hint: object) -> bool:
    return _is_context(hint) or any(map(_mentions_context, typing.get_args(hint)))


class _PlainSchema(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _adapt(parameters: Sequence[Parameter]) -> tuple[pydantic.TypeAdapter[Json], Json]:
    """Have pydantic read a stand-in that takes these parameters by name and returns them converted."""

    def collect(**values: Any) -> Json:
        return values

    by_name = [p if p.kind is p.VAR_KEYWORD else p.replace(kind=p.KEYWORD_ONLY) for p in parameters]
    vars(collect)["__signature__"] = inspect.Signature(by_name)
    collect.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    adapter = pydantic.TypeAdapter[Json](typing.cast(Any, collect))
    return adapter, adapter.json_schema(schema_generator=_PlainSchema)


class _Signature:
    """The parameters of a function, split between the model and the runtime."""

    def __init__(self, parameters: Sequence[Parameter], bound: set[str]) -> None:
        self._contexts = {p.name: p.default for p in parameters if _is_context(p.annotation)}
        self._positional = [p.name for p in parameters if p.kind is p.POSITIONAL_ONLY]
        self._hidden = bound.union(self._contexts)
        shown = [p for p in parameters if p.name not in self._contexts]
        self.shown = [p.name for p in shown]
        named = {p.name: p.annotation is not Any for p in shown if p.kind is not p.VAR_KEYWORD}
        self.is_typed = dict.fromkeys(self._hidden, True) | named
        try:
            self._adapter, self.schema = _adapt(shown)
        except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation) as error:
            culprit = next((p for p in shown if not _has_schema(p)), shown[0])
            raise ConfigError(
                f"parameter {culprit.name!r} has the type {inspect.formatannotation(culprit.annotation)}, "
                "which JSON can't carry. Bind it with functools.partial, or pass it in the run's context"
            ) from error

    def bind(self, arguments: Json) -> tuple[list[Any], Json]:
        """Convert what the model sent to the annotated types, and add the context."""
        if hidden := self._hidden & arguments.keys():  # **kwargs would let them through
            raise ToolError(describe_problems([([key], "unexpected, so leave it out") for key in sorted(hidden)]))
        try:
            # As JSON, so that even a strict model takes a string for a date.
            values = self._adapter.validate_json(to_bytes(arguments))
        except pydantic.ValidationError as error:
            raise ToolError(describe_problems([(e["loc"], e["msg"]) for e in error.errors()])) from error
        for name, default in self._contexts.items():
            values[name] = running_call.get(default)
            if values[name] is Parameter.empty:
                raise WarmloopError(
                    f"parameter {name!r} takes a CallContext, which only an agent's run can give. "
                    "To call the handler outside a run, give that parameter a default"
                )
        return [values.pop(name) for name in self._positional], values


def _has_schema(parameter: Parameter) -> bool:
    try:
        _adapt([parameter])
    except (pydantic.PydanticUserError, pydantic.PydanticUndefinedAnnotation):
        return False
    return True


def _handler(function: Callable[..., Any], signature: _Signature) -> Callable[[Json], Any]:
    """A handler that is a coroutine function exactly if `function` is, which decides where it runs."""

    def call(arguments: Json) -> Any:
        positional, named = signature.bind(arguments)
        return function(*positional, **named)

    async def call_async(arguments: Json) -> Any:
        return await call(arguments)

    return call_async if inspect.iscoroutinefunction(function) else call
