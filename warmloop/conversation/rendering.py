"""A request is a pure function of the log, and extends the one before it unless the log holds a rewrite.

Each block is encoded once, together with the punctuation before it, so a request costs one join however long the
conversation is. Cache markers are spliced in at that point, and are never part of what is kept.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

from warmloop.conversation.blocks import (
    CALL_TOOL_NAME,
    SEARCH_TOOL_NAME,
    THINKING,
    UNNAMED,
    block_tokens,
    is_from_container,
    is_server_search,
    notice,
    text_block,
    unique,
)
from warmloop.conversation.context import Item, Round
from warmloop.conversation.encoding import BYTES_PER_TOKEN, Json, digest, to_bytes, to_text
from warmloop.conversation.entries import (
    Answer,
    Discovery,
    Note,
    Prefix,
    Preload,
    Prompt,
    Reply,
    Summary,
    Ttl,
    defers,
)
from warmloop.conversation.state import State

_MARKERS: dict[Ttl, bytes] = {
    "5m": b',"cache_control":{"type":"ephemeral"}}',
    "1h": b',"cache_control":{"type":"ephemeral","ttl":"1h"}}',
}
_ILLEGAL = re.compile(r"[^a-zA-Z0-9_-]")
_LONGEST_NAME = 128
_SAFE_LOOKBACK = 10  # the API looks 20 blocks back from a marker, but doesn't say how it counts nested ones
_LEAST_SETTLED_TOKENS = 1_000
_QUOTE = "<earlier_message_from_user>\n{}\n</earlier_message_from_user>"
_SUMMARY = "This conversation began earlier. Here is your summary of it so far.\n\n<earlier>\n{}\n</earlier>"


def render(state: State) -> "Rendering":
    """Return the state's rendering, brought up to date. Only a rewrite makes it start over."""
    rendering = state.once(Rendering, version=len(state.rewrites))
    if len(rendering.sizes) < len(state.context):
        rendering.catch_up(state.context)
    return rendering


def deferred(definition: Json) -> bytes:
    return to_bytes({**definition, "defer_loading": True})


class Rendering:
    def __init__(self, state: State) -> None:
        if state.prefix is None:
            raise ValueError("a log without a prefix has no rendering")
        self.referenced: dict[str, bytes] = {}
        """The deferred definitions that the messages refer to, by name, in the order of their discovery."""
        self.sizes: list[int] = []
        """The estimated tokens of each item of the context."""
        self._stale, self._set_aside, self._fills_thinking = state.stale, state.tools.set_aside, state.fills_thinking
        self._prefix: Prefix = state.prefix
        self._resident = {tool.get("name") for tool in self._prefix.tools}
        self._tools = [to_bytes(tool) for tool in self._prefix.tools]
        texts = (self._prefix.system, self._prefix.directory)
        self._system = [to_bytes(text_block(text)) for text in texts if text.strip()]
        self.prefix_tokens = round(sum(map(len, (*self._tools, *self._system))) / BYTES_PER_TOKEN)
        self.tokens = self.prefix_tokens
        """The estimated size of the whole request."""
        self.settled_tokens = self.prefix_tokens
        """How much of that the next clearing will leave in the cache."""

        self._blocks: list[bytes] = []
        self._role = ""
        self._tail = self._previous_tail = self._settled_tail = -1
        self._cleared_before: list[int] = list(state.cleared_before)
        self._before_prompt = 0, self._role, self._tail
        self._container_calls: set[str] = set()
        self._notes: list[Json] = []
        self._ids: set[str] = set()
        self._result_fields: dict[str, Json] = {}
        """By the id in the log, what a result has to repeat of its call."""

    def catch_up(self, context: Sequence[Item]) -> None:
        if self.sizes and isinstance(last := context[len(self.sizes) - 1].entry, Preload) and last.is_predicted:
            self._take_back_prompt()
        for index in range(len(self.sizes), len(context)):
            before = self.tokens
            if self._cleared_before and isinstance(context[index].entry, Reply):
                self._settle(context[index].position)
            self._add_item(context[index], stale=index < self._stale)
            self.sizes.append(self.tokens - before)

    def _settle(self, position: int) -> None:
        """Note where the last two clearings ended. The request after one reads what the one before it left."""
        while self._cleared_before and position >= self._cleared_before[0]:
            del self._cleared_before[0]
            if self.tokens - self.prefix_tokens < _LEAST_SETTLED_TOKENS:
                continue
            if self._cleared_before:
                self._previous_tail = self._tail
            else:
                self._settled_tail, self.settled_tokens = self._tail, self.tokens

    def _take_back_prompt(self) -> None:
        """A preload has gone before the last prompt, which no reply has followed."""
        length, self._role, self._tail = self._before_prompt
        del self._blocks[length:]
        self.tokens -= self.sizes.pop()

    @property
    def ends_with_input(self) -> bool:
        return self._role == "user"

    def contains(self, text: str) -> bool:
        encoded = to_bytes(text)[1:-1]
        return any(encoded in block for each in (self._tools, self.referenced.values(), self._blocks) for block in each)

    def body(
        self,
        fields: Json,
        ttl: Ttl | None,
        *,
        offered: Sequence[bytes] = (),
        aside: str | None = None,
        resend: bool = False,
        prefix_only: bool = False,
    ) -> bytes:
        """The bytes of a request, with markers at the prefix, at the tail and at one place between them.

        `offered` are further deferred definitions, for the API's search. A side request has either `aside`, user
        text that follows the context, or `resend`, which leaves out the reply to the last request. `prefix_only`
        is for one whose messages no later request will read.
        """
        tools, system = [*self._tools, *self.referenced.values(), *offered], self._system.copy()
        # Nothing will extend a request with an aside, so writing its tail to the cache would be a waste.
        tails = set() if prefix_only else {self._previous_tail} if aside else {self._middle(), self._tail}
        if resend and self._role == "assistant" and len(self.sizes) == self._stale:
            # There has been no request since a rewrite, and a turn left open would lack its thinking.
            resend, aside = False, "."
        blocks = self._blocks[: self._tail + 1] if resend else self._blocks.copy()
        if ttl:
            _mark(*((system, len(system) - 1) if system else (tools, self._last_resident())), ttl)
            for index in tails:
                _mark(blocks, index, ttl)
        if aside:
            blocks.append(self._opening("user", self._role if blocks else "") + to_bytes(text_block(aside)))
        parts = [to_bytes(self._fields(fields))[:-1]]
        for key, values in ((b"tools", tools), (b"system", system)):
            if values:
                parts += (b',"', key, b'":[', b",".join(values), b"]")
        return b"".join((*parts, b',"messages":[', *blocks, b"]}]}"))

    def _middle(self) -> int:
        """The previous tail, unless the tail's marker finds that. Gateways add markers, so the fourth stays free."""
        if self._settled_tail < 0 or self._tail - self._previous_tail > _SAFE_LOOKBACK:
            return self._previous_tail
        added = self._blocks[self._previous_tail + 1 : self._tail + 1]
        positions = sum(1 + block.count(b'"tool_reference"') for block in added)
        is_new = self._previous_tail < self._settled_tail
        return self._previous_tail if is_new or positions > _SAFE_LOOKBACK else self._settled_tail

    def _fields(self, fields: Mapping[str, object]) -> Json:
        merged: Json = {"model": self._prefix.model, **self._prefix.settings}
        for key, value in fields.items():
            merged[key] = {**merged[key], **value} if isinstance(value, dict) and key in merged else value
        return merged

    def _last_resident(self) -> int:
        resident = (index for index, tool in enumerate(self._prefix.tools) if not tool.get("defer_loading"))
        return max(resident, default=-1)

    @staticmethod
    def _opening(role: str, after: str) -> bytes:
        if role == after:
            return b","
        return b'%s{"role":"%s","content":[' % (b"]}," if after else b"", role.encode())

    def _add(self, role: str, blocks: Iterable[Json]) -> None:
        for block in blocks:
            encoded = to_bytes(block)
            self._blocks.append(self._opening(role, self._role) + encoded)
            self._role = role
            if block.get("tool_use_id") in self._container_calls:
                continue  # it goes to the container, and never into the prompt
            has_media = b'"source":' in encoded
            self.tokens += block_tokens(block) if has_media else round(len(encoded) / BYTES_PER_TOKEN)
            if role == "user":
                self._tail = len(self._blocks) - 1

    def _add_item(self, item: Item, stale: bool) -> None:
        match entry := item.entry:
            case Prompt():
                self._before_prompt = len(self._blocks), self._role, self._tail
                background = [text_block(entry.background)] if entry.background.strip() else []
                self._add("user", [*background, *entry.content])
            case Note():
                self._add("user", [text_block(entry.text)])
            case Summary():
                quotes = (_QUOTE.format(each) for each in entry.quotes if each)
                self._add("user", map(text_block, filter(None, [*quotes, _SUMMARY.format(entry.text), entry.note])))
            case Preload(is_predicted=True):
                self._add_prediction(entry)
            case Preload():
                self._add_search(entry.call_id, entry.found, entry.remark)
                self._add("user", [text_block(entry.note)])
            case Reply() if stale:
                self._add_search(f"toolu_search_{item.position}", entry.found)
                self._add_reply(filter(None, map(self._translated, entry.blocks)))
            case Reply():
                self._previous_tail = self._tail
                self._refer_to(self._showable(entry.found))
                self._add_reply(entry.blocks)
            case Round():
                self._add("user", [self._result(answer) for answer in entry.answers])
                if not entry.exclusive:
                    self._add("user", self._notes)
                    self._notes = []

    def _add_reply(self, blocks: Iterable[Json]) -> None:
        blocks = [self._legal_call(block) if block["type"] == "tool_use" else block for block in blocks]
        self._container_calls = {block["id"] for block in blocks if "id" in block and is_from_container(block)}
        kinds = {block["type"] for block in blocks}
        if self._fills_thinking and "tool_use" in kinds and kinds.isdisjoint(THINKING):
            blocks.insert(0, {"type": "thinking", "thinking": " ", "signature": ""})
        self._add("assistant", blocks)

    def _legal_call(self, call: Json) -> Json:
        """The call as the API takes it, whichever model wrote it. One that is legal keeps its bytes."""
        call_id, name = unique(_ILLEGAL.sub("_", call["id"]) or "call", self._ids.__contains__), call["name"]
        self._ids.add(call_id)
        toolset = {"toolset_name": call["toolset_name"]} if call.get("toolset_name") else {}
        self._result_fields[call["id"]] = {"tool_use_id": call_id, **toolset}
        if not name or len(name) > _LONGEST_NAME or _ILLEGAL.search(name):
            name = _ILLEGAL.sub("_", name[: _LONGEST_NAME // 2]) or UNNAMED
        return call | {"id": call_id, "name": name}

    def _translated(self, block: Json) -> Json | None:
        """A block from before a rewrite, as it can be sent now."""
        if block["type"] in THINKING or is_server_search(block):
            return None
        if block["type"] == "compaction" and "context_management" not in self._prefix.settings:
            return text_block(_SUMMARY.format(block["content"]))
        if block["type"] == "tool_use" and CALL_TOOL_NAME in self._resident:
            name = block["name"]
            if name not in self._resident and not is_from_container(block):
                wrapped = {"name": name, "arguments": block["input"]}
                return {"type": "tool_use", "id": block["id"], "name": CALL_TOOL_NAME, "input": wrapped}
        return block

    def _add_search(self, call_id: str, found: tuple[Discovery, ...], remark: str = "", query: str = "") -> None:
        names = [each.name for each in self._showable(found)]
        if names or remark:
            call = {"type": "tool_use", "id": call_id, "name": SEARCH_TOOL_NAME}
            self._add_reply([{**call, "input": {"query": query or " ".join(names) or "tools"}}])
            self._add("user", [self._result(Answer(call_id, (), found=found, remark=remark))])

    def _add_prediction(self, preload: Preload) -> None:
        """A finished exchange, so that the prompt follows no result, and opens a turn that owes no thinking."""
        if self._showable(preload.found) or preload.remark:
            self._add("user", [text_block("Load tools for my next message.")])
            self._add_search(preload.call_id, preload.found, preload.remark, query="likely tools")
            self._add("assistant", [text_block("Ready.")])

    def _result(self, answer: Answer) -> Json:
        content = list(answer.content if answer.shown is None else answer.shown)
        found = self._showable(answer.found)
        remark = [text_block(answer.remark)] if answer.remark else []
        if found and defers(self._prefix.delivery) and not answer.is_error:
            # A result holds references or text, never both. Only logs of version 1 have content here.
            self._notes += content
            found += [Discovery("", notice(f"note_{digest(answer.remark)[:8]}", answer.remark))] if remark else []
            content = [{"type": "tool_reference", "tool_name": each.name} for each in found]
            self._refer_to(found)
        elif found:
            content += [*remark, text_block(self._as_text(found))]
        else:
            names = [each.name for each in answer.found if each.name in self._resident]
            content = [
                *(content or [text_block(f"Already loaded: {', '.join(names)}" if names else "(nothing)")]),
                *remark,
            ]
        result: Json = {"type": "tool_result", **self._result_fields[answer.call_id], "content": content}
        return result | {"is_error": True} if answer.is_error else result

    def _showable(self, found: Iterable[Discovery]) -> list[Discovery]:
        return [each for each in found if each.name not in self._resident and each.tool not in self._set_aside]

    def _refer_to(self, found: Iterable[Discovery]) -> None:
        for each in found:
            encoded = self.referenced.setdefault(each.name, deferred(each.definition))
            self.tokens += round(len(encoded) / BYTES_PER_TOKEN)

    def _as_text(self, found: Iterable[Discovery]) -> str:
        lines = [to_text(each.definition) for each in found]
        if CALL_TOOL_NAME in self._resident:
            lines.append(f"Use {CALL_TOOL_NAME} with the name and the arguments.")
        return "\n".join(lines)


def _mark(encoded: list[bytes], index: int, ttl: Ttl) -> None:
    if index >= 0:
        encoded[index] = encoded[index][:-1] + _MARKERS[ttl]
