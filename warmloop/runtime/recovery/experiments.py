"""Asking an endpoint whether it takes some parts of a context. A no is free, and a yes costs those parts alone."""

from collections.abc import Collection
from dataclasses import replace

from warmloop.conversation.context import Item
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Note, Part, SideRequest
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.fallback.probes import filler
from warmloop.policies.fallback.rejections import may_be_about_content
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.request import Request, betas, conversation_headers, headers, request_fields, send
from warmloop.runtime.run import Run
from warmloop.telemetry import spans

_CAN_COST_MORE = ("context_management", "container")


class Experiments:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._accepted: list[set[Part]] = []
        self._rejected: list[set[Part]] = []

    async def rejects(self, parts: Collection[Part]) -> bool:
        """Whether the endpoint rejects the prefix with only these parts after it."""
        if any(accepted.issuperset(parts) for accepted in self._accepted):
            return False
        if set(parts) in self._rejected:
            return True
        is_rejected = await self._rejects(self._run.state.reduced_to(parts), in_full=False)
        (self._rejected if is_rejected else self._accepted).append(set(parts))
        return is_rejected

    async def rejects_filler(self, tokens: int) -> bool:
        """Whether it rejects harmless text of this length, with every field as a turn has it."""
        state = self._run.state.reduced_to(())
        state.context = [Item(-1, Note(f"{filler(tokens)}Say OK."))]
        return await self._rejects(state, in_full=True)

    async def _rejects(self, state: State, *, in_full: bool) -> bool:
        run, fields = self._run, request_fields(self._run) | {"stream": True}
        assert state.prefix
        if not in_full:
            # One token is too few for a thinking budget, and for any of the API's own tools to act.
            settings = _for_one_token(state.prefix.settings)
            state.prefix, fields = replace(state.prefix, settings=settings), _for_one_token(fields) | {"max_tokens": 1}
        rendering = render(state)
        body = rendering.body(fields, state.ttl, prefix_only=True)
        sent_headers = headers(run, betas(run)) if in_full else conversation_headers(run)  # filler is nobody's
        try:
            with spans.span("warmloop.probe"):
                response = await send(run, Request(body, sent_headers, rendering.tokens))
        except RequestError as error:
            if not may_be_about_content(error.failure):
                raise
            return True
        await run.append(SideRequest("probe", response.bill))
        return False


def _for_one_token(fields: Json) -> Json:
    has_budget = (fields.get("thinking") or {}).get("type") == "enabled"
    return {
        key: value for key, value in fields.items() if not (key in _CAN_COST_MORE or (key == "thinking" and has_budget))
    }
