"""Small requests that each put one question to an endpoint, and how to read the answers without its tokenizer."""

from typing import Literal, TypeAlias

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.policies.delivery import Feature
from warmloop.policies.progress import USUAL_MAX_TOKENS

Handling: TypeAlias = Literal["deferred", "blanked", "loaded"]

COMPACTION_BETA = "compact-2026-01-12"
REFERENCED_TOKENS = 1_500
UNREFERENCED_TOKENS = 4_000

GREETING: Json = {"role": "user", "content": [text_block("Say OK.")]}


def filler(tokens: int) -> str:
    """Words this short are one token each in any vocabulary, and in our own estimate too."""
    return "a to " * (tokens // 2)


def tool(name: str, tokens: int = 0, **fields: object) -> Json:
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    return {"name": name, "description": filler(tokens) or "Does nothing.", "input_schema": schema, **fields}


def call(name: str, result: list[Json]) -> list[Json]:
    """A call as the runtime writes one. The text after its result closes the turn, which then needs no thinking."""
    answer = {"type": "tool_result", "tool_use_id": "toolu_probe", "content": result}
    return [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "toolu_probe", "name": name, "input": {}}]},
        {"role": "user", "content": [answer, text_block("Say OK.")]},
    ]


def search(found: str) -> list[Json]:
    return call("find", [{"type": "tool_reference", "tool_name": found}])


def control() -> Json:
    """Uses no feature, so whatever stops it is not about one."""
    return {"tools": [tool("find")], "messages": [GREETING]}


def deferral() -> Json:
    """Refers to one deferred tool and leaves a larger one alone. See `handling`."""
    return {
        "tools": [
            tool("find"),
            tool("found", REFERENCED_TOKENS, defer_loading=True),
            tool("hidden", UNREFERENCED_TOKENS, defer_loading=True),
        ],
        "messages": [GREETING, *search("found")],
    }


def handling(input_tokens: int) -> Handling:
    """What became of the `deferral` probe's tools. The bounds allow for a hidden prompt, and for doubled counts."""
    if input_tokens < REFERENCED_TOKENS * 0.95:
        return "blanked"
    return "deferred" if input_tokens < (REFERENCED_TOKENS + UNREFERENCED_TOKENS) * 0.9 else "loaded"


def dangling_reference() -> Json:
    """An endpoint that expands references has to reject this. It is tiny, so even a slow one answers soon."""
    tools = [tool("find"), tool("hidden", defer_loading=True)]
    return {"tools": tools, "messages": [GREETING, *search("absent")]}


def using(feature: Feature) -> Json:
    """The control with one feature added. A beta goes in the headers, so it adds nothing here."""
    schema = tool("")["input_schema"]
    marker = {"type": "ephemeral"}
    additions: dict[Feature, Json] = {
        Feature.SERVER_SEARCH: {
            "tools": [
                {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
                tool("hidden", defer_loading=True),
            ]
        },
        Feature.STRICT: {"tools": [tool("find", strict=True)]},
        Feature.STRUCTURED_OUTPUT: {"output_config": {"format": {"type": "json_schema", "schema": schema}}},
        Feature.SERVER_COMPACTION: {"context_management": {"edits": [{"type": "compact_20260112"}]}},
        Feature.ONE_HOUR_TTL: {"system": [text_block("Be brief.") | {"cache_control": marker | {"ttl": "1h"}}]},
        Feature.CACHE_MARKERS: {"system": [text_block("Be brief.") | {"cache_control": marker}]},
        Feature.LONG_REPLIES: {"max_tokens": 2 * USUAL_MAX_TOKENS},
        Feature.DIAGNOSTICS: {"diagnostics": {"previous_message_id": None}},
    }
    return control() | additions.get(feature, {})
