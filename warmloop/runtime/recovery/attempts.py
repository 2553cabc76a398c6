"""The attempts at one turn: what to try after a rejection, and whether a reply may stand."""

from warmloop.conversation.entries import Reply, SideRequest
from warmloop.conversation.events import Retrying
from warmloop.policies.fallback import usage_checks
from warmloop.policies.fallback.rejections import FeatureSearch
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.preparation import Prepared
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.rejections import recover_from_rejection
from warmloop.runtime.recovery.trial import Trial
from warmloop.runtime.run import Run

_MOST_REPEATS = 2


class Recovery:
    def __init__(self, run: Run) -> None:
        self._run = self._attempt = run
        self._search = FeatureSearch()
        self._rejections: list[tuple[int, RequestError]] = []
        self.is_retry = False

    def next_attempt(self) -> Run:
        """The run itself, or a trial of it without the features under suspicion."""
        self._attempt = Trial.of(self._run, self._search.suspects) if self._search.suspects else self._run
        return self._attempt

    async def rejected(self, sent: Prepared, error: RequestError) -> None:
        """Change something for the next attempt, or raise the error if nothing is left to try."""
        self.is_retry, fingerprint = True, hash((sent.request.body, *sent.request.headers.values()))
        self._rejections.append((fingerprint, error))
        # A change can leave the request as it was, where the application itself put the rejected thing in it.
        is_futile = sum(each == fingerprint for each, _ in self._rejections) > _MOST_REPEATS
        if is_futile or not await recover_from_rejection(self._run, self._attempt, self._search, sent, error.failure):
            # When every guess has failed too, the first rejection was never about a feature.
            raise self._rejections[0][1] if self._search.is_exhausted else error
        self._run.emit(Retrying(error.failure.message, 0.0))

    async def log(self, sent: Prepared, reply: Reply) -> bool:
        """Log a reply, with the trial that led to it. Returns whether it stands; it is paid for either way."""
        run, objection = self._run, None
        if isinstance(self._attempt, Trial):
            self._attempt.adopt()
        try:
            reply = await detection.with_checked_usage(run, sent.request, reply)
            step = usage_checks.step_to(reply, run.conversation, run.session.model)
            objection = await detection.objection_to(run, step)
        finally:
            run.record(SideRequest("discarded", reply.bill) if objection else reply)
        await run.save()
        if objection:
            run.emit(Retrying(objection, 0.0))
        else:
            await detection.learn(run, reply, step, sent.server_catalog)
        await detection.confirm(run, self._search)
        self._search, self.is_retry = FeatureSearch(), True
        return not objection
