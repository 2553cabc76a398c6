"""A server's process and all that it starts end with its connection, or with us, however we end.

The SDK's own transport spares the children of a server that exits in good time, can be interrupted
by asyncio's cancellation, buffers a line without limit, and logs a traceback for each stray one.
"""

import math
import os
import signal
import subprocess
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, Process
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

from warmloop.tools.mcp.channel import MAX_MESSAGE_BYTES, Channel, Outgoing
from warmloop.tools.mcp.server import McpServer, ServerError

GRACE_SECONDS = 1.0
STDERR_BYTES = 16 * 1024

_PIPE_CLOSED = (anyio.EndOfStream, anyio.IncompleteRead, anyio.BrokenResourceError, anyio.ClosedResourceError)
# The read returns when our end of the pipe closes, which the kernel does even after SIGKILL.
_WATCHDOG = 'read _; sleep 1; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'


@asynccontextmanager
async def stdio_transport(server: McpServer, channel: Channel) -> AsyncIterator[Outgoing]:
    """Run the server's command, and carry messages over its pipes."""
    # Unbounded, or cancelling a call would wait on a server that has stopped reading.
    outgoing, to_write = anyio.create_memory_object_stream[SessionMessage](math.inf)
    async with anyio.create_task_group() as pipes, AsyncExitStack() as stack:
        stack.enter_context(outgoing)
        stack.enter_context(to_write)
        stack.callback(pipes.cancel_scope.cancel)
        with anyio.CancelScope(shield=True):
            process = await _spawn(server)
            # Without a shell there is no watchdog, and a server must notice that its input has closed.
            watchdog = None
            try:
                with suppress(OSError):
                    watchdog = await _watch(process)
            finally:
                stack.push_async_callback(_stop, process, watchdog)
        assert process.stdin
        assert process.stderr
        pipes.start_soon(_write, process.stdin, to_write)
        pipes.start_soon(_read, process, channel)
        pipes.start_soon(_keep_tail, process.stderr, channel)
        pipes.start_soon(_notice_exit, process, channel)
        yield outgoing


async def _spawn(server: McpServer) -> Process:
    assert server.command
    try:
        return await anyio.open_process(
            [server.command, *server.args],
            env=get_default_environment() | dict(server.env),
            cwd=server.cwd,
            start_new_session=True,  # a group of its own, to signal as one, and out of reach of Ctrl-C
        )
    except OSError as error:
        if server.cwd and not await anyio.Path(server.cwd).is_dir():
            raise ServerError(f"its working directory {server.cwd} does not exist") from None
        program, *arguments = server.command.split()
        hint = ' (arguments belong in "args")' if arguments else ""
        raise ServerError(f"can't run {program!r}: {error.strerror}{hint}") from None


async def _watch(process: Process) -> Process:
    return await anyio.open_process(
        ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env={"PATH": os.defpath},
        start_new_session=True,
    )


async def _stop(process: Process, watchdog: Process | None) -> None:
    """Close its input, then send SIGTERM, then SIGKILL. The kill awaits nothing, so no cancellation can skip it."""
    assert process.stdin
    with anyio.CancelScope(shield=True):
        try:
            with anyio.move_on_after(GRACE_SECONDS), suppress(OSError, *_PIPE_CLOSED):
                await process.stdin.aclose()
                await _exit_of(process, poll=0.01)
            _signal_group(process, signal.SIGTERM)
            with anyio.move_on_after(GRACE_SECONDS):
                while _signal_group(process, 0):  # noqa: ASYNC110 (a group's end has no event)
                    await anyio.sleep(0.01)
        finally:
            children = [child for child in (process, watchdog) if child]
            for child in children:
                _signal_group(child, signal.SIGKILL)
            for child in children:
                with anyio.move_on_after(GRACE_SECONDS), suppress(OSError, *_PIPE_CLOSED):
                    await child.aclose()


def _signal_group(leader: Process, number: int) -> bool:
    try:
        os.killpg(leader.pid, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True


async def _exit_of(process: Process, *, poll: float) -> None:
    # `process.wait()` also waits for the pipes, which a grandchild may hold open.
    while process.returncode is None:  # noqa: ASYNC110
        await anyio.sleep(poll)


async def _notice_exit(process: Process, channel: Channel) -> None:
    """The output stays open if a child of the server shares it."""
    await _exit_of(process, poll=0.5)
    await anyio.sleep(0.1)  # its last output may still be in the pipes
    channel.close(_exit_reason(process))


def _exit_reason(process: Process) -> str:
    code = process.returncode
    if code is None:
        return "it closed its output"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with code {code}"


async def _write(stdin: ByteSendStream, messages: AsyncIterable[SessionMessage]) -> None:
    with suppress(OSError, *_PIPE_CLOSED):
        async for sent in messages:
            await stdin.send(sent.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")


async def _read(process: Process, channel: Channel) -> None:
    assert process.stdout
    lines = BufferedByteReceiveStream(process.stdout)
    with suppress(*_PIPE_CLOSED):
        while True:
            try:
                line = await lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
            except anyio.DelimiterNotFound:
                channel.close(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
                return
            await anyio.lowlevel.checkpoint()  # a flood of lines must not starve other tasks
            await channel.deliver(line.decode("utf-8-sig", errors="replace"))
    with anyio.move_on_after(GRACE_SECONDS):
        await _exit_of(process, poll=0.01)
    channel.close(_exit_reason(process))


async def _keep_tail(stderr: ByteReceiveStream, channel: Channel) -> None:
    with suppress(*_PIPE_CLOSED):
        async for chunk in stderr:
            channel.stderr = (channel.stderr + chunk)[-STDERR_BYTES:]
