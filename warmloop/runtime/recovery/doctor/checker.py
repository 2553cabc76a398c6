"""Running the doctor's checks. What a response doesn't show is unknown, and never a yes or a no."""

import uuid
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from warmloop.conversation.blocks import text_block
from warmloop.conversation.encoding import Json
from warmloop.conversation.entries import Ttl
from warmloop.conversation.errors import ModelError
from warmloop.conversation.usage import Usage
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import rejections
from warmloop.policies.fallback.probes import control, filler
from warmloop.policies.models import SAFE_MINIMUM
from warmloop.policies.retry import Failure
from warmloop.runtime.api.endpoint import AFFINITY_HEADER
from warmloop.runtime.recovery import probing
from warmloop.runtime.request.building import one_off_request
from warmloop.runtime.request.sending import Response
from warmloop.runtime.run import Run

CheckResult: TypeAlias = tuple[bool | None, str]
CheckFunction: TypeAlias = Callable[["Checker"], Awaitable[CheckResult]]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    holds: bool | None
    """`None` where the responses don't show."""
    detail: str


class RejectedError(Exception):
    """The endpoint won't take a request, which settles the check that sent it."""


class UndecidedError(Exception):
    """A check can't be settled on this endpoint, or not now."""


@dataclass(eq=False)
class Checker:
    run: Run
    timeout: float
    baseline: Usage = field(default_factory=Usage)
    """Of a request with no feature in it."""
    results: dict[str, bool | None] = field(default_factory=dict)

    async def begin(self) -> None:
        """An outage or a bad key is an error, and not a table of missing features."""
        counted = await probing.count_tokens(self.run.session.endpoint, one_off_request(self.run, control(), ()))
        try:
            outcome = await probing.ask(self.run, control(), (), counted, self.timeout)
        except TimeoutError:
            raise ModelError(f"the endpoint gave no answer in {self.timeout:g} seconds") from None
        if isinstance(outcome, Failure):
            raise ModelError(outcome.message, outcome.status)
        self.baseline = outcome.bill.usage

    async def perform(self, check: CheckFunction) -> Check:
        """A check is named after its function. Its requests share a backend, as a conversation's do."""
        self.run.headers = {AFFINITY_HEADER: uuid.uuid4().hex}
        try:
            holds, detail = await check(self)
        except RejectedError as error:
            holds, detail = False, str(error)
        except UndecidedError as error:
            holds, detail = None, str(error)
        self.results[check.__name__] = holds
        return Check(check.__name__, holds, detail)

    def needs(self, *names: str) -> None:
        if missing := [name for name in names if not self.results[name]]:
            raise UndecidedError(f"needs {' and '.join(missing)}")

    async def ask(self, prompt: Json, feature: Feature | None = None) -> Response:
        try:
            outcome = await probing.ask(self.run, prompt, probing.betas_for(self.run, feature), deadline=self.timeout)
        except TimeoutError:
            raise UndecidedError(f"no answer in {self.timeout:g} seconds") from None
        if isinstance(outcome, Failure):
            raise (RejectedError if rejections.is_rejection(outcome) else UndecidedError)(rejections.evidence(outcome))
        return outcome

    async def input_tokens(self, prompt: Json, feature: Feature | None = None) -> int:
        if (tokens := (await self.ask(prompt, feature)).bill.usage.total_input_tokens) is None:
            raise UndecidedError("accepted, but there are no token counts to judge by")
        return tokens

    async def cache_read(self, prompt: Json, feature: Feature | None = None) -> int:
        if (tokens := (await self.ask(prompt, feature)).bill.usage.cache_read_input_tokens) is None:
            raise UndecidedError("responses don't say what was read from the cache")
        return tokens

    def cacheable(self, ttl: Ttl = "5m", tokens: int | None = None) -> list[Json]:
        """A marked system prompt that nothing has cached before, and that is surely long enough."""
        shortest = self.run.session.model.cache_minimum if self.results.get("cache_minimum") else SAFE_MINIMUM
        return [marked(text_block(f"{uuid.uuid4().hex} {filler(tokens or shortest)}"), ttl)]


def marked(block: Json, ttl: Ttl = "5m") -> Json:
    return block | {"cache_control": {"type": "ephemeral", **({"ttl": ttl} if ttl == "1h" else {})}}
