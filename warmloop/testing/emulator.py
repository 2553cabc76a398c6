"""`Emulator`: a server on loopback, a clock, and the record of requests."""

from typing import TYPE_CHECKING, Any, Literal, Self, overload

from warmloop.testing.app import App
from warmloop.testing.gateway.platforms import Platform
from warmloop.testing.server import Server
from warmloop.testing.settings import Settings

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

KEY = "emulator"
# Each platform's client, the path of its base URL, and credentials that keep it from looking for real ones.
CLIENTS: dict[Platform, tuple[str, str, dict[str, str]]] = {
    "anthropic": ("AsyncAnthropic", "", {"api_key": KEY}),
    "foundry": ("AsyncAnthropicFoundry", "/anthropic", {"api_key": KEY}),
    "aws": ("AsyncAnthropicAWS", "/aws", {"api_key": KEY, "aws_region": "us-east-1", "workspace_id": KEY}),
    "mantle": ("AsyncAnthropicBedrockMantle", "/mantle", {"api_key": KEY, "aws_region": "us-east-1"}),
    "bedrock": ("AsyncAnthropicBedrock", "", {"api_key": KEY, "aws_region": "us-east-1"}),
    "vertex": ("AsyncAnthropicVertex", "/v1", {"access_token": KEY, "project_id": KEY, "region": "global"}),
}


class Emulator(Settings):
    """The Messages API, with a script in place of the model. It serves inside a `with` block."""

    _server: Server | None = None

    def __enter__(self) -> Self:
        if self._server:
            raise RuntimeError("the emulator is already running")
        self._server = Server(App(self), self.host, self.port)
        return self

    def __exit__(self, *exception: object) -> None:
        if self._server:
            self._server.stop()
            self._server = None

    @property
    def url(self) -> str:
        if self._server is None:
            raise RuntimeError("the emulator is not running: use it in a `with` block")
        return self._server.url

    @property
    def cost(self) -> float:
        """The emulated bill so far, in USD."""
        return sum(request.cost for request in self.requests)

    @overload
    def client(self, platform: Literal["anthropic"] = ..., **options: Any) -> "AsyncAnthropic": ...
    @overload
    def client(self, platform: Platform, **options: Any) -> Any: ...
    def client(self, platform: Platform = "anthropic", **options: Any) -> Any:
        """The SDK's async client for a platform, pointed here. `options` go to its constructor."""
        import anthropic

        if platform not in CLIENTS:
            raise ValueError(f"unknown platform {platform!r}: choose from {', '.join(CLIENTS)}")
        name, path, credentials = CLIENTS[platform]
        if "http_client" not in options:
            # The SDK's own closes itself when collected, on the loop of whichever test is then running.
            # There is no TLS here, and loading certificates would take longer than most tests.
            options["http_client"] = anthropic.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        return getattr(anthropic, name)(base_url=self.url + path, **credentials | options)

    def assert_healthy(self, *, rewrites: int | None = 0, refusals: int = 0) -> None:
        """Assert that the script played, nothing was refused, and each request extended the one before.

        `rewrites` and `refusals` are the exact numbers expected; `rewrites=None` allows any. Errors from
        a `Fail` step or a fault are not refusals.
        """
        __tracebackhide__ = True
        numbered = list(enumerate(self.requests))
        unplayable = [f"request {i}: {r.error}" for i, r in numbered if r.refused and r.status == 418]
        refused = [f"request {i}: {r.status} {r.error}" for i, r in numbered if r.refused and r.status != 418]
        refused += [f"count_tokens: {r.status} {r.error}" for r in self.token_counts if r.refused]
        rewritten = [f"request {i} ({r.conversation}): {r.rewrite}" for i, r in numbered if r.rewrite]
        checks = (
            ("script errors", unplayable, 0),
            ("refusals", refused, refusals),
            ("rewrites", rewritten, rewrites),
        )
        for name, found, expected in checks:
            if expected is not None and len(found) != expected:
                raise AssertionError("\n  ".join([f"expected {expected} {name}, found {len(found)}", *found[:10]]))
