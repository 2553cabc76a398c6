"""A stored history as AG-UI's messages, and a client's content as the API's blocks.

A client merges a snapshot by id and keeps its own order, so a message has one id whether it is streamed or stored.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from ag_ui import core

from warmloop.conversation.blocks import text_block, text_of
from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.history import Message

MESSAGE_TAG, RUN_TAG = "ag_ui.message", "ag_ui.run"


def prompt_id(message: Message, index: int) -> str:
    return (message.prompt.tags.get(MESSAGE_TAG) if message.prompt else None) or f"user-{index}"


def next_id(role: str, before: Iterable[core.Message]) -> str:
    return f"{role}-{sum(each.role == role for each in before)}"


def tool_call(call_id: str, name: str, arguments: str) -> core.ToolCall:
    return core.ToolCall(id=call_id, function=core.FunctionCall(name=name, arguments=arguments))


def tool_message(call_id: str, content: Sequence[Json], *, is_error: bool) -> core.ToolMessage:
    text = "\n".join(block["text"] if block["type"] == "text" else f"[{block['type']}]" for block in content)
    return core.ToolMessage(
        id=f"result-{call_id}", tool_call_id=call_id, content=text, error=text if is_error else None
    )


def shown(history: Iterable[Message]) -> list[core.Message]:
    messages: list[core.Message] = []
    prompts = replies = 0
    for message in history:
        blocks = message.content
        if message.prompt:
            messages.append(core.UserMessage(id=prompt_id(message, prompts), content=_user_content(blocks)))
            prompts += 1
        elif message.role == "user":
            messages += (tool_message(e["tool_use_id"], e["content"], is_error="is_error" in e) for e in blocks)
        elif message.role == "assistant":
            calls = [tool_call(e["id"], e["name"], to_text(e["input"])) for e in blocks if e["type"] == "tool_use"]
            if (text := text_of(blocks, "")) or calls:
                messages.append(
                    core.AssistantMessage(id=f"assistant-{replies}", content=text, tool_calls=calls or None)
                )
                replies += 1
    return messages


def _user_content(blocks: list[Json]) -> str | list[Any]:
    if all(block["type"] == "text" for block in blocks):
        return text_of(blocks)
    parts: list[Any] = []
    for block in blocks:
        match block:
            case {"type": "text", "text": text}:
                parts.append(core.TextPart(text=text))
            case {"type": kind, "source": {"type": "base64", "data": data, "media_type": media_type}}:
                part = core.ImagePart if kind == "image" else core.DocumentPart
                parts.append(part(source=core.DataSource(value=data, mime_type=media_type)))
    return parts


def plain_text(content: str | Sequence[Any]) -> str:
    """What tells an edit, since images are stored shrunk. Blank text isn't stored at all."""
    parts: Sequence[Any] = [core.TextPart(text=content)] if isinstance(content, str) else content
    texts = (part.text for part in parts if part.type == "text")
    return "\n".join(text for text in texts if text.strip())


def blocks_of(content: str | Sequence[Any]) -> list[Json]:
    return [text_block(content)] if isinstance(content, str) else list(map(_block, content))


def _block(part: Any) -> Json:
    if part.type == "text":
        return text_block(part.text)
    if part.type in ("image", "document") and isinstance(source := part.source, core.DataSource):
        return {"type": part.type, "source": {"type": "base64", "media_type": source.mime_type, "data": source.value}}
    # A URL or a file would be read with the application's rights.
    raise ConversationError(f"a message takes text, and images and documents as data, but not this {part.type} part")
