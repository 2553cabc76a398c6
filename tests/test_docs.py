"""The manual's Python examples run, each page's in order, and its links lead somewhere."""

import ast
import inspect
import json
import re
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import warmloop
from warmloop.testing import Say

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Those that open with a file's name are whole programs, which test_tutorial.py runs."""
    return re.findall(r"^```python\n(?!# \w+\.py\n)(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def the_readers_own(tmp_path):
    """What the examples take for granted."""

    async def list_orders(page):
        return [{"id": page, "late": True}]

    async def call_tool(name, arguments):
        return None

    return {
        **{name: getattr(warmloop, name) for name in warmloop.__all__},
        **dict.fromkeys(["ID", "SECRET", "TOKEN", "service_user", "conversation_id"], "dummy"),
        "__name__": "__main__",
        "agent": warmloop.Agent(),
        "conversation": warmloop.Conversation(),
        "lines_in_order": [],
        "Shop": object,
        "list_orders": list_orders,
        "call_tool": call_tool,
        "DATABASE_URL": f"sqlite:///{tmp_path}/worker.db",
    }


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
async def test_examples_run(page, api, monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    monkeypatch.chdir(tmp_path)
    servers = {"time": {"command": sys.executable, "args": ["-m", "mcp_server_time"]}}
    (tmp_path / ".mcp.json").write_text(json.dumps({"mcpServers": servers}))
    api.script = lambda turn: Say('{"urgent": true}')
    api.expect = {"rewrites": 1} if page.name == "chat.md" else {}  # its edit

    names = the_readers_own(tmp_path)
    for example in examples(page):
        outcome = eval(compile(example, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
        if inspect.isawaitable(outcome):
            await outcome
    for name, test in names.items():
        if name.startswith("test_"):
            await test()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path


def test_the_reference_names_every_setting_and_export():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*(field.name for field in fields(warmloop.Agent)), *warmloop.__all__]
    assert [name for name in names if f"`{name}`" not in reference] == []


def test_the_contributing_page_names_only_files_that_exist():
    files = [path.as_posix() for path in (ROOT / "warmloop").rglob("*.py")]
    named = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs" / "contributing.md").read_text(encoding="utf-8"))
    assert len(named) > 20
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
