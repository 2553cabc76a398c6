"""The Messages API without its HTTP: a body goes in, and an answer or an `ApiError` comes out."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count

from warmloop.testing.blocks import Block
from warmloop.testing.cache import Bill, Entry, breakpoints
from warmloop.testing.health import Outline
from warmloop.testing.models import find_model
from warmloop.testing.places import Places, Visit
from warmloop.testing.player import Player
from warmloop.testing.prompt import Prompt, Reader
from warmloop.testing.record import Request
from warmloop.testing.response import Response, asks_for_summary
from warmloop.testing.rules import check_body, check_prompt
from warmloop.testing.settings import Settings
from warmloop.testing.steps import Fail
from warmloop.testing.stream import from_events, to_events
from warmloop.testing.thinking import Signatures
from warmloop.testing.wire import ApiError, Json, StagedError, digest

SESSION_HEADER = "x-litellm-session-id"
# After any other stop, a client may rightly throw the reply away, so its step is not played again.
KEPT_STOPS = ("end_turn", "tool_use", "stop_sequence", "pause_turn", "compaction")


@dataclass
class Answer:
    message: Json
    begin: Callable[[], None] = lambda: None
    """To be called as the response begins, which is when its cache entries become readable."""
    latency: float | None = None
    cut: bool = False
    failure: Fail | None = None
    recorded: list[Json] | None = None

    def events(self) -> list[Json]:
        return self.recorded or to_events(self.message, cut=self.cut)


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reader = Reader()
        self._places = Places()
        self._signatures = Signatures()
        self._caches: defaultdict[int, dict[int, Entry]] = defaultdict(dict)
        self._issued: set[tuple[str, str]] = set()
        self._outlines: dict[str, Outline] = {}
        self._serial = count()

    def read(self, body: Json, version: str, *, counting: bool = False) -> Prompt:
        check_body(body, version, counting=counting)
        return self._reader.read(body, find_model(self._settings.aliases.get(body["model"], body["model"])))

    def check(self, prompt: Prompt, betas: Collection[str]) -> None:
        check_prompt(prompt, betas, self._issued)
        breakpoints(prompt)

    def answer(self, request: Request, sent: Prompt, betas: Collection[str]) -> Answer:
        prompt = sent
        self.check(prompt, betas)
        session = request.headers.get(SESSION_HEADER)
        visit = self._places.visit(sent, session)
        request.conversation = visit.thread.name
        request.is_summary = asks_for_summary(sent)
        request.tool_tokens = sum(block.tool_tokens for block in prompt.context)
        stale = self._signatures.check(prompt)
        dropped = [
            {"type": "thinking_dropped", "path": prompt.locate(block), "reason": "prefix_binding_mismatch"}
            for block in stale
        ]
        prompt = _without(prompt, stale)
        window = self._settings.window or prompt.model.window
        if prompt.tokens > window:
            raise ApiError(f"prompt is too long: {prompt.tokens} tokens > {window} maximum")
        outline = self._compare(request, sent, visit)
        answer = self._respond(request, prompt, visit, outline)
        if "thinking-binding-controls-2026-08-01" in betas:
            answer.message["input_transformations"] = dropped
        if "diagnostics" in prompt.body:
            answer.message["diagnostics"] = self._diagnose(prompt.body["diagnostics"] or {}, outline)
            self._outlines[answer.message["id"]] = outline
        return answer

    def _compare(self, request: Request, prompt: Prompt, visit: Visit) -> Outline:
        """Side requests must extend their conversation, but the next request need not extend them."""
        outline = Outline.of(prompt)
        earlier = visit.thread.last if SESSION_HEADER in request.headers else visit.source
        if earlier and not request.is_probe and (divergence := earlier.divergence(outline)):
            request.rewrite = divergence.detail
        if not (request.is_probe or request.is_refresh or request.is_summary):
            self._places.accept(visit, outline)
        return outline

    def _respond(self, request: Request, prompt: Prompt, visit: Visit, outline: Outline) -> Answer:
        def new_id(kind: str) -> str:
            # The history is part of it, so that no id repeats when another emulator takes over.
            return f"{kind}_emu{digest(visit.key, len(prompt.history), next(self._serial)):016x}"

        thinks = self._settings.thinking and prompt.body.get("thinking", {}).get("type") != "disabled"
        player = Player(self._settings.script, self._settings.edition, visit, new_id)
        bill = Bill(self._caches[0], request.time)
        response = Response(
            prompt, player, bill, new_id, self._signatures if thinks else None, self._settings.summary
        )
        response.write()
        sample = response.last
        for summary in response.summaries:
            self._places.summarised(visit.thread, summary)
        message = {
            "id": new_id("msg"),
            "type": "message",
            "role": "assistant",
            "model": self._settings.aliases.get(prompt.body["model"], prompt.body["model"]),
            "content": response.content,
            "stop_reason": response.stop_reason,
            "stop_sequence": None,
            "stop_details": {"type": "refusal", "category": None, "explanation": None}
            if response.stop_reason == "refusal"
            else None,
            "usage": response.usage,
            **(
                {"context_management": {"applied_edits": []}} if prompt.body.get("context_management") else {}
            ),
            **sample.fields,
        }
        recorded = list(sample.replay.events) if sample.replay else None
        message = from_events(recorded) if recorded else message
        self._issued |= {(block["type"], name) for block in message["content"] for name in block}
        if response.played or request.is_summary:
            visit.thread.attempts[visit.key] += 1
        if response.played:
            traced = not sample.failure and self._places.expect(
                visit, message["content"], player.place, outline
            )
            if not traced or message.get("stop_reason") not in KEPT_STOPS:
                player.spend()
        if sample.failure and isinstance(sample.failure.how, int):
            raise staged_error(sample.failure)
        request.usage, request.response = response.usage, message
        request.cost = sum(map(prompt.model.cost, response.iterations))
        return Answer(message, bill.publish, sample.latency, sample.cut, sample.failure, recorded)

    def _diagnose(self, asked: Json, outline: Outline) -> Json | None:
        previous = asked.get("previous_message_id")
        if previous is None:
            return None
        if previous not in self._outlines:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        divergence = self._outlines[previous].divergence(outline)
        if divergence is None:
            return None
        if divergence.part == "settings":
            return {"cache_miss_reason": {"type": "unavailable"}}
        reason = {"type": f"{divergence.part}_changed", "cache_missed_input_tokens": divergence.missed_tokens}
        return {"cache_miss_reason": reason}


def staged_error(failure: Fail) -> StagedError:
    status = failure.how if isinstance(failure.how, int) else 529
    usual = "Overloaded" if status == 529 else f"The script failed this request with status {status}."
    error = StagedError(failure.message or usual, status, code=failure.code)
    error.headers = failure.headers | (
        {} if failure.retry_after is None else {"retry-after": f"{failure.retry_after:g}"}
    )
    return error


def _without(prompt: Prompt, dropped: list[Block]) -> Prompt:
    if not dropped:
        return prompt
    messages = (replace(m, blocks=tuple(b for b in m.blocks if b not in dropped)) for m in prompt.messages)
    return replace(prompt, messages=tuple(messages))
