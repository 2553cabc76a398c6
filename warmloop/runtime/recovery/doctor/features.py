"""The documented features that warmloop uses, each judged by token counts where a 200 would prove nothing."""

from warmloop.conversation.blocks import text_block
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import probes
from warmloop.runtime.recovery.doctor.checker import Checker, CheckFunction, CheckResult

_TOKENS = 600
_SMALL_TOOL = probes.tool("small", defer_loading=True)
_BIG_TOOL = probes.tool("found", _TOKENS, defer_loading=True)


async def usage_fields(checker: Checker) -> CheckResult:
    if miscount := checker.run.lost.get(Feature.USAGE):
        return False, miscount
    names = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
    missing = [name for name in names if getattr(checker.baseline, name) is None]
    return not missing, f"not reported: {', '.join(missing)}" if missing else "input, output, reads and writes"


async def deferral(checker: Checker) -> CheckResult:
    small, big = [
        await checker.input_tokens(probes.control() | {"tools": [probes.tool("find"), tool]}, Feature.DEFERRAL)
        for tool in (_SMALL_TOOL, _BIG_TOOL)
    ]
    return big - small < _TOKENS / 2, f"a deferred tool of {_TOKENS} tokens added {big - small:,}"


async def references(checker: Checker) -> CheckResult:
    tools = [probes.tool("find"), _SMALL_TOOL, _BIG_TOOL]
    small, big = [
        await checker.input_tokens(
            {"tools": tools, "messages": [probes.GREETING, *probes.search(name)]}, Feature.DEFERRAL
        )
        for name in ("small", "found")
    ]
    return big - small > _TOKENS / 2, f"a reference to {_TOKENS} tokens added {big - small:,}"


async def server_search(checker: Checker) -> CheckResult:
    """A model can't be made to search, so this replays a search. A gateway that fakes the tool drops those."""
    if checker.results["deferral"] is False:
        return False, "needs deferral"
    search_tool = probes.using(Feature.SERVER_SEARCH)["tools"][0]
    prompt = {"tools": [search_tool, _BIG_TOOL], "messages": [probes.GREETING]}
    before = await checker.input_tokens(prompt, Feature.SERVER_SEARCH)
    found = [{"type": "tool_reference", "tool_name": "found"}]
    result = {"type": "tool_search_tool_search_result", "tool_references": found}
    search = [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": search_tool["name"], "input": {"query": "found"}},
        {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": result},
        text_block("OK"),
    ]
    messages = [probes.GREETING, {"role": "assistant", "content": search}, probes.GREETING]
    added = await checker.input_tokens(prompt | {"messages": messages}, Feature.SERVER_SEARCH) - before
    return added > _TOKENS / 2, f"a search that found {_TOKENS} tokens added {added:,}"


async def cache_reads(checker: Checker) -> CheckResult:
    prompt = probes.control() | {"system": checker.cacheable()}
    await checker.cache_read(prompt)
    read = await checker.cache_read(prompt)
    return read > checker.run.session.model.cache_minimum / 2, f"a repeated request read {read:,} tokens"


async def one_hour_ttl(checker: Checker) -> CheckResult:
    response = await checker.ask(probes.control() | {"system": checker.cacheable("1h")})
    if not (response.message.get("usage") or {}).get("cache_creation") or not response.bill.usage.total_input_tokens:
        return None, "accepted, but responses don't say how long a write lasts"
    written = response.bill.usage.cache_creation_1h_input_tokens
    return written > 0, f"{written:,} tokens were written for an hour"


async def strict_tools(checker: Checker) -> CheckResult:
    await checker.ask(probes.using(Feature.STRICT))
    return True, "accepted"


async def structured_output(checker: Checker) -> CheckResult:
    await checker.ask(probes.using(Feature.STRUCTURED_OUTPUT))
    return True, "accepted"


CHECKS: tuple[CheckFunction, ...] = (
    usage_fields,
    deferral,
    references,
    server_search,
    cache_reads,
    one_hour_ttl,
    strict_tools,
    structured_output,
)
