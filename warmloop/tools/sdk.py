"""Makes a `Tool` of one written for the SDK's tool runner: a decorated function, or a built-in kind such as memory."""

import base64
import inspect
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, Protocol, cast

from pydantic import ValidationError

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.tools.tool import Content, Tool, ToolError

_BLOCK_TYPES = ("text", "image", "document", "search_result", "tool_reference")


class SdkTool(Protocol):
    def to_dict(self) -> Any: ...
    def call(self, input: object) -> Any: ...  # noqa: A002


@dataclass(frozen=True, eq=False)
class ApiTool(Tool):
    """One of Anthropic's own tools that runs on our side, with its entry for `api_tools`."""

    entry: Json = field(default_factory=dict, repr=False)


def from_sdk(given: Any) -> Tool | None:
    """The tool that an object of the SDK stands for, or `None` if it is something else."""
    if not hasattr(type(given), "to_dict"):
        return None
    from anthropic.lib import tools as sdk  # slow to import, but whoever has one of its tools has done that

    if isinstance(given, sdk.BetaRunnableToolset | sdk.BetaAsyncRunnableToolset):
        raise ConfigError(
            f"{type(given).__name__} is a toolset. Put its to_dict() in api_tools, and give each member a Tool"
        )
    built_in = (sdk.BetaBuiltinFunctionTool, sdk.BetaAsyncBuiltinFunctionTool)
    if not isinstance(given, (sdk.BetaFunctionTool, sdk.BetaAsyncFunctionTool, *built_in)):
        return None
    entry: Json = {key: value for key, value in given.to_dict().items() if key != "cache_control"}
    if "input_schema" not in entry:
        return ApiTool(given.name, "", {"type": "object"}, _handler(given), entry=entry)
    return Tool(
        given.name,
        entry.get("description"),
        entry["input_schema"],
        _handler(given),
        pinned=entry.get("defer_loading") is False,
        strict=bool(entry.get("strict")),
        input_examples=list(entry.get("input_examples", ())),
        allowed_callers=entry.get("allowed_callers", ()),
    )


def _handler(given: SdkTool) -> Any:
    def call(arguments: Json) -> object:
        with _explained():
            return _result(given.call(arguments))

    async def call_async(arguments: Json) -> object:
        with _explained():
            return _result(await given.call(arguments))

    return call_async if inspect.iscoroutinefunction(given.call) else call


@contextmanager
def _explained() -> Iterator[None]:
    """The SDK blames the arguments for any `ValidationError`, and lists problems only if they are to blame."""
    try:
        yield
    except ValueError as error:
        if not (isinstance(error.__cause__, ValidationError) and str(error).startswith("Invalid arguments for ")):
            raise
        if ": " in str(error):
            raise ToolError(str(error)) from error
        raise error.__cause__ from None


def _result(value: object) -> object:
    """For the SDK a list is content blocks. Anything else that a function returns is data, as with our own."""
    if isinstance(value, Iterator):
        head = list(islice(value, 1))  # until a generator's first item, it is the tool itself that runs
        items = chain(head, _with_our_errors(value))
        return Content(cast(Any, map(_with_data, items))) if any(map(_is_block, head)) else items
    if isinstance(value, list | tuple) and any(map(_is_block, value)):
        return Content([_with_data(block) for block in value])
    return value


def _with_our_errors(items: Iterator[object]) -> Iterator[object]:
    from anthropic.lib.tools import ToolError as SdkToolError

    try:
        yield from items
    except SdkToolError as error:
        raise ToolError(str(error)) from error


def _is_block(item: object) -> bool:
    """A row may well have a column named "type", even one that says "image"."""
    return (
        isinstance(item, dict)
        and item.get("type") in _BLOCK_TYPES
        and not item.keys().isdisjoint(("text", "source", "tool_name"))
    )


def _with_data(block: Any) -> Any:
    """The SDK takes a path or an open file in place of base64."""
    match block:
        case {"source": {"type": "base64", "data": os.PathLike() | io.IOBase() as file} as source}:
            with suppress(OSError, TypeError, ValueError):  # the block is then refused, and the call has not failed
                data = file.read() if isinstance(file, io.IOBase) else Path(file).read_bytes()
                return {**block, "source": {**source, "data": base64.b64encode(data).decode()}}
    return block
