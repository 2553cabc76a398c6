"""Building a request from the log: its body, betas and headers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from warmloop.conversation.blocks import is_forced, unforced
from warmloop.conversation.encoding import Json, estimate_tokens, to_bytes
from warmloop.conversation.entries import defers
from warmloop.conversation.rendering import render
from warmloop.policies.cache.diagnosis import Purpose
from warmloop.policies.compaction import SUMMARY_TOKENS, context_size
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback.probes import COMPACTION_BETA
from warmloop.policies.progress import within_window
from warmloop.runtime.api.endpoint import AFFINITY_HEADER
from warmloop.runtime.run import Run
from warmloop.runtime.settings import Settings
from warmloop.tools import connector

_FIELDS_OF_A_TURN = frozenset(
    (
        "max_tokens",
        "diagnostics",
        "thinking",
        "tool_choice",
        "output_config",
        "context_management",
        "container",
        "mcp_servers",
    )
)


@dataclass(frozen=True, slots=True)
class Request:
    body: bytes
    headers: dict[str, str]
    tokens: int
    """Our estimate of its input."""
    purpose: Purpose = "one_off"


def next_request(
    run: Run,
    *,
    offered: Sequence[bytes] = (),
    aside: str | None = None,
    refresh: bool = False,
    prefix_only: bool = False,
    keep_format: bool = True,
) -> Request:
    """The request that the log calls for, or a side request that shares its cache."""
    state, rendering = run.state, render(run.state)
    purpose: Purpose = "summary" if aside else "prefix" if prefix_only else "refresh" if refresh else "turn"
    fields: Json = request_fields(run) | {"stream": not refresh}
    if purpose != "turn":  # the log may still have those of the agent that ran it last
        fields |= _own_fields(run.settings)
    if refresh:
        fields["max_tokens"] = 0
    if aside:
        fields["max_tokens"] = max(fields.get("max_tokens", 0), SUMMARY_TOKENS)
    if aside and is_forced(fields.get("tool_choice")):
        fields["tool_choice"] = unforced(fields["tool_choice"])
    if not keep_format and "output_config" in fields:
        fields["output_config"] = {key: value for key, value in fields["output_config"].items() if key != "format"}
    if state.mid_turn and state.reply and (container := state.reply.container_id):
        own = fields.get("container")  # it may name the application's skills
        fields["container"] = own | {"id": container} if isinstance(own, dict) else container
    if purpose == "turn" and asks_for_diagnostics(run):
        fields["diagnostics"] = {"previous_message_id": state.reply.message.get("id") if state.reply else None}
    body = rendering.body(fields, state.ttl, offered=offered, aside=aside, resend=refresh, prefix_only=prefix_only)
    return Request(body, conversation_headers(run), rendering.tokens, purpose)


def request_fields(run: Run) -> Json:
    """The fields of a request beside its prompt: those in the log, and the connectors, whose tokens are not."""
    state, settings = run.state, run.settings
    fields = {
        key: value for key, value in (state.options.fields if state.options else {}).items() if key != "diagnostics"
    }
    if "max_tokens" in fields:
        thinking = fields.get("thinking") or settings.thinking
        fields["max_tokens"] = within_window(
            fields["max_tokens"], context_size(state), run.session.model.window, thinking
        )
    if settings.connectors:
        fields["mcp_servers"] = [each.server() for each in settings.connectors]
    return fields


def conversation_headers(run: Run) -> dict[str, str]:
    return {AFFINITY_HEADER: quote(run.state.root or run.conversation.id), **headers(run, betas(run))}


def one_off_request(run: Run, prompt: Json, beta_names: Sequence[str]) -> Request:
    """A request that shares nothing with the conversation but the application's own fields, such as a region."""
    body = {
        **_own_fields(run.settings),
        "model": run.settings.model,
        "max_tokens": 1,
        "stream": prompt.get("max_tokens") != 0,
    }
    return Request(to_bytes(body | prompt), headers(run, beta_names), estimate_tokens(prompt))


def _own_fields(settings: Settings[Any]) -> Json:
    """The application's fields that every request carries, whatever it is for."""
    extra = {key: value for key, value in settings.extra_body.items() if key not in _FIELDS_OF_A_TURN}
    return extra | ({"metadata": settings.metadata} if settings.metadata else {})


def asks_for_diagnostics(run: Run) -> bool:
    """Most platforms reject this field, so it goes only to Anthropic's own, or where `extra_body` names it."""
    is_wanted = run.session.endpoint.is_anthropic or "diagnostics" in run.settings.extra_body
    return is_wanted and Feature.DIAGNOSTICS not in run.lost


def betas(run: Run) -> list[str]:
    """The betas that the conversation needs, and that the endpoint hasn't rejected."""
    session, prefix = run.session, run.state.prefix
    needed = [
        session.endpoint.deferral_beta if prefix and defers(prefix.delivery) else None,
        COMPACTION_BETA if prefix and "context_management" in prefix.settings else None,
        connector.BETA if run.settings.connectors else None,
    ]
    return [*own_betas(run), *(beta for beta in needed if beta and Feature.beta(beta) not in run.lost)]


def own_betas(run: Run) -> list[str]:
    """The application's betas, which its `extra_body` may depend on."""
    return [beta for beta in run.settings.betas if Feature.beta(beta) not in run.lost]


def headers(run: Run, beta_names: Sequence[str]) -> dict[str, str]:
    given = {name.lower(): value for name, value in (*run.settings.extra_headers.items(), *run.headers.items())}
    if beta_names:
        others = given.get("anthropic-beta", run.session.endpoint.client_betas)
        given["anthropic-beta"] = ",".join(filter(None, (others, *beta_names)))
    return given
