"""A request as the model reads it: resident tools, then system, then messages, as one run of blocks.

Each reference is expanded where it stands. A deferred tool that nothing refers to leaves no trace.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from warmloop.testing.api.blocks import THINKING, Block, Message, as_blocks, read_block, read_message
from warmloop.testing.api.media import Media
from warmloop.testing.api.models import Model
from warmloop.testing.api.toolset import Toolset, read_tool, read_toolset
from warmloop.testing.api.wire import ApiError, Json

DEFERRAL_PROMPT_TOKENS = 93


@dataclass(frozen=True)
class Prompt:
    """A parsed request."""

    body: Json
    model: Model
    tools: Toolset
    system: tuple[Block, ...]
    messages: tuple[Message, ...]

    @cached_property
    def prefix(self) -> list[Block]:
        return [*self.tools.resident, *self.system]

    @cached_property
    def history(self) -> list[Block]:
        """The blocks of all messages."""
        blocks = (block for message in self.messages for block in message.blocks)
        return [self._expand(block) if block.references or block.media else block for block in blocks]

    @cached_property
    def media(self) -> dict[str, Media]:
        """Every image and document, by its path."""
        placed = ((index, block) for index, message in enumerate(self.messages) for block in message.blocks)
        return {f"messages.{index}.{media.path}": media for index, block in placed for media in block.media}

    def definition(self, name: str) -> Block | None:
        return self.tools.by_name.get(name) or self._inline.get(name)

    @cached_property
    def _inline(self) -> dict[str, Block]:
        additions = (b.data["tool"] for m in self.messages for b in m.blocks if b.type == "tool_addition")
        tools = (read_tool(to_json(tool["definition"])) for tool in additions if "definition" in tool)
        return {tool.data.get("name", ""): tool for tool in tools}

    @cached_property
    def context(self) -> list[Block]:
        """What the model sees and the bill counts."""
        blocks = self.history
        summaries = [i for i, block in enumerate(blocks) if block.type == "compaction" and block.data.get("content")]
        blocks = blocks[summaries[-1] :] if summaries else blocks
        if self.model.version <= 4.5 and self.model.family != "opus":
            asked = max((i for i, b in enumerate(blocks) if b.role == "user" and b.type != "tool_result"), default=0)
            blocks = [block for i, block in enumerate(blocks) if i > asked or block.type not in THINKING]
        hidden = self._cleared() | self._called_from_code()
        if hidden:
            blocks = [replace(block, tokens=0) if id(block) in hidden else block for block in blocks]
        return self.prefix + blocks

    @property
    def hidden_tokens(self) -> int:
        """The text that the API adds in front of tools."""
        tools = self.tools
        return self.model.tool_prompt_tokens * bool(tools.resident) + DEFERRAL_PROMPT_TOKENS * bool(tools.deferred)

    @cached_property
    def tokens(self) -> int:
        return self.hidden_tokens + sum(block.tokens for block in self.context)

    @cached_property
    def settings(self) -> Json:
        """The parameters that the cache of the messages depends on, with their defaults filled in."""
        return {
            "tool_choice": {"type": "auto", "disable_parallel_tool_use": False} | self.body.get("tool_choice", {}),
            "thinking": {k: v for k, v in sorted(self.body.get("thinking", {}).items()) if k != "block_binding"},
            "effort": self.body.get("output_config", {}).get("effort") or "high",
        }

    @property
    def output_format(self) -> Json | None:
        config: dict[str, Json] = self.body.get("output_config", {})
        return config.get("format")

    @property
    def edits(self) -> list[Json]:
        """What `context_management` asks for."""
        management: dict[str, list[Json]] = self.body.get("context_management") or {}
        return management.get("edits", [])

    @cached_property
    def tail(self) -> list[Block]:
        """What the client has added since the model last spoke."""
        start = len(self.history)
        while start and self.history[start - 1].role != "assistant":
            start -= 1
        return self.history[start:]

    def after(self, content: list[Json]) -> "Prompt":
        """The prompt that the model reads part of the way through its reply."""
        if not content:
            return self
        return replace(self, messages=(*self.messages, read_message({"role": "assistant", "content": content})))

    def without(self, blocks: list[Block]) -> "Prompt":
        if not blocks:
            return self
        gone = {block.exact for block in blocks}
        kept = (replace(m, blocks=tuple(b for b in m.blocks if b.exact not in gone)) for m in self.messages)
        return replace(self, messages=tuple(kept))

    def locate(self, block: Block) -> str:
        """A block's path, for an error message."""
        for i, message in enumerate(self.messages):
            for j, candidate in enumerate(message.blocks):
                if candidate.data is block.data:
                    return f"messages.{i}.content.{j}"
        if block in self.system:
            return f"system.{self.system.index(block)}"
        return f"tools.{list(self.tools.by_name.values()).index(block)}"

    def _expand(self, block: Block) -> Block:
        """The block with the cost of its media, or of the definitions that it refers to."""
        if block.media:
            return replace(block, tokens=block.tokens + sum(media.tokens(self.model) for media in block.media))
        definitions = list(filter(None, map(self.definition, block.references)))
        tokens = sum(definition.tokens for definition in definitions)
        return replace(
            block,
            tokens=block.tokens + tokens,
            tool_tokens=tokens,
            exact=hash((block.exact, *(definition.exact for definition in definitions))),
            loose=hash((block.loose, *(definition.loose for definition in definitions))),
        )

    def _cleared(self) -> set[int]:
        """The ids of system blocks whose `clear_at` has passed, and which cost nothing."""
        passing = [i for i, message in enumerate(self.messages) if message.data.get("clear_at")]
        lapsed = [i for i in passing if any(message.role == "user" for message in self.messages[i:])]
        return {id(block) for i in lapsed for block in self.messages[i].blocks}

    def _called_from_code(self) -> set[int]:
        """The ids of code execution's calls and their results, which never enter the context."""
        calls = {block.data["id"]: block for block in self.history if is_from_code(block)}
        results = [block for block in self.history if calls and block.data.get("tool_use_id") in calls]
        return {id(block) for block in (*calls.values(), *results)}


def is_from_code(block: Block) -> bool:
    return block.type == "tool_use" and block.data.get("caller", {}).get("type", "direct") != "direct"


class PromptParser:
    """Parses bodies into prompts, and caches each message so that a long history is cheap to parse again."""

    def __init__(self) -> None:
        self._messages: dict[bytes, Message] = {}
        self._tools = (b"[]", read_toolset([]))

    def read(self, body: Json, model: Model) -> Prompt:
        tools = to_json(body.get("tools", []))
        if tools != self._tools[0]:
            self._tools = (tools, read_toolset(body.get("tools", [])))
        toolset = self._tools[1]
        system = as_blocks(body.get("system") or None)
        prefix = tuple(read_block("prefix", block, f"system.{index}") for index, block in enumerate(system))
        messages = tuple(self._message(index, data) for index, data in enumerate(body["messages"]))
        # Requests are kept, so they share what they have in common instead of each holding a copy.
        shared = body | {"messages": [message.data for message in messages]}
        if "tools" in body:
            shared["tools"] = [tool.data for tool in toolset.by_name.values()]
        return Prompt(shared, model, toolset, prefix, messages)

    def _message(self, index: int, data: Any) -> Message:
        key = to_json(data)
        message = self._messages.get(key)
        if message is None:
            try:
                message = self._messages[key] = read_message(data)
            except ApiError as error:
                raise ApiError(f"messages.{index}.{error.message}") from None
        return message
