"""A conversation at the keyboard. Neither Ctrl-C nor a fault ends it: they end only the turn."""

import signal
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import anyio
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.shortcuts import CompleteStyle

from warmloop.cli.approvals import with_terminal_prompts
from warmloop.cli.display import Display, noting_what_is_kept, spending
from warmloop.cli.options import AgentFlags, build_agent
from warmloop.cli.saved_chats import latest_chat, new_chat, pick_chat
from warmloop.cli.signals import cancelled_by
from warmloop.cli.terminal import clean, one_line, say, say_error
from warmloop.conversation.blocks import text_of
from warmloop.conversation.errors import ConfigError, WarmloopError
from warmloop.conversation.log import Conversation
from warmloop.conversation.undo import without_last_prompt
from warmloop.runtime.agent import Agent
from warmloop.runtime.inputs.options import RunOptions
from warmloop.runtime.store import FileStore
from warmloop.tools.cache import cache_dir, with_home

_LISTED_TOOLS = 40
_HELP = """\
/context      what fills the window, and what deferral keeps out
/tools TEXT   loaded and searchable tools, or those with TEXT in their names
/compact      replace the older turns with a summary
/cost         tokens and cost so far
/continue     go on with a turn that was stopped
/undo         take back your last message and its answer
/save FILE    keep the conversation in a file from here on
/exit         leave, as Ctrl-D does
Ctrl-C stops a turn. Alt-Enter starts a new line."""


async def run_chat(flags: AgentFlags, file: Path | None, *, latest: bool, pick: bool, saves: bool) -> None:
    if bool(file) + latest + pick > 1:
        raise ConfigError("give only one of --conversation, --continue and --resume")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ConfigError("chat needs a terminal; in a script, use: warmloop run --conversation FILE")
    agent = with_terminal_prompts(build_agent(flags))
    file = latest_chat() if latest else await pick_chat() if pick else file or (new_chat() if saves else None)
    store = FileStore(file) if file else None
    chat = _Chat(agent, store.load() if store else Conversation(), store if saves else None)
    editor = _editor([*chat.commands, "/exit"], _history() if saves else InMemoryHistory())
    async with chat.agent:
        chat.greet()
        while (line := await _read(editor)) != "/exit":
            with cancelled_by(signal.SIGINT) as interrupts:
                await chat.handle_line(line)
            if interrupts:
                say("Stopped. Say something else, or /continue.", "yellow")


class _Chat:
    def __init__(self, agent: Agent[Any], conversation: Conversation, store: FileStore | None) -> None:
        self.agent, self.conversation, self._store = agent, conversation, store
        self.commands: dict[str, Callable[[str], Awaitable[None]]] = {
            "/context": self._context,
            "/tools": self._tools,
            "/compact": self._compact,
            "/cost": self._cost,
            "/continue": lambda _: self._turn(None),
            "/undo": self._undo,
            "/save": self._save,
            "/help": self._help,
        }

    @property
    def options(self) -> RunOptions[Any]:
        return {"store": self._store} if self._store else {}

    def greet(self) -> None:
        state = self.conversation.state
        say(f"{self.agent.model}. /help lists the commands.", "dim")
        if state.pending or state.needs_reply:
            say("Resumed in the middle of a turn: /continue goes on with it.", "yellow")
        elif state.reply:
            say("Resumed. The last answer was:", "dim")
            print(clean(text_of(state.reply.blocks, "")))

    async def handle_line(self, line: str) -> None:
        word, _, rest = line.partition(" ")
        try:
            if word in self.commands:
                await self.commands[word](rest.strip())
            elif word.startswith("/") and word[1:].isalpha():  # a path may begin a prompt
                say(f"There is no command {word}. /help lists them.", "yellow")
            elif line:
                await self._turn(line)
        except (WarmloopError, OSError) as error:
            say_error(error)

    async def _turn(self, prompt: str | None) -> None:
        with Display(streaming=True) as display, noting_what_is_kept(self.conversation, "type /continue"):
            options = self.options | {"on_event": display.show}
            display.print_answer(await self.agent.run(prompt, self.conversation, **options))

    async def _context(self, _: str) -> None:
        view = await self.agent.overview(self.conversation)
        parts = {
            "system prompt": view.system,
            "pinned tools": view.pinned,
            "found tools": view.found,
            "messages": view.messages,
            "free": view.free,
        }
        print(f"About {view.used:,} of {view.window:,} tokens are in use.")
        for name, tokens in parts.items():
            print(f"  {name:14}{tokens:>10,}{tokens / view.window:>8.1%}")
        print(f"Deferral keeps out {len(view.unloaded):,} tools, about {view.deferred:,} tokens.")

    async def _tools(self, text: str) -> None:
        view = await self.agent.overview(self.conversation)
        for title, tools in (("Loaded", view.loaded), ("Searchable", view.unloaded)):
            names = [name for name in tools if text.lower() in name.lower()]
            print(f"{title}: {len(names):,}")
            for name in names[:_LISTED_TOOLS]:
                print(f"  {one_line(name)}")
            if len(names) > _LISTED_TOOLS:
                print(f"  and {len(names) - _LISTED_TOOLS:,} more; /tools TEXT narrows the list")

    async def _compact(self, _: str) -> None:
        before = await self.agent.overview(self.conversation)
        if await self.agent.compact(self.conversation, **self.options):
            after = await self.agent.overview(self.conversation)
            print(f"Compacted from about {before.used:,} tokens to {after.used:,}.")
        else:
            print("Nothing was compacted.")

    async def _cost(self, _: str) -> None:
        print(f"Tokens so far: {spending(self.conversation.usage, self.conversation.cost)}")

    async def _undo(self, _: str) -> None:
        if not self.conversation.state.prompt:
            print("There is nothing to undo.")
            return
        fork = without_last_prompt(self.conversation)
        if self._store:
            await self._store.replace(fork)
        self.conversation = fork
        print("Took back your last message and its answer. What tools did stays done.")

    async def _save(self, name: str) -> None:
        path = anyio.Path(with_home(name))
        if not name or await path.exists():
            raise ConfigError("/save needs the name of a file that doesn't exist yet")
        store = FileStore(path)
        try:
            await store.save(self.conversation)
        except OSError as error:
            raise ConfigError(f"{path} can't be written: {error.strerror}") from error
        self._store = store
        print(f"Saving to {one_line(name)}.")

    async def _help(self, _: str) -> None:
        print(_HELP)


def _editor(commands: list[str], history: History) -> PromptSession[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    return PromptSession(
        "> ",
        history=history,
        key_bindings=keys,
        completer=WordCompleter(commands, sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        complete_style=CompleteStyle.READLINE_LIKE,
        interrupt_exception=InterruptedError,
    )


def _history() -> History:
    path = cache_dir() / "chat-history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # prompts are private
    except OSError as error:
        say(f"warning: history isn't kept, as {path} can't be written: {error.strerror}", "yellow")
        return InMemoryHistory()
    return FileHistory(path)


async def _read(editor: PromptSession[str]) -> str:
    try:
        with patch_stdout(raw=True):  # a server's warning then appears above the line being typed
            return (await editor.prompt_async(handle_sigint=False)).strip()
    except InterruptedError:
        return ""
    except EOFError:
        return "/exit"
