"""The prompt cache and its bill.

Only a breakpoint writes, and only what an earlier request wrote can be read. Where the API's documentation
is silent, the dearer reading is taken: a one-hour breakpoint can't read a five-minute entry.
"""

from collections import ChainMap
from dataclasses import dataclass
from itertools import accumulate, pairwise

from warmloop.testing.api.blocks import THINKING, Block
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import LONG, ApiError, Json, digest, read_marker

LOOKBACK = 20


@dataclass(frozen=True, slots=True)
class Entry:
    """A cached prefix."""

    ttl: int
    expires: float


def breakpoints(prompt: Prompt) -> dict[int, int]:
    """The TTL at each marked position of the context."""
    marked = [(block, ttl) for block in prompt.prefix + prompt.history for ttl in block.markers]
    points = {i: block.markers[-1] for i, block in enumerate(prompt.context) if block.markers}
    for ttl in read_marker(prompt.body, ""):
        last = max((i for i, block in enumerate(prompt.context) if block.type not in THINKING), default=0)
        if last not in points or len(marked) == 4:
            marked.append((prompt.context[last], ttl))
        if points.setdefault(last, ttl) != ttl:
            raise ApiError("cache_control: the top-level ttl differs from the ttl of the last block")
    if len(marked) > 4:
        raise ApiError(f"A maximum of 4 blocks with cache_control may be provided. Found {len(marked)}.")
    for (_, earlier), (block, later) in pairwise(marked):
        if later > earlier:
            raise ApiError(
                f"{prompt.locate(block)}.cache_control.ttl: a ttl='1h' cache_control block must not come "
                "after a ttl='5m' cache_control block"
            )
    return points


class CacheAccess:
    """One request's reads and writes. Other requests see its writes only after `publish`."""

    def __init__(self, entries: dict[int, Entry], now: float) -> None:
        self._shared = entries
        self._written: dict[int, Entry] = {}
        self._entries = ChainMap(self._written, entries)
        self._now = now

    def publish(self) -> None:
        self._shared.update(self._written)

    def usage(self, prompt: Prompt, points: dict[int, int]) -> Json:
        """The input side of one sampling iteration's usage."""
        keys = _keys(prompt) if points else []
        sizes = list(accumulate((block.tokens for block in prompt.context), initial=prompt.hidden_tokens))[1:]
        points = {at: ttl for at, ttl in sorted(points.items()) if sizes[at] >= prompt.model.minimum}
        hits = {self._look_back(prompt.context, keys, at, ttl) for at, ttl in points.items()} - {-1}
        for at in hits:
            self._keep(keys[at], self._entries[keys[at]].ttl)
        hit = max(hits, default=-1)
        for at, ttl in points.items():
            if at not in hits:
                self._keep(keys[at], ttl if at > hit else min(ttl, self._entries[keys[hit]].ttl))
        read = sizes[hit] if hits else 0
        long = max([read, *(sizes[at] for at, ttl in points.items() if ttl == LONG)])
        cached = max([read, *(sizes[at] for at in points)])
        return {
            "input_tokens": prompt.tokens - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
            "cache_creation": {
                "ephemeral_5m_input_tokens": cached - long,
                "ephemeral_1h_input_tokens": long - read,
            },
        }

    def _keep(self, key: int, ttl: int) -> None:
        self._written[key] = Entry(ttl, self._now + ttl)

    def _look_back(self, blocks: list[Block], keys: list[int], start: int, ttl: int) -> int:
        """The nearest position that a breakpoint can read, or -1."""
        positions = 0
        for at in range(start, -1, -1):
            entry = self._entries.get(keys[at])
            if entry and entry.expires > self._now and entry.ttl >= ttl:
                return at
            in_run = blocks[at].type in ("tool_use", "tool_result") and blocks[at - 1].type == blocks[at].type
            positions += not in_run
            if positions == LOOKBACK:
                break
        return -1


def _keys(prompt: Prompt) -> list[int]:
    """A cumulative hash for each block. Each parameter is mixed in where a change to it loses the cache."""
    blocks, tools, prefix = prompt.context, len(prompt.tools.resident), len(prompt.prefix)
    sections = (
        (blocks[:tools], digest(prompt.model.name, bool(prompt.tools.deferred), prompt.output_format)),
        (blocks[tools:prefix], digest(prompt.body.get("speed") or "standard")),
        (
            blocks[prefix:],
            digest(prompt.settings, any(media.type == "image" for block in blocks for media in block.media)),
        ),
    )
    key, keys = 0, []
    for section, salt in sections:
        key = hash((key, salt))
        for block in section:
            key = hash((key, block.exact))
            keys.append(key)
    return keys
