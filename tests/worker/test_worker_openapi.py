"""Generated requests, valid and not, against the worker's own description of its API."""

import sys
from pathlib import Path

import anyio
import pytest
from worker_kit import TOKEN

from warmloop.testing import Say

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance,ignored_auth"


@pytest.mark.integration
async def test_schemathesis_finds_no_fault(spawn, api, tmp_path):
    api.script = lambda turn: Say("Hello.")
    worker = await spawn().ready()
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{worker.url}/openapi.json", "--url", worker.url]
    options = ["--header", f"Authorization: Bearer {TOKEN}", "--checks", CHECKS, "--max-examples", "25", "--seed", "1"]
    done = await anyio.run_process([*command, *options], cwd=tmp_path, check=False)

    assert done.returncode == 0, done.stdout.decode()
    assert api.requests, "no generated message was accepted"
    assert '"level": "error"' not in worker.log
