"""Taking things out of a context so that it stays legal. What leaves is never reworded, and the log keeps it.

A *part* is a block of a prompt, a reply or a result, a summary, or a schema that came with one of them. Stored
withdrawals name parts by number, so the order in which `_blocks` gives them belongs to the format.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from warmloop.conversation.blocks import THINKING, UNNAMED, is_server_search, text_block
from warmloop.conversation.context import (
    CALL_FIELDS,
    CLOSE_TURN,
    ContextEntry,
    Item,
    Round,
    with_blocks,
    without_server_calls,
)
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Answer, Note, Part, Preload, Prompt, Reply, Summary

_SCHEMA = "schema"
_NO_ARGUMENTS = "The arguments of this call are left out."
_CUT = "The call was made, though not all of its result can be shown."


def parts_of(context: Sequence[Item]) -> dict[Part, Json]:
    """Each part with its block, oldest first. The result of one of the API's own calls goes with that call."""
    parts = {Part(item.position, n): block for item in context for n, block in enumerate(_blocks(item.entry))}
    calls = {block.get("id") for block in parts.values()} - {None}
    return {
        part: block
        for part, block in parts.items()
        if not (block["type"] in THINKING or is_server_search(block) or block.get("tool_use_id") in calls)
    }


def tool_of(block: Json) -> str | None:
    """The id of the tool, if a part's block stands for its schema."""
    return block["tool"] if block["type"] == _SCHEMA else None


def is_cut(answer: Answer) -> bool:
    """Whether some of a result has been withdrawn."""
    return _CUT in answer.remark


def without(context: Sequence[Item], gone: Container[Part], note: str | None, names: Container[str]) -> list[Item]:
    """The context with `note` in the place of some parts. `names` are those of tools that really exist.

    A call keeps its id, for its result to refer to. With no note, it goes once its result has gone too.
    """
    items: list[Item] = []
    for item in context:
        blocks = _blocks(item.entry)
        kept = [None if Part(item.position, n) in gone else block for n, block in enumerate(blocks)]
        is_whole = all(kept)
        items.append(item if is_whole else Item(item.position, _rebuilt(item.entry, iter(kept), note, names)))
        if isinstance(item.entry, Round):
            _settle_calls(items, _gone_ids(context[len(items) - 2 : len(items) - 1], gone), note)
    server_calls = _gone_ids(context, gone, ("server_tool_use", "mcp_tool_use"))
    return without_server_calls(items, server_calls) if server_calls else items


def _blocks(entry: ContextEntry | Answer) -> list[Json]:
    match entry:
        case Prompt():
            return [*_texts(entry.background), *entry.content]
        case Note():
            return _texts(entry.text) if entry != CLOSE_TURN else []
        case Summary():
            return [block for text in (entry.text, *entry.quotes, entry.note) for block in _texts(text)]
        case Round():
            return [block for answer in entry.answers for block in _blocks(answer)]
        case Reply():
            own = entry.blocks
        case Answer():
            own = [*(entry.content if entry.shown is None else entry.shown), *_texts(entry.remark)]
        case Preload():
            own = _texts(entry.remark)
    return [*own, *({**each.definition, "type": _SCHEMA, "tool": each.tool} for each in entry.found)]


def _texts(text: str | None) -> list[Json]:
    return [text_block(text)] if text and text.strip() else []


def _rebuilt(entry: Any, kept: Iterator[Json | None], note: str | None, names: Container[str]) -> Any:
    """The entry without the blocks for which `kept`, which follows `_blocks`, gives `None`."""

    def text(old: str) -> str:
        return old if not _texts(old) or next(kept) else note or ""

    def blocks(old: Iterable[Json]) -> tuple[Json, ...]:
        new: list[Json] = []
        for block in old:
            if next(kept):
                new.append(block)
            elif block["type"] == "tool_use":
                name = block["name"] if block["name"] in names or block.get("toolset_name") else UNNAMED
                new.append({key: block[key] for key in block if key in CALL_FIELDS} | {"name": name, "input": {}})
            elif new[-1:] != _texts(note):
                new += _texts(note)
        return tuple(new)

    new: Any
    match entry:
        case Prompt():
            return replace(entry, background=text(entry.background), content=blocks(entry.content))
        case Note() | Summary():
            new = replace(entry, text=text(entry.text))
            is_note = isinstance(entry, Note)
            return new if is_note else replace(new, quotes=tuple(map(text, new.quotes)), note=text(new.note))
        case Round():
            return replace(entry, answers=tuple(_rebuilt(each, kept, note, names) for each in entry.answers))
        case Reply():
            new = with_blocks(entry, blocks(entry.blocks))
        case Answer():
            content = blocks(entry.content if entry.shown is None else entry.shown)
            new = _cut(entry, content, text(entry.remark), is_noted=bool(note))
        case _:
            new = replace(entry, remark=text(entry.remark))
    found = tuple(each for each in entry.found if next(kept))
    is_left_empty = isinstance(new, Answer) and entry.found and not (found or new.content)
    return replace(new, found=found, **({"content": tuple(_texts(note))} if is_left_empty else {}))


def _cut(answer: Answer, content: tuple[Json, ...], remark: str, *, is_noted: bool) -> Answer:
    """A model that took a missing result for a failure would make the call again."""
    is_changed = content != (answer.content if answer.shown is None else answer.shown)
    if is_noted and is_changed and _CUT not in remark:
        remark = f"{remark} {_CUT}".strip()
    return replace(answer, content=content, shown=None, remark=remark)


def _gone_ids(items: Iterable[Item], gone: Container[Part], kinds: Container[str] = ("tool_use",)) -> set[str]:
    replies = ((item.position, item.entry) for item in items if isinstance(item.entry, Reply))
    numbered = ((Part(position, n), block) for position, reply in replies for n, block in enumerate(reply.blocks))
    return {block.get("id", "") for part, block in numbered if part in gone and block["type"] in kinds}


def _settle_calls(items: list[Item], ids: set[str], note: str | None) -> None:
    """Bring the last two items, a reply and its round, into line, where the reply has lost these calls."""
    if not ids:
        return
    (asked, reply), (answered, results) = items[-2:]
    assert isinstance(reply, Reply)
    assert isinstance(results, Round)
    if note:
        answers = [
            replace(a, remark=f"{a.remark} {_NO_ARGUMENTS}".strip()) if a.call_id in ids else a for a in results.answers
        ]
    else:
        ids = ids - {answer.call_id for answer in results.answers if _blocks(answer)}
        answers = [answer for answer in results.answers if answer.call_id not in ids]
        items[-2] = Item(asked, with_blocks(reply, (block for block in reply.blocks if block.get("id") not in ids)))
    items[-1] = Item(answered, replace(results, answers=tuple(answers)))
