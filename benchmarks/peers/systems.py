"""The systems under test. A peer runs only in an environment that holds exactly its pins."""

import subprocess
import sys
import venv
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

HERE = Path(__file__).parent
ENVIRONMENTS = HERE.parent.parent / ".integration" / "peers"


@dataclass(frozen=True)
class System:
    title: str
    driver: str
    pins: str | None = None
    """The name of a file in `pins`. Without one, it runs in this environment."""
    options: dict[str, Any] = field(default_factory=dict)

    def with_options(self, **options: Any) -> Self:
        return replace(self, options=self.options | options)

    @property
    def is_ours(self) -> bool:
        return self.driver == "warmloop_agent"

    @property
    def is_peer(self) -> bool:
        return self.pins is not None

    @property
    def python(self) -> Path:
        return ENVIRONMENTS / self.pins / "bin" / "python" if self.pins else Path(sys.executable)

    def install(self) -> None:
        if not self.pins:
            return
        pins, installed = HERE / "pins" / f"{self.pins}.txt", ENVIRONMENTS / self.pins / "pins.txt"
        if installed.exists() and installed.read_text() == pins.read_text():
            return
        print(f"Installing {self.pins} in {installed.parent}", file=sys.stderr)
        venv.create(installed.parent, clear=True, symlinks=True, with_pip=True)
        pip = [self.python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--no-deps"]
        subprocess.run([*pip, "--requirement", pins], check=True, stdout=sys.stderr)
        installed.write_text(pins.read_text())

    def versions(self) -> list[str]:
        if not self.pins:
            return [f"{name} {version(name)}" for name in ("warmloop", "anthropic")]
        lines = (HERE / "pins" / f"{self.pins}.txt").read_text().replace("_", "-").splitlines()
        named = ("anthropic", "pydantic-ai", "langchain==", "langchain-anthropic", "langchain-core", "langgraph==")
        return [line.replace("==", " ") for line in lines if line.startswith(named)]


EVERYTHING = System("Everything loaded", "sdk_runner", options={"load": "all"})
FLOOR = System("Floor", "sdk_runner", options={"load": "needed"})
SYSTEMS = {
    "warmloop": System("warmloop", "warmloop_agent"),
    "sdk": System("SDK tool runner", "sdk_runner", "sdk"),
    "sdk-unthreaded": System("SDK tool runner, no thread", "sdk_runner", "sdk", {"thread": False}),
    "pydantic-ai": System("pydantic-ai", "pydantic_agent", "pydantic-ai"),
    "pydantic-ai-threaded": System("pydantic-ai, with a thread", "pydantic_agent", "pydantic-ai", {"thread": True}),
    "langchain-dispatch": System("LangChain `dispatch`", "langchain_agent", "langchain", {"loading": "dispatch"}),
    "langchain-native": System("LangChain `native`", "langchain_agent", "langchain", {"loading": "native"}),
    "everything": EVERYTHING,
}
