"""The Messages API without HTTP: bytes go in, and an answer or an `ApiError` comes out.

A request has two prompts. The one *sent* decides the position in the script, the signatures and whether the
client extends its last request. The one *seen*, after any faults, decides what the model knows and the bill.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from warmloop.testing.api.billing import price
from warmloop.testing.api.blocks import THINKING, resendable
from warmloop.testing.api.cache import CacheAccess, Entry, breakpoints
from warmloop.testing.api.comparison import Diagnostics, Snapshot
from warmloop.testing.api.models import find_model
from warmloop.testing.api.prompt import Prompt, PromptParser
from warmloop.testing.api.response import Response, asks_for_summary
from warmloop.testing.api.stream import from_events
from warmloop.testing.api.thinking import SignatureError, Signatures
from warmloop.testing.api.threads import Threads
from warmloop.testing.api.validation import BINDING_BETA, check_body, check_prompt, check_window
from warmloop.testing.api.wire import ApiError, InjectedError, Json, digest
from warmloop.testing.gateway import proxy
from warmloop.testing.gateway.faults import Fault
from warmloop.testing.gateway.platforms import Route
from warmloop.testing.record import Request
from warmloop.testing.script.player import Player
from warmloop.testing.script.progress import Checkpoint, Progress
from warmloop.testing.script.steps import Fail
from warmloop.testing.settings import Settings

SESSION_HEADER = "x-litellm-session-id"
BACKENDS = 3
# After any other stop, a client may rightly throw the reply away, so its step is not played again.
KEPT_STOPS = ("end_turn", "tool_use", "stop_sequence", "pause_turn", "compaction")


@dataclass
class Answer:
    """A message, and how to deliver it."""

    message: Json
    begin: Callable[[], None] = lambda: None
    """To be called as the response begins, which is when its cache entries become readable."""
    latency: float | None = 0
    cut: bool = False
    failure: Fail | None = None
    recorded: list[Json] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    settle: Callable[[bool], None] = lambda is_whole: None
    """To be called once it is known whether the client gets the whole message, which its thread then holds."""


class Endpoint:
    """The state of the emulated API: caches, signatures, threads and conversations."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._parser = PromptParser()
        self._progress = Progress()
        self._signatures = Signatures()
        self._diagnostics = Diagnostics()
        self._threads = Threads()
        self._caches: list[dict[int, Entry]] = [{} for _ in range(BACKENDS)]
        self._issued: set[tuple[str, str]] = set()
        self._ids = count()
        self._rotation = count()

    def answer(self, request: Request, route: Route, content: bytes, faults: set[Fault]) -> Answer:
        """The answer to one request. Also fills in `request`, the record of it."""
        if route.counting and Fault.NO_COUNT_TOKENS in faults:
            raise InjectedError("Not Found", 404)
        request.body, betas, version = route.unwrap(content, request.headers)
        request.betas = betas
        check_body(request.body, version, counting=route.counting)
        name: str = request.body["model"]
        real_name = self._settings.aliases.get(name, name)
        sent = self._parser.read(self._threads.rebuild(request.body, betas, request.time), find_model(real_name))
        request.body = sent.body
        seen = self._validate(sent, route, betas, version, faults)
        if route.counting:
            return Answer(route.count(seen.tokens))

        checkpoint = self._progress.checkpoint(sent, request.headers.get(SESSION_HEADER))
        request.conversation, request.is_summary = checkpoint.conversation.name, asks_for_summary(sent)
        request.tool_tokens = sum(block.tool_tokens for block in seen.context)
        seen, dropped = self._drop_stale_thinking(request, sent, seen, faults)
        check_window(seen, self._settings.window or seen.model.window)

        snapshot = self._compare(request, sent, checkpoint)
        cache = CacheAccess(self._cache(request, faults), request.time)
        response = self._response(sent, seen, checkpoint, cache, self._service(seen, real_name))
        if request.is_probe and checkpoint.conversation.last:
            response.player.screen(seen)
        response.write(silent_after_results=Fault.EMPTY_AFTER_RESULTS_AND_TEXT in faults)
        answer = self._record(request, response, checkpoint, snapshot)
        message = answer.message
        if not answer.recorded:
            message["model"] = name if Fault.HIDE_MODEL in faults else real_name
            message["usage"] = proxy.report_usage(faults, message["usage"])
        if Fault.HIDE_MODEL in faults:
            answer.headers["x-litellm-model-name"] = f"anthropic/{real_name}"
        if BINDING_BETA in betas:
            message["input_transformations"] = dropped
        if "diagnostics" in sent.body:
            message["diagnostics"] = self._diagnostics.report(sent.body["diagnostics"], message["id"], snapshot)
        if sent.body.get("thread"):
            answer.settle = self._threads.hold(sent.body, betas, message, request.time)
        return answer

    def _validate(self, sent: Prompt, route: Route, betas: frozenset[str], version: str, faults: set[Fault]) -> Prompt:
        """The prompt as the model sees it, unless the gateway, the platform or the API rejects it."""

        def check(prompt: Prompt, betas: frozenset[str]) -> Prompt:
            route.check(prompt, betas, version)
            check_prompt(prompt, betas, version, self._issued)
            breakpoints(prompt)
            return prompt

        proxy.reject(faults, sent, betas)
        try:
            body = proxy.forward(faults, sent)
            seen = sent if body is sent.body else self._parser.read(body, sent.model)
            return check(seen, frozenset() if Fault.DROP_BETAS in faults else betas)
        except ApiError as error:
            check(sent, betas)  # Only if this passes is the gateway to blame.
            raise InjectedError(error.message, error.status, details=error.details) from None

    def _drop_stale_thinking(
        self, request: Request, sent: Prompt, seen: Prompt, faults: set[Fault]
    ) -> tuple[Prompt, list[Json]]:
        """The prompt without thinking whose signature no longer fits, and the `input_transformations` for that."""
        try:
            stale = self._signatures.check(sent)
        except SignatureError as error:
            if Fault.HIDDEN_RETRY not in faults:
                raise
            request.error, request.refused = error.message, True
            return seen.without([block for block in seen.history if block.type in THINKING]), []
        note = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}
        return seen.without(stale), [note | {"path": sent.locate(block)} for block in stale]

    def _compare(self, request: Request, sent: Prompt, checkpoint: Checkpoint) -> Snapshot:
        """Record how a request fails to extend the last. A side request is checked, but isn't the next baseline."""
        snapshot = Snapshot.of(sent)
        earlier = checkpoint.conversation.last if SESSION_HEADER in request.headers else checkpoint.source
        if earlier and not request.is_probe and (divergence := earlier.divergence(snapshot)):
            request.rewrite = divergence.detail
        if not (request.is_probe or request.is_refresh or request.is_summary):
            self._progress.accept(checkpoint, snapshot)
        return snapshot

    def _cache(self, request: Request, faults: set[Fault]) -> dict[int, Entry]:
        if Fault.SPREAD_BACKENDS not in faults:
            return self._caches[0]
        session = request.headers.get(SESSION_HEADER)
        return self._caches[(digest(session) if session else next(self._rotation)) % BACKENDS]

    def _service(self, prompt: Prompt, model_name: str) -> Json:
        """The fields of usage that say how a request was served. Foundry's `-fast` models need no `speed`."""
        service = {"service_tier": "standard"}
        if speed := "fast" if model_name.endswith("-fast") else prompt.body.get("speed"):
            service["speed"] = speed if prompt.model.has_fast_mode else "standard"
        geo = prompt.body.get("inference_geo") or self._settings.inference_geo
        if geo and prompt.model.version >= 4.6:
            service["inference_geo"] = geo
        return service

    def _response(
        self, sent: Prompt, seen: Prompt, checkpoint: Checkpoint, cache: CacheAccess, service: Json
    ) -> Response:
        def new_id(kind: str) -> str:
            # The history is part of it, so that no id repeats when another emulator takes over.
            return f"{kind}_emu{digest(checkpoint.key, len(sent.history), next(self._ids)):016x}"

        def think(written: list[Json], coming: list[Json]) -> Json:
            return self._signatures.think(sent.after(written), new_id("sig"), coming)

        settings = self._settings
        thinks = settings.thinking and sent.body.get("thinking", {}).get("type") != "disabled"
        player = Player(settings.script, settings.script_version, checkpoint, new_id)
        return Response(seen, player, cache, new_id, think if thinks else None, settings.summary, service)

    def _record(self, request: Request, response: Response, checkpoint: Checkpoint, snapshot: Snapshot) -> Answer:
        """Advance the conversation, and record the response and its cost."""
        sample, player = response.last, response.player
        recorded = list(sample.replay.events) if sample.replay else None
        message = from_events(recorded) if recorded else response.message()
        self._issued |= {(block["type"], name) for block in message["content"] for name in block}
        for summary in response.summaries:
            self._progress.summarised(checkpoint.conversation, summary)
        checkpoint.conversation.attempts[checkpoint.key, request.is_summary] += response.played or request.is_summary
        if response.played:
            resent = resendable(message["content"])
            kept = not sample.failure and self._progress.expect(checkpoint, resent, player.position, snapshot)
            if not kept or message.get("stop_reason") not in KEPT_STOPS:
                player.never_replay()
        elif response.stop_reason == "compaction":
            self._progress.expect(checkpoint, message["content"], player.position, snapshot)
        if sample.failure and isinstance(sample.failure.how, int):
            raise sample.failure.as_error()
        request.usage, request.response = response.usage, message
        request.cost = price(response.prompt.model, response.iterations, request.usage, message)
        return Answer(message, response.cache.publish, sample.latency, sample.cut, sample.failure, recorded)
