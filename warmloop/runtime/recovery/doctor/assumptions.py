"""What warmloop relies on that the API's documentation leaves open, or that only third parties have reported."""

from warmloop.conversation.blocks import THINKING, text_block
from warmloop.conversation.encoding import Json
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.probes import GREETING, call, control, search, tool
from warmloop.runtime.recovery.doctor.examiner import Examiner, Question, RejectedError, UndecidedError, Verdict, marked
from warmloop.tools.builtin import PLACEHOLDER

_PUZZLE = "Think it through: how many primes lie between 100 and 150? Answer with the number, and call no tool."
_RESULT = [text_block("Nothing.")]
_TOOLS = [tool("find"), PLACEHOLDER]
_FOUND = tool("found", defer_loading=True)


async def cache_minimum(examiner: Examiner) -> Verdict:
    """With no tools, whose hidden prompt would lift it over a higher minimum."""
    examiner.needs("cache_reads")
    minimum = examiner.run.session.model.cache_minimum
    prompt = {"system": examiner.cacheable(tokens=minimum), "messages": [GREETING]}
    await examiner.ask(prompt)
    read = await examiner.cache_read(prompt)
    return read > 0, f"taken to be {minimum:,} tokens; a prompt just over read {read:,}"


async def discovery_keeps_cache(examiner: Examiner) -> Verdict:
    """A definition may join `tools` when it is first referenced."""
    examiner.needs("references", "cache_reads")
    messages = [GREETING, *search("found")]
    return await _keeps_cache(examiner, _TOOLS, {"tools": [*_TOOLS, _FOUND], "messages": messages}, "a discovery")


async def unused_tools_may_change(examiner: Examiner) -> Verdict:
    """Server search sends the catalog as it is now."""
    examiner.needs("deferral", "cache_reads")
    changed = {"tools": [*_TOOLS, tool("found", 20, defer_loading=True)]}
    return await _keeps_cache(examiner, [*_TOOLS, _FOUND, tool("gone", defer_loading=True)], changed, "an edit")


async def placeholder_is_needed(examiner: Examiner) -> Verdict:
    """If this is refuted, the placeholder is only a few wasted tokens."""
    examiner.needs("deferral", "cache_reads")
    is_kept, detail = await _keeps_cache(examiner, [tool("find")], {"tools": _TOOLS}, "the first deferred tool")
    return not is_kept, detail


async def refresh_reads_cache(examiner: Examiner) -> Verdict:
    examiner.needs("cache_reads")
    return await _keeps_cache(examiner, [tool("find")], {"max_tokens": 0}, "a change to max_tokens: 0")


async def longer_ttl_writes_again(examiner: Examiner) -> Verdict:
    """If this is refuted, moving a conversation to the one-hour TTL is cheaper than warmloop reckons."""
    examiner.needs("cache_reads", "one_hour_ttl")
    system = examiner.cacheable()
    await examiner.ask(control() | {"system": system})
    usage = (await examiner.ask(control() | {"system": [marked(system[0], "1h")]})).bill.usage
    written = usage.cache_creation_1h_input_tokens
    return written > 0, f"a cached prompt, marked for an hour, wrote {written:,} tokens"


async def deferred_schemas_are_checked(examiner: Examiner) -> Verdict:
    """So one bad tool would fail every request of a server search, unless it is repaired or set aside."""
    examiner.needs("deferral")
    bad = _FOUND | {"input_schema": {"type": "object", "properties": {"x": {"type": "no such type"}}}}
    try:
        await examiner.ask(control() | {"tools": [*_TOOLS, bad]}, Feature.DEFERRAL)
    except RejectedError:
        return True, "an invalid schema was refused while deferred"
    return False, "an invalid schema was accepted while deferred"


async def old_calls_need_no_tool(examiner: Examiner) -> Verdict:
    """After a step down, the history may call a tool that is no longer offered."""
    await examiner.ask(control() | {"messages": [GREETING, *call("retired", _RESULT)]})
    return True, "a past call to an absent tool was accepted"


async def rewrite_needs_no_thinking(examiner: Examiner) -> Verdict:
    """A rewrite drops thinking in the middle of a turn, and closes the turn with text after the results."""
    await examiner.ask(control() | _thinking(examiner) | {"messages": [GREETING, *call("find", _RESULT)]})
    return True, "with thinking on, a call without its thinking was accepted"


async def discovery_keeps_thinking(examiner: Examiner) -> Verdict:
    """A thinking block's signature covers the tools, so this needs one that the model has signed."""
    examiner.needs("references")
    question = {"role": "user", "content": [text_block(_PUZZLE)]}
    prompt = _thinking(examiner) | {"tools": _TOOLS, "messages": [question]}
    content = (await examiner.ask(prompt, Feature.DEFERRAL)).message["content"]
    if not any(block["type"] in THINKING for block in content) or content[-1]["type"] != "text":
        raise UndecidedError("the model gave no answer with thinking before it")
    messages = [question, {"role": "assistant", "content": content}, GREETING, *search("found")]
    await examiner.ask(prompt | {"tools": [*_TOOLS, _FOUND], "messages": messages}, Feature.DEFERRAL)
    return True, "signed thinking was accepted after a definition was added"


async def _keeps_cache(examiner: Examiner, tools: list[Json], change: Json, what: str) -> tuple[bool, str]:
    feature = Feature.DEFERRAL if PLACEHOLDER in change.get("tools", ()) else None
    prompt = control() | {"tools": tools, "system": examiner.cacheable()}
    await examiner.ask(prompt, feature)
    read = await examiner.cache_read(prompt | change, feature)
    return read > examiner.run.session.model.cache_minimum / 2, f"after {what}, {read:,} tokens were read"


def _thinking(examiner: Examiner) -> Json:
    version = examiner.run.session.model.version
    if version is None:
        raise UndecidedError("how to turn thinking on depends on the model, which is unknown")
    thinking = {"type": "adaptive"} if version > (4, 5) else {"type": "enabled", "budget_tokens": 1_024}
    return {"thinking": thinking, "max_tokens": 2_048}


CHECKS: tuple[Question, ...] = (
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
