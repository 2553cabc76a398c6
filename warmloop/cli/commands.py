"""The arguments and help of `demo`, `run`, `chat` and `emulate`. Each imports its work on use, so help is quick."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from warmloop.cli.options import AgentFlags, File, Reference
from warmloop.cli.signals import run_until_stopped
from warmloop.cli.startup import importing
from warmloop.conversation.errors import ConfigError

CallIds = Annotated[tuple[str, ...], Parameter(metavar="ID", show_default=False)]


def demo(
    *,
    live: bool = False,
    model: str | None = None,
    report: Annotated[Path, Parameter(metavar="FILE")] = Path("warmloop-demo.html"),
) -> int:
    """See what tool search and a stable prefix save. Needs no key.

    Args:
        live: Give the task to a real model, on your own key.
        model: The model whose prices are emulated, or that --live calls.
        report: Where to write an HTML report of the run.
    """
    with importing():
        from warmloop.cli.demo.show import emulated, on_a_real_model

    return run_until_stopped((on_a_real_model if live else emulated)(model, report))


def run(
    prompt: str | None = None,
    /,
    *,
    stdin: bool = False,
    json: bool = False,
    verbose: bool = False,
    conversation: File = None,
    approve: CallIds = (),
    refuse: CallIds = (),
    flags: AgentFlags = AgentFlags(),
) -> int:
    """Run one task, and print the answer.

    Args:
        prompt: The task. Without it, stdin is read.
        stdin: Add stdin to the prompt.
        json: Print the result as one JSON object.
        verbose: Show queries, arguments and the text of failures on stderr, even when it is no terminal.
        conversation: Keep the conversation in this file, and go on from what it holds.
        approve: Let this waiting call of a saved conversation run.
        refuse: Refuse this waiting call of a saved conversation.
    """
    with importing():
        from warmloop.cli.run import read_prompt, run_task

    approvals = dict.fromkeys(approve, True) | dict.fromkeys(refuse, False)
    if approvals and (conversation is None or prompt is not None or stdin):
        raise ConfigError("--approve and --refuse need --conversation FILE, and no prompt")
    text = None if approvals else read_prompt(prompt, add_stdin=stdin, may_resume=conversation is not None)
    return run_until_stopped(run_task(flags, text, conversation, approvals, as_json=json, verbose=verbose))


async def chat(
    *,
    conversation: File = None,
    continue_: Annotated[bool, Parameter(name=["--continue", "-c"], negative=())] = False,
    resume: Annotated[bool, Parameter(negative=())] = False,
    no_save: Annotated[bool, Parameter(negative=())] = False,
    flags: AgentFlags = AgentFlags(),
) -> None:
    """Talk with an agent.

    Args:
        conversation: Keep the conversation in this file, and go on from what it holds.
        continue_: Go on with the latest chat of this directory.
        resume: Choose one of this directory's chats to go on with.
        no_save: Keep nothing on disk: neither the conversation nor the lines that you type.
    """
    with importing():
        from warmloop.cli.chat import run_chat

    await run_chat(flags, conversation, latest=continue_, pick=resume, saves=not no_save)


async def emulate(
    *,
    script: Reference = None,
    host: str = "127.0.0.1",
    port: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))] = 8787,
    thinking: bool = False,
    fault: Annotated[tuple[str, ...], Parameter(metavar="NAME", show_default=False)] = (),
    alias: Annotated[tuple[str, ...], Parameter(metavar="NAME=MODEL", show_default=False)] = (),
) -> None:
    """Serve an emulator of the Messages API.

    Args:
        script: A list of steps or a function that plays the model. By default it finds a tool that fits the
            prompt, and calls it if it only reads. `use TOOL {ARGUMENTS}` calls any tool.
        host: The address to listen on.
        port: The port to listen on, or 0 for a free one.
        thinking: Start each reply with a signed thinking block.
        fault: Misbehave as a gateway does, as in `late_reject`. May be repeated.
        alias: Accept another name for a model. May be repeated.
    """
    from warmloop.cli.emulate import serve

    await serve(script, host, port, thinking=thinking, faults=fault, aliases=alias)
