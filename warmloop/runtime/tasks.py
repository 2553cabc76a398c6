"""Task groups as the runtime uses them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from anyio.abc import TaskGroup


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """A task group whose first error leaves it as itself, not inside an `ExceptionGroup`."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
        return
    except BaseExceptionGroup as group:
        first = group.exceptions[0]
    raise first


@asynccontextmanager
async def background_tasks() -> AsyncIterator[TaskGroup]:
    """A task group whose tasks are cancelled at the end of the block."""
    async with task_group() as tasks:
        yield tasks
        tasks.cancel_scope.cancel()
