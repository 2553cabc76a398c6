"""The items of a context, which is the part of a log that the model sees, and the edits that repair them."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from warmloop.conversation.blocks import without_media
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Answer, Entry, Note, Preload, Prompt, Reply, Summary

CLOSE_TURN = Note("Go on from here.")
"""An open turn needs its thinking, which a rewrite has to drop. Text from the user closes the turn."""
CALL_FIELDS = ("type", "id", "name", "input", "caller", "toolset_name")

_NEEDED_FIELDS = {"text": ("type", "text"), "tool_use": CALL_FIELDS}


@dataclass(frozen=True, slots=True)
class Round:
    answers: tuple[Answer, ...]
    exclusive: bool
    """A server call was open, so the API takes nothing after these results."""


ContextEntry: TypeAlias = Prompt | Note | Reply | Round | Preload | Summary


class Item(NamedTuple):
    position: int
    """In the log, of the entry that gave rise to it."""
    entry: ContextEntry

    @property
    def entries(self) -> Sequence[Entry]:
        return self.entry.answers if isinstance(self.entry, Round) else [self.entry]


def text_only(entry: ContextEntry) -> ContextEntry:
    """The same input, with a remark in the place of each block that isn't text."""
    match entry:
        case Prompt():
            return replace(entry, content=without_media(entry.content))
        case Round():
            answers = (
                replace(each, content=without_media(each.content), shown=each.shown and without_media(each.shown))
                for each in entry.answers
            )
            return replace(entry, answers=tuple(answers))
    return entry


def with_blocks(reply: Reply, blocks: Iterable[Json]) -> Reply:
    return replace(reply, message={**reply.message, "content": list(blocks)}, unfinished=(), mended=(), input_errors=())


def without_server_calls(context: Iterable[Item], ids: Container[str]) -> list[Item]:
    """The context without some of the API's own calls. What their scripts called passes for direct calls."""

    def edit(block: Json) -> Json | None:
        if block.get("id") in ids or block.get("tool_use_id") in ids:
            return None
        return {
            key: value for key, value in block.items() if key != "caller" or (value or {}).get("tool_id") not in ids
        }

    return _edit_replies(context, edit)


def without_extras(context: Iterable[Item]) -> list[Item]:
    """The context without the fields that another endpoint added to text and calls, and without citations."""

    def edit(block: Json) -> Json:
        needed = _NEEDED_FIELDS.get(block["type"])
        return {key: value for key, value in block.items() if key in needed and value is not None} if needed else block

    return _edit_replies(context, edit)


def _edit_replies(context: Iterable[Item], edit: Callable[[Json], Json | None]) -> list[Item]:
    def edited(item: Item) -> Item:
        if not isinstance(reply := item.entry, Reply):
            return item
        blocks = list(filter(None, map(edit, reply.blocks)))
        return item if blocks == reply.blocks else Item(item.position, with_blocks(reply, blocks))

    return list(map(edited, context))
