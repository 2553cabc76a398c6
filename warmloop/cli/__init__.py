"""The command line. A command is imported only when it is called, and a fault ends in one line, not a traceback."""

import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from warmloop.cli.exits import Exit, killed_by
from warmloop.cli.signals import run_until_stopped
from warmloop.cli.terminal import WarningHandler, say
from warmloop.conversation.errors import ConfigError, WarmloopError

_COMMANDS = {
    "demo": ("demo:demo", "See what tool search and a stable prefix save. Needs no key."),
    "run": ("run:run", "Run one task, and print the answer."),
    "chat": ("chat:chat", "Talk with an agent."),
    "tools": ("tools:app", "List, search and check an agent's tools."),
    "doctor": ("doctor:doctor", "Find out what an endpoint supports."),
    "report": ("report:report", "Show where a conversation's tokens went."),
    "serve": ("serve:serve", "Serve durable runs over HTTP."),
    "mcp": ("mcp:mcp", "Put many MCP servers behind one that searches them."),
    "emulate": ("emulate:emulate", "Serve an emulator of the Messages API."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. An async command is cancelled by SIGINT, SIGTERM and SIGHUP."""
    logger, warnings = logging.getLogger("warmloop"), WarningHandler()
    logger.addHandler(warnings)
    try:
        code: int = _app()(arguments, backend=run_until_stopped, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except (CycloptsError, WarmloopError) as error:
        say(f"error: {error}", "red")
        return Exit.BAD_INPUT if isinstance(error, CycloptsError | ConfigError) else Exit.FAULT
    except KeyboardInterrupt:
        return killed_by(signal.SIGINT)
    except BrokenPipeError:
        # As under `| head`. Python would otherwise complain when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return killed_by(signal.SIGPIPE)
    finally:
        logger.removeHandler(warnings)
    return code


def _app() -> App:
    app = App(
        name="warmloop",
        help="Claude agents with thousands of tools, behind a small prefix that stays cached.",
        default_parameter=Parameter(negative=()),
        result_action="return_int_as_exit_code_else_zero",
    )
    for order, (name, (target, summary)) in enumerate(_COMMANDS.items()):
        app.command(f"warmloop.cli.{target}", name=name, help=summary, sort_key=order)
    return app
