"""Thinking signatures: each binds a block to everything before it, and to the thinking block before it.

A signature that another emulator or the real API issued can't be checked, and passes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from warmloop.testing.api.blocks import THINKING, THOUGHT, Block
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.wire import ApiError, Json

# A real signature holds the thinking, encrypted and in base64.
SIGNATURE_LENGTH = len(THOUGHT) * 4 // 3


class SignatureError(ApiError):
    """A rejection that removing all thinking would avoid."""


@dataclass(frozen=True, slots=True)
class Binding:
    """What a signature is bound to: the model, the blocks before it and the previous signature."""

    model: str
    before: int
    previous: str | None


class Signatures:
    """Issues thinking blocks, and checks them when they come back."""

    def __init__(self) -> None:
        self._bindings: dict[str, Binding] = {}
        self._texts: dict[str, str] = {}
        self._thought_before: dict[str, str] = {}

    def think(self, prompt: Prompt, block_id: str, content: list[Json]) -> Json:
        """A signed block to put in front of `content`. From 4.7 on, it has text only if `display` asks for it."""
        signature = block_id.ljust(SIGNATURE_LENGTH, "A")
        display = prompt.body.get("thinking", {}).get("display")
        is_omitted = display == "omitted" if display else prompt.model.version >= 4.7
        self._texts[signature] = "" if is_omitted else THOUGHT
        *_, (_, self._bindings[signature]) = _bindings(prompt)
        self._thought_before |= {block["id"]: signature for block in content if block["type"] == "tool_use"}
        return {"type": "thinking", "thinking": self._texts[signature], "signature": signature}

    def check(self, prompt: Prompt) -> list[Block]:
        """Reject stale thinking, or return it if the request asks for it to be dropped."""
        if not self._bindings:
            return []
        controls = prompt.body.get("thinking", {}).get("block_binding") or {}
        stale: list[Block] = []
        for block, found in _bindings(prompt):
            issued = self._bindings.get(block.data.get("signature", "")) if block else None
            if block is None or issued is None or issued.model != found.model:
                continue  # Another model's thinking is dropped without an error.
            if block.data["thinking"] != self._texts[block.data["signature"]]:
                raise SignatureError(
                    f"{prompt.locate(block)}: `thinking` or `redacted_thinking` blocks in the latest "
                    "assistant message cannot be modified."
                )
            moved = issued.before != found.before or found.previous not in (None, issued.previous)
            if prompt.model.binds_thinking and (moved or stale):
                stale.append(block)
        if stale and controls.get("prefix_mismatch_behavior") != "drop_block":
            raise SignatureError(
                f"{prompt.locate(stale[0])}: Invalid `signature` in `thinking` block. The block is bound "
                "to a different conversation. Remove the block, or set "
                '`thinking.block_binding.prefix_mismatch_behavior` to "drop_block".'
            )
        self._check_open_turn(prompt)
        return stale

    def _check_open_turn(self, prompt: Prompt) -> None:
        is_open = {block.type for block in prompt.tail} == {"tool_result"}
        if not is_open or prompt.settings["thinking"].get("type") == "disabled":
            return
        signature = self._thought_before.get(prompt.tail[0].data["tool_use_id"])
        if signature is None or self._bindings[signature].model != prompt.model.name:
            return
        if not any(block.data.get("signature") == signature for block in reversed(prompt.history)):
            raise ApiError(
                "messages: Expected `thinking` or `redacted_thinking`, but found `tool_use`. The `assistant` "
                "message of an open tool turn must start with its thinking block."
            )


def _bindings(prompt: Prompt) -> Iterator[tuple[Block | None, Binding]]:
    """Each thinking block with its binding in this prompt, and then None with the binding for a new block."""
    before, previous = 0, None
    for block in prompt.context:
        if block.type in THINKING:
            yield block, Binding(prompt.model.name, before, previous)
            previous = block.data.get("signature")
        else:
            before = hash((before, block.loose))
    yield None, Binding(prompt.model.name, before, previous)
