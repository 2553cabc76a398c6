"""Reads the answer to a question that comes in the middle of a run."""

import signal
import sys

import anyio


def is_interactive() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


async def read_answer(prompt: str) -> str | None:
    """Return the line that the user types, or None for Ctrl-D."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.input.typeahead import clear_typeahead
    from prompt_toolkit.output import create_output

    session: PromptSession[str] = PromptSession(output=create_output(sys.stderr), interrupt_exception=InterruptedError)
    # What was typed before the question appeared is no answer to it.
    with session.input.raw_mode():
        while session.input.read_keys():
            pass
    clear_typeahead(session.input)
    try:
        return (await session.prompt_async(prompt, handle_sigint=False)).strip()
    except EOFError:
        return None
    except InterruptedError:
        # The editor takes Ctrl-C as a key, and it should stop the run here as it does anywhere else.
        signal.raise_signal(signal.SIGINT)
        await anyio.sleep_forever()
        raise
