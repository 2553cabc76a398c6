"""For each feature that an endpoint may lack: the error that a request using it would get, or None."""

from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.toolset import SEARCH_TOOLS
from warmloop.testing.api.wire import LONG, extra_input, unknown_tag


def tool_field(prompt: Prompt, name: str) -> str | None:
    tools = enumerate(prompt.tools.by_name.values())
    return next((extra_input(f"tools.{i}.{tool.type}.{name}") for i, tool in tools if name in tool.data), None)


def deferral(prompt: Prompt) -> str | None:
    return tool_field(prompt, "defer_loading") or references(prompt)


def references(prompt: Prompt) -> str | None:
    results = (block for block in prompt.history if block.references and block.type == "tool_result")
    paths = (f"{prompt.locate(block)}.tool_result.content.0" for block in results)
    return next((unknown_tag(path, "tool_reference") for path in paths), None)


def server_search(prompt: Prompt) -> str | None:
    tools = enumerate(prompt.tools.by_name.values())
    return next((unknown_tag(f"tools.{i}", tool.type) for i, tool in tools if tool.type in SEARCH_TOOLS), None)


def code_execution(prompt: Prompt) -> str | None:
    tools = enumerate(prompt.tools.by_name.values())
    errors = (unknown_tag(f"tools.{i}", tool.type) for i, tool in tools if tool.type.startswith("code_execution"))
    return next(errors, None) or tool_field(prompt, "allowed_callers")


def structured_output(prompt: Prompt) -> str | None:
    is_used = prompt.output_format or prompt.body.get("output_format") or tool_field(prompt, "strict")
    return "structured_outputs not supported in your workspace." if is_used else None


def markers(prompt: Prompt, *, long: bool = False) -> str | None:
    field = "cache_control.ttl" if long else "cache_control"
    for block in prompt.prefix + prompt.history:
        if block.markers and (not long or LONG in block.markers):
            return extra_input(f"{prompt.locate(block)}.{field}")
    marker = prompt.body.get("cache_control")
    return extra_input(field) if marker and (not long or marker.get("ttl") == "1h") else None


def unexpected_betas(betas: frozenset[str]) -> str | None:
    names = ", ".join(f"`{beta}`" for beta in sorted(betas))
    return f"Unexpected value(s) {names} for the `anthropic-beta` header." if betas else None
