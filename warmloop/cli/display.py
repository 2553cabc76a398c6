"""A run as it happens. The answer goes to stdout and all else to stderr, so a script can capture just the answer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from warmloop.cli.terminal import clean, one_line, say
from warmloop.conversation import events
from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import to_text
from warmloop.conversation.errors import ConfigError, ModelError
from warmloop.conversation.log import Conversation
from warmloop.conversation.result import Result, Status
from warmloop.conversation.usage import Total, Usage
from warmloop.telemetry.legible import dollars, message_of

_WIDTH = 200
_NAMED_TOOLS = 8
_STOPS: dict[Status, str] = {
    "max_turns": "at the limit on turns (--max-turns)",
    "max_cost": "at the limit on cost (--max-cost)",
    "max_seconds": "at the limit on time (--max-seconds)",
    "max_tokens": "the reply was cut off at its limit (--max-tokens)",
    "context_window_exceeded": "the context window is full",
    "server_timeout": "the API ran out of time",
    "refusal": "the model declined",
    "invalid_output": "the reply didn't fit its schema",
    "no_progress": "the model kept repeating a call that failed, or gave only empty replies",
    "incomplete": "the reply ended for an unknown reason",
}


class Display:
    """Shows one run within a `with` block, and at its end what was spent, however it ended.

    Text streams only to a terminal. A pipe can't take back a reply that is retried, so it waits for the answer.
    Off a terminal stderr is likely a log, so it quotes the conversation only when `verbose`.
    """

    def __init__(self, *, streaming: bool, verbose: bool = False) -> None:
        self.quotes = verbose or sys.stderr.isatty()
        self._out = sys.stdout
        self._streaming = streaming
        self._reply: list[str] = []
        self._answer = ""
        self._line_is_open = False
        self._is_thinking = False
        self._total = Total()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_details: object) -> None:
        if self._streaming and kind and not issubclass(kind, Exception):
            self._line_is_open = True  # the terminal has echoed ^C
        self._end_line()
        if self._total.usage != Usage():
            self._note("tokens", spending(self._total.usage, self._total.cost))

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.TurnFinished | events.SideRequestFinished):
            self._total += event
        was_thinking, self._is_thinking = self._is_thinking, isinstance(event, events.ThinkingDelta)
        match event:
            case events.TextDelta(text) if text:
                self._add_text(text)
            case events.ThinkingDelta() if self.quotes and not was_thinking:
                self._note("think", "the model is thinking")
            case events.TurnFinished():
                self._finish_turn(event.stop_reason)
            case events.Retrying():
                void = ", so ignore the reply above" if self._streaming and self._reply else ""
                self._reply = []
                self._note("retry", f"in {event.delay:.1f} s{void}: {event.cause}", "yellow")
            case _:
                self._report(event)

    def _report(self, event: events.Event, within: str = "") -> None:
        match event:
            case events.ChildEvent(tool=tool, event=events.ChildEvent() | events.CallStarted() | events.CallFinished()):
                self._report(event.event, f"{within}{tool} > ")
            case events.ChildEvent(tool=tool, event=events.Retrying(cause, delay)):
                self._note("retry", f"{within}{tool} in {delay:.1f} s: {cause}", "yellow")
            case events.ToolsFound():
                self._note(*self._search(event))
            case events.CallStarted(call):
                self._note("call", within + (f"{call.tool} {to_text(call.arguments)}" if self.quotes else call.tool))
            case events.CallFinished(is_error=True):
                self._note("failed", within + self._failure(event), "yellow")
            case events.Withdrawn():
                self._note("left out", f"part of the conversation, as {event.reason.replace('_', ' the ')}")
            case events.SteppedDown():
                self._note("without", f"{event.feature}: {event.evidence}", "yellow")
            case events.Compacted():
                self._note("compact", "the older turns are now a summary")
            case events.Cleared():
                self._note("clear", "old results have left the context, and can be read again")
            case events.RunFinished(result) if result.status in _STOPS:
                explanation = f". {result.text}" if result.status == "refusal" and result.text else ""
                self._note("stopped", _STOPS[result.status] + explanation, "yellow")

    def print_answer(self, result: Result[Any]) -> None:
        """Print what hasn't been streamed. A conversation that was finished already gives its last answer again."""
        if self._answer and self._streaming:
            return
        if answer := self._answer or (result.text if result.status == "completed" else ""):
            print(clean(answer).removesuffix("\n"), file=self._out, flush=True)

    def _add_text(self, text: str) -> None:
        self._reply.append(text)
        if self._streaming:
            print(clean(text), end="", file=self._out, flush=True)
            self._line_is_open = not text.endswith("\n")

    def _finish_turn(self, stop_reason: str | None) -> None:
        self._end_line()
        text, self._reply = self._answer + "".join(self._reply), []
        self._answer = "" if stop_reason in ("tool_use", "refusal") else text
        if stop_reason == "tool_use" and text.strip() and self.quotes and not self._streaming:
            self._note("says", text)

    def _search(self, found: events.ToolsFound) -> tuple[str, str]:
        more = len(found.tools) - _NAMED_TOOLS
        names = ", ".join(found.tools[:_NAMED_TOOLS]) + (f" and {more} more" if more > 0 else "")
        if found.query is None:
            return "load", names
        query = f'"{one_line(found.query, 60)}" ' if self.quotes else ""
        return "search", f"{query}found {names or 'nothing'}"

    def _failure(self, finished: events.CallFinished) -> str:
        """The user may see an exception's text, which the model may not."""
        tool, told, error = finished.call.tool, text_of(finished.content), finished.exception
        if not self.quotes:
            return f"{tool}: {type(error).__name__}" if error else tool
        if error is None or message_of(error) in told:
            return f"{tool}: {told}"
        return f"{tool}: {type(error).__name__}: {error}"

    def _note(self, label: str, text: str, style: str = "dim") -> None:
        self._end_line()
        say(f"{label:8}{one_line(text[: 4 * _WIDTH], _WIDTH)}", style)

    def _end_line(self) -> None:
        if self._line_is_open:
            print(file=self._out, flush=True)
            self._line_is_open = False


@contextmanager
def noting_what_is_kept(conversation: Conversation, how_to_go_on: str) -> Iterator[None]:
    """After an error, a user may well think that the prompt is void."""
    try:
        yield
    except (ModelError, ConfigError) as error:
        state = conversation.state
        if state.interruption and state.interruption.cause == "rejected":
            error.add_note("The endpoint won't take this input. Your next prompt leaves it out.")
        elif state.needs_reply:
            error.add_note(f"The prompt is kept, and the model will still see it. To try it again, {how_to_go_on}.")
        raise


def spending(usage: Usage, cost: float | None) -> str:
    counts = {
        "read": usage.cache_read_input_tokens,
        "written": usage.cache_creation_input_tokens,
        "uncached": usage.input_tokens,
        "output": usage.output_tokens,
    }
    return f"{', '.join(f'{count(value)} {name}' for name, value in counts.items())}; cost {dollars(cost)}"


def count(tokens: int | None) -> str:
    return "unknown" if tokens is None else f"{tokens:,}"
