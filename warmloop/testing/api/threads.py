"""Message threads: the API holds a conversation under its last reply's id, so that a request need only add to it.

A continued request is rebuilt whole before anything else reads it, so it is checked, cached and billed like any other.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from warmloop.testing.api.blocks import after_fallback
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import ApiError, InjectedError, Json, check_fields, extra_input, unknown_tag

THREADS_BETA = "message-threads-2026-08-12"
LIFETIME = 300
CREATE_ONLY = ("system", "tools")
FIXED = ("model", "tool_choice", "thinking", "mcp_servers", "context_management", "output_config", "cache_control")
SHAPES: dict[str, Json] = {"create": {}, "continue": {"previous_message_id": str}}
KEEP_ALL_THINKING = [{"type": "clear_thinking_20251015", "keep": keep} for keep in ("all", {"type": "all"})]


@dataclass
class Stored:
    """A conversation up to the end of one reply."""

    body: Json
    betas: frozenset[str]
    expires: float
    state: Literal["open", "in flight", "continued"] = "open"


class Threads:
    """The stored conversations, by the id of their last reply."""

    def __init__(self) -> None:
        self._stored: dict[str, Stored] = {}

    def rebuild(self, body: Json, betas: frozenset[str], now: float) -> Json:
        """The body with all that its thread holds, if it continues one."""
        previous = _previous_id(body)
        if previous is None:
            return body
        for name in CREATE_ONLY:
            if name in body:
                raise ApiError(f"{name}: not allowed when continuing a thread, which keeps its own")
        stored = self._continuable(previous, now)
        changed = [name for name in FIXED if body.get(name) != stored.body.get(name)]
        if changed := changed + ["anthropic-beta"] * (betas != stored.betas):
            message = f"These must stay the same throughout a thread: {', '.join(changed)}"
            raise ApiError(message, code="thread_fingerprint_mismatch")
        kept = {name: stored.body[name] for name in CREATE_ONLY if name in stored.body}
        return body | kept | {"messages": stored.body["messages"] + body["messages"]}

    def hold(self, body: Json, betas: frozenset[str], reply: Json, now: float) -> Callable[[bool], None]:
        """Reserve the thread for a reply. Returns what to call with whether that reply is delivered whole."""
        previous = self._stored.get(_previous_id(body) or "")
        if previous:
            previous.state = "in flight"

        def settle(is_whole: bool) -> None:
            if previous:
                previous.state = "continued" if is_whole else "open"
            if is_whole and reply.get("stop_reason") != "refusal" and not after_fallback(reply["content"]):
                said = [{"role": "assistant", "content": reply["content"]}] if reply["content"] else []
                messages = [*map(_unmarked, body["messages"]), *said]
                self._stored[reply["id"]] = Stored(body | {"messages": messages}, betas, now + LIFETIME)

        return settle

    def _continuable(self, previous: str, now: float) -> Stored:
        stored = self._stored.get(previous)
        if stored is None or stored.expires <= now:  # Any thread may be lost, so the client is not to blame.
            raise InjectedError(f"No thread was found for {previous}", 404, code="thread_not_found")
        if stored.state == "continued":
            raise ApiError(f"{previous} has already been continued", code="thread_already_continued")
        if stored.state == "in flight":
            raise ApiError(f"Another request is continuing from {previous}", code="thread_continue_in_flight")
        return stored


def check_thread(prompt: Prompt, betas: Collection[str]) -> None:
    """Reject a thread without its beta, or beside a feature that would change the stored history."""
    if prompt.body.get("thread") is None:
        return
    if THREADS_BETA not in betas:
        raise ApiError(extra_input("thread"))
    if any(edit not in KEEP_ALL_THINKING for edit in prompt.edits):
        message, details = "thread: not supported with context_management", {"unsupported": ["context_management"]}
        raise ApiError(message, code="thread_unsupported_request", details=details)


def _previous_id(body: Json) -> str | None:
    thread: dict[str, str] | None = body.get("thread")
    if thread is None:
        return None
    check_fields(thread, "thread", {"type": str}, None)
    kind = thread["type"]
    if kind not in SHAPES:
        raise ApiError(unknown_tag("thread", kind))
    check_fields(thread, f"thread.{kind}", {"type": str} | SHAPES[kind], {})
    return thread.get("previous_message_id")


def _unmarked(holder: Json) -> Json:
    """A message or a block without cache markers, which count only in the request that sent them."""
    bare = {name: value for name, value in holder.items() if name != "cache_control"}
    if isinstance(bare.get("content"), list):
        bare["content"] = [_unmarked(part) for part in bare["content"]]
    return bare
