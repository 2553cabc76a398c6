"""`warmloop serve`: a worker as a process. Once it has started, all that it prints is JSON, one record to a line."""

import gc
import logging
import signal
from dataclasses import replace
from typing import Annotated, Any

import anyio
from cyclopts import Parameter

from warmloop.cli.options import AgentFlags, build_agent, load
from warmloop.cli.signals import cancelled_by
from warmloop.cli.startup import importing
from warmloop.conversation.errors import ConfigError


async def serve(
    target: Annotated[str | None, Parameter(name="MODULE:NAME")] = None,
    /,
    *,
    database: Annotated[str | None, Parameter(env_var="WARMLOOP_DATABASE_URL", metavar="URL")] = None,
    host: str = "127.0.0.1",
    port: int = 8700,
    concurrency: int | None = None,
    max_queued: int | None = None,
    max_body_bytes: int | None = None,
    drain_seconds: float | None = None,
    flags: AgentFlags = AgentFlags(),
) -> None:
    """Serve durable runs over HTTP.

    Args:
        target: An Agent of your own, or a Worker.
        database: `sqlite:///FILE`, or `postgresql://...` for many workers. By default, warmloop.db here.
        host: The address to listen on.
        port: The port to listen on, or 0 for any that is free.
        concurrency: The most runs at once on each worker. By default, 100.
        max_queued: Refuse a principal's messages while this many of its runs wait. By default, 10,000.
        max_body_bytes: Refuse larger requests. By default, 8 MiB.
        drain_seconds: How long runs get to end after SIGTERM, before they are left to others. By default, 20.
    """
    with importing():
        from warmloop.telemetry.logs import get_logger
        from warmloop.worker.server import serving
        from warmloop.worker.service import Worker

    if target and flags.agent:
        raise ConfigError("name the agent once: as MODULE:NAME or with --agent")
    if not isinstance(worker := target and load(target), Worker):
        worker = Worker(build_agent(replace(flags, agent=target or flags.agent)))
    elif flags != AgentFlags():
        raise ConfigError(f"{target} is a Worker, so flags can't change its agent")
    given: dict[str, Any] = {
        "database": database,
        "concurrency": concurrency,
        "max_queued": max_queued,
        "max_body_bytes": max_body_bytes,
        "drain_seconds": drain_seconds,
    }
    for name, value in given.items():
        if value is not None:
            setattr(worker, name, value)  # on the worker itself, which its hooks may refer to

    _log_as_json()
    async with serving(worker, host, port) as url:
        _collect_less_often()
        with cancelled_by(signal.SIGTERM, signal.SIGINT):
            get_logger(__name__).info("Serving.", url=url, token_file=worker.token_file and str(worker.token_file))
            await anyio.sleep_forever()


def _collect_less_often() -> None:
    """What start-up made lasts, and by default the collector runs several times in each run, before its objects die."""
    gc.freeze()
    gc.set_threshold(5000, 5, 2)  # full collections come about as often as by default


def _log_as_json() -> None:
    from structlog import processors, stdlib

    handler = logging.StreamHandler()
    handler.setFormatter(
        stdlib.ProcessorFormatter(
            processors=[
                stdlib.ExtraAdder(),
                stdlib.add_log_level,
                stdlib.add_logger_name,
                processors.TimeStamper("iso"),
                processors.format_exc_info,
                stdlib.ProcessorFormatter.remove_processors_meta,
                processors.JSONRenderer(),
            ]
        )
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    own = logging.getLogger("warmloop")
    own.handlers.clear()
    own.setLevel(logging.INFO)
