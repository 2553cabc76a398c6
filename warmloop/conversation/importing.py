"""A Messages API history, as people store it, made into log entries. None of its calls is ever run."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from warmloop.conversation.blocks import sendable, text_block, text_of
from warmloop.conversation.calls import UNKNOWN_OUTCOME
from warmloop.conversation.context import CALL_FIELDS
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Answer, Entry, Note, Prompt, Reply
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.replies import mended_calls
from warmloop.conversation.usage import FREE

_OPENING = Note("[The conversation begins.]")
"""The API wants the user to speak first, and many products open with a greeting."""
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")
_CALL: dict[str, type] = {"id": str, "name": str, "input": dict}
_REQUIRED: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "image": {"source": dict},
    "document": {"source": dict},
    "thinking": {"thinking": str},
    "tool_result": {"tool_use_id": str},
    "tool_reference": {"tool_name": str},
    **dict.fromkeys(("tool_use", *_SERVER_CALLS), _CALL),
}
_ROLES = {"tool_result": "user", **dict.fromkeys(("tool_use", *_SERVER_CALLS, "thinking", "compaction"), "assistant")}


def entries_of(messages: Iterable[object]) -> Iterator[Entry]:
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise ConversationError(f"a history is a list of messages, not a {type(messages).__name__}")
    turns = list(_turns(messages))
    said = [block for _, role, blocks in turns if role == "assistant" for block in blocks]
    called = {block["id"] for block in said if block["type"] in _SERVER_CALLS}
    finished = called & {block.get("tool_use_id") for block in said}
    used: set[str] = set()
    waiting: list[tuple[str, str]] = []  # the id of each open call in the history, and in the log
    if turns and turns[0][1] == "assistant":
        yield _OPENING
    for index, role, blocks in turns:
        if role == "assistant":
            yield from _unanswered(waiting)
            yield (reply := _reply([each for each in blocks if _is_paired(each, finished)], used))
            pairs = zip(reply.message["content"], reply.content, strict=True)
            waiting = [(old["id"], new["id"]) for old, new in pairs if new and new["type"] == "tool_use"]
            used.update(new for _, new in waiting)
        elif role == "system":
            yield from [Note(text, is_imported=True)] if (text := text_of(blocks)) else ()
        else:
            yield from (_answer(index, each, waiting) for each in blocks if each["type"] == "tool_result")
            if content := tuple(each for each in blocks if each["type"] != "tool_result"):
                yield Prompt(content)
    yield from _unanswered(waiting)


def _turns(messages: Iterable[object]) -> Iterator[tuple[int, str, list[Json]]]:
    """Each message's index, role and blocks. As in the API, neighbouring ones of the assistant are one."""
    last: tuple[int, str, list[Json]] | None = None
    for index, message in enumerate(messages):
        try:
            role, blocks = _read(json.loads(json.dumps(message, default=_as_plain, allow_nan=False)))
        except (ValueError, TypeError, RecursionError) as error:
            raise ConversationError(f"messages[{index}]: {error}") from error
        if last and last[1] == role == "assistant":
            last[2].extend(blocks)
        elif blocks:
            yield from filter(None, [last])
            last = index, role, blocks
    yield from filter(None, [last])


def _as_plain(value: object) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json", by_alias=True, exclude_none=True, warnings=False)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is neither JSON nor one of the SDK's objects")


def _read(message: object) -> tuple[str, list[Json]]:
    if not isinstance(message, dict):
        raise ValueError(f"a message has a role and content, and this is a {type(message).__name__}")
    if (role := message.get("role")) not in ("user", "assistant", "system"):
        raise ValueError(f"its role must be user, assistant or system, not {str(role)[:50]!r}")
    if message.get("tool_calls"):
        raise ValueError("`tool_calls` belongs to another API; give each call as a `tool_use` block")
    blocks = _blocks(message.get("content"))
    if stray := next((each["type"] for each in blocks if _ROLES.get(each["type"], role) != role), None):
        raise ValueError(f"a {stray} block belongs in a message of the {_ROLES[stray]}")
    return role, blocks


def _blocks(content: Any) -> list[Json]:
    """Checked blocks, without blank text or cache markers at any depth."""
    if not isinstance(content, str | list):
        raise ValueError(f"content must be a string or a list of blocks, not {type(content).__name__}")
    blocks = [text_block(content)] if isinstance(content, str) else content
    for number, block in enumerate(blocks):
        if not (isinstance(block, dict) and isinstance(block.get("type"), str)):
            raise ValueError(f"block {number} has no type")
        required = _REQUIRED.get(block["type"], {}) | ({"tool_use_id": str} if "tool_use_id" in block else {})
        if bad := next((name for name, kind in required.items() if not isinstance(block.get(name), kind)), None):
            raise ValueError(f"block {number} ({block['type']}) needs `{bad}`, as a {required[bad].__name__}")
        if block["type"] == "tool_result":
            block["content"] = block["content"] if block.get("content") is not None else []
        for holder in (block, block.get("source")):
            if isinstance(holder, dict) and (
                isinstance(holder.get("content"), list) or holder.get("type") == "tool_result"
            ):
                holder["content"] = _blocks(holder["content"])
    return list(sendable(blocks))


def _is_paired(block: Json, finished: set[str]) -> bool:
    """The API can't take up one of its own calls that another application left half done."""
    call_id = block["id"] if block["type"] in _SERVER_CALLS else block.get("tool_use_id")
    return call_id is None or call_id in finished


def _reply(blocks: list[Json], used: set[str]) -> Reply:
    calls = [each for each in blocks if each["type"] == "tool_use"]
    for call in calls:
        for key in call.keys() - CALL_FIELDS:
            del call[key]
    message = {"role": "assistant", "content": blocks, "stop_reason": "tool_use" if calls else "end_turn"}
    return Reply(message, FREE, mended=mended_calls(blocks, used), is_imported=True)


def _answer(index: int, result: Json, waiting: list[tuple[str, str]]) -> Answer:
    if not (call := next((each for each in waiting if each[0] == result["tool_use_id"]), None)):
        name = result["tool_use_id"][:100]
        raise ConversationError(f"messages[{index}]: the result for {name!r} answers no open call of the reply before")
    waiting.remove(call)
    content = tuple(result["content"])
    # A reference needs a definition in the request, and these were another application's.
    shown = tuple(text_block(f"Found: {e['tool_name']}") if e["type"] == "tool_reference" else e for e in content)
    return Answer(call[1], content, bool(result.get("is_error")), None if shown == content else shown)


def _unanswered(waiting: list[tuple[str, str]]) -> list[Answer]:
    return [Answer(call_id, (text_block(UNKNOWN_OUTCOME),), is_error=True) for _, call_id in waiting]
