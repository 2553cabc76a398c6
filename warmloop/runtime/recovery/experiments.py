"""Asking an endpoint whether it takes some parts of a context. A no is free, and a yes costs those parts alone."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from warmloop.conversation.context import Item
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Note, Part, SideRequest
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.fallback.probes import filler
from warmloop.policies.fallback.rejections import may_be_about_content
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.request.building import Request, betas, conversation_headers, headers, request_fields
from warmloop.runtime.request.sending import send, send_once
from warmloop.runtime.run import Run
from warmloop.telemetry import spans

_CAN_COST_MORE = ("context_management", "container")
_LEAST_MAX_TOKENS = 16  # of gateways to the Responses API
_TIMES_TO_BE_SURE = 4  # some firewalls and balancers reject at random


class Experiments:
    def __init__(self, run: Run, failure: Failure) -> None:
        """`failure` is the one to be explained."""
        self._run, self._failure = run, failure
        self._max_tokens = 1
        self._accepted: list[set[Part]] = []
        self._rejections: Counter[object] = Counter()
        self._last_error = ""

    async def rejects_everything(self) -> bool:
        """Whether the endpoint rejects the prefix with no history after it."""
        if await self.rejects([]) and self._last_error != self._failure.message:
            self._max_tokens = _LEAST_MAX_TOKENS  # this may be another objection, to our one token
            self._rejections.clear()
        return await self.rejects([])

    async def rejects(self, parts: Collection[Part], times: int = 1) -> bool:
        """Whether the endpoint rejects the prefix with only these parts after it, so many times in a row."""
        if any(accepted.issuperset(parts) for accepted in self._accepted):
            return False
        if await self._repeat(frozenset(parts), self._run.state.reduced_to(parts), times, in_full=False):
            return True
        self._accepted.append(set(parts))
        return False

    async def always_rejects(self, parts: Collection[Part]) -> bool:
        return await self.rejects(parts, _TIMES_TO_BE_SURE)

    async def rejects_filler(self, tokens: int) -> bool:
        """Whether it always rejects harmless text of this length, with every field as a turn has it."""
        state = self._run.state.reduced_to(())
        state.context = [Item(-1, Note(f"{filler(tokens)}Say OK."))]
        return await self._repeat(tokens, state, _TIMES_TO_BE_SURE, in_full=True)

    async def _repeat(self, key: object, state: State, times: int, *, in_full: bool) -> bool:
        while 0 <= self._rejections[key] < times:
            self._rejections[key] = self._rejections[key] + 1 if await self._ask(state, in_full=in_full) else -1
        return self._rejections[key] > 0

    async def _ask(self, state: State, *, in_full: bool) -> bool:
        run, fields = self._run, request_fields(self._run) | {"stream": True}
        assert state.prefix
        if not in_full:
            # One token is too few for a thinking budget, and for any of the API's own tools to act.
            settings = _for_one_token(state.prefix.settings)
            state.prefix, fields = (
                replace(state.prefix, settings=settings),
                _for_one_token(fields) | {"max_tokens": self._max_tokens},
            )
        rendering = render(state)
        body = rendering.body(fields, state.ttl, prefix_only=True)
        sent_headers = headers(run, betas(run)) if in_full else conversation_headers(run)  # filler is nobody's
        request = Request(body, sent_headers, rendering.tokens)
        try:
            with spans.span("warmloop.probe"):
                # Where the failure to explain is a 500, another is an answer, and not a reason to try again.
                response = await (send_once if self._failure.is_transient else send)(run, request)
        except RequestError as error:
            if not (may_be_about_content(error.failure) or error.status == self._failure.status):
                raise
            self._last_error = error.failure.message
            return True
        await run.append(SideRequest("probe", response.bill))
        return False


def _for_one_token(fields: Json) -> Json:
    has_budget = (fields.get("thinking") or {}).get("type") == "enabled"
    return {
        key: value for key, value in fields.items() if not (key in _CAN_COST_MORE or (key == "thinking" and has_budget))
    }
