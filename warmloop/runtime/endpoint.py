"""One attempt at one request. The SDK does auth, routing and framing; the body goes as the bytes that we made."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import anthropic
from anthropic import AsyncAnthropicBedrock, AsyncAnthropicBedrockMantle, AsyncAnthropicVertex, AsyncStream

from warmloop.conversation.encoding import Json
from warmloop.conversation.errors import ConfigError, ModelError
from warmloop.policies.fallback import strings_in
from warmloop.policies.retry import Failure
from warmloop.runtime.settings import Client
from warmloop.runtime.stream import StreamReader
from warmloop.tools.connector import Connector

AFFINITY_HEADER = "x-litellm-session-id"
"""LiteLLM sends all requests with one value of this to one backend, and so to one cache."""

_MEGABYTE = 1_000_000
_LONGEST_MESSAGE = 2_000

_sending = ContextVar("warmloop_sending", default=False)


class RequestError(ModelError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message, failure.status)
        self.failure = failure


class Endpoint:
    def __init__(self, client: Client, connectors: Sequence[Connector] = ()) -> None:
        if client.base_url.scheme not in ("http", "https") or not client.base_url.host:
            raise ConfigError("the client's base URL (ANTHROPIC_BASE_URL) must start with https:// or http://")
        logging.getLogger("anthropic._base_client").addFilter(_is_not_our_body)
        self.url = str(client.base_url)
        self.public_url = str(client.base_url.copy_with(userinfo=b"", query=None))
        self.is_anthropic = client.base_url.host == "api.anthropic.com"
        is_bedrock = isinstance(client, AsyncAnthropicBedrock | AsyncAnthropicBedrockMantle)
        self.body_limit = _MEGABYTE * (128 if self.is_anthropic else 20 if is_bedrock else 30)
        self.deferral_beta = "tool-search-tool-2025-10-19" if isinstance(client, AsyncAnthropicBedrock) else None
        self.client_betas = str(client.default_headers.get("anthropic-beta", ""))
        self._client = client
        self._connectors = connectors
        self._rewrites_body = is_bedrock or isinstance(client, AsyncAnthropicVertex)

    async def stream(
        self, body: bytes, headers: Mapping[str, str], reader: StreamReader, on_start: Callable[[], None]
    ) -> Mapping[str, str]:
        """Feed a whole response to `reader`, and return its headers."""
        with _as_request_error(self._connectors):
            events = await self._client.post(
                "/v1/messages", **self._arguments(body, headers), stream=True, stream_cls=AsyncStream[Any]
            )
            async with events:
                on_start()
                try:
                    async for event in events:
                        reader.feed(event)
                except (ValueError, LookupError, TypeError, AttributeError) as error:
                    raise RequestError(Failure(f"the response's stream is malformed: {error!r}", 200)) from error
        if not reader.is_complete:
            raise RequestError(Failure("the response's stream ended before its message did", 200))
        response_headers: Mapping[str, str] = events.response.headers
        return response_headers

    async def post(self, path: str, body: bytes, headers: Mapping[str, str]) -> Json:
        with _as_request_error(self._connectors):
            response = await self._client.post(path, **self._arguments(body, headers))
        if not isinstance(response, dict):
            raise RequestError(Failure("the response is not a JSON object", 200))
        return response

    def _arguments(self, body: bytes, headers: Mapping[str, str]) -> dict[str, Any]:
        payload = {"body": json.loads(body)} if self._rewrites_body else {"content": body}
        return {**payload, "cast_to": object, "options": {"headers": headers, "max_retries": 0}}


def _is_not_our_body(record: logging.LogRecord) -> bool:
    """At DEBUG, the SDK logs each request's body, with its prompts and a connector's token."""
    return not (_sending.get() and str(record.msg).startswith("Request options"))


@contextmanager
def _as_request_error(connectors: Sequence[Connector]) -> Iterator[None]:
    token = _sending.set(True)
    try:
        yield
    except anthropic.APIStatusError as error:
        # The SDK's own error may quote a connector's token.
        raise RequestError(_failure(error, connectors)) from (None if connectors else error)
    except anthropic.APIConnectionError as error:
        what = "timed out" if isinstance(error, anthropic.APITimeoutError) else "failed"
        raise RequestError(Failure(f"the connection to {error.request.url.host} {what}")) from error
    except anthropic.AnthropicError as error:
        raise ModelError(str(error)) from error
    except TypeError as error:
        if "authentication" not in str(error):
            raise
        raise ConfigError("no API key: set ANTHROPIC_API_KEY, or give the agent a client with one") from error
    except Exception as error:
        # A cloud client looks for its credentials only now, through the platform's own library.
        is_theirs = type(error).__module__.startswith(("botocore", "google.auth"))
        if not (is_theirs or "credentials" in str(error)):
            raise
        raise ConfigError(f"the client can't sign in: {error}") from error
    finally:
        _sending.reset(token)


def _failure(error: anthropic.APIStatusError, connectors: Sequence[Connector]) -> Failure:
    headers = error.response.headers if error.status_code != 200 else {}
    retry_after = None
    with suppress(ValueError):  # a date is as good as no advice
        retry_after = float(headers.get("retry-after", ""))
    details = error.body.get("error") if isinstance(error.body, dict) else None
    is_plain = isinstance(error.api_message, str) and isinstance(details, dict) and "metadata" not in details
    words = str(error.api_message) if is_plain else " ".join(strings_in(error.body))
    for connector in connectors:
        words = connector.hide(words)
    how = "failed in mid-stream" if error.status_code == 200 else f"answered {error.status_code}"
    return Failure(
        f"the endpoint {how}: {words[:_LONGEST_MESSAGE]}",
        error.status_code,
        error.type,
        error.error_code,
        error.body,
        retry_after,
        {"true": True, "false": False}.get(headers.get("x-should-retry", "")),
    )
