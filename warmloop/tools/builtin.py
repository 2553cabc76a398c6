"""The runtime's own tools, as the model reads them. Every token here is paid for in every request."""

from warmloop.conversation.blocks import HISTORY_TOOL_NAME, READ_TOOL_NAME
from warmloop.conversation.encoding import Json
from warmloop.tools import sandbox
from warmloop.tools.lookup import CALL_TOOL as CALL_TOOL
from warmloop.tools.lookup import SEARCH_TOOLS as SEARCH_TOOLS

READ_RESULT: Json = {
    "name": READ_TOOL_NAME,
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

SEARCH_HISTORY: Json = {
    "name": HISTORY_TOOL_NAME,
    "description": "Search all of this conversation by keywords, with what has left your context. "
    f"{READ_TOOL_NAME} opens the id of a hit.",
    "input_schema": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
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

SERVER_NOTES = "about_the_servers"
"""The name of the definition that holds what the servers of pinned tools say of themselves."""

RUN_CODE: Json = sandbox.DEFINITION

RESERVED_NAMES = (
    RUN_CODE["name"],
    HISTORY_TOOL_NAME,
    SERVER_NOTES,
    *(tool["name"] for tool in (SEARCH_TOOLS, CALL_TOOL, READ_RESULT, PLACEHOLDER, *SERVER_SEARCH_TOOLS.values())),
)
