"""The manual's recipes for other libraries' tools, and the OpenAPI example, with those libraries."""

import json
import os
import re
import subprocess
import sys
import threading
import venv
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from warmloop.testing import Say, Use

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[1]
INSTALLED = ROOT / ".integration" / "tool-libraries"
LIBRARIES = ["pydantic-ai-slim==2.85.0", "langchain-core==1.9.8", "fastmcp==4.2.12"]
INSTALLING = dict(os.environ)  # as it is before the fixtures take proxies out of it
USER = '''
import datetime, langchain_core.tools, warmloop

def weekday(day: datetime.date) -> str:
    """Name a date's weekday."""
    if day.year < 2000:
        raise pydantic_ai.ModelRetry("Too early")
    return f"{day:%A}"

@langchain_core.tools.tool
def double(number: int) -> int:
    """Double a number."""
    if number < 0:
        raise ToolException("Too low")
    return 2 * number

warmloop.Agent(tools=[from_pydantic_ai(pydantic_ai.Tool(weekday)), from_langchain(double)]).run_sync("Go")
'''


@pytest.fixture
def python(api, tmp_path):
    """Runs a Python that has the libraries beside warmloop, in its child processes too."""
    if not INSTALLED.exists():
        subprocess.run(
            [sys.executable, "-m", "pip", "install", "-q", "--target", INSTALLED, *LIBRARIES],
            check=True,
            env=INSTALLING,
        )
    venv.create(tmp_path / "venv", symlinks=True)
    [packages] = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "paths.pth").write_text("\n".join(map(str, [ROOT, INSTALLED, *sys.path])))

    def run(*arguments, typed=""):
        keys = {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "dummy"}
        command = [tmp_path / "venv" / "bin" / "python", *arguments]
        done = subprocess.run(command, env=os.environ | keys, input=typed, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def results(api):
    blocks = [block for message in api.requests[-1].body["messages"] for block in message["content"]]
    return [each["content"][0].get("text") for each in blocks if each["type"] == "tool_result"]


def test_tools_of_pydantic_ai_and_langchain(api, python):
    recipes = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL | re.MULTILINE)
    days = [Use("weekday", {"day": day}) for day in ("2026-01-01", "1999-01-01")]
    api.script = [*days, *(Use("double", {"number": number}) for number in (21, -1)), Say("Done")]
    python("-c", "\n".join([*recipes, USER]))
    assert results(api) == ["Thursday", "Too early", "42", "Too low"]


def test_an_openapi_document_becomes_searchable_tools(api, python, tmp_path):
    class Orders(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"asked": self.path}).encode())

    by_id = {"parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "integer"}}]}
    methods = {"get": "order", "delete": "cancel_order"}
    operations = {
        method: by_id | {"operationId": name, "responses": {"200": {"description": "Fine"}}}
        for method, name in methods.items()
    }
    document = {"openapi": "3.1.0", "info": {"title": "Shop", "version": "1"}, "paths": {"/orders/{id}": operations}}
    (file := tmp_path / "openapi.json").write_text(json.dumps(document))
    api.script = [Use("mcp__api__read_order", {"id": 7}), Use("mcp__api__write_cancel_order", {"id": 7}), Say("Done")]
    with HTTPServer(("127.0.0.1", 0), Orders) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        printed = python(ROOT / "examples/openapi_tools.py", file, url, "Cancel order 7", typed="n\n")
        server.shutdown()

    assert printed == 'Run mcp__api__write_cancel_order with {"id": 7}? [y/N] Done\n'
    found, read, *_, refused = results(api)
    assert (found, "/orders/7" in read, refused) == (None, True, "The user refused this call.")
