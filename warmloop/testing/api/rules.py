"""What the API refuses in a request as a whole: its parameters, and the order of its messages."""

from collections.abc import Collection
from typing import Any

from warmloop.testing.api.blocks import Block
from warmloop.testing.api.calls import check_calls
from warmloop.testing.api.metaschema import is_schema
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.toolset import check_strict
from warmloop.testing.api.wire import ApiError, Json, check_fields, extra_input, unknown_tag

SAMPLING = ("temperature", "top_p", "top_k")
FIELDS: dict[str, Any] = {
    **dict.fromkeys(("tool_choice", "thinking", "output_config", "metadata"), dict),
    **dict.fromkeys(("cache_control", "context_management", "diagnostics"), dict | None),
    **dict.fromkeys(("tools", "stop_sequences", "mcp_servers"), list),
    **dict.fromkeys(("container", "inference_geo", "service_tier", "speed", "output_format"), object),
    **dict.fromkeys(("billing_policy", "fallbacks", "fallback_credit_token"), object),
    "server_timeout_minutes": int | None,
    "system": str | list,
    "stream": bool,
}
NOT_EMULATED = ("thread", "compaction", "resumption")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
TOOL_CHANGE_BETAS = {"mid-conversation-tool-changes-2026-07-01", "inline-tools-2026-09-15"}
SYSTEM_FIELD_BETAS = {
    "clear_at": "mid-conversation-system-clear-at-2026-08-21",
    "output_config": "mid-conversation-output-config-2026-07-01",
}
EDIT_BETAS = {
    "compact_20260112": "compact-2026-01-12",
    "clear_tool_uses_20250919": "context-management-2025-06-27",
    "clear_thinking_20251015": "context-management-2025-06-27",
}


def check_body(body: Any, version: str, *, counting: bool) -> None:
    """The checks that come before a body can be read as a prompt."""
    required = {"model": str, "messages": list} | ({} if counting else {"max_tokens": int})
    older = dict.fromkeys(SAMPLING, int | float) if version < "2026-10-21" else {}
    check_fields(body, "", required, FIELDS | older | dict.fromkeys(NOT_EMULATED, object))
    for name in NOT_EMULATED:
        if body.get(name):
            raise ApiError(f"{name}: The emulator does not model this feature")
    if not 0 < len(body["messages"]) <= 100_000:
        raise ApiError("messages: at least one message is required, and at most 100000")


def check_prompt(prompt: Prompt, betas: Collection[str], issued: Collection[tuple[str, str]]) -> None:
    """`issued` holds the (block type, field) pairs that this emulator has sent, and so takes back."""
    _check_output(prompt)
    _check_tool_choice(prompt)
    _check_thinking(prompt, betas)
    _check_edits(prompt, betas)
    _check_messages(prompt, betas, issued)
    check_calls(prompt)
    uses_search = prompt.tools.deferred or prompt.tools.server_search
    if prompt.model.version < 4.5 and uses_search:
        raise ApiError(f"'{prompt.model.name}' does not support tool search or defer_loading.")


def _check_output(prompt: Prompt) -> None:
    body, cap = prompt.body, prompt.model.max_output
    limit = body.get("max_tokens", 1)
    if not 0 <= limit <= cap:
        raise ApiError(f"max_tokens: {limit} is outside 0 to {cap}, the range of {prompt.model.name}")
    output_format = body.get("output_config", {}).get("format")
    if output_format is not None:
        check_fields(output_format, "output_config.format", {"type": str, "schema": dict}, {})
        if not is_schema(output_format["schema"]):
            raise ApiError("output_config.format.schema: JSON schema is invalid.")
        check_strict(output_format["schema"], "output_config.format.schema")
    conflicts = {
        "stream": body.get("stream"),
        "thinking.type: enabled": body.get("thinking", {}).get("type") == "enabled",
        "output_config.format": output_format,
        "a forced tool_choice": prompt.settings["tool_choice"]["type"] in ("any", "tool"),
    }
    for name, present in conflicts.items():
        if limit == 0 and present:
            raise ApiError(f"max_tokens: 0 cannot be used with {name}")


def _check_tool_choice(prompt: Prompt) -> None:
    choice = prompt.settings["tool_choice"]
    if choice["type"] not in ("auto", "none", "any", "tool"):
        raise ApiError("tool_choice.type: Input should be 'auto', 'any', 'tool' or 'none'")
    if choice["type"] in ("any", "tool") and prompt.model.always_thinks and prompt.model.version > 5:
        raise ApiError('tool_choice: type "tool" and "any" are not supported for this model.')
    if choice["type"] == "tool" and str(choice.get("name")) not in prompt.tools.by_name:
        raise ApiError(f"tool_choice: Tool '{choice.get('name')}' not found in provided tools")


def _check_thinking(prompt: Prompt, betas: Collection[str]) -> None:
    thinking, model = prompt.body.get("thinking"), prompt.model
    if thinking is None:
        return
    kind = thinking.get("type")
    accepted = {
        "enabled": model.version < 4.7,
        "adaptive": model.version > 4.5,
        "disabled": not model.always_thinks,
    }
    if not accepted.get(str(kind)):
        raise ApiError(f'"thinking.type.{kind}" is not supported for this model.')
    if "block_binding" in thinking and (kind == "disabled" or BINDING_BETA not in betas):
        raise ApiError(extra_input(f"thinking.{kind}.block_binding"))
    if kind == "enabled":
        check_fields(thinking, "thinking.enabled", {"budget_tokens": int}, None)
        if thinking["budget_tokens"] < 1024:
            raise ApiError("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")


def _check_edits(prompt: Prompt, betas: Collection[str]) -> None:
    for index, edit in enumerate((prompt.body.get("context_management") or {}).get("edits", [])):
        path = f"context_management.edits.{index}"
        check_fields(edit, path, {"type": str}, None)
        if EDIT_BETAS.get(edit["type"]) not in betas:
            raise ApiError(extra_input("context_management"))
        if edit["type"] == "clear_thinking_20251015" and index:
            raise ApiError(f"{path}: clear_thinking_20251015 must be the first edit")
        if edit["type"] == "compact_20260112" and prompt.model.version < 4.6:
            raise ApiError(f"{path}: '{prompt.model.name}' does not support compaction")
        if edit["type"] == "compact_20260112" and compaction_trigger(edit) < 50_000:
            raise ApiError(f"{path}.trigger.value: Input should be greater than or equal to 50000")


def compaction_trigger(edit: Json) -> int:
    return int((edit.get("trigger") or {}).get("value", 150_000))


def _check_messages(prompt: Prompt, betas: Collection[str], issued: Collection[tuple[str, str]]) -> None:
    last = len(prompt.messages) - 1
    for index, message in enumerate(prompt.messages):
        for position, kind, name in message.extras:
            if (kind, name) not in issued:
                raise ApiError(extra_input(f"messages.{index}.content.{position}.{kind}.{name}"))
        if message.role == "system":
            _check_system_message(prompt, index, betas)
        elif not message.blocks and (index, message.role) != (last, "assistant"):
            raise ApiError(
                f"messages.{index}: all messages must have non-empty content except for the optional final "
                "assistant message"
            )
    if prompt.messages[last].role == "assistant" and prompt.model.version >= 4.6:
        final = prompt.messages[last].blocks
        if not final or not (_is_server_block(final[-1]) or final[-1].type == "compaction"):
            raise ApiError(
                "This model does not support assistant message prefill. The conversation must end with a user message."
            )


def _is_server_block(block: Block) -> bool:
    return block.type.endswith(("_tool_use", "_tool_result"))


def _check_system_message(prompt: Prompt, index: int, betas: Collection[str]) -> None:
    message, path = prompt.messages[index], f"messages.{index}"
    if not prompt.model.takes_system_messages:
        raise ApiError(f"{path}: role 'system' is not supported on this model")
    for name, beta in SYSTEM_FIELD_BETAS.items():
        if name in message.data and beta not in betas:
            raise ApiError(extra_input(f"{path}.{name}"))
    for position, block in enumerate(message.blocks):
        inline = "definition" in block.data.get("tool", {})
        enabling = {"inline-tools-2026-09-15"} if inline else TOOL_CHANGE_BETAS
        if block.type != "text" and enabling.isdisjoint(betas):
            raise ApiError(unknown_tag(f"{path}.content.{position}", block.type))
        if message.data.get("clear_at") and (block.type != "text" or block.markers):
            raise ApiError(f"{path}: a message with clear_at takes only text, without cache_control")
    if not message.blocks:
        return
    before = next((m.blocks[-1] for m in reversed(prompt.messages[:index]) if m.role != "system"), None)
    after = next((m.role for m in prompt.messages[index:] if m.role != "system"), "assistant")
    if before is None or not (before.role == "user" or before.type.endswith("_tool_result")):
        raise ApiError(
            f"{path}: role 'system' must follow a 'user' message or an 'assistant' message ending in a "
            "server tool result"
        )
    if after != "assistant":
        raise ApiError(f"{path}: role 'system' must precede an 'assistant' message or end the array")
