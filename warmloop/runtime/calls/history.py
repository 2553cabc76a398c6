"""Answering `search_history`. Each record is indexed once, by the first search that follows it."""

import threading
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from warmloop.conversation.archive import Record
from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json, estimate_tokens
from warmloop.conversation.state import State
from warmloop.runtime.calls.results import Excerpts, head, text_of_record
from warmloop.tools.threads import in_thread
from warmloop.tools.tool import Content

if TYPE_CHECKING:
    from warmloop.tools.search.passages import Passages

_STEP, _LENGTH = 400, 480  # characters; passages overlap, so that an id is whole in one of them
_HITS, _HITS_IN_A_RECORD = 8, 3
_LONGEST_QUERY = 1_000
_SPEAKERS = {"prompt": "the user", "background": "the application", "reply": "you"}


async def search_history(state: State, query: str, limit: int) -> Content:
    """The best excerpts, within `limit` tokens."""
    index, records = state.once(_Index, limit, version=state.archive.version), state.archive.records.copy()
    blocks: list[Json] = []
    sources, room = [], limit
    for key, offset, text in await in_thread(index.search, records, query[:_LONGEST_QUERY], abandon_on_cancel=True):
        excerpt = f'[id "{key}", offset {offset}, from {_origin(records[key])}] {text}'
        if (room := room - estimate_tokens(excerpt)) >= 0 or not blocks:
            blocks.append(text_block(head(excerpt, limit)))
            sources.append(key)
    return Excerpts(blocks or [text_block("Nothing in this conversation matches.")], sources=tuple(sources))


def _origin(record: Record) -> str:
    return "the user, who then cancelled it" if record.is_cancelled else _SPEAKERS.get(record.kind, record.tool)


class _Index:
    def __init__(self, _: State, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._records_read = 0
        self._places: list[tuple[str, int]] = []
        """The id and the offset of each passage."""

    @cached_property
    def _passages(self) -> "Passages":
        from warmloop.tools.search.passages import Passages  # numpy is slow to import

        return Passages()

    def search(self, records: Mapping[str, Record], query: str) -> list[tuple[str, int, str]]:
        with self._lock:
            self._passages.extend(self._new_passages(records))
            hits: list[tuple[str, int, str]] = []
            for number in self._passages.search(query):
                key, offset = self._places[number]
                taken = [at for other, at, _ in hits if other == key]
                if key in records and len(taken) < _HITS_IN_A_RECORD and all(abs(offset - at) > _STEP for at in taken):
                    hits.append((key, offset, self._passages.texts[number]))
                if len(hits) == _HITS:
                    break
            return hits

    def _new_passages(self, records: Mapping[str, Record]) -> Iterator[str]:
        for key, record in islice(records.items(), self._records_read, None):
            text = text_of_record(record, self._limit)
            self._records_read += 1
            for offset in range(0, max(len(text) - (_LENGTH - _STEP), bool(text)), _STEP):
                self._places.append((key, offset))
                yield text[offset : offset + _LENGTH]
