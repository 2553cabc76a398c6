"""The Messages API without its HTTP: bytes go in, and an answer or an `ApiError` comes out.

A request has two prompts. The one *sent* decides the place in the script, the signatures and whether the
client extends its last request. The one *seen*, past any faults, decides what the model knows and the bill.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count

from warmloop.testing.api.billing import price
from warmloop.testing.api.blocks import THINKING, resendable
from warmloop.testing.api.cache import Bill, Entry, breakpoints
from warmloop.testing.api.health import Diagnostics, Outline
from warmloop.testing.api.models import find_model
from warmloop.testing.api.prompt import Prompt, Reader
from warmloop.testing.api.response import Response, asks_for_summary
from warmloop.testing.api.rules import BINDING_BETA, check_body, check_prompt, check_window
from warmloop.testing.api.stream import from_events
from warmloop.testing.api.thinking import SignatureError, Signatures
from warmloop.testing.api.wire import ApiError, Json, StagedError, digest
from warmloop.testing.gateway import proxy
from warmloop.testing.gateway.faults import Fault
from warmloop.testing.gateway.platforms import Route
from warmloop.testing.record import Request
from warmloop.testing.script.places import Places, Visit
from warmloop.testing.script.player import Player
from warmloop.testing.script.steps import Fail
from warmloop.testing.settings import Settings

SESSION_HEADER = "x-litellm-session-id"
BACKENDS = 3
# After any other stop, a client may rightly throw the reply away, so its step is not played again.
KEPT_STOPS = ("end_turn", "tool_use", "stop_sequence", "pause_turn", "compaction")


@dataclass
class Answer:
    message: Json
    begin: Callable[[], None] = lambda: None
    """To be called as the response begins, which is when its cache entries become readable."""
    latency: float | None = 0
    cut: bool = False
    failure: Fail | None = None
    recorded: list[Json] | None = None
    headers: dict[str, str] = field(default_factory=dict)


class Endpoint:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reader = Reader()
        self._places = Places()
        self._signatures = Signatures()
        self._diagnostics = Diagnostics()
        self._caches: list[dict[int, Entry]] = [{} for _ in range(BACKENDS)]
        self._issued: set[tuple[str, str]] = set()
        self._ids = count()
        self._rotation = count()

    def answer(self, request: Request, route: Route, content: bytes, faults: set[Fault]) -> Answer:
        if route.counting and Fault.NO_COUNT_TOKENS in faults:
            raise StagedError("Not Found", 404)
        request.body, betas, version = route.unwrap(content, request.headers)
        request.betas = betas
        check_body(request.body, version, counting=route.counting)
        name: str = request.body["model"]
        real_name = self._settings.aliases.get(name, name)
        sent = self._reader.read(request.body, find_model(real_name))
        request.body = sent.body
        seen = self._admit(sent, route, betas, version, faults)
        if route.counting:
            return Answer(route.count(seen.tokens))

        visit = self._places.visit(sent, request.headers.get(SESSION_HEADER))
        request.conversation, request.is_summary = visit.thread.name, asks_for_summary(sent)
        request.tool_tokens = sum(block.tool_tokens for block in seen.context)
        seen, dropped = self._drop_stale_thinking(request, sent, seen, faults)
        check_window(seen, self._settings.window or seen.model.window)

        outline = self._compare(request, sent, visit)
        bill = Bill(self._cache(request, faults), request.time)
        response = self._response(sent, seen, visit, bill, self._service(seen, real_name))
        response.write(silent_after_results=Fault.EMPTY_AFTER_RESULTS_AND_TEXT in faults)
        answer = self._settle(request, response, visit, outline)
        message = answer.message
        if not answer.recorded:
            message["model"] = name if Fault.HIDE_MODEL in faults else real_name
            message["usage"] = proxy.report_usage(faults, message["usage"])
        if Fault.HIDE_MODEL in faults:
            answer.headers["x-litellm-model-name"] = f"anthropic/{real_name}"
        if BINDING_BETA in betas:
            message["input_transformations"] = dropped
        if "diagnostics" in sent.body:
            message["diagnostics"] = self._diagnostics.report(sent.body["diagnostics"], message["id"], outline)
        return answer

    def _admit(self, sent: Prompt, route: Route, betas: frozenset[str], version: str, faults: set[Fault]) -> Prompt:
        """The prompt as the model sees it, unless the gateway, the platform or the API refuses it."""

        def check(prompt: Prompt, betas: frozenset[str]) -> Prompt:
            route.check(prompt, betas)
            check_prompt(prompt, betas, version, self._issued)
            breakpoints(prompt)
            return prompt

        proxy.reject(faults, sent, betas)
        try:
            body = proxy.forward(faults, sent)
            seen = sent if body is sent.body else self._reader.read(body, sent.model)
            return check(seen, frozenset() if Fault.DROP_BETAS in faults else betas)
        except ApiError as error:
            check(sent, betas)  # Only if this passes is the gateway to blame.
            raise StagedError(error.message, error.status, details=error.details) from None

    def _drop_stale_thinking(
        self, request: Request, sent: Prompt, seen: Prompt, faults: set[Fault]
    ) -> tuple[Prompt, list[Json]]:
        try:
            stale = self._signatures.check(sent)
        except SignatureError as error:
            if Fault.HIDDEN_RETRY not in faults:
                raise
            request.error, request.refused = error.message, True
            return seen.without([block for block in seen.history if block.type in THINKING]), []
        note = {"type": "thinking_dropped", "reason": "prefix_binding_mismatch"}
        return seen.without(stale), [note | {"path": sent.locate(block)} for block in stale]

    def _compare(self, request: Request, sent: Prompt, visit: Visit) -> Outline:
        """Side requests must extend their conversation, but the next request need not extend them."""
        outline = Outline.of(sent)
        earlier = visit.thread.last if SESSION_HEADER in request.headers else visit.source
        if earlier and not request.is_probe and (divergence := earlier.divergence(outline)):
            request.rewrite = divergence.detail
        if not (request.is_probe or request.is_refresh or request.is_summary):
            self._places.accept(visit, outline)
        return outline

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

    def _response(self, sent: Prompt, seen: Prompt, visit: Visit, bill: Bill, service: Json) -> Response:
        def new_id(kind: str) -> str:
            # The history is part of it, so that no id repeats when another emulator takes over.
            return f"{kind}_emu{digest(visit.key, len(sent.history), next(self._ids)):016x}"

        def think(written: list[Json], coming: list[Json]) -> Json:
            return self._signatures.think(sent.after(written), new_id("sig"), coming)

        settings = self._settings
        thinks = settings.thinking and sent.body.get("thinking", {}).get("type") != "disabled"
        player = Player(settings.script, settings.edition, visit, new_id)
        return Response(seen, player, bill, new_id, think if thinks else None, settings.summary, service)

    def _settle(self, request: Request, response: Response, visit: Visit, outline: Outline) -> Answer:
        """Move the conversation on, and put the response on the record."""
        sample, player = response.last, response.player
        recorded = list(sample.replay.events) if sample.replay else None
        message = from_events(recorded) if recorded else response.message()
        self._issued |= {(block["type"], name) for block in message["content"] for name in block}
        for summary in response.summaries:
            self._places.summarised(visit.thread, summary)
        visit.thread.attempts[visit.key, request.is_summary] += response.played or request.is_summary
        if response.played:
            resent = resendable(message["content"])
            kept = not sample.failure and self._places.expect(visit, resent, player.place, outline)
            if not kept or message.get("stop_reason") not in KEPT_STOPS:
                player.spend()
        elif response.stop_reason == "compaction":
            self._places.expect(visit, message["content"], player.place, outline)
        if sample.failure and isinstance(sample.failure.how, int):
            raise sample.failure.as_error()
        request.usage, request.response = response.usage, message
        request.cost = price(response.prompt.model, response.iterations, request.usage, message)
        return Answer(message, response.bill.publish, sample.latency, sample.cut, sample.failure, recorded)
