"""Finding what in a conversation an endpoint rejects, whatever words it uses for that.

A rejected set of parts is halved until one part is left, which is then withdrawn. Where both halves get through, no
part is to blame, and there is too much: of attachments, of which the oldest give way, or of everything, which calls
for a summary. Each finding is only proposed. It joins the log if the turn's own request then succeeds.
"""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from itertools import chain
from typing import TypeAlias

from warmloop.conversation.blocks import THINKING, is_media, is_server_search
from warmloop.conversation.context import Round, without_extras
from warmloop.conversation.entries import Entry, Part, Prompt, Repair, Withdrawal, WithdrawalReason, defers
from warmloop.conversation.parts import parts_of, tool_of
from warmloop.conversation.rendering import render
from warmloop.conversation.state import State
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import rejections
from warmloop.policies.fallback.paths import pointed_at
from warmloop.policies.retry import Failure
from warmloop.runtime.api.errors import RequestError
from warmloop.runtime.context.compaction import compact_now
from warmloop.runtime.context.prefix import rebuilt_prefix
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.experiments import Experiments
from warmloop.runtime.recovery.rejections import fresh_blocks
from warmloop.runtime.request.building import Request
from warmloop.runtime.run import Run

Changes: TypeAlias = list[Entry]

_SMALLEST_WINDOW = 1_500
_RETRIES_IF_RANDOM = 3
_NO_FILES = ("text", "tool_use", "schema")  # nothing in these can have gone missing


class ContentSearch:
    def __init__(self, run: Run, base: Run, request: Request, failure: Failure, *, may_blame_prompt: bool) -> None:
        """`base` is the run, or a trial of it without the features that the endpoint lacks."""
        self.blames_input = False
        """Whether the search has ended at input that the user has to hear of, and that the next prompt withdraws."""
        self._run, self._base, self._request, self._failure = run, base, request, failure
        self._may_blame_prompt = may_blame_prompt
        self._evidence = rejections.evidence(failure)
        self._experiments = Experiments(base, failure)
        self._parts = parts_of(run.state.context)
        prompt = run.state.unanswered_prompt
        self._prompt = list(parts_of([prompt])) if prompt and may_blame_prompt else []
        unanswered = (item for item in reversed(run.state.unanswered) if isinstance(item.entry, Prompt))
        self._prompts = [list(parts_of([item])) for item in unanswered]
        """Those that have had no answer, each of which stands or falls as a whole."""
        self._offenders: list[Part] = []
        self.has_compacted = False
        """If so, the parts have changed, and another rejection needs another search."""
        self._proposals = self._propose()

    async def next_proposal(self) -> Changes | None:
        """What to try next, now that the last proposal has been rejected too."""
        return await anext(self._proposals, None)

    async def _propose(self) -> AsyncIterator[Changes]:
        if self._failure.status == 404 and all(each["type"] in _NO_FILES for each in self._parts.values()):
            return
        if rejections.is_too_long(self._failure):
            for changes in self._without_old_media() if self._is_mostly_media() else ():
                yield changes
            if not await self._is_too_long_without_history():
                try:
                    if await self._compact(rejections.stated_window(self._failure)):
                        yield []
                    return
                except RequestError as error:  # the summary may have met an offender
                    if not rejections.may_be_about_content(error.failure):
                        raise
        if await self._experiments.rejects_everything():
            if prefix := await rebuilt_prefix(self._run.session, self._run.state):
                yield [prefix]
            return  # the conversation has nothing to do with it
        for changes in self._other_forms():
            yield changes
        async for changes in self._isolate():
            yield changes

    def _other_forms(self) -> Iterator[Changes]:
        """The same content, without what experiments leave out anyway, or with what some endpoints miss in it."""
        if rejections.is_rejection(self._failure) and not rejections.is_too_long(self._failure):
            if _has_extras(self._run.state):
                yield [self._plainest()]
            if rejections.is_about_thinking(self._failure):
                yield [Repair(self._evidence, fills_thinking=True)]

    async def _isolate(self) -> AsyncIterator[Changes]:
        while found := await self._rejected_prompt() or await self._narrow(self._likeliest_first()):
            if not (rejections.is_too_long(self._failure) or await self._experiments.always_rejects(found)):
                for _ in range(_RETRIES_IF_RANDOM):  # the endpoint fails at random, so nothing is to blame
                    yield self._withdrawing("rejected", [])
                return
            if len(found) > 1 and found not in self._prompts:
                break
            if await self._is_deferral_broken(found[0]):
                yield []
                return
            if not await self._blame(found):
                return
            yield self._withdrawing("rejected", [])
        if self._offenders and not found and _has_extras(self._run.state):
            yield [*self._withdrawing("rejected", []), self._plainest()]  # what cited an offender can't stay either
        async for changes in self._too_much(found) if found else self._nothing_found():
            yield changes

    async def _rejected_prompt(self) -> list[Part]:
        for parts in self._prompts:
            if set(parts).isdisjoint(self._offenders) and await self._experiments.rejects(parts):
                return parts
        return []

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
        new, tried = {item.position for item in context[-unanswered - 1 :]}, set(chain(*self._prompts))
        groups: list[list[Part]] = [[], [], []]
        for part in self._parts.keys() - tried:
            groups[0 if part in pointed else 1 if part.position in new else 2].append(part)
        order = {part: number for number, part in enumerate(self._parts)}
        return [sorted(group, key=order.__getitem__) for group in groups]

    async def _is_deferral_broken(self, part: Part) -> bool:
        """A schema that is rejected may be so for coming by reference, and then no tool is to blame."""
        prefix = self._base.state.prefix
        is_reference = tool_of(self._parts[part]) and prefix and defers(prefix.delivery)
        return bool(is_reference) and await detection.is_broken(self._base, Feature.DEFERRAL)

    async def _blame(self, parts: list[Part]) -> bool:
        """Withdraw a part with its copies, or a whole prompt. False if it isn't ours to withdraw."""
        block = self._parts[parts[0]]
        if len(parts) == 1:
            parts = [other for other, each in self._parts.items() if each == block and other not in self._offenders]
        if not set(parts).isdisjoint(self._prompt):
            self.blames_input = True
            return False
        is_second_attachment = is_media(block) and any(is_media(self._parts[each]) for each in self._offenders)
        self._offenders += parts
        # Then all may have expired, or the model takes none, and halving would find them one by one.
        for part in self._media() if is_second_attachment else ():
            if part not in self._prompt and await self._experiments.always_rejects([part]):
                self._offenders.append(part)
        return True

    async def _nothing_found(self) -> AsyncIterator[Changes]:
        """Every experiment so far got through, and only the turn's own request has been rejected."""
        parts = [part for part in self._parts if part not in self._offenders]
        is_plain = rejections.is_rejection(self._failure) or self._failure.status == 413
        if not (is_plain or len(parts) > 1) or await self._experiments.rejects_filler(0):
            return  # it is about a field
        for _ in range(_RETRIES_IF_RANDOM if is_plain and len(parts) > 1 else 0):
            yield self._withdrawing("rejected", [])
        if len(parts) > 1 and (await self._window(parts) or await self._experiments.always_rejects(parts)):
            async for changes in self._too_much(parts):
                yield changes
        elif is_plain:  # the endpoint lets experiments through that it rejects as turns
            results = parts_of([item for item in self._run.state.unanswered if isinstance(item.entry, Round)])
            if new := [part for part, block in results.items() if not tool_of(block) and part in parts]:
                yield self._withdrawing("rejected", new)
            self.blames_input = self._may_blame_prompt

    async def _too_much(self, parts: list[Part]) -> AsyncIterator[Changes]:
        """Ways to make less of parts that are rejected together."""
        media = [part for part in parts if is_media(self._parts[part])]
        if len(media) > 1 and await self._experiments.always_rejects(media):
            for changes in self._without_old_media():
                yield changes
        elif render(self._base.state.reduced_to(parts)).tokens < _SMALLEST_WINDOW:
            older, newer = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            if len(together := await self._narrow([older], alongside=newer)) == 1:
                yield self._withdrawing("rejected", together)
        if await self._compact(await self._window(parts)):
            yield []

    async def _window(self, parts: list[Part]) -> int | None:
        """The size of these parts, if any text of that size is rejected. Other conversations will go by it."""
        size = render(self._base.state.reduced_to(parts))
        is_large = size.tokens >= _SMALLEST_WINDOW
        return (
            size.tokens
            if is_large and await self._experiments.rejects_filler(size.tokens - size.prefix_tokens)
            else None
        )

    def _media(self) -> list[Part]:
        return [part for part, block in self._parts.items() if is_media(block) and part not in self._offenders]

    def _without_old_media(self) -> Iterator[Changes]:
        """The older half gives way at each step, so that the next few attachments bring no new rewrite."""
        old, count = [part for part in self._media()[:-1] if part not in self._prompt], 0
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

    async def _is_too_long_without_history(self) -> bool:
        """Whether the prefix is rejected alone, or with one prompt that has had no answer."""
        for parts in ([], *self._prompts):
            is_large = render(self._base.state.reduced_to(parts)).tokens > self._request.tokens / 3
            if is_large and await self._experiments.rejects(parts):
                return True
        return False

    async def _compact(self, window: int | None) -> bool:
        """A summary is paid for, so it goes into the real log. So do the offenders, which it must not meet."""
        run, is_shorter = self._run, False
        if run.settings.compaction:
            if window:
                run.session.knowledge.window.set(window, run.settings.clock())
            for entry in (*self._withdrawing("rejected", []), *([self._plainest()] if run.state.awaits_server else ())):
                await run.append(entry)
                self.has_compacted = True
            is_shorter = await compact_now(run, overflowed=True)
        self.has_compacted |= is_shorter
        self.blames_input = bool(self._prompt) and not is_shorter  # a shorter prompt may yet fit
        return is_shorter


def _has_extras(state: State) -> bool:
    """Whether the request holds anything that an experiment leaves out."""
    is_signed = any(block["type"] in THINKING or is_server_search(block) for block in fresh_blocks(state))
    return is_signed or state.awaits_server or state.fills_thinking or without_extras(state.context) != state.context
