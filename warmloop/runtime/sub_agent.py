"""A tool whose calls go to an agent. This is only its definition: `calls/children.py` runs it."""

from dataclasses import dataclass, field
from typing import Any, Unpack

from typing_extensions import TypedDict

from warmloop.conversation.encoding import Json
from warmloop.runtime.output import Output
from warmloop.tools.tool import NeedsApproval, Tool, ToolError


class SubAgentOptions(TypedDict, total=False):
    output: type[Any] | None
    """The type that the answer must have."""
    read_only: bool
    """Keep it to read-only tools, so that its calls can run in parallel."""
    pinned: bool
    needs_approval: NeedsApproval
    keep_results: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class SubAgent(Tool):
    agent: Any = field(repr=False)
    """Its settings, or `None` for a fork of whichever agent calls it."""
    output: type[Any] | None = None


def sub_agent(agent: object, name: str, description: str, task: str, options: SubAgentOptions) -> SubAgent:
    if unknown := options.keys() - SubAgentOptions.__annotations__.keys():
        raise TypeError(f"a sub-agent takes no argument named {min(unknown)!r}")
    if (output := options.get("output")) is not None:
        Output(output)  # so that a type with no schema is refused now
    prompt = {"type": "string", "description": task, "pattern": r"\S"}
    schema = {"type": "object", "properties": {"prompt": prompt}, "required": ["prompt"]}
    # It is idempotent since a call that was interrupted goes on from its log.
    return SubAgent(name, description, schema, _outside_a_run, agent=agent, idempotent=True, **options)


def fork_tool(name: str, description: str, **options: Unpack[SubAgentOptions]) -> Tool:
    """A tool that gives a task to a copy of the calling agent, which reads the context so far from the cache."""
    return sub_agent(None, name, description, "The task. The copy has seen all of this conversation.", options)


def _outside_a_run(_: Json) -> None:
    raise ToolError("A sub-agent can only be called by an agent.")
