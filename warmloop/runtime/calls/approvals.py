"""Whether a call needs a decision, and how an approver's answer becomes one. Nothing but `True` is consent."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

from warmloop.conversation.calls import Approval, ToolCall
from warmloop.conversation.encoding import Json, plain_copy
from warmloop.conversation.entries import Decision, Entry, Terms
from warmloop.conversation.errors import ConversationError
from warmloop.conversation.log import Conversation, WaitingCall
from warmloop.conversation.open_calls import Call
from warmloop.policies.permissions import Permissions
from warmloop.tools.schema.wire import InvalidArgumentsError, WireTool
from warmloop.tools.tool import Content, Tool

Approvals: TypeAlias = Mapping[str, bool | str | Approval | Content]


def needs_approval(permissions: Permissions, tool: Tool, call: ToolCall, context: object) -> bool:
    if not permissions.allows(tool):
        return True
    if not callable(tool.needs_approval):
        return tool.needs_approval
    # Leaving an argument out must not be a way round the question.
    properties = tool.wire.definition["input_schema"].get("properties", {}).items()
    defaults = {key: each["default"] for key, each in properties if isinstance(each, dict) and "default" in each}
    function: Callable[..., bool] = tool.needs_approval
    return bool(function(deepcopy(defaults | call.arguments), *([context] if _needs_two(function) else [])))


def _needs_two(function: Callable[..., Any]) -> bool:
    """Whether a function can't be called with the arguments alone."""
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:  # the second is for a built-in that has no signature
        return isinstance(error, TypeError)
    return False


def earlier_decision(call: ToolCall, logged: Call) -> Decision | None:
    """A refusal holds for good, and an approval for exactly the arguments that were approved."""
    request, decision = logged.request, logged.decision
    if not (request and decision and decision.approved):
        return decision
    approved = request.arguments if decision.arguments is None else decision.arguments
    return decision if (request.tool, approved) == (call.tool, call.arguments) else None


def decided(call_id: str, verdict: object, now: float) -> Decision | None:
    if not isinstance(verdict, Approval):
        verdict = Approval(verdict is True, reason=verdict if isinstance(verdict, str) else "")
    if verdict.approved is None:
        return None
    arguments = plain_copy(verdict.arguments) if verdict.approved else None
    at = now if verdict.at is None else verdict.at
    return Decision(call_id, verdict.approved, verdict.reason, arguments=arguments, by=verdict.by, at=at)


def decisions_for(conversation: Conversation, approvals: Approvals, terms: Terms, now: float) -> list[Entry]:
    """The entries for a caller's answers. If any is faulty this raises `ConversationError`, so all still wait."""
    waiting = {each.call.id: each for each in conversation.waiting()} if approvals else {}
    if unknown := approvals.keys() - waiting.keys():
        raise ConversationError(f"no call awaits approval under the id {min(unknown)!r}")
    entries = []
    for key, each in waiting.items():
        is_clients = not each.path and terms.is_clients(each.request.tool)
        if key in approvals and (made := _decision(each, approvals[key], is_clients, now)):
            entries.append(each.nest(made))
    return entries


def _decision(waiting: WaitingCall, verdict: object, is_clients: bool, now: float) -> Decision | None:
    call = waiting.request
    if isinstance(verdict, Content):
        if not is_clients:
            raise ConversationError(f"{call.tool} is not a client tool, so it takes a decision and no result")
        result = tuple(plain_copy(list(verdict.blocks)))
        return Decision(call.call_id, True, result=result, is_error=verdict.is_error, at=now)
    try:
        decision = decided(call.call_id, verdict, now)
        if decision and decision.arguments is not None:
            _check_edit(waiting, decision.arguments)
    except (InvalidArgumentsError, TypeError, ValueError, RecursionError) as error:
        raise ConversationError(f"the new arguments for {call.call_id!r} can't be used: {error}") from None
    if decision and decision.approved and is_clients:
        raise ConversationError(f"{call.tool} is a client tool, so give its result as `Content`")
    return decision


def _check_edit(waiting: WaitingCall, arguments: Json) -> None:
    """They aren't mended, so that whoever allowed them has seen exactly what will run."""
    known = waiting.conversation.state.tools.known.values()
    shown = next((found for found in known if found.tool == waiting.request.tool), None)
    if shown and "input_schema" in shown.definition:
        WireTool(shown.name, "", shown.definition["input_schema"]).check(arguments)
