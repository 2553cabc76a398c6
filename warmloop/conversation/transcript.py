"""A log as text, for people and for a summary of more than one request can hold."""

from collections.abc import Iterable, Iterator

from warmloop.conversation.blocks import THINKING
from warmloop.conversation.encoding import Json, to_text
from warmloop.conversation.entries import (
    Answer,
    ApprovalRequest,
    Clearing,
    Decision,
    Entry,
    Interruption,
    Nested,
    Note,
    Prefix,
    Preload,
    Prompt,
    Repair,
    Reply,
    SideRequest,
    StepDown,
    Summary,
    Withdrawal,
)


def transcript(entries: Iterable[Entry]) -> str:
    """Only a speaker's name starts a line, so no text from a tool can pass for the user's."""
    paragraphs = filter(None, map(_paragraph, entries))
    return "\n\n".join("\n  ".join(paragraph.splitlines()) for paragraph in paragraphs)


def _paragraph(entry: Entry) -> str | None:
    match entry:
        case Prompt(repeats=False):
            return "User: " + "\n".join(filter(None, [entry.background, *_lines(entry.content)]))
        case SideRequest() if entry.text:
            return f"Assistant, until stopped: {entry.text}"
        case Reply():
            return "Assistant: " + "\n".join(_lines(filter(None, entry.content)))
        case Answer():
            found = [f"[loaded {found.tool}]" for found in entry.found]
            lines = [*found, *_lines(entry.shown or entry.content), *filter(None, [entry.remark])]
            return f"{'Error' if entry.is_error else 'Result'} ({entry.call_id}): " + "\n".join(lines)
        case Summary():
            return f"Summary of the above: {entry.text}"
        case Nested():
            return (inner := _paragraph(entry.entry)) and f"Within {entry.call_id}: {inner}"
    remark = _remark(entry)
    return remark and f"[{remark}]"


def _remark(entry: Entry) -> str | None:
    match entry:
        case Note():
            return entry.text
        case Preload(found=found) if found:
            return "loaded " + ", ".join(each.tool for each in found)
        case ApprovalRequest():
            return f"{entry.tool} ({entry.call_id}) needs approval"
        case Decision():
            by = f" by {entry.by}" if entry.by else ""
            edit = "" if entry.arguments is None else f", with {to_text(entry.arguments)}"
            return f"{entry.call_id} {'approved' if entry.approved else 'refused'}{by}{edit}"
        case StepDown():
            return f"went on without {entry.feature}: {entry.evidence}"
        case Clearing():
            return f"cleared {len(entry.results)} old results and {len(entry.tools)} unused schemas from the context"
        case Repair():
            return f"repaired the history: {entry.evidence}"
        case Withdrawal():
            return f"took {len(entry.parts)} parts out of the context, as {entry.reason}: {entry.evidence}".rstrip(": ")
        case Interruption():
            return f"the run was {entry.cause}"
        case Prefix(reason=str(reason)):
            return f"new prefix: {reason}"
    return None


def _lines(blocks: Iterable[Json]) -> Iterator[str]:
    for block in blocks:
        match block:
            case {"type": "text", "text": text} | {"type": "compaction", "content": str(text)}:
                yield text
            case {"type": "document", "source": {"type": "text", "data": text}}:
                yield f"[document] {text}"
            case {"source": {"content": list(inner)}} | {
                "type": "search_result" | "mcp_tool_result",
                "content": list(inner),
            }:
                yield from _lines(inner)
            case {"id": call_id, "name": name, "input": arguments}:
                yield f"[call {call_id}] {name} {to_text(arguments)}"
            case {"type": kind} if kind not in THINKING:
                yield f"[{kind}]"
