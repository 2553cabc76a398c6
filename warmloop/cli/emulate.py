"""The emulator as a server for any program. Its URL is the only thing on stdout, and appears once it is listening."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import cast

import anyio

from warmloop.cli.options import load
from warmloop.cli.terminal import say
from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.legible import dollars
from warmloop.testing import Clock, Emulator, Fault, Script, Step
from warmloop.testing.script.default import default_script


async def serve(
    script: str | None, host: str, port: int, *, thinking: bool, faults: Sequence[str], aliases: Sequence[str]
) -> None:
    api = Emulator(
        _script(script) if script else default_script,
        thinking=thinking,
        faults=map(_fault, faults),
        aliases=dict(map(_alias, aliases)),
        clock=Clock(realtime=True),
        host=host,
        port=port,
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(api)
        except OSError as error:
            raise ConfigError(f"can't listen on {host}, port {port}: {error.strerror}") from error
        print(api.url, flush=True)
        say("The model is scripted and the tokens are emulated. Ctrl-C stops it. To use it:")
        say(f"  export ANTHROPIC_BASE_URL={api.url} ANTHROPIC_API_KEY=emulator")
        try:
            await anyio.sleep_forever()
        finally:
            refused = sum(request.refused for request in api.requests)
            say(f"Requests: {len(api.requests):,}. Refused: {refused:,}. Emulated cost: {dollars(api.cost)}.")


def _script(reference: str) -> Script:
    script = load(reference)
    if callable(script) or (isinstance(script, list | tuple) and all(isinstance(step, Step) for step in script)):
        return cast(Script, script)
    raise ConfigError(f"{reference} must be a list of steps, or a function from a Turn to a step")


def _fault(name: str) -> Fault:
    try:
        return Fault[name.upper().replace("-", "_")]
    except KeyError:
        known = ", ".join(fault.name.lower() for fault in Fault)
        raise ConfigError(f"there is no fault named {name!r}; choose from {known}") from None


def _alias(given: str) -> tuple[str, str]:
    name, _, model = given.partition("=")
    if not (name and model):
        raise ConfigError(f"--alias takes NAME=MODEL, as in claude-prod=claude-opus-5, not {given!r}")
    return name, model
