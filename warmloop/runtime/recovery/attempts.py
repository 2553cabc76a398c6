"""The attempts at one turn: what to try after a rejection, and whether a reply may stand."""

from collections import Counter

from warmloop.conversation.entries import Entry, Interruption, Part, Repair, Reply, SideRequest, Withdrawal
from warmloop.conversation.events import Retrying
from warmloop.policies.delivery import LADDER, Feature
from warmloop.policies.fallback.rejections import (
    FeatureSearch,
    evidence,
    is_crash,
    is_rejection,
    is_too_long,
    may_be_about_content,
)
from warmloop.policies.retry import Failure
from warmloop.policies.unanswered import declined_input
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.compaction import compact_now
from warmloop.runtime.context.prefix import may_step_down
from warmloop.runtime.context.preparation import Prepared, prepare
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.content import ContentSearch
from warmloop.runtime.recovery.rejections import (
    features_in_use,
    known_repair,
    probe_finds_a_cause,
    surely_pointed_at,
)
from warmloop.runtime.recovery.trial import Trial
from warmloop.runtime.request.building import next_request
from warmloop.runtime.run import Run

_MOST_REPEATS = 2


class Recovery:
    """Remedies come cheapest first: what the error names, what its paths point at, features, then experiments."""

    def __init__(self, run: Run) -> None:
        self.is_retry = False
        self._run = self._attempt = run
        self._sent: Counter[int] = Counter()
        self._start_over()

    def _start_over(self) -> None:
        self._search = FeatureSearch()
        self._repairs: list[Repair] = []
        self._has_probed = False
        self._pointed: list[Part] = []
        self._proposal: list[Entry] = []
        self._content: ContentSearch | None = None
        self._unexplained: RequestError | None = None
        """The error from which on all was guesswork."""

    def next_attempt(self) -> Run:
        """The run itself, or a trial of it with the changes so far."""
        suspects, changes = self._search.suspects, [*self._proposal, *self._repairs]
        self._attempt = Trial.of(self._run, suspects, changes) if suspects or changes else self._run
        return self._attempt

    async def rejected(self, sent: Prepared, error: RequestError) -> None:
        """Change something for the next attempt, or raise the error if nothing is left to try."""
        self.is_retry, failure = True, error.failure
        self._sent[fingerprint := hash((sent.request.body, *sent.request.headers.values()))] += 1
        # A change can leave the request as it was, where the application itself put the rejected thing in it.
        if self._sent[fingerprint] > _MOST_REPEATS or not await self._follow_error(sent, failure):
            if not (may_be_about_content(failure) or self._has_crashed_before(failure)):
                raise error
            self._unexplained = self._unexplained or error
            if not await self._guess(sent, failure):
                raise self._unexplained
        self._run.emit(Retrying(failure.message, 0.0))

    def _has_crashed_before(self, failure: Failure) -> bool:
        """A 500 is an outage, until a second run of the same input gets one too. Some guardrails answer so."""
        unanswered = self._run.state.unanswered
        return failure.status in (500, 502) and bool(unanswered) and unanswered[0].position < self._run.first_position

    async def _follow_error(self, sent: Prepared, failure: Failure) -> bool:
        if (repairs := await known_repair(self._attempt, sent, failure)) is not None:
            self._repairs += repairs
            return True
        if is_crash(failure) and not is_too_long(failure):
            return await probe_finds_a_cause(self._attempt, failure)
        return self._search.suspect_named(failure, self._dispensable())

    def _dispensable(self) -> list[Feature]:
        may_step = may_step_down(self._run.settings)
        return [each for each in features_in_use(self._attempt) if may_step or each not in LADDER]

    async def _guess(self, sent: Prepared, failure: Failure) -> bool:
        run = self._run
        if self._content and self._content.has_compacted:
            self._content = None
        if self._content is None:
            self._search.clear_named(failure)
            if pointed := surely_pointed_at(run.state, self._pointed, sent.request, failure):
                self._pointed += pointed
                self._proposal = [Withdrawal("rejected", tuple(self._pointed), evidence(failure))]
                return True
            self._proposal = []
            if not is_too_long(failure) and self._search.guess(failure, self._dispensable()):
                return True
            if not (self._has_probed or is_crash(failure)) and await probe_finds_a_cause(self._attempt, failure):
                self._has_probed = True
                return True
            self._pointed = []
            self._content = ContentSearch(
                run, await self._without_suspects(), sent.request, failure, may_blame_prompt=True
            )
        proposal = await self._content.next_proposal()
        if proposal is None and self._content.blames_input:
            await run.append(Interruption("rejected", evidence(failure)))
        self._proposal = proposal or []
        return proposal is not None

    async def _without_suspects(self) -> Run:
        run, prefix = self._run, self._run.state.prefix
        if not (self._search.suspects and prefix):
            return run
        await prepare(trial := Trial.of(run, self._search.suspects), prefix.wanted, is_retry=True)
        return trial

    async def log(self, sent: Prepared, reply: Reply) -> bool:
        """Log a reply, with the trial that led to it. Returns whether it stands; it is paid for either way."""
        run, objection = self._run, None
        if isinstance(self._attempt, Trial):
            self._attempt.adopt()
        try:
            reply = await detection.with_checked_usage(run, sent.request, reply)
            step = detection.step_to(run, reply)
            objection = await detection.objection_to(run, step)
        finally:
            run.record(SideRequest("discarded", reply.bill) if objection else reply)
        await run.save()
        if objection:
            run.emit(Retrying(objection, 0.0))
        else:
            await detection.learn(run, reply, step, sent.server_catalog)
        await detection.confirm(run, self._search)
        self._start_over()
        self.is_retry = True
        return not objection


async def compact_despite_rejections(run: Run) -> bool:
    """Compact now, and withdraw whatever stands in the way of the summary."""
    if withdrawal := declined_input(run.state):  # a summary would put it out of the next prompt's reach
        await run.append(withdrawal)
    search, changes = None, list[Entry]()
    while True:
        trial = Trial.of(run, {}, changes) if changes else run
        try:
            is_shorter = await compact_now(trial)
        except RequestError as error:
            if not may_be_about_content(error.failure):
                raise
            search = search or ContentSearch(run, run, next_request(run), error.failure, may_blame_prompt=False)
            if (proposal := await search.next_proposal()) is None:
                # The summary of a transcript needs no feature, so there is none to step down from.
                if is_rejection(error.failure) and not is_too_long(error.failure):
                    return await compact_now(run, overflowed=True)
                raise
            if search.has_compacted:
                return True
            changes = proposal
        else:
            if is_shorter and isinstance(trial, Trial):
                trial.adopt()
            return is_shorter
