"""What a client's request asks of the stored conversation.

A client sends its whole history, and only three things in it count: what the user says, decisions on calls that await
one, and results of the client's own tools. Its version of anything else is never read.
"""

from dataclasses import dataclass, field, replace

from ag_ui import core

from warmloop.ag_ui.messages import MESSAGE_TAG, RUN_TAG, blocks_of, plain_text, prompt_id
from warmloop.conversation.blocks import text_block, text_of
from warmloop.conversation.encoding import Json
from warmloop.conversation.history import Message, messages_in
from warmloop.conversation.log import Conversation


@dataclass(frozen=True, slots=True)
class Plan:
    """With neither content nor answers, the client only wants to catch up."""

    content: list[Json] | None = None
    fork_before: int | None = None
    options: Json = field(default_factory=dict)
    """For the run, as plain data: `background`, `client_tools` and `tags`."""
    answers: dict[str, bool | str | Json] = field(default_factory=dict)
    """By call id: a decision, or the fields of a client tool's `Content`."""


def plan_for(request: core.RunAgentInput, conversation: Conversation, *, is_running: bool) -> Plan:
    stored = [message for message in messages_in(conversation.entries) if message.prompt]
    last = request.messages[-1] if request.messages else None
    if (
        isinstance(last, core.UserMessage)
        and not request.resume
        and any(_is_of(each, request, last) for each in stored)
    ):
        return Plan()
    kept, new = _compare(request.messages, stored)
    answers = {} if is_running else _answers(request, conversation)
    if new:
        # A client needn't have heard of an unread steer, and some send only the new message along with decisions.
        if kept < len(stored) - len(conversation.state.steers) and not request.resume:
            return _prompt(request, new, kept)
        results = {key: each for key, each in answers.items() if isinstance(each, dict)}
        return replace(_prompt(request, new, None), answers=dict(results))
    if answers:
        return Plan(answers=answers)
    if isinstance(last, core.UserMessage) and kept and not request.resume and not (is_running and kept == len(stored)):
        return _prompt(request, [last], kept - 1)  # the user wants another answer
    return Plan()


def _is_of(stored: Message, request: core.RunAgentInput, last: core.UserMessage) -> bool:
    """Whether this same request logged the prompt, which may have joined several messages."""
    tags = stored.prompt.tags if stored.prompt else {}
    is_tagged = (tags.get(RUN_TAG), tags.get(MESSAGE_TAG)) == (request.run_id, last.id)
    return is_tagged and text_of(stored.content).endswith(plain_text(last.content))


def _compare(messages: list[core.Message], stored: list[Message]) -> tuple[int, list[core.UserMessage]]:
    """How many of the stored prompts the client's history keeps, and what the user says after them."""
    indexes = {prompt_id(message, index): index for index, message in enumerate(stored)}
    texts = [text_of(message.content) for message in stored]
    kept, new = 0, list[core.UserMessage]()
    for message in messages:
        if not isinstance(message, core.UserMessage):
            new = [] if message.role in ("assistant", "tool") else new
            continue
        words, index = plain_text(message.content), indexes.get(message.id)
        if index is not None and texts[index] != words:
            return index, [message]
        if index is None and message is not messages[-1] and texts[kept : kept + 1] == [words]:
            index = kept  # an imported history, which the client has under ids of its own
        kept, new = (kept, [*new, message]) if index is None else (index + 1, [])
    return kept, new


def _prompt(request: core.RunAgentInput, said: list[core.UserMessage], fork_before: int | None) -> Plan:
    tools = [
        {"name": each.name, "description": each.description, "input_schema": each.parameters or {"type": "object"}}
        for each in sorted(request.tools or (), key=lambda each: each.name)  # the order is part of the cached bytes
    ]
    options = {
        "background": "\n".join(f"{each.description}: {each.value}" for each in request.context or ()),
        "client_tools": tools,
        "tags": {MESSAGE_TAG: said[-1].id, RUN_TAG: request.run_id},
    }
    return Plan([block for message in said for block in blocks_of(message.content)], fork_before, options)


def _answers(request: core.RunAgentInput, conversation: Conversation) -> dict[str, bool | str | Json]:
    is_clients = {each.call.id: each.is_clients for each in conversation.waiting()}
    answers: dict[str, bool | str | Json] = {}
    for entry in request.resume or ():
        if is_clients.get(entry.interrupt_id) is False:
            answers[entry.interrupt_id] = _verdict(entry)
    for message in request.messages:
        if isinstance(message, core.ToolMessage) and is_clients.get(message.tool_call_id):
            blocks = [text_block(message.error)] if message.error else blocks_of(message.content)
            answers[message.tool_call_id] = {"blocks": blocks, "is_error": bool(message.error)}
    return answers


def _verdict(entry: core.ResumeEntry) -> bool | str:
    match entry.payload:
        case {"approved": True} if entry.status == "resolved":
            return True
        case {"reason": str(reason)}:
            return reason
    return False
