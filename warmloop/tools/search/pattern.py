"""Search by a regular expression. It comes from the model, so its length and its time are bounded."""

import time
from collections.abc import Sequence

from warmloop.tools.schema.patterns import matcher
from warmloop.tools.search import fields
from warmloop.tools.tool import Tool, ToolError

MAX_PATTERN_CHARS = 500
MAX_CPU_SECONDS = 2.0  # linear can still be slow: a large counted repeat takes milliseconds a tool


def pattern_scores(pattern: str, tools: Sequence[Tool]) -> list[float]:
    """Score each tool by where `pattern` matches: its name, else its description, else its arguments."""
    if len(pattern) > MAX_PATTERN_CHARS:
        raise ToolError(f"The regular expression is over the limit of {MAX_PATTERN_CHARS} characters.")
    try:
        matches = matcher(pattern, case_sensitive=False)
    except ValueError as error:
        raise ToolError(f"The regular expression is not valid RE2: {error}") from None
    deadline = time.thread_time() + MAX_CPU_SECONDS

    def score(tool: Tool) -> float:
        if time.thread_time() > deadline:
            raise ToolError("The regular expression takes too long. Use a simpler one, or plain words.")
        if matches(tool.name) or matches(tool.id):
            return 1.0
        if matches(fields.description(tool)):
            return 0.4
        return 0.15 if matches(fields.arguments(tool)) else 0.0

    return [score(tool) for tool in tools]
