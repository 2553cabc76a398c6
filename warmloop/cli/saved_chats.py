"""The chats that are kept by default: a file each, in a private folder for each working directory."""

import uuid
from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from pathlib import Path

from prompt_toolkit import PromptSession

from warmloop.cli.terminal import one_line, say
from warmloop.conversation.blocks import text_of
from warmloop.conversation.encoding import digest
from warmloop.conversation.errors import ConfigError, ConversationError
from warmloop.runtime.store import FileStore
from warmloop.tools.cache import data_dir

_LISTED = 20
_TITLE_LENGTH = 70


def _folder() -> Path:
    """By working directory, since that is where a chat's servers and files are."""
    return data_dir() / "chats" / digest(str(Path.cwd()))


def new_chat() -> Path | None:
    """The file for a new chat, which appears with its first message."""
    try:
        for folder in (_folder().parent, _folder()):
            folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        say(f"warning: this chat isn't saved, as {_folder()} can't be written: {error.strerror}", "yellow")
        return None
    return _folder() / f"{uuid.uuid4().hex}.jsonl"


def _newest_first() -> list[Path]:
    if files := sorted(_folder().glob("*.jsonl"), key=lambda file: file.stat().st_mtime_ns, reverse=True):
        return files
    raise ConfigError("no chat has been saved in this directory")


def latest_chat() -> Path:
    return _newest_first()[0]


async def pick_chat() -> Path:
    if not (chats := dict(enumerate(islice(_titled(_newest_first()), _LISTED), 1))):
        raise ConfigError("no chat of this directory has a message to go on from")
    for number, (file, title) in chats.items():
        print(f"{number:>3}  {datetime.fromtimestamp(file.stat().st_mtime):%Y-%m-%d %H:%M}  {title}")
    choices = {str(number): file for number, (file, _) in chats.items()}
    session: PromptSession[str] = PromptSession("Resume which? [1] ", interrupt_exception=EOFError)
    try:
        while (answer := (await session.prompt_async()).strip() or "1") not in choices:
            say(f"Give a number from 1 to {len(choices)}.", "yellow")
    except EOFError:
        raise ConfigError("no chat was chosen") from None
    return choices[answer]


def _titled(files: list[Path]) -> Iterator[tuple[Path, str]]:
    for file in files:
        try:
            messages = FileStore(file).load().messages()
        except ConversationError as error:
            say(f"warning: {error}", "yellow")
        else:
            yield from ((file, one_line(text_of(first["content"]))[:_TITLE_LENGTH]) for first in messages[:1])
