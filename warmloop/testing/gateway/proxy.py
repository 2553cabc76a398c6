"""A faulty gateway: what it rejects, and what it changes in requests and responses. With no faults it does nothing."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from warmloop.testing.api.blocks import as_blocks
from warmloop.testing.api.media import Media
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.toolset import SEARCH_TOOLS
from warmloop.testing.api.wire import ApiError, InjectedError, Json
from warmloop.testing.gateway import features
from warmloop.testing.gateway.faults import Fault

OPAQUE = "Invalid request Error"
ROUTER = (
    "Deferred custom tools are only supported on Anthropic models and on Anthropic-compatible provider "
    "endpoints that implement deferral. Other endpoints cannot call tools omitted from tools[]."
)
FOUNDRY = "features are not available for Azure AI Foundry workspaces: tool_search"


def _renamed(prompt: Prompt) -> str | None:
    names = (name for block in prompt.history for name in block.references)
    return next((f"Tool reference '{name}' not found in available tools" for name in names), None)


REJECTIONS: dict[Fault, Callable[[Prompt], str | None]] = {
    Fault.REJECT_SERVER_SEARCH: lambda prompt: (
        features.server_search(prompt) and "tool_search_server not supported in your workspace."
    ),
    Fault.REJECT_SERVER_SEARCH_TAG: features.server_search,
    Fault.REJECT_DEFERRAL: features.deferral,
    Fault.REJECT_DEFERRAL_FOUNDRY: lambda prompt: (
        (features.deferral(prompt) or features.server_search(prompt)) and FOUNDRY
    ),
    Fault.REJECT_DEFERRAL_ROUTER: lambda prompt: features.deferral(prompt) and ROUTER,
    Fault.OPAQUE_REJECT: lambda prompt: features.deferral(prompt) and OPAQUE,
    Fault.REJECT_REFERENCES: features.references,
    Fault.LATE_REJECT: lambda prompt: features.references(prompt) and OPAQUE,
    Fault.REWRITE_NAMES: _renamed,
    Fault.REJECT_STRICT: lambda prompt: features.tool_field(prompt, "strict"),
    Fault.REJECT_STRUCTURED_OUTPUT: features.structured_output,
    Fault.REJECT_CACHE_MARKERS: features.markers,
    Fault.REJECT_LONG_TTL: lambda prompt: features.markers(prompt, long=True),
}
# Each fault's error code and message, and the media that it rejects.
MEDIA_REJECTIONS: dict[Fault, tuple[str, str, Callable[[Media], bool]]] = {
    Fault.DEAD_URLS: (
        "media_download_failed",
        "Unable to download the file. Please verify the URL and try again.",
        lambda media: media.source.get("type") == "url",
    ),
    Fault.REJECT_CORRUPT_IMAGES: (
        "media_processing_failed",
        "Could not process image",
        lambda media: (media.type, media.source.get("type"), media.size) == ("image", "base64", None),
    ),
}


def reject(faults: set[Fault], prompt: Prompt, betas: frozenset[str]) -> None:
    if Fault.REJECT_BETAS in faults and (message := features.unexpected_betas(betas)):
        raise InjectedError(message)
    for fault, rejection in REJECTIONS.items():
        if fault in faults and (message := rejection(prompt)):
            raise InjectedError(message)
    if Fault.REJECT_SYSTEM_ROLE in faults and any(message.role == "system" for message in prompt.messages):
        raise InjectedError("Input should be 'user' or 'assistant'", 422)
    for fault, (code, problem, is_bad) in MEDIA_REJECTIONS.items():
        if fault in faults and (paths := [path for path, media in prompt.media.items() if is_bad(media)]):
            raise InjectedError(problem, code=code, details={"paths": paths})


def forward(faults: set[Fault], prompt: Prompt) -> Json:
    """The body that reaches the API."""
    body = prompt.body
    if Fault.DEMOTE_SERVER_SEARCH in faults:
        body = _edit_blocks(_edit_tools(body, _demote), _drop_server_search)
    if Fault.EMULATED_DEFERRAL in faults:
        found = {name for block in prompt.history if block.role == "user" for name in block.references}
        body = _edit_tools(body, lambda tool: _load(tool) if tool.get("name") in found else tool)
    if Fault.SILENT_STRIP in faults:
        body = _edit_tools(body, _load)
    if faults & {Fault.SILENT_STRIP, Fault.SILENT_BLANK, Fault.EMULATED_DEFERRAL}:
        body = _edit_blocks(body, _blank)
    if faults & {Fault.DROP_CACHE_MARKERS, Fault.DROP_LONG_TTL}:
        body = _edit_markers(body, None if Fault.DROP_CACHE_MARKERS in faults else {"type": "ephemeral"})
    if Fault.REWRITE_MARKERS in faults and body.get("tools"):
        *others, last = body["tools"]
        body = body | {"tools": [*others, {"cache_control": {"type": "ephemeral"}} | last]}
    return body


def _edit_tools(body: Json, edit: Callable[[Json], Json]) -> Json:
    return body | {"tools": [edit(tool) for tool in body.get("tools", [])]}


def _edit_blocks(body: Json, edit: Callable[[Json], Json | None]) -> Json:
    def messages() -> Iterator[Json]:
        for message in body["messages"]:
            blocks = as_blocks(message["content"] or None)
            if (content := list(filter(None, map(edit, blocks)))) or not blocks:
                yield message | {"content": content}

    return body | {"messages": list(messages())}


def _edit_markers(body: Json, marker: Json | None) -> Json:
    def edit(holder: Json) -> Json:
        if holder.get("type") == "tool_result" and isinstance(holder.get("content"), list):
            holder = holder | {"content": [edit(part) for part in holder["content"]]}
        return holder | {"cache_control": marker} if holder.get("cache_control") else holder

    system = [edit(block) for block in as_blocks(body.get("system") or None)]
    return _edit_blocks(_edit_tools(edit(body), edit), edit) | {"system": system}


def _load(tool: Json) -> Json:
    return {key: value for key, value in tool.items() if key != "defer_loading"}


def _demote(tool: Json) -> Json:
    if tool.get("type") not in SEARCH_TOOLS:
        return tool
    return tool | {"type": "custom", "input_schema": {"type": "object", "properties": {}}}


def _drop_server_search(block: Json) -> Json | None:
    is_search = block["type"] == "server_tool_use" and block["name"] in SEARCH_TOOLS
    return None if is_search or block["type"] == "tool_search_tool_result" else block


def _blank(block: Json) -> Json | None:
    parts = as_blocks(block.get("content")) if block["type"] == "tool_result" else []
    if any(part["type"] == "tool_reference" for part in parts):
        return block | {"content": ""}
    return None if block["type"] == "tool_addition" else block


def report_usage(faults: set[Fault], usage: Json) -> Json:
    if Fault.NO_USAGE in faults:
        return {}
    if Fault.NO_CACHE_USAGE in faults:
        total = sum(count for name, count in usage.items() if name.endswith("input_tokens"))
        usage = {"input_tokens": total, "output_tokens": usage["output_tokens"]}
    factor = 0 if Fault.ZERO_USAGE in faults else 2 if Fault.DOUBLE_USAGE in faults else 1
    return dict(scale(usage, factor))


def scale(counts: Any, factor: int) -> Any:
    if isinstance(counts, dict):
        return {name: scale(count, factor) for name, count in counts.items()}
    if isinstance(counts, list):
        return [scale(count, factor) for count in counts]
    return counts * factor if isinstance(counts, int) else counts


def report_error(faults: set[Fault], error: ApiError, request: Json) -> tuple[int, Json]:
    """The status and the body that the client sees."""
    if error.status == 400 and Fault.OPAQUE_ERRORS in faults:
        error = ApiError(OPAQUE)
    if error.status == 422 or (error.status == 400 and Fault.ECHO_422 in faults):
        path, _, message = error.message.partition(": ")
        path, message = ("", error.message) if " " in path else (path, message)
        location = ["body", *(int(key) if key.isdigit() else key for key in path.split(".") if key)]
        kind = "extra_forbidden" if message.startswith("Extra inputs") else "literal_error"
        return 422, {"detail": [{"type": kind, "loc": location, "msg": message, "input": request}]}
    upstream = json.dumps(error.body())
    if error.status == 400 and Fault.WRAP_LITELLM in faults:
        return 400, ApiError(
            f"litellm.BadRequestError: AnthropicException - {upstream}\n\nLiteLLM: model group "
            f"'{request.get('model')}' failed with the error above. No fallback was attempted."
        ).body()
    if error.status == 400 and Fault.WRAP_OPENROUTER in faults:
        return 400, {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": upstream}}}
    return error.status, error.body()
