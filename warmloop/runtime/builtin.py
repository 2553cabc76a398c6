"""The runtime's own tools, as the model reads them. Every token here is paid for in every request."""

from warmloop.conversation.encoding import Json

SEARCH_TOOLS: Json = {
    "name": "search_tools",
    "description": (
        "Find and load tools. Say what you need to do in a few words, or give exact tool names. "
        "For several needs, put each on its own line."
    ),
    "input_schema": {
        "type": "object",
        "properties": {
            "query": {"type": "string"},
            "server": {"type": "string", "description": "Search this server only"},
            "regex": {"type": "boolean", "description": "The query is a regular expression"},
            "limit": {"type": "integer", "description": "Load this many, if the first few missed"},
        },
        "required": ["query"],
    },
}

CALL_TOOL: Json = {
    "name": "call_tool",
    "description": "Call a tool that search_tools has loaded.",
    "input_schema": {
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            "arguments": {"type": "object", "description": "As the tool's input_schema describes"},
        },
        "required": ["name", "arguments"],
    },
}

READ_RESULT: Json = {
    "name": "read_result",
    "description": "Read more of a tool result that was cut short, or find text in it.",
    "input_schema": {
        "type": "object",
        "properties": {
            "id": {"type": "string"},
            "offset": {"type": "integer", "description": "The character to start from"},
            "find": {"type": "string"},
        },
        "required": ["id"],
    },
}

# The first deferred tool adds hidden text to the prompt. With this one there from the start, no discovery does.
PLACEHOLDER: Json = {
    "name": "deferred_placeholder",
    "description": "Does nothing. Never call it.",
    "input_schema": {"type": "object"},
    "defer_loading": True,
}

SERVER_SEARCH_TOOLS: dict[str, Json] = {
    "server_bm25": {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"},
    "server_regex": {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"},
}

RESERVED_NAMES = (
    "run_code",
    *(tool["name"] for tool in (SEARCH_TOOLS, CALL_TOOL, READ_RESULT, PLACEHOLDER, *SERVER_SEARCH_TOOLS.values())),
)
