"""A run's events as AG-UI's, in the order that its clients verify: whatever is started is ended."""

import uuid
from collections.abc import Iterator

from ag_ui import core

from warmloop.ag_ui.messages import next_id, tool_call, tool_message
from warmloop.conversation.calls import is_internal
from warmloop.conversation.encoding import Json, to_text

Events = Iterator[core.BaseEvent]


class Translator:
    """It keeps the client's messages too, to send them again without a reply that broke off."""

    def __init__(self, messages: list[core.Message]) -> None:
        self._messages = messages
        self._reply: core.AssistantMessage | None = None
        """The message being written. It spans turns that only a search came between."""
        self._text = ""
        self._calls: dict[str, core.ToolCall] = {}
        """This and `_text` are of the turn under way."""
        self._known = {call.id for each in messages for call in getattr(each, "tool_calls", None) or ()}
        self._open_text: str | None = None
        self._open_thinking: str | None = None

    def snapshot(self) -> core.MessagesSnapshotEvent:
        return core.MessagesSnapshotEvent(messages=self._messages)

    def translate(self, name: str, data: Json) -> Events:
        if name in ("text_delta", "arguments_delta", "turn_finished") and self._reply and self._reply.tool_calls:
            self._reply = None  # its calls have been answered, so this is the next
        match name:
            case "text_delta" if data["text"]:
                yield from self._write_text(data["text"])
            case "thinking_delta":
                yield from self._write_thinking(data["text"])
            case "arguments_delta" if data["call_id"] and data["call_id"] not in self._known:
                yield from self._write_call(data["call_id"], data["tool"], data["text"])
            case "turn_finished":
                yield from self._keep_turn()
            case "retrying" | "run_started" if self._text or self._calls or self._open_thinking:
                yield from self.close()
                yield self.snapshot()
            case "call_started" | "call_finished":
                yield from self._advance_call(data)
            case "call_progress":
                yield core.ActivitySnapshotEvent(
                    message_id=f"progress-{data['call_id']}", activity_type="progress", content=data
                )
            case "steered":
                self._reply = None
                self._messages.append(core.UserMessage(id=next_id("user", self._messages), content=data["text"]))
                yield self.snapshot()

    def close(self) -> Events:
        """End all that is open, and forget the turn under way."""
        yield from self._end_text_and_thinking()
        yield from (core.ToolCallEndEvent(tool_call_id=call_id) for call_id in self._calls)
        self._text, self._calls = "", {}

    def announce(self, call_id: str, tool: str, arguments: Json) -> Events:
        """Send a call whole, if its arguments weren't streamed."""
        if call_id not in self._known:
            yield from self._write_call(call_id, tool, to_text(arguments))
            yield from self._keep_turn()

    def _reply_id(self) -> str:
        return self._reply.id if self._reply else next_id("assistant", self._messages)

    def _write_text(self, text: str) -> Events:
        if not self._open_text:
            yield from self._end_text_and_thinking()
            self._open_text = self._reply_id()
            yield core.TextMessageStartEvent(message_id=self._open_text, role="assistant")
        self._text += text
        yield core.TextMessageContentEvent(message_id=self._open_text, delta=text)

    def _write_thinking(self, text: str) -> Events:
        if not self._open_thinking:
            yield from self._end_text_and_thinking()
            self._open_thinking = f"thinking-{uuid.uuid4().hex}"
            yield core.ReasoningStartEvent(message_id=self._open_thinking)
            yield core.ReasoningMessageStartEvent(message_id=self._open_thinking, role="reasoning")
        if text:  # a model may hide its thinking
            yield core.ReasoningMessageContentEvent(message_id=self._open_thinking, delta=text)

    def _end_text_and_thinking(self) -> Events:
        if self._open_text:
            yield core.TextMessageEndEvent(message_id=self._open_text)
        if self._open_thinking:
            yield core.ReasoningMessageEndEvent(message_id=self._open_thinking)
            yield core.ReasoningEndEvent(message_id=self._open_thinking)
        self._open_text = self._open_thinking = None

    def _write_call(self, call_id: str, tool: str, text: str) -> Events:
        if call_id not in self._calls:
            yield from self._end_text_and_thinking()
            self._calls[call_id] = tool_call(call_id, tool, "")
            yield core.ToolCallStartEvent(tool_call_id=call_id, tool_call_name=tool, parent_message_id=self._reply_id())
        self._calls[call_id].function.arguments += text
        yield core.ToolCallArgsEvent(tool_call_id=call_id, delta=text)

    def _keep_turn(self) -> Events:
        if self._text.strip() or self._calls:
            if self._reply is None:
                self._reply = core.AssistantMessage(id=self._reply_id(), content="")
                self._messages.append(self._reply)
            self._reply.content = (self._reply.content or "") + self._text
            self._reply.tool_calls = [*(self._reply.tool_calls or ()), *self._calls.values()] or None
            self._known.update(self._calls)
        yield from self.close()

    def _advance_call(self, data: Json) -> Events:
        call = data["call"]
        is_from_script = call["id"] not in self._known and call["id"].rpartition(".")[0] in self._known
        if is_internal(call["tool"]) or is_from_script:
            return
        yield from self.announce(call["id"], call["tool"], call["arguments"])
        if "content" in data:
            self._messages.append(result := tool_message(call["id"], data["content"], is_error=data["is_error"]))
            yield core.ToolCallResultEvent(message_id=result.id, tool_call_id=call["id"], content=result.content)
