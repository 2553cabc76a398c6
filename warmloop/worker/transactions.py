"""Running transactions off the event loop. A run makes about ten, and AnyIO's threads would cost more than they do."""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import sqlalchemy as sa

from warmloop.conversation.errors import WarmloopError

T = TypeVar("T")
Work: TypeAlias = Callable[[sa.Connection], Any]
_Outcome: TypeAlias = tuple[asyncio.Future[Any], Any, Exception | None]


class UnavailableError(WarmloopError):
    """The database can't be used just now. A write that raises this may still have been made."""

    @classmethod
    def after(cls, seconds: float) -> Self:
        return cls(f"the database gave no answer in {seconds} seconds")


class _Request(NamedTuple):
    work: Work
    answer: asyncio.Future[Any]


class TransactionQueue:
    """A queue of work, with threads that do up to `batch` pieces of it in each transaction."""

    def __init__(self, threads: int, transact: Callable[[Sequence[Work]], list[Any]], batch: int = 1) -> None:
        self._most_threads, self._transact, self._batch = threads, transact, batch
        self._queue: SimpleQueue[_Request | None] = SimpleQueue()
        self._threads = self._unanswered = 0

    async def run(self, work: Callable[[sa.Connection], T], seconds: float) -> T:
        """Work that is cancelled or times out is dropped if it hasn't begun, and otherwise goes on unseen."""
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[T] = loop.create_future()
        self._unanswered += 1
        if self._threads < min(self._unanswered, self._most_threads):
            threading.Thread(target=self._serve, args=[self._queue], name="warmloop-database", daemon=True).start()
            self._threads += 1
        self._queue.put(_Request(work, answer))
        timer = loop.call_later(seconds, self._time_out, self._queue, answer, seconds)
        try:
            return await answer
        finally:
            timer.cancel()

    def _time_out(self, queue: object, answer: asyncio.Future[Any], seconds: float) -> None:
        _settle([(answer, None, UnavailableError.after(seconds))])
        if queue is self._queue:
            self.close()  # its threads may be stuck on dead connections

    def close(self) -> None:
        """Let the threads end when they have done the work so far. Any later work gets new ones."""
        for _ in range(self._threads):
            self._queue.put(None)
        self._queue, self._threads = SimpleQueue(), 0

    def _serve(self, queue: SimpleQueue[_Request | None]) -> None:
        while first := queue.get():
            requests = [first]
            while len(requests) < self._batch and not queue.empty():  # a queue with batches has one thread
                if (request := queue.get()) is None:
                    queue.put(None)
                    break
                requests.append(request)
            outcomes = self._outcomes([each for each in requests if not each.answer.done()])
            with suppress(RuntimeError):  # the event loop has closed
                first.answer.get_loop().call_soon_threadsafe(self._finish, len(requests), outcomes)
            first = request = None  # an idle thread must not keep a large result
            del requests, outcomes

    def _outcomes(self, requests: list[_Request]) -> list[_Outcome]:
        try:
            values = self._transact([each.work for each in requests]) if requests else []
            return [(each.answer, value, None) for each, value in zip(requests, values, strict=True)]
        except Exception as error:
            if len(requests) == 1 or isinstance(error, UnavailableError):
                return [(each.answer, None, error) for each in requests]
        # One of them was refused, and all were rolled back.
        return [outcome for each in requests for outcome in self._outcomes([each])]

    def _finish(self, count: int, outcomes: list[_Outcome]) -> None:
        self._unanswered -= count
        _settle(outcomes)


def _settle(outcomes: list[_Outcome]) -> None:
    for answer, value, error in outcomes:
        if answer.done():
            continue
        if error is None:
            answer.set_result(value)
        else:
            answer.set_exception(error)
