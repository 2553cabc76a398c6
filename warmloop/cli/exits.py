"""Exit codes. Scripts depend on them, and docs/cli.md lists them."""

from enum import IntEnum


class Exit(IntEnum):
    OK = 0
    FAULT = 1
    BAD_INPUT = 2
    APPROVAL_REQUIRED = 3
    LIMIT_REACHED = 4
    NO_ANSWER = 5


def killed_by(signal: int) -> int:
    """The code that a shell gives a command that this signal ended."""
    return 128 + signal


def exit_code(status: str) -> Exit:
    match status:
        case "completed":
            return Exit.OK
        case "approval_required":
            return Exit.APPROVAL_REQUIRED
        case "max_turns" | "max_cost" | "max_seconds" | "max_tokens":
            return Exit.LIMIT_REACHED
    return Exit.NO_ANSWER
