"""An ASGI application that serves one agent to AG-UI frontends."""

import hashlib
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskGroup
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send

from warmloop.ag_ui.adapter import read_request, respond
from warmloop.ag_ui.files import FileThread, LiveRun
from warmloop.runtime.agent import Agent
from warmloop.runtime.inputs.options import RunOptions
from warmloop.runtime.tasks import background_tasks
from warmloop.tools.callbacks import awaited

_MAX_BODY_BYTES = 32 * 2**20
_DRAIN_SECONDS = 20


class AgUi(anyio.AsyncContextManagerMixin):
    """Keeps each user's threads in a folder, and runs them within its `async with` block or its own lifespan.

    `authenticate` turns a request into a principal, which is JSON, or refuses it with a false value. `run_options`
    gives a principal's options for a run. Either may be async.
    """

    def __init__(
        self,
        agent: Agent[Any],
        folder: str | os.PathLike[str],
        *,
        authenticate: Callable[[Request], Any],
        run_options: Callable[[Any], RunOptions[Any] | Awaitable[RunOptions[Any]]] = lambda user: {"context": user},
    ) -> None:
        self._agent, self._folder = agent, Path(folder)
        self._authenticate, self._run_options = authenticate, run_options
        self._runs: dict[Path, LiveRun] = {}
        self._locks: WeakValueDictionary[Path, anyio.Lock] = WeakValueDictionary()
        self._tasks: TaskGroup | None = None
        self._app = Starlette(
            routes=[Route("/{path:path}", self._post, methods=["POST"])],
            exception_handlers={HTTPException: _problem},
            lifespan=self._lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    @asynccontextmanager
    async def _lifespan(self, _: object) -> AsyncIterator[None]:
        async with self:
            yield

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncIterator[Self]:
        await anyio.Path(self._folder).mkdir(0o700, parents=True, exist_ok=True)
        async with self._agent, background_tasks() as self._tasks:
            try:
                yield self
            finally:
                self._tasks = None
                with anyio.move_on_after(_DRAIN_SECONDS):
                    for run in list(self._runs.values()):
                        await run.has_ended.wait()

    async def _post(self, request: Request) -> Response:
        if not (principal := await awaited(self._authenticate(request))):
            raise HTTPException(401, "the request's credentials are missing or not valid")
        given = await read_request(Request(request.scope, _bounded(request.receive)))
        options = await awaited(self._run_options(principal))
        key = hashlib.sha256(json.dumps([principal, given.thread_id], sort_keys=True).encode()).hexdigest()
        file = self._folder / f"{key[:32]}.jsonl"
        async with self._locks.setdefault(file, anyio.Lock()):
            if self._tasks is None:
                raise HTTPException(503, "it isn't running; where it is mounted, enter its `async with` block")
            return await respond(given, FileThread(file, self._agent, options, self._runs, self._tasks), self._agent)


def _bounded(receive: Receive) -> Receive:
    size = 0

    async def counting() -> Message:
        nonlocal size
        message = await receive()
        if (size := size + len(message.get("body", b""))) > _MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is over the limit of {_MAX_BODY_BYTES} bytes")
        return message

    return counting


async def _problem(_: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
