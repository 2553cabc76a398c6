"""Finding what in a conversation an endpoint rejects, whatever words it uses for that.

A rejected set of parts is halved until one part is left, which is then withdrawn. Where both halves get through, no
part is to blame, and there is too much: of attachments, of which the oldest give way, or of everything, which calls
for a summary. Each finding is only proposed. It joins the log if the turn's own request then succeeds.
"""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import TypeAlias

from warmloop.conversation.blocks import THINKING, is_media, is_server_search
from warmloop.conversation.context import Round, without_extras
from warmloop.conversation.entries import Entry, Part, Repair, Reply, Withdrawal, WithdrawalReason, defers
from warmloop.conversation.parts import parts_of, tool_of
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import rejections
from warmloop.policies.fallback.paths import pointed_at
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.compaction import compact_now, fixed_tokens
from warmloop.runtime.context.prefix import rebuilt_prefix
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.experiments import Experiments
from warmloop.runtime.request import Request
from warmloop.runtime.run import Run

Changes: TypeAlias = list[Entry]

_SMALLEST_WINDOW = 1_500


class ContentSearch:
    def __init__(self, run: Run, base: Run, request: Request, failure: Failure, *, may_blame_prompt: bool) -> None:
        """`base` is the run, or a trial of it without the features that the endpoint lacks."""
        self.blames_input = False
        """Whether the search has ended at input that the user has to hear of, and that the next prompt withdraws."""
        self._run, self._base, self._request, self._failure = run, base, request, failure
        self._may_blame_prompt = may_blame_prompt
        self._evidence = rejections.evidence(failure)
        self._experiments = Experiments(base)
        self._parts = parts_of(run.state.context)
        prompt = run.state.unanswered_prompt
        self._prompt = list(parts_of([prompt])) if prompt and may_blame_prompt else []
        self._offenders: list[Part] = []
        self._is_overflow = False
        self.has_compacted = False
        """If so, the parts have changed, and another rejection needs another search."""
        self._proposals = self._propose()

    async def next_proposal(self) -> Changes | None:
        """What to try next, now that the last proposal has been rejected too."""
        return await anext(self._proposals, None)

    async def _propose(self) -> AsyncIterator[Changes]:
        if self._failure.status == 404 and not any(map(is_media, self._parts.values())):
            return  # only a file could have gone missing
        if rejections.is_too_long(self._failure):
            if self._is_mostly_media():
                for changes in self._without_old_media():
                    yield changes
                self.blames_input = self._may_blame_prompt
                return
            if not await self._is_too_long_by_itself():
                try:
                    if await self._compact(rejections.stated_window(self._failure)):
                        yield []
                    return
                except RequestError as error:  # the summary may have met an offender
                    if not rejections.may_be_about_content(error.failure):
                        raise
        if await self._experiments.rejects([]):
            if prefix := await rebuilt_prefix(self._run.session, self._run.state):
                yield [prefix]
            return  # the conversation has nothing to do with it
        async for changes in self._isolate():
            yield changes

    async def _isolate(self) -> AsyncIterator[Changes]:
        state, is_plain_rejection = self._run.state, rejections.is_rejection(self._failure)
        if is_plain_rejection and not rejections.is_too_long(self._failure) and _has_extras(state):
            yield [self._plainest()]
        while (found := await self._narrow(self._likeliest_first())) and len(found) == 1:
            if await self._is_deferral_broken(found[0]):
                yield []
                return
            if not self._blame(found[0]):
                return
            yield self._withdrawing("rejected", [])
        if self._offenders and not found and _has_extras(state):
            yield [*self._withdrawing("rejected", []), self._plainest()]  # what cited an offender can't stay either
        if found or is_plain_rejection or self._failure.status == 413:
            async for changes in self._no_single_part(found):
                yield changes

    async def _narrow(self, groups: Iterable[list[Part]], alongside: Sequence[Part] = ()) -> list[Part]:
        """The smallest set that halving finds to be rejected, or nothing if each group gets through."""
        for group in groups:
            live = [part for part in group if part not in self._offenders]
            if live and await self._experiments.rejects([*alongside, *live]):
                # The same halves as in an earlier round, so that those which got through aren't paid for again.
                halves = (group[len(group) // 2 :], group[: len(group) // 2])
                return live if len(live) == 1 else await self._narrow(halves, alongside) or live
        return []

    def _likeliest_first(self) -> list[list[Part]]:
        pointed = {part for each in pointed_at(self._failure, self._request.body, self._parts) for part in each}
        context, unanswered = self._run.state.context, len(self._run.state.unanswered)
        new = {item.position for item in context[-unanswered - 1 :]}
        groups: list[list[Part]] = [[], [], []]
        for part in self._parts:
            groups[0 if part in pointed else 1 if part.position in new else 2].append(part)
        return groups

    async def _is_deferral_broken(self, part: Part) -> bool:
        """A schema that is rejected may be so for coming by reference, and then no tool is to blame."""
        prefix = self._base.state.prefix
        is_reference = tool_of(self._parts[part]) and prefix and defers(prefix.delivery)
        return bool(is_reference) and await detection.is_broken(self._base, Feature.DEFERRAL)

    def _blame(self, part: Part) -> bool:
        """Withdraw a part, and any copy of it. False if it isn't ours to withdraw."""
        block = self._parts[part]
        copies = [other for other, each in self._parts.items() if each == block]
        if not set(copies).isdisjoint(self._prompt):
            self.blames_input = True
            return False
        self._offenders += copies
        return True

    async def _no_single_part(self, found: list[Part]) -> AsyncIterator[Changes]:
        """`found` are rejected together. With none, only the turn's own request has been rejected so far."""
        parts = found or [part for part in self._parts if part not in self._offenders]
        if not found:
            if await self._experiments.rejects_filler(0):
                return  # it is about a field
            if len(parts) > 1:
                yield self._withdrawing("rejected", [])  # it may have been a fluke
        for changes in await self._less(parts):
            yield changes
        self.blames_input = self._may_blame_prompt and not self._is_overflow

    async def _less(self, parts: list[Part]) -> Iterable[Changes]:
        """Ways to make less of some parts, none of which is rejected alone."""
        experiments, size = self._experiments, render(self._base.state.reduced_to(parts))
        media = [part for part in parts if is_media(self._parts[part])]
        if len(media) > 1 and await experiments.rejects(media):
            return self._without_old_media()
        if size.tokens >= _SMALLEST_WINDOW and not set(parts) <= set(self._prompt):
            # Other conversations go by a remembered window, so it has to be shown that any text meets it.
            is_window = await experiments.rejects_filler(size.tokens - size.prefix_tokens)
            if is_window or await experiments.rejects(parts):
                self._is_overflow = True
                return [[]] if await self._compact(size.tokens if is_window else None) else []
        older, newer = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        if together := await self._narrow([older], alongside=newer):
            return [self._withdrawing("rejected", [])] if self._blame(together[0]) else []
        # The endpoint lets experiments through that it would reject as a turn. The new results are the likeliest.
        results = [item for item in self._run.state.unanswered if isinstance(item.entry, Round)]
        new = [part for part, block in parts_of(results).items() if not tool_of(block)]
        return [self._withdrawing("rejected", new)] if new else []

    def _without_old_media(self) -> Iterator[Changes]:
        """The older half gives way at each step, so that the next few attachments bring no new rewrite."""
        media = [part for part, block in self._parts.items() if is_media(block) and part not in self._offenders]
        old, count = [part for part in media[:-1] if part not in self._prompt], 0
        while count < len(old):
            count += (len(old) - count + 1) // 2
            yield self._withdrawing("over_limit", old[:count])

    def _withdrawing(self, reason: WithdrawalReason, more: list[Part]) -> Changes:
        parts = (*self._offenders, *more)
        return [Withdrawal(reason, parts, self._evidence)] if parts else []

    def _plainest(self) -> Repair:
        return Repair(self._evidence, abandons_turn=self._run.state.awaits_server, drops_extras=True)

    def _is_mostly_media(self) -> bool:
        sizes = (len(str(block.get("source", {}).get("data"))) for block in self._parts.values() if is_media(block))
        return self._failure.status == 413 and sum(sizes) > len(self._request.body) / 2

    async def _is_too_long_by_itself(self) -> bool:
        """Whether the prefix and the prompt would be rejected with no history at all."""
        is_large = fixed_tokens(self._run.state) > self._request.tokens / 3
        return is_large and await self._experiments.rejects(self._prompt)

    async def _compact(self, window: int | None) -> bool:
        """A summary is paid for, so it goes into the real log. So do the offenders, which it must not meet."""
        run = self._run
        if run.settings.compaction is None:
            return False
        if window:
            run.session.knowledge.window.set(window, run.settings.clock())
        for entry in (*self._withdrawing("rejected", []), *([self._plainest()] if run.state.awaits_server else ())):
            await run.append(entry)
            self.has_compacted = True
        self.has_compacted |= (is_shorter := await compact_now(run, overflowed=True))
        return is_shorter


def _has_extras(state: State) -> bool:
    """Whether the request holds anything that an experiment leaves out."""
    fresh = (item.entry for item in state.context[state.stale :] if isinstance(item.entry, Reply))
    is_signed = any(block["type"] in THINKING or is_server_search(block) for each in fresh for block in each.blocks)
    return is_signed or state.awaits_server or without_extras(state.context) != state.context
