"""Which input leaves the context when a new prompt comes, so that it can't fail that one too."""

from collections.abc import Sequence

from warmloop.conversation.context import Item, Round
from warmloop.conversation.entries import Prompt, Reply, Summary, Withdrawal, WithdrawalReason
from warmloop.conversation.parts import parts_of, tool_of
from warmloop.conversation.state import State


def input_to_withdraw(state: State, *, is_replaced: bool) -> Withdrawal | None:
    """`is_replaced` says that the new prompt has the same words as the last."""
    prompt, interruption = state.unanswered_prompt, state.interruption
    if prompt and is_replaced:
        return _withdrawal("replaced", [prompt])
    if interruption and interruption.cause == "rejected":
        return _withdrawal("rejected", [prompt] if prompt else state.unanswered, interruption.evidence)
    return declined_input(state)


def declined_input(state: State) -> Withdrawal | None:
    """The withdrawal that a refusal calls for, unless it has been made."""
    if not (state.reply and state.reply.stop_reason == "refusal") or state.needs_reply:
        return None
    refusal = next((item for item in reversed(state.context) if item.entry is state.reply), None)
    if not refusal or any(each.reason == "withdrawal" for each in state.rewrites_since(refusal.position)):
        return None
    return _withdrawal("declined", _declined(state.context), state.reply.explanation)


def _declined(context: Sequence[Item]) -> Sequence[Item]:
    """The input that the API hadn't answered before, with the calls that led to it.

    If leaving that out didn't help the last time, the rest of its run goes too.
    """
    answered = [index for index, item in enumerate(context) if isinstance(item.entry, Reply) and item.entry.blocks]
    start = answered[-1] + 1 if answered else 0
    refusals = sum(isinstance(item.entry, Reply) and item.entry.stop_reason == "refusal" for item in context[start:])
    if start < len(context) and isinstance(context[start].entry, Round):
        prompts = [index for index, item in enumerate(context[:start]) if isinstance(item.entry, Prompt)]
        return context[prompts[-1] if refusals > 1 and prompts else start - 1 :]
    return [item for item in context[start:] if refusals > 1 or not isinstance(item.entry, Summary)]


def _withdrawal(reason: WithdrawalReason, items: Sequence[Item], evidence: str = "") -> Withdrawal | None:
    parts = tuple(part for part, block in parts_of(items).items() if not tool_of(block))
    return Withdrawal(reason, parts, evidence) if parts else None
