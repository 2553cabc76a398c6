"""The package works when installed as users install it, away from this checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from warmloop.testing import Fail, Say

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.integration

USES = {
    "ag-ui": "from warmloop.ag_ui import AgUi",
    "code": "from warmloop.tools.sandbox import Sandbox; Sandbox()",
    "otlp": "from warmloop.telemetry.export import exporting\nwith exporting(): pass",
    "report": "import warmloop, warmloop.telemetry.report as r; r.write_report(warmloop.Conversation(), 'page.html')",
    "semantic": "from warmloop import Catalog; Catalog(semantic=True)",
    "worker": "from warmloop.worker import Worker",
}
ON_AIOHTTP = """
import sys, anthropic, anyio, warmloop

async def main():
    http = anthropic.DefaultAioHttpClient(trust_env=False)
    async with anthropic.AsyncAnthropic(api_key="dummy", base_url=sys.argv[1], http_client=http) as client:
        print((await warmloop.Agent(client=client).run("Go")).text)

anyio.run(main)
"""


def run(*command, cwd=None, check=True):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert not (check and finished.returncode), finished.stderr
    return finished


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture
def use(api, monkeypatch, tmp_path):
    def use_extra(programs, extra):
        # Nothing is traced, so any server of ours will do as the place to export to.
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", api.url)
        return run(programs / "python", "-c", USES[extra], cwd=tmp_path, check=False).stderr

    return use_extra


def install(folder, *requirements):
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-compile", *requirements)
    return folder / "env/bin"


def test_the_wheel_runs_the_demo_and_names_each_missing_extra(wheel, tmp_path, use):
    programs = install(tmp_path, wheel)
    assert "Refunded" in run(programs / "warmloop", "demo", cwd=tmp_path).stdout
    assert list(tmp_path.glob("env/lib/*/site-packages/warmloop/py.typed"))
    for extra in USES:
        assert f'pip install ".[{extra}]"' in use(programs, extra)


def test_the_aiohttp_client_that_the_manual_suggests_works(wheel, tmp_path, api):
    programs = install(tmp_path, wheel, "anthropic[aiohttp]")
    api.script = [Fail("drop"), Say("Hello")]
    assert run(programs / "python", "-c", ON_AIOHTTP, api.url, cwd=tmp_path).stdout == "Hello\n"


def test_a_git_url_installs(tmp_path):
    programs = install(tmp_path, f"git+{ROOT.as_uri()}")
    assert "Refunded" in run(programs / "warmloop", "demo", cwd=tmp_path).stdout


@pytest.mark.parametrize("extra", USES)
def test_each_extra_installs_by_itself(wheel, tmp_path, use, extra):
    programs = install(tmp_path, f"{wheel}[{extra}]")
    assert use(programs, extra) == ""
