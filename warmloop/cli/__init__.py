"""The command line. A command is imported only when it is called, and a fault ends in one line, not a traceback."""

import inspect
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from warmloop.cli.exits import Exit, killed_by
from warmloop.cli.signals import run_until_stopped
from warmloop.cli.terminal import WarningHandler, say_error
from warmloop.conversation.errors import ConfigError, WarmloopError

_COMMANDS = {
    "demo": ("commands:demo", "See what tool search and a stable prefix save. Needs no key."),
    "run": ("commands:run", "Run one task, and print the answer."),
    "chat": ("commands:chat", "Talk with an agent."),
    "tools": ("tools:app", "List, search and check an agent's tools."),
    "doctor": ("doctor:doctor", "Find out what an endpoint supports."),
    "report": ("report:report", "Show where a conversation's tokens went."),
    "serve": ("serve:serve", "Serve durable runs over HTTP."),
    "mcp": ("mcp:mcp", "Put many MCP servers behind one that searches them."),
    "login": ("login:login", "Log in to a remote MCP server, in a browser."),
    "logout": ("login:logout", "Revoke and delete the tokens for an MCP server."),
    "emulate": ("commands:emulate", "Serve an emulator of the Messages API."),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code. An async command is cancelled by SIGINT, SIGTERM and SIGHUP."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a supervisor may have closed it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an answer may have characters that the locale lacks
    logger, warnings = logging.getLogger("warmloop"), WarningHandler()
    logger.addHandler(warnings)
    try:
        code = _dispatch(arguments)
        sys.stdout.flush()
    except (CycloptsError, WarmloopError) as error:
        say_error(error)
        return Exit.BAD_INPUT if isinstance(error, CycloptsError | ConfigError) else Exit.FAULT
    except KeyboardInterrupt:
        return killed_by(signal.SIGINT)
    except OSError as error:
        try:
            sys.stdout.flush()
        except OSError:  # Python would complain again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # as under `| head`
            say_error(error)
        return Exit.FAULT
    finally:
        logger.removeHandler(warnings)
    return code


def _dispatch(arguments: Sequence[str] | None) -> int:
    app = _app()
    command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
    if command in (app.help_print, app.version_print):
        command(*bound.args, **bound.kwargs)
        return Exit.OK

    from warmloop.telemetry.export import exporting

    with exporting():
        code = command(*bound.args, **bound.kwargs)
        return (run_until_stopped(code) if inspect.isawaitable(code) else code) or Exit.OK


def _app() -> App:
    app = App(
        name="warmloop",
        help="Claude agents with thousands of tools, behind a small prefix that stays cached.",
        default_parameter=Parameter(negative=()),
    )
    for order, (name, (target, summary)) in enumerate(_COMMANDS.items()):
        app.command(f"warmloop.cli.{target}", name=name, help=summary, sort_key=order)
    return app
