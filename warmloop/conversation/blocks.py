"""Content blocks stay in the API's own form. These are the few things that we need to know about them."""

from collections.abc import Callable, Iterable
from itertools import chain, count
from typing import Any

from warmloop.conversation.encoding import Json, estimate_tokens

THINKING = frozenset({"thinking", "redacted_thinking"})
SERVER_SEARCH = "tool_search_tool_"
"""How the names of the API's own search tools begin."""
SEARCH_TOOL_NAME = "search_tools"
CALL_TOOL_NAME = "call_tool"
READ_TOOL_NAME = "read_result"
HISTORY_TOOL_NAME = "search_history"
UNNAMED = "unnamed"
"""Stands for the name of a call where there is none that can be sent."""

_IMAGE_TOKENS = 1_600
_PDF_BYTES_PER_TOKEN = 40


def text_block(text: str) -> Json:
    return {"type": "text", "text": text}


def text_of(blocks: Iterable[Json], separator: str = "\n") -> str:
    return separator.join(block["text"] for block in blocks if block["type"] == "text")


def is_blank(block: Json) -> bool:
    """The API rejects text blocks with nothing in them, though it sometimes sends them."""
    return bool(block["type"] == "text" and not block["text"].strip())


def is_server_search(block: Json) -> bool:
    """Whether this is either half of a search that the API ran."""
    return str(block.get("name") if block["type"] == "server_tool_use" else block["type"]).startswith(SERVER_SEARCH)


def is_media(block: Json) -> bool:
    return block["type"] in ("image", "document") and block.get("source", {}).get("type") not in ("text", "content")


def notice(name: str, text: str) -> Json:
    """A definition that only carries text, for where neither a result nor the user's turn may hold it."""
    return {"name": name, "description": f"Not a tool, so never call it.\n{text}", "input_schema": {"type": "object"}}


def unique(name: str, is_taken: Callable[[str], bool]) -> str:
    return next(each for each in chain([name], (f"{name}_{number}" for number in count(2))) if not is_taken(each))


def is_forced(tool_choice: Json | None) -> bool:
    return (tool_choice or {}).get("type") in ("any", "tool")


def unforced(tool_choice: Json) -> Json:
    return {key: value for key, value in tool_choice.items() if key != "name"} | {"type": "auto"}


def query_of(arguments: Json) -> Any:
    """What a search was asked for. The API's regex search calls it a pattern."""
    return arguments.get("query") or arguments.get("pattern", "")


def is_from_container(call: Json) -> bool:
    """Whether code in the API's container made a call, and gets its result in the model's place."""
    return bool((call.get("caller") or {}).get("type", "direct") != "direct")


def sendable(blocks: Iterable[Json]) -> tuple[Json, ...]:
    """The application's blocks without what the API rejects, and without cache markers, since we place those."""

    def is_sent(block: Json, key: str) -> bool:
        is_known = block["type"] != "text" or key in ("type", "text", "citations")
        return is_known and key != "cache_control" and block[key] is not None

    return tuple({key: each[key] for key in each if is_sent(each, key)} for each in blocks if not is_blank(each))


def without_media(blocks: Iterable[Json]) -> tuple[Json, ...]:
    return tuple(
        text_block(block["text"] if block["type"] == "text" else f"[The API refused the {block['type']} here.]")
        for block in blocks
    )


def block_tokens(block: Json) -> int:
    """Estimate a block's tokens. Images and PDFs are not billed by the length of their encoding."""
    match block:
        case {"type": "image"}:
            return _IMAGE_TOKENS
        case {"type": "document", "source": {"type": "base64", "data": data}}:
            return len(data) // _PDF_BYTES_PER_TOKEN
        case {"type": "tool_result", "content": list(content)}:
            return estimate_tokens({**block, "content": []}) + sum(map(block_tokens, content))
    return estimate_tokens(block)


def before_fallback(content: list[Json]) -> tuple[int, ...]:
    """Where the API handed over to another model, the calls and thinking of the one that declined are void."""
    end = max((index for index, block in enumerate(content) if block["type"] == "fallback"), default=0)
    if not end:
        return ()
    answered = [block.get("tool_use_id") for block in content]  # not a set, as a gateway may send anything here
    return tuple(
        index
        for index, block in enumerate(content[:end])
        if block["type"] in THINKING or (block["type"].endswith("tool_use") and block.get("id") not in answered)
    )
