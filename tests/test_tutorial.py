"""The tutorial and the README's first commands, typed into one shell as a reader would type them."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PORTS = {"emulate": "8787", "serve": "8700"}

pytestmark = pytest.mark.skipif(not (shutil.which("bash") and shutil.which("curl")), reason="needs bash and curl")


def steps(page):
    """Each command with the lines shown after it. A Python block that opens with a file's name is saved there."""
    for kind, block in re.findall(r"^```(python|console)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if kind == "console":
            for command, *shown in map(str.splitlines, re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]):
                yield command, shown
        elif name := re.match(r"# (\w+\.py)\n", block):
            yield f"cat > {name[1]} <<'FILE'\n{block}FILE", []


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def typed(command, ports):
    """A server gets a port of the test's own, and the reader waits until it is up."""
    if server := re.fullmatch(r"(warmloop (\w+).*) &", command):
        port = ports[server[2]]
        ready = f"curl -so /dev/null http://127.0.0.1:{port}/healthz"
        return f"{server[1]} --port {port} &\nuntil {ready}; do kill -0 $!; sleep 0.1; done"
    return command


@pytest.mark.parametrize("name", ["docs/tutorial.md", "README.md"])
def test_each_command_prints_what_the_page_shows(name, tmp_path):
    page, ports = (ROOT / name).read_text(), {command: free_port() for command in PORTS}
    for command, usual in PORTS.items():
        page = page.replace(f"127.0.0.1:{usual}", f"127.0.0.1:{ports[command]}")
    commands, shown = zip(*steps(page), strict=True)
    script = "set -e\n" + "".join(f"echo; echo '<step>'\n{typed(command, ports)}\n" for command in commands)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    with (tmp_path / "terminal").open("a") as terminal:
        streams = {"stdin": subprocess.DEVNULL, "stdout": terminal, "stderr": terminal}
        shell = subprocess.Popen(["bash", "-c", script], cwd=tmp_path, env=environment, process_group=0, **streams)
        try:
            shell.wait()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    printed = (tmp_path / "terminal").read_text()

    assert shell.returncode == 0, printed
    assert any(shown)
    outputs = printed.split("<step>\n")[1:]
    for index, (command, expected) in enumerate(zip(commands, shown, strict=True)):
        # A server may print its line just after it begins to answer.
        output = "".join(outputs[index:]) if command.endswith("&") else outputs[index]
        lines = iter(output.splitlines())
        for line in expected:
            pattern = ".*".join(re.escape(part.rstrip()) for part in line.split("..."))
            assert any(re.fullmatch(pattern, each) for each in lines), f"$ {command}\n{output}\nlacks: {line}"
