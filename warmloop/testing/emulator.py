"""The emulator as a test holds it: a server on loopback, a clock, and the record of what was asked."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from warmloop.testing.app import App
from warmloop.testing.record import Request
from warmloop.testing.server import Server
from warmloop.testing.settings import Settings

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic


@dataclass(eq=False, kw_only=True)
class Emulator(Settings):
    """The Messages API, with a script in place of the model. It serves inside a `with` block."""

    host: str = "127.0.0.1"
    port: int = 0
    requests: list[Request] = field(default_factory=list, init=False, repr=False)
    """The requests for a message, in order of arrival."""
    token_counts: list[Request] = field(default_factory=list, init=False, repr=False)
    """The requests to `count_tokens`."""
    _server: Server | None = field(default=None, init=False, repr=False)

    def __enter__(self) -> Self:
        self._server = Server(App(self, self.requests, self.token_counts), self.host, self.port)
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

    def client(self, **options: Any) -> "AsyncAnthropic":
        from anthropic import AsyncAnthropic, DefaultAsyncHttpxClient

        # The SDK's default HTTP client closes itself when collected, on whichever test's loop is then running.
        options.setdefault("http_client", DefaultAsyncHttpxClient(trust_env=False, verify=False))
        return AsyncAnthropic(base_url=self.url, api_key="emulator", **options)

    def assert_healthy(self, *, rewrites: int | None = 0, refusals: int = 0) -> None:
        """Assert that the script played, nothing was refused, and each request extended the one before.

        `rewrites` and `refusals` are the exact numbers expected; `rewrites=None` allows any. Errors from a
        `Fail` step or a fault are not refusals.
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
                raise AssertionError(
                    "\n  ".join([f"expected {expected} {name}, found {len(found)}", *found[:10]])
                )
