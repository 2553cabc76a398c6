"""The API's own tool search. The real ranking is unpublished, so this is plain BM25."""

import math
import re
from collections import Counter
from functools import lru_cache

from warmloop.testing.api.toolset import Toolset, subschemas
from warmloop.testing.api.wire import Json

K1, B = 1.2, 0.75
WORD = re.compile(r"[^\W_]+")
INPUTS = {"tool_search_tool_bm25": ("query", 500), "tool_search_tool_regex": ("pattern", 200)}


def run_search(call: Json, tools: Toolset, error: str | None = None) -> Json:
    """The result block for a `server_tool_use`."""
    try:
        content = _failure(error, "The search failed.") if error else _search(call["name"], call["input"], tools)
    except re.error as problem:
        content = _failure("invalid_tool_input", f"Invalid regular expression: {problem}")
    return {"type": "tool_search_tool_result", "tool_use_id": call["id"], "content": content}


def _failure(code: str, message: str) -> Json:
    return {"type": "tool_search_tool_result_error", "error_code": code, "error_message": message}


def _search(name: str, arguments: Json, tools: Toolset) -> Json:
    key, longest = INPUTS[name]
    query, limit = arguments.get(key), arguments.get("limit", 5)
    if not isinstance(query, str) or len(query) > longest or limit not in range(1, 10_001):
        return _failure("invalid_tool_input", f"Give a {key} of at most {longest} characters.")
    texts = {name: _texts(tool.data) for name, tool in tools.by_name.items() if tool.data.get("defer_loading")}
    if key == "pattern":
        pattern = re.compile(query, re.IGNORECASE)
        found = [name for name, fields in texts.items() if any(map(pattern.search, fields))]
    else:
        found = _rank(query, texts)
    references = [{"type": "tool_reference", "tool_name": name} for name in found[:limit]]
    return {"type": "tool_search_tool_search_result", "tool_references": references}


def _texts(tool: Json) -> tuple[str, ...]:
    texts = [tool.get("name", ""), tool.get("description", "")]
    for schema in subschemas(tool.get("input_schema")):
        texts += [*schema.get("properties", ()), schema.get("description", "")]
    return tuple(texts)


@lru_cache(maxsize=2**15)
def _words(texts: tuple[str, ...]) -> Counter[str]:
    return Counter(WORD.findall(" ".join(texts).lower()))


def _rank(query: str, texts: dict[str, tuple[str, ...]]) -> list[str]:
    documents = {name: _words(fields) for name, fields in texts.items()}
    lengths = {name: words.total() for name, words in documents.items()}
    average = sum(lengths.values()) / max(len(lengths), 1)
    scores: dict[str, float] = {query: math.inf} if query in texts else {}
    for word in _words((query,)):
        counts = {name: words[word] for name, words in documents.items() if word in words}
        rarity = math.log(1 + (len(documents) - len(counts) + 0.5) / (len(counts) + 0.5))
        for name, count in counts.items():
            damping = K1 * (1 - B + B * lengths[name] / average)
            scores[name] = scores.get(name, 0) + rarity * count * (K1 + 1) / (count + damping)
    return sorted(scores, key=lambda name: -scores[name])
