"""Each platform's routes, limits and framing. A request leaves here in the Claude API's own shape."""

import re
import struct
from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Literal
from zlib import crc32

from pydantic_core import from_json, to_json

from warmloop.testing.api.media import check_images
from warmloop.testing.api.prompt import Prompt
from warmloop.testing.api.threads import THREADS_BETA
from warmloop.testing.api.validation import INLINE_TOOLS_BETA
from warmloop.testing.api.wire import LATEST_VERSION, ApiError, Json, check_fields, extra_input
from warmloop.testing.gateway import features

Platform = Literal["anthropic", "foundry", "aws", "mantle", "bedrock", "vertex"]

MESSAGES = r"/v1/messages(?P<count>/count_tokens)?"
ROUTES: dict[Platform, str] = {
    "anthropic": MESSAGES,
    "foundry": f"/anthropic{MESSAGES}",
    "aws": f"/aws{MESSAGES}",
    "mantle": f"/mantle{MESSAGES}",
    "bedrock": r"/model/(?P<model>.+)/(?:invoke(?P<stream>-with-response-stream)?|(?P<count>count-tokens))",
    "vertex": r"/v1/projects/[^/]+/locations/[^/]+/publishers/anthropic/models/"
    r"(?:(?P<count>count-tokens)|(?P<model>[^/]+)):(?:rawPredict|streamRawPredict)",
}
MEGABYTES = {"anthropic": 128, "foundry": 32, "aws": 32, "mantle": 20, "bedrock": 20, "vertex": 30}
# Run by the cloud provider rather than by Anthropic.
PARTNERS = ("mantle", "bedrock", "vertex")
BEDROCK = ("mantle", "bedrock")
FIRST_PARTY_BETAS = {"advanced-tool-use-2025-11-20", INLINE_TOOLS_BETA, THREADS_BETA}
BEDROCK_SEARCH_BETA = "tool-search-tool-2025-10-19"


@dataclass(frozen=True)
class Route:
    """What a request's path says: the platform, the operation and, on some platforms, the model."""

    platform: Platform = "anthropic"
    counting: bool = False
    model: str | None = None
    stream: bool = False

    @classmethod
    def of(cls, path: str) -> "Route":
        for platform, pattern in ROUTES.items():
            if match := re.fullmatch(pattern, path):
                parts = match.groupdict()
                return cls(platform, bool(parts["count"]), parts.get("model"), bool(parts.get("stream")))
        raise ApiError(f"Not found: {path}", 404)

    def unwrap(self, content: bytes, headers: dict[str, str]) -> tuple[Json, frozenset[str], str]:
        """The body, the betas and the date of the API version."""
        if len(content) > MEGABYTES[self.platform] * 1e6:
            raise ApiError("Request exceeds the maximum allowed number of bytes.", 413)
        try:
            body = from_json(content, allow_inf_nan=False)
            if self.platform == "bedrock" and self.counting:
                body = from_json(b64decode(body["input"]["invokeModel"]["body"]))
                del body["max_tokens"]  # Bedrock counts the body of a whole request.
        except (ValueError, LookupError) as error:
            raise ApiError(f"The request body is not valid JSON: {error}") from None
        versioned = self.platform in ("bedrock", "vertex")
        check_fields(body, "", {"anthropic_version": str} if versioned else {}, None)
        version = body.pop("anthropic_version") if versioned else headers.get("anthropic-version", "")
        betas = headers.get("anthropic-beta", "").split(",")
        if self.platform == "bedrock":
            for name in body.keys() & {"model", "stream"}:
                raise ApiError(extra_input(name))
            betas = body.pop("anthropic_beta", [])
            body["stream"] = self.stream
        if self.model:
            body["model"] = self.model
        return body, frozenset(filter(None, map(str.strip, betas))), version[-10:]

    def check(self, prompt: Prompt, betas: frozenset[str], version: str) -> None:
        rejections: list[str | None] = []
        if self.platform in BEDROCK and prompt.model.version < 4.7 and version >= LATEST_VERSION:
            rejections.append(f"Invalid API version: {version} is not available for {prompt.model.name}")
        if self.platform != "anthropic" and "diagnostics" in prompt.body:
            rejections.append(extra_input("diagnostics"))
        if self.platform in PARTNERS:
            rejections += [features.unexpected_betas(betas & FIRST_PARTY_BETAS), features.code_execution(prompt)]
        if self.platform == "bedrock" and "cache_control" in prompt.body:
            rejections.append(extra_input("cache_control"))
        if self.platform == "bedrock" and BEDROCK_SEARCH_BETA not in betas:
            rejections += [features.server_search(prompt), features.deferral(prompt)]
        for message in filter(None, rejections):
            raise ApiError(message)
        check_images(prompt.media, prompt.model, 2**20 * (5 if self.platform in BEDROCK else 10))

    def count(self, tokens: int) -> Json:
        return {"inputTokens" if self.platform == "bedrock" else "input_tokens": tokens}

    def error(self, body: Json) -> Json:
        if self.platform == "bedrock" and body.get("type") == "error":
            return {"message": body["error"]["message"]}
        return body

    def frame(self, events: list[Json]) -> tuple[str, bytes]:
        """A stream's media type and bytes."""
        if self.platform == "bedrock":
            frames = (_aws_frame(event) for event in events if event["type"] != "ping")
            return "application/vnd.amazon.eventstream", b"".join(frames)
        frames = (b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event)) for event in events)
        return "text/event-stream", b"".join(frames)


def _aws_frame(event: Json) -> bytes:
    """One message of an AWS event stream: two lengths, string headers and a payload, with two checksums."""
    if event["type"] == "error":
        headers = {b":message-type": b"exception", b":exception-type": b"serviceUnavailableException"}
        payload = to_json({"message": event["error"]["message"]})
    else:
        headers = {b":message-type": b"event", b":event-type": b"chunk"}
        payload = to_json({"bytes": b64encode(to_json(event)).decode()})
    headers[b":content-type"] = b"application/json"
    head = b"".join(bytes([len(k)]) + k + struct.pack(">BH", 7, len(v)) + v for k, v in headers.items())
    prelude = struct.pack(">II", len(head) + len(payload) + 16, len(head))
    frame = prelude + crc32(prelude).to_bytes(4) + head + payload
    return frame + crc32(frame).to_bytes(4)
