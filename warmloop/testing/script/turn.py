"""What a script sees of a request. It knows no tool that the model could not know."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic_core import from_json

from warmloop.testing.api.blocks import SCHEMA_LINE, text_of
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import Json


@dataclass(frozen=True)
class ToolResult:
    """The answer to one call, under the real tool's name even if it went through `call_tool`."""

    name: str
    arguments: Json
    text: str
    is_error: bool
    found: tuple[str, ...]
    """The tools that it showed, by reference or as text."""


@dataclass(frozen=True)
class Turn:
    """A request, as a script function sees it."""

    _prompt: Prompt
    conversation: str
    step: int
    """How many steps this conversation has played."""
    attempt: int
    """How many earlier requests stood at this same point: 0, unless this is a retry."""

    @property
    def body(self) -> Json:
        return self._prompt.body

    @property
    def prompt(self) -> str:
        """The last text that the user sent."""
        texts = (b for b in reversed(self._prompt.history) if (b.role, b.type) == ("user", "text"))
        return next((text_of(block.data) for block in texts), "")

    @cached_property
    def results(self) -> list[ToolResult]:
        """The results of the last calls; empty when the model is answering a prompt."""
        history = self._prompt.history
        answers = [b for b in self._prompt.tail or history[-1:] if b.type.endswith("tool_result")]
        calls = {block.data.get("id"): block.data for block in history if block.type.endswith("tool_use")}
        results = []
        for answer in answers:
            call = calls.get(answer.data.get("tool_use_id"), {})
            name, arguments = call.get("name", ""), call.get("input", {})
            if name == "call_tool":
                name, arguments = arguments.get("name", name), arguments.get("arguments", {})
            failed = answer.data.get("is_error") or (
                answer.type == "tool_search_tool_result" and "error_code" in answer.data["content"]
            )
            found = answer.references + answer.quoted
            results.append(ToolResult(name, arguments, text_of(answer.data), bool(failed), found))
        return results

    @cached_property
    def shown(self) -> dict[str, Literal["resident", "referenced", "text"]]:
        """The tools whose definitions are in the context, and how each got there."""
        shown: dict[str, Literal["resident", "referenced", "text"]] = {}
        for block in self._prompt.context:
            if block.role == "tools" and "name" in block.data:
                shown[block.data["name"]] = "resident"
            for name in block.quoted:
                shown.setdefault(name, "text")
            for name in block.references:
                shown[name] = "resident" if shown.get(name) == "resident" else "referenced"
            match block.data:
                case {"type": "tool_addition", "tool": {"definition": {"name": name} as definition}}:
                    if not definition.get("defer_loading"):
                        shown[name] = "referenced"
                case {"type": "tool_removal", "tool": {"name": name}}:
                    shown.pop(name, None)
        return shown

    @cached_property
    def definitions(self) -> dict[str, Json]:
        """The definition of each tool in `shown`, with its `description` and `input_schema`."""
        known = {name: block.data for name in self.shown if (block := self._prompt.definition(name))}
        for block in self._prompt.context:
            for line in SCHEMA_LINE.findall(text_of(block.data)) if block.quoted else ():
                with suppress(ValueError):  # It was cut short.
                    definition = from_json(line)
                    known.setdefault(definition["name"], definition)
        return {name: known[name] for name in self.shown if name in known}
