"""The text that a tool is searched by. Any definition yields some, in bounded time, however malformed."""

import re
from collections import deque
from itertools import islice

from warmloop.tools.tool import Tool

MAX_CHARS = 4000
MAX_SCHEMA_NODES = 100
MAX_ENUM_VALUES = 50
WORD_BREAK = re.compile(r"[\W_]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")


def summary(tool: Tool) -> str:
    """Return the tool as prose, for a sentence model."""
    return f"{WORD_BREAK.sub(' ', tool.name).strip()}: {description(tool)}"


def description(tool: Tool) -> str:
    """Return the start of the tool's description."""
    return (tool.description or "")[:MAX_CHARS]


def arguments(tool: Tool) -> str:
    """Return the names, descriptions and enum values of the tool's arguments, the outermost first."""
    found: list[object] = []
    nodes: deque[object] = deque([tool.input_schema])
    for _ in range(MAX_SCHEMA_NODES):
        if not nodes:
            break
        if not isinstance(node := nodes.popleft(), dict):
            continue
        for keyword, value in node.items():
            if keyword in ("description", "const"):
                found.append(value)
            elif keyword == "properties" and isinstance(value, dict):
                found += islice(value, MAX_SCHEMA_NODES)
                nodes += islice(value.values(), MAX_SCHEMA_NODES)
            elif keyword == "enum" and isinstance(value, list):
                found += value[:MAX_ENUM_VALUES]
            elif keyword in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
                nodes += value[:MAX_SCHEMA_NODES]
            elif keyword == "items":
                nodes.append(value)
    return " ".join([text[:MAX_CHARS] for text in found if isinstance(text, str)])[:MAX_CHARS]
