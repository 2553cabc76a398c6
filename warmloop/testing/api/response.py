"""One response: the server's loop of sampling, compacting and searching, with each iteration billed."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from warmloop.testing.api.blocks import after_fallback, as_blocks, resendable, text_of, thinking_text
from warmloop.testing.api.cache import CacheAccess, breakpoints
from warmloop.testing.api.calls import open_server_calls
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.search import INPUTS, run_search
from warmloop.testing.api.validation import compaction_trigger
from warmloop.testing.api.wire import BYTES_PER_TOKEN, SHORT, Json, count_tokens
from warmloop.testing.script.player import Player, Sample, ask
from warmloop.testing.script.steps import Say, Step
from warmloop.testing.script.turn import Turn

MAX_ITERATIONS = 10
COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
SUMMARY_REQUEST = re.compile(r"<summary>\s*</summary>")
SUMMARY_FILLER = "The user's requests so far were carried out with the tools, and their results were noted. "

Summary = Step | Callable[[Turn], Step] | None


def asks_for_summary(prompt: Prompt) -> bool:
    texts = [text_of(block.data) for block in prompt.tail if block.type == "text"]
    return bool(texts and SUMMARY_REQUEST.search(texts[-1]))


def _whole_iteration(given: Json) -> Json:
    """A script's entry of `usage.iterations`, with zeros for the counts that it leaves out."""
    written = {"ephemeral_5m_input_tokens": given.get("cache_creation_input_tokens", 0), "ephemeral_1h_input_tokens": 0}
    return {"type": "advisor_message", **dict.fromkeys(COUNTS, 0), "cache_creation": written} | given


@dataclass
class Response:
    """A response as it is written, one sampling iteration at a time."""

    prompt: Prompt
    player: Player
    cache: CacheAccess
    new_id: Callable[[str], str]
    think: Callable[[list[Json], list[Json]], Json] | None
    """Signs a thinking block between what is written and what is coming, if the model thinks."""
    summary: Summary
    service: Json
    """The fields of usage that say how the request was served, such as `speed`."""

    content: list[Json] = field(default_factory=list)
    iterations: list[Json] = field(default_factory=list)
    last: Sample = field(default_factory=lambda: Sample([]))
    summaries: list[str] = field(default_factory=list)
    played: bool = False
    """Whether a step of the script was played."""

    def write(self, *, silent_after_results: bool) -> None:
        """Produce the content. With `silent_after_results`, there is none if user text follows tool results."""
        limit = self.prompt.body["max_tokens"]
        if limit <= 1:
            self._add(self.prompt, Sample([{"type": "text", "text": "I"}][:limit], "max_tokens"), think=False)
        elif asks_for_summary(self.prompt):
            self._add(self.prompt, self._summarise(self.prompt))
        elif silent_after_results and {b.type for b in self.prompt.tail if b.role == "user"} >= {"tool_result", "text"}:
            self._add(self.prompt, Sample([]))
        else:
            self._run_searches([block.data for block in open_server_calls(self.prompt)])
            self._loop()

    def message(self) -> Json:
        refusal = {"type": "refusal", "category": None, "explanation": None}
        message = {
            "id": self.new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self.prompt.model.name,
            "content": self.content,
            "stop_reason": self.stop_reason,
            "stop_sequence": None,
            "stop_details": refusal if self.stop_reason == "refusal" else None,
            "usage": self.usage,
        }
        if self.prompt.body.get("context_management"):
            message["context_management"] = {"applied_edits": []}
        return message | self.last.fields

    @property
    def stop_reason(self) -> str:
        calls = any(block["type"] == "tool_use" for block in resendable(self.last.content))
        return self.last.stop_reason or ("tool_use" if calls else "end_turn")

    @property
    def usage(self) -> Json:
        """The top-level counts add up the iterations, and leave out compaction and other models."""
        counted = [usage for usage in self.iterations if usage["type"] == "message" and "model" not in usage]
        usage: Json = {name: sum(each[name] for each in counted) for name in COUNTS}
        buckets = self.iterations[0]["cache_creation"]
        usage["cache_creation"] = {name: sum(each["cache_creation"][name] for each in counted) for name in buckets}
        searches = sum((b["type"], b.get("name")) == ("server_tool_use", "web_search") for b in self.content)
        if searches:
            usage["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
        if self._edit or len(counted) < len(self.iterations):
            usage["iterations"] = self.iterations
        return usage | self.service

    @property
    def _edit(self) -> Json | None:
        return next((edit for edit in self.prompt.edits if edit["type"] == "compact_20260112"), None)

    def _loop(self) -> None:
        for _ in range(MAX_ITERATIONS):
            prompt = self.prompt.after(self.content)
            edit = self._edit
            if edit and prompt.tokens > compaction_trigger(edit) and not open_server_calls(prompt):
                self._compact(prompt)
                if edit.get("pause_after_compaction"):
                    return
                prompt = self.prompt.after(self.content)
            self.played = True
            sample = self.player.next(prompt)
            self._add(prompt, sample)
            searches = [block for block in sample.content if block.get("id") in sample.search_errors]
            if sample.stop_reason or sample.failure or self.stop_reason == "tool_use":
                return  # Any search among these blocks runs when the next request arrives.
            if not self._run_searches(searches):
                return
        self.last.stop_reason = "pause_turn"

    def _run_searches(self, calls: list[Json]) -> bool:
        searches = [call for call in calls if call["type"] == "server_tool_use" and call["name"] in INPUTS]
        errors = self.last.search_errors
        self.content += [run_search(call, self.prompt.tools, errors.get(call["id"])) for call in searches]
        return bool(searches)

    def _summarise(self, prompt: Prompt) -> Sample:
        turn = self.player.turn(prompt, summary=True)
        step = ask(self.summary, turn) if callable(self.summary) else self.summary
        if step is None:
            tokens = min(max(prompt.tokens // 50, 40), 2000, prompt.body["max_tokens"] // 2)
            filler = SUMMARY_FILLER * int(tokens * BYTES_PER_TOKEN / len(SUMMARY_FILLER))
            step = Say(f"<summary>{filler}This is {self.new_id('summary')}.</summary>")
        sample = self.player.perform(step, prompt, turn)
        text = "".join(map(text_of, sample.content))
        self.summaries.append(text.split("<summary>")[-1].partition("</summary>")[0].strip())
        return sample

    def _compact(self, prompt: Prompt) -> None:
        self._summarise(prompt)
        block = {"type": "compaction", "content": self.summaries[-1] or None}
        self._add(prompt, Sample([block], "compaction"), think=False, kind="compaction")

    def _add(self, prompt: Prompt, sample: Sample, *, think: bool = True, kind: str = "message") -> None:
        points = breakpoints(self.prompt)
        if prompt is not self.prompt:
            # Past a compaction only the prefix's breakpoints are left; past a search the server adds one.
            marked = {i: block.markers[-1] for i, block in enumerate(prompt.context) if block.markers}
            searched = bool(points) and self.content[-1]["type"] == "tool_search_tool_result"
            points = marked | ({len(prompt.context) - 1: SHORT} if searched else {})
        start = after_fallback(sample.content)
        if think and self.think and (coming := sample.content[start:]) and coming[0]["type"] != "thinking":
            sample.content.insert(start, self.think(resendable(self.content + sample.content[:start]), coming))
        self.iterations += map(_whole_iteration, sample.iterations)
        output = self._fit(sample) if kind == "message" else count_tokens(self.summaries[-1])
        self.iterations.append({"type": kind, **self.cache.usage(prompt, points), "output_tokens": output})
        self.content += sample.content
        self.last = sample

    def _fit(self, sample: Sample) -> int:
        """Cut a sample off at `max_tokens`, and give its size."""
        limit: int = self.prompt.body["max_tokens"]
        used = 0
        for index, block in enumerate(sample.content):
            written = thinking_text(block) if block["type"] == "thinking" else block.get("text") or block.get("input")
            size = count_tokens(written or "") or 1
            if used + size > limit:
                sample.content[index + 1 :] = []
                sample.stop_reason, sample.cut = "max_tokens", block["type"] == "tool_use"
                if block["type"] == "text":
                    room = int((limit - used) * BYTES_PER_TOKEN)
                    kept = block["text"].encode()[:room].decode(errors="ignore")
                    sample.content[index:] = as_blocks(kept or None)
                return limit
            used += size
        return used
