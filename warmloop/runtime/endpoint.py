"""One attempt at one request. The SDK does auth, routing and framing; the body goes as the bytes that we made."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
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


class RequestError(ModelError):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message, failure.status)
        self.failure = failure


class Endpoint:
    def __init__(self, client: Client, connectors: Sequence[Connector] = ()) -> None:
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


@contextmanager
def _as_request_error(connectors: Sequence[Connector]) -> Iterator[None]:
    try:
        yield
    except anthropic.APIStatusError as error:
        raise RequestError(_failure(error, connectors)) from error
    except anthropic.APIConnectionError as error:
        what = "timed out" if isinstance(error, anthropic.APITimeoutError) else "failed"
        raise RequestError(Failure(f"the connection to {error.request.url.host} {what}")) from error
    except anthropic.AnthropicError as error:
        raise ModelError(str(error)) from error
    except TypeError as error:
        if "authentication" not in str(error):
            raise
        raise ConfigError("no API key: set ANTHROPIC_API_KEY, or give the agent a client with one") from error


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
