"""What warmloop relies on that the API's documentation leaves open, or that only third parties have reported."""

from warmloop.conversation.blocks import THINKING, text_block
from warmloop.conversation.encoding import Json
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.probes import GREETING, call, control, search, tool
from warmloop.runtime.recovery.doctor.checker import (
    Checker,
    CheckFunction,
    CheckResult,
    RejectedError,
    UndecidedError,
    marked,
)
from warmloop.tools.builtin import PLACEHOLDER

_PUZZLE = "Think it through: how many primes lie between 100 and 150? Answer with the number, and call no tool."
_RESULT = [text_block("Nothing.")]
_TOOLS = [tool("find"), PLACEHOLDER]
_FOUND = tool("found", defer_loading=True)


async def cache_minimum(checker: Checker) -> CheckResult:
    """With no tools, whose hidden prompt would lift it over a higher minimum."""
    checker.needs("cache_reads")
    minimum = checker.run.session.model.cache_minimum
    prompt = {"system": checker.cacheable(tokens=minimum), "messages": [GREETING]}
    await checker.ask(prompt)
    read = await checker.cache_read(prompt)
    return read > 0, f"taken to be {minimum:,} tokens; a prompt just over read {read:,}"


async def discovery_keeps_cache(checker: Checker) -> CheckResult:
    """A definition may join `tools` when it is first referenced."""
    checker.needs("references", "cache_reads")
    messages = [GREETING, *search("found")]
    return await _keeps_cache(checker, _TOOLS, {"tools": [*_TOOLS, _FOUND], "messages": messages}, "a discovery")


async def unused_tools_may_change(checker: Checker) -> CheckResult:
    """Server search sends the catalog as it is now."""
    checker.needs("deferral", "cache_reads")
    changed = {"tools": [*_TOOLS, tool("found", 20, defer_loading=True)]}
    return await _keeps_cache(checker, [*_TOOLS, _FOUND, tool("gone", defer_loading=True)], changed, "an edit")


async def placeholder_is_needed(checker: Checker) -> CheckResult:
    """If this is refuted, the placeholder is only a few wasted tokens."""
    checker.needs("deferral", "cache_reads")
    is_kept, detail = await _keeps_cache(checker, [tool("find")], {"tools": _TOOLS}, "the first deferred tool")
    return not is_kept, detail


async def refresh_reads_cache(checker: Checker) -> CheckResult:
    checker.needs("cache_reads")
    return await _keeps_cache(checker, [tool("find")], {"max_tokens": 0}, "a change to max_tokens: 0")


async def longer_ttl_writes_again(checker: Checker) -> CheckResult:
    """If this is refuted, moving a conversation to the one-hour TTL is cheaper than warmloop reckons."""
    checker.needs("cache_reads", "one_hour_ttl")
    system = checker.cacheable()
    await checker.ask(control() | {"system": system})
    usage = (await checker.ask(control() | {"system": [marked(system[0], "1h")]})).bill.usage
    written = usage.cache_creation_1h_input_tokens
    return written > 0, f"a cached prompt, marked for an hour, wrote {written:,} tokens"


async def deferred_schemas_are_checked(checker: Checker) -> CheckResult:
    """So one bad tool would fail every request of a server search, unless it is repaired or set aside."""
    checker.needs("deferral")
    bad = _FOUND | {"input_schema": {"type": "object", "properties": {"x": {"type": "no such type"}}}}
    try:
        await checker.ask(control() | {"tools": [*_TOOLS, bad]}, Feature.DEFERRAL)
    except RejectedError:
        return True, "an invalid schema was refused while deferred"
    return False, "an invalid schema was accepted while deferred"


async def old_calls_need_no_tool(checker: Checker) -> CheckResult:
    """After a step down, the history may call a tool that is no longer offered."""
    await checker.ask(control() | {"messages": [GREETING, *call("retired", _RESULT)]})
    return True, "a past call to an absent tool was accepted"


async def rewrite_needs_no_thinking(checker: Checker) -> CheckResult:
    """A rewrite drops thinking in the middle of a turn, and closes the turn with text after the results."""
    await checker.ask(control() | _thinking(checker) | {"messages": [GREETING, *call("find", _RESULT)]})
    return True, "with thinking on, a call without its thinking was accepted"


async def discovery_keeps_thinking(checker: Checker) -> CheckResult:
    """A thinking block's signature covers the tools, so this needs one that the model has signed."""
    checker.needs("references")
    question = {"role": "user", "content": [text_block(_PUZZLE)]}
    prompt = _thinking(checker) | {"tools": _TOOLS, "messages": [question]}
    content = (await checker.ask(prompt, Feature.DEFERRAL)).message["content"]
    if not any(block["type"] in THINKING for block in content) or content[-1]["type"] != "text":
        raise UndecidedError("the model gave no answer with thinking before it")
    messages = [question, {"role": "assistant", "content": content}, GREETING, *search("found")]
    await checker.ask(prompt | {"tools": [*_TOOLS, _FOUND], "messages": messages}, Feature.DEFERRAL)
    return True, "signed thinking was accepted after a definition was added"


async def _keeps_cache(checker: Checker, tools: list[Json], change: Json, what: str) -> tuple[bool, str]:
    feature = Feature.DEFERRAL if PLACEHOLDER in change.get("tools", ()) else None
    prompt = control() | {"tools": tools, "system": checker.cacheable()}
    await checker.ask(prompt, feature)
    read = await checker.cache_read(prompt | change, feature)
    return read > checker.run.session.model.cache_minimum / 2, f"after {what}, {read:,} tokens were read"


def _thinking(checker: Checker) -> Json:
    version = checker.run.session.model.version
    if version is None:
        raise UndecidedError("how to turn thinking on depends on the model, which is unknown")
    thinking = {"type": "adaptive"} if version > (4, 5) else {"type": "enabled", "budget_tokens": 1_024}
    return {"thinking": thinking, "max_tokens": 2_048}


CHECKS: tuple[CheckFunction, ...] = (
    cache_minimum,
    discovery_keeps_cache,
    unused_tools_may_change,
    placeholder_is_needed,
    refresh_reads_cache,
    longer_ttl_writes_again,
    deferred_schemas_are_checked,
    old_calls_need_no_tool,
    rewrite_needs_no_thinking,
    discovery_keeps_thinking,
)
