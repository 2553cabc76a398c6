"""An ASGI application on its own thread and event loop, which starts and stops in milliseconds.

The application hangs up on a client by raising `ConnectionAbortedError`.
"""

import asyncio
import socket
import threading
from collections import deque
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

_recent_ports: deque[int] = deque(maxlen=4_096)


def _listen(host: str, port: int) -> socket.socket:
    """Avoid the ports of earlier emulators, since clients remember what they have learned of an address."""
    while True:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        if port or listener.getsockname()[1] not in _recent_ports:
            _recent_ports.append(listener.getsockname()[1])
            return listener
        listener.close()


class Server:
    def __init__(self, app: ASGIApp, host: str, port: int) -> None:
        self._app = app
        config = uvicorn.Config(
            self._handle,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_config=None,
            proxy_headers=False,
            timeout_keep_alive=3600,
        )
        self._uvicorn = uvicorn.Server(config)
        is_v6 = ":" in host
        self._socket = _listen(host, port)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if is_v6 else host}:{self._socket.getsockname()[1]}"
        self._stopping: Future[None] = Future()
        started: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(started)], name="emulator", daemon=True)
        self._thread.start()
        started.result()

    def stop(self) -> None:
        self._stopping.set_result(None)
        self._thread.join()

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except ConnectionAbortedError:
            # ASGI has no message for hanging up in the middle of a response.
            for connection in self._uvicorn.server_state.connections:
                if connection.transport.get_extra_info("peername")[:2] == tuple(scope["client"]):
                    connection.transport.close()
            await receive()

    async def _serve(self, started: Future[None]) -> None:
        # Uvicorn's own `serve` polls for its end, which would add 0.2 s to every test.
        server, state = self._uvicorn, self._uvicorn.server_state
        try:
            server.config.load()
            server.lifespan = server.config.lifespan_class(server.config)
            await server.startup([self._socket])
        except BaseException as error:
            started.set_exception(error)
            return
        started.set_result(None)
        await asyncio.wrap_future(self._stopping)
        for listener in server.servers:
            listener.close()
        while state.connections or state.tasks:
            for connection in list(state.connections):
                connection.transport.abort()
            await asyncio.sleep(0.001)
