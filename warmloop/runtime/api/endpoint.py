"""One attempt at one request. The SDK does auth, routing and framing; the body goes as the bytes that we made."""

import json
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeAlias

import anthropic
import httpx2
from anthropic import (
    AsyncAnthropic,
    AsyncAnthropicBedrock,
    AsyncAnthropicBedrockMantle,
    AsyncAnthropicVertex,
)

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError
from warmloop.policies.models import model_named
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError, as_our_errors
from warmloop.runtime.api.pools import separate_by_loop
from warmloop.runtime.api.sse import Events, read_response
from warmloop.runtime.api.stream import StreamReader
from warmloop.telemetry.redaction import credentials_in

Client: TypeAlias = AsyncAnthropic | AsyncAnthropicBedrock | AsyncAnthropicBedrockMantle | AsyncAnthropicVertex

AFFINITY_HEADER = "x-litellm-session-id"
"""LiteLLM sends all requests with one value of this to one backend, and so to one cache."""

_MESSAGES = "/v1/messages"
_MEGABYTE = 1_000_000
_CLIENT_KEYS = ("api_key", "auth_token", "access_token", "aws_access_key", "aws_secret_key", "aws_session_token")

_sending = ContextVar("warmloop_sending", default=False)


def default_client() -> anthropic.AsyncAnthropic:
    try:
        return anthropic.AsyncAnthropic()
    except httpx2.InvalidURL:
        # The parser's own words may quote a password.
        raise ConfigError("ANTHROPIC_BASE_URL is not a valid URL: check its host and port") from None


class Endpoint:
    def __init__(self, client: Client, secrets: Collection[str] = ()) -> None:
        """`secrets` are those that travel in the body of a request."""
        if client.base_url.scheme not in ("http", "https") or not client.base_url.host:
            raise ConfigError("the client's base URL (ANTHROPIC_BASE_URL) must start with https:// or http://")
        logging.getLogger("anthropic._base_client").addFilter(_is_not_our_body)
        self.url = str(client.base_url)
        self.public_url = _without_secrets(self.url)
        self.server = client.base_url.host, client.base_url.port or (443 if client.base_url.scheme == "https" else 80)
        self.is_anthropic = client.base_url.host == "api.anthropic.com"
        is_bedrock = isinstance(client, AsyncAnthropicBedrock | AsyncAnthropicBedrockMantle)
        is_vertex = isinstance(client, AsyncAnthropicVertex)
        self.provider = "aws.bedrock" if is_bedrock else "gcp.vertex_ai" if is_vertex else "anthropic"
        self.body_limit = _MEGABYTE * (128 if self.is_anthropic else 20 if is_bedrock else 30)
        self.deferral_beta = "tool-search-tool-2025-10-19" if isinstance(client, AsyncAnthropicBedrock) else None
        self.client_betas = str(client.default_headers.get("anthropic-beta", ""))
        self._client = client
        self._has_own_pool = False
        self._secrets = secrets
        self._rewrites_body = is_bedrock or is_vertex
        # The SDK would join the two for each request. A platform's client and middleware go by the bare path.
        is_plain = type(client) is AsyncAnthropic and not client.middleware
        self._base_url = client.base_url
        self._messages_url = str(client._prepare_url(_MESSAGES)) if is_plain else _MESSAGES

    def secrets(self) -> list[str]:
        keys = {f"{name} key": getattr(self._client, name, None) for name in _CLIENT_KEYS}
        return [*self._secrets, *credentials_in(keys | self._client.default_headers)]

    async def stream(
        self, body: bytes, headers: Mapping[str, str], reader: StreamReader, on_start: Callable[[], None]
    ) -> Mapping[str, str]:
        """Feed a whole response to `reader`, and return its headers."""
        with _unlogged(), as_our_errors(self._secrets):
            url = self._messages_url if self._client.base_url is self._base_url else _MESSAGES  # it can be changed
            events: Events = await self._client.post(
                url, **self._arguments(body, headers), stream=True, stream_cls=Events
            )
            async with events:
                on_start()
                await read_response(events, reader)
        response_headers: Mapping[str, str] = events.response.headers
        return response_headers

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Json:
        with _unlogged(), as_our_errors(self._secrets):
            try:
                response = await self._client.post(path, **self._arguments(body, headers))
            except json.JSONDecodeError:
                response = None
        if not isinstance(response, dict):
            raise RequestError(Failure("the response is not a JSON object", 200))
        return response

    def _arguments(self, body: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
        if not self._has_own_pool:  # once is enough, since an endpoint never leaves its session's loop
            separate_by_loop(self._client._client)
            self._has_own_pool = True
        payload: Json = {"body": json.loads(body)} if self._rewrites_body else {"content": body}
        if self.provider == "aws.bedrock" and _needs_old_version(payload["body"]["model"]):
            if isinstance(self._client, AsyncAnthropicBedrock):
                payload["body"].setdefault("anthropic_version", "bedrock-2023-05-31")
            else:
                headers = {"anthropic-version": "2023-06-01", **headers}
        return {**payload, "cast_to": object, "options": {"headers": headers, "max_retries": 0}}


@lru_cache(maxsize=64)  # a run outside `async with` would otherwise parse it again
def _without_secrets(url: str) -> str:
    return str(httpx2.URL(url).copy_with(userinfo=b"", query=None))


def _needs_old_version(model: str) -> bool:
    """Bedrock has the SDK's API version only from Claude 4.7 on. An ARN may be any model, and all take the old one."""
    return (model_named(model).version or (0, 0)) < (4, 7)


def _is_not_our_body(record: logging.LogRecord) -> bool:
    """At DEBUG, the SDK logs each request's body, with its prompts and a connector's token."""
    return not (_sending.get() and str(record.msg).startswith("Request options"))


@contextmanager
def _unlogged() -> Iterator[None]:
    token = _sending.set(True)
    try:
        yield
    finally:
        _sending.reset(token)
