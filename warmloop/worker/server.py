"""A worker with an HTTP server of its own. At the end it drains first, and answers requests until that is done."""

import socket
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext

import anyio
import uvicorn

from warmloop.conversation.errors import ConfigError
from warmloop.worker.service import Worker


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Uvicorn would stop listening at once, and end by raising the signal again."""
        return nullcontext()


@asynccontextmanager
async def serving(worker: Worker, host: str, port: int) -> AsyncIterator[str]:
    """Run the worker for the length of the block, which gets its URL."""
    config = uvicorn.Config(
        worker,
        interface="asgi3",
        http="h11",  # httptools, which uvicorn prefers if it is installed, takes headers of any size
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=75,  # longer than load balancers keep an idle connection
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)

    async def serve() -> None:
        with anyio.CancelScope(shield=True):
            await server.serve([listener])

    with _listen(host, port) as listener:
        async with worker, anyio.create_task_group() as tasks:
            tasks.start_soon(serve)
            try:
                yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
            finally:
                await worker.drain()
                server.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"can't listen on {host}, port {port}: {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
