"""Comparing requests: whether one extends another, cache markers and unreferenced deferred tools aside."""

from dataclasses import dataclass
from os.path import commonprefix

from pydantic_core import to_json

from warmloop.testing.api.blocks import Block
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import Json


@dataclass(frozen=True)
class Divergence:
    """The first difference between a prompt and a later one."""

    part: str
    """One of "model", "tools", "system", "messages" and "settings"."""
    detail: str
    missed_tokens: int


@dataclass(frozen=True)
class Snapshot:
    """The parts of a prompt that a later one is compared with."""

    model: str
    settings: Json
    blocks: list[Block]

    @classmethod
    def of(cls, prompt: Prompt) -> "Snapshot":
        return cls(prompt.model.name, prompt.settings, prompt.prefix + prompt.history)

    def divergence(self, later: "Snapshot") -> Divergence | None:
        if self.model != later.model:
            return Divergence("model", f"the model went from {self.model} to {later.model}", self._tokens(0))
        for index, (old, new) in enumerate(zip(self.blocks, later.blocks, strict=False)):
            if old.exact != new.exact:
                roles = (old.role, new.role)
                part = "tools" if "tools" in roles else "system" if "prefix" in roles else "messages"
                return Divergence(part, f"{part} changed at block {index}: {_contrast(old, new)}", self._tokens(index))
        if len(later.blocks) < len(self.blocks):
            detail = f"the history shrank from {len(self.blocks)} blocks to {len(later.blocks)}"
            return Divergence("messages", detail, self._tokens(len(later.blocks)))
        for name, value in self.settings.items():
            if value != later.settings[name]:
                return Divergence("settings", f"{name} went from {value} to {later.settings[name]}", 0)
        return None

    def _tokens(self, start: int) -> int:
        return sum(block.tokens for block in self.blocks[start:])


class Diagnostics:
    """The API's own comparison of a request with the one that it names."""

    def __init__(self) -> None:
        self._snapshots: dict[str, Snapshot] = {}

    def report(self, asked: Json | None, message_id: str, snapshot: Snapshot) -> Json | None:
        self._snapshots[message_id] = snapshot
        previous = (asked or {}).get("previous_message_id")
        if previous is None:
            return None
        if previous not in self._snapshots:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        change = self._snapshots[previous].divergence(snapshot)
        if change is None:
            return None
        reason = {"type": f"{change.part}_changed", "cache_missed_input_tokens": change.missed_tokens}
        return {"cache_miss_reason": {"type": "unavailable"} if change.part == "settings" else reason}


def _contrast(old: Block, new: Block) -> str:
    was, now = (to_json({k: v for k, v in b.data.items() if k != "cache_control"}).decode() for b in (old, new))
    if was == now and old.role == new.role:
        return f"the definition of a tool referenced there ({', '.join(old.references)})"
    start = max(len(commonprefix([was, now])) - 60, 0)  # noqa: RUF071 (these are not paths)
    return f"{old.role} {was[start : start + 160]} became {new.role} {now[start : start + 160]}"
