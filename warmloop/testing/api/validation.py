"""Validation of a whole request: its parameters, and the order of its messages."""

import math
from collections.abc import Collection
from typing import Any

from warmloop.testing.api.blocks import THINKING, Block, Message, resendable
from warmloop.testing.api.calls import check_calls
from warmloop.testing.api.metaschema import is_schema
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.threads import check_thread
from warmloop.testing.api.toolset import check_strict
from warmloop.testing.api.wire import LATEST_VERSION, ApiError, Json, check_fields, extra_input, unknown_tag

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
NOT_EMULATED = ("compaction", "resumption")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
INTERLEAVED_BETA = "interleaved-thinking-2025-05-14"
INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
TOOL_CHANGE_BETAS = {"mid-conversation-tool-changes-2026-07-01", INLINE_TOOLS_BETA}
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
    older = dict.fromkeys(SAMPLING, int | float) if version < LATEST_VERSION else {}
    threaded = {} if counting else {"thread": dict | None}
    check_fields(body, "", required, FIELDS | older | threaded | dict.fromkeys(NOT_EMULATED, object))
    for name in NOT_EMULATED:
        if body.get(name):
            raise ApiError(f"{name}: The emulator does not model this feature")


def check_prompt(prompt: Prompt, betas: Collection[str], version: str, issued: Collection[tuple[str, str]]) -> None:
    """Reject an invalid request. `issued` holds the (block type, field) pairs that this emulator has sent."""
    if not 0 < len(prompt.messages) <= 100_000:
        raise ApiError("messages: at least one message is required, and at most 100000")
    check_thread(prompt, betas)
    _check_output(prompt)
    _check_model_options(prompt)
    _check_tool_choice(prompt)
    _check_thinking(prompt, betas)
    _check_edits(prompt, betas)
    _check_messages(prompt, betas, issued)
    if version >= LATEST_VERSION:
        _check_citations(prompt)
    check_calls(prompt)
    uses_search = prompt.tools.deferred or prompt.tools.server_search
    if prompt.model.version < 4.5 and uses_search:
        raise ApiError(f"'{prompt.model.name}' does not support tool search or defer_loading.")


def check_window(prompt: Prompt, window: int) -> None:
    """Reject a prompt that doesn't fit. Before 4.5, `max_tokens` has to fit too."""
    tokens, limit = prompt.tokens, prompt.body["max_tokens"]
    if tokens > window:
        raise ApiError(f"prompt is too long: {tokens} tokens > {window} maximum")
    if prompt.model.version < 4.5 and tokens + limit > window:
        raise ApiError(
            f"input length and `max_tokens` exceed context limit: {tokens} + {limit} > {window}, "
            "decrease input length or `max_tokens` and try again"
        )


def _check_output(prompt: Prompt) -> None:
    body, cap = prompt.body, prompt.model.max_output
    limit = body.get("max_tokens", 1)
    if not 0 <= limit <= cap:
        raise ApiError(f"max_tokens: {limit} is outside 0 to {cap}, the range of {prompt.model.name}")
    output_format = prompt.output_format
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


def _check_model_options(prompt: Prompt) -> None:
    body, model = prompt.body, prompt.model
    effort = body.get("output_config", {}).get("effort")
    if effort is not None and not model.efforts:
        raise ApiError("This model does not support the effort parameter.")
    if effort is not None and effort not in model.efforts:
        levels = ", ".join(sorted(model.efforts))
        raise ApiError(f"This model does not support effort level '{effort}'. Supported levels: {levels}.")
    if body.get("speed") not in (None, "standard", "fast"):
        raise ApiError("speed: Input should be 'standard' or 'fast'")
    if body.get("inference_geo") not in (None, "global", "us"):
        raise ApiError("inference_geo: Input should be 'global' or 'us'")
    if body.get("inference_geo") and model.version < 4.6:
        raise ApiError(f"'{model.name}' does not support inference_geo.")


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
        "between_tools": model.family == "sonnet" and model.always_thinks,
    }
    if not accepted.get(str(kind)):
        raise ApiError(f'"thinking.type.{kind}" is not supported for this model.')
    if "block_binding" in thinking and (kind == "disabled" or BINDING_BETA not in betas):
        raise ApiError(extra_input(f"thinking.{kind}.block_binding"))
    if kind == "enabled":
        check_fields(thinking, "thinking.enabled", {"budget_tokens": int}, None)
        if thinking["budget_tokens"] < 1024:
            raise ApiError("thinking.enabled.budget_tokens: Input should be greater than or equal to 1024")
        if thinking["budget_tokens"] >= prompt.body.get("max_tokens", math.inf) and INTERLEAVED_BETA not in betas:
            raise ApiError("`max_tokens` must be greater than `thinking.budget_tokens`.")


def _check_edits(prompt: Prompt, betas: Collection[str]) -> None:
    for index, edit in enumerate(prompt.edits):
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
        elif message.role == "assistant" and message.blocks:
            _check_reply(message, f"messages.{index}")
    if prompt.messages[last].role == "assistant" and prompt.model.version >= 4.6:
        final = prompt.messages[last].blocks
        if not final or not (_is_server_block(final[-1]) or final[-1].type == "compaction"):
            raise ApiError(
                "This model does not support assistant message prefill. The conversation must end with a user message."
            )


def _check_reply(message: Message, path: str) -> None:
    content = [block.data for block in message.blocks]
    if content[-1]["type"] in THINKING:
        raise ApiError(f"{path}: The final block in an assistant message cannot be `{content[-1]['type']}`.")
    if len(resendable(content)) < len(content):
        raise ApiError(f"{path}: thinking and `tool_use` blocks before the last `fallback` block must be left out")


def _check_citations(prompt: Prompt) -> None:
    for block in prompt.history:
        if (block.role, block.type) == ("user", "text") and block.data.get("citations"):
            raise ApiError(f"{prompt.locate(block)}.text.citations: citations are not allowed in a user message")
        if (block.role, block.type) == ("assistant", "document"):
            raise ApiError(f"{prompt.locate(block)}: `document` blocks are not allowed in an assistant message")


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
        enabling = {INLINE_TOOLS_BETA} if inline else TOOL_CHANGE_BETAS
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
