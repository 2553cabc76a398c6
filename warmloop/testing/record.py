"""The record of each request, for a test to inspect."""

from dataclasses import dataclass, field, replace

from warmloop.testing.api.comparison import Snapshot
from warmloop.testing.api.models import find_model
from warmloop.testing.api.prompt import PromptParser
from warmloop.testing.api.wire import ApiError, Json


@dataclass
class Request:
    """One request that the emulator received, and its outcome."""

    path: str
    headers: dict[str, str] = field(repr=False)
    size: int
    """The body's length in bytes."""
    time: float
    body: Json = field(default_factory=dict, repr=False)
    """As sent, less a platform's envelope and with what its thread holds. Parts are shared: copy deeply to edit."""
    betas: frozenset[str] = frozenset()
    conversation: str | None = None
    status: int = 200
    error: str | None = None
    refused: bool = False
    """Whether the error is the client's or the script's, rather than one that the test asked for."""
    response: Json | None = field(default=None, repr=False)
    usage: Json = field(default_factory=dict)
    """The true counts, whatever a faulty endpoint reported. Empty without a 200."""
    cost: float = 0
    tool_tokens: int = 0
    """The definitions really in the context: resident, referenced or quoted as text."""
    is_summary: bool = False
    rewrite: str | None = None
    """How it fails to extend the request before it in its conversation."""

    @property
    def is_probe(self) -> bool:
        return self.body.get("max_tokens") == 1

    @property
    def is_refresh(self) -> bool:
        return self.body.get("max_tokens") == 0


def assert_extends(*requests: Request | Json) -> None:
    """Assert that each request or body extends the one before it."""
    __tracebackhide__ = True
    if len(requests) < 2:
        raise TypeError("assert_extends compares two or more requests")
    parser, earlier = PromptParser(), None
    for index, request in enumerate(requests):
        body = request.body if isinstance(request, Request) else request
        try:
            # Names are compared as written, so an alias needs no real model behind it.
            prompt = parser.read(body, find_model("claude-sonnet-5-6"))
            later = replace(Snapshot.of(prompt), model=body["model"])
        except ApiError as error:
            raise AssertionError(f"request {index} is invalid: {error.message}") from None
        if earlier and (divergence := earlier.divergence(later)):
            raise AssertionError(f"request {index} does not extend request {index - 1}: {divergence.detail}")
        earlier = later
