"""`warmloop doctor` against endpoints whose behaviour is known."""

import json

import pytest

from warmloop.cli import main
from warmloop.testing import Fault, Say


@pytest.fixture
def doctor(api, monkeypatch, capsys):
    def run(*arguments, code=0):
        assert main(["doctor", *arguments]) == code
        # It sends an invalid schema on purpose, and nothing else that the API refuses.
        refused = [request.error for request in api.requests if request.refused]
        assert code or all("JSON schema is invalid" in error for error in refused)
        api.expect = {"refusals": len(refused) + sum(request.refused for request in api.token_counts)}
        return capsys.readouterr()

    api.script = lambda turn: Say("10")
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
    return run


def having(report, holds):
    return {check["name"] for check in report["features"] + report["assumptions"] if check["holds"] is holds}


@pytest.mark.parametrize("model", ["claude-sonnet-5-6", "claude-haiku-4-5"])
def test_a_sound_endpoint_passes_every_check_and_the_cost_is_its_bill(api, doctor, model):
    report = json.loads(doctor("--json", "--model", model).out)

    assert having(report, False) == having(report, None) == set()
    assert (report["model"], report["delivery"], report["why"]) == (model, "reference", None)
    assert report["cost"] == pytest.approx(api.cost)
    assert report["billed_requests"] == sum(request.status == 200 for request in api.requests)


@pytest.mark.parametrize(
    ("fault", "failing", "delivery"),
    [
        (Fault.REJECT_DEFERRAL, {"deferral", "references", "server_search"}, "dispatch"),
        (Fault.SILENT_STRIP, {"deferral", "references", "server_search"}, "dispatch"),
        (Fault.SILENT_BLANK, {"references"}, "dispatch"),
        (Fault.LATE_REJECT, {"references"}, "dispatch"),
        (Fault.EMULATED_DEFERRAL, {"discovery_keeps_cache"}, "dispatch"),
        (Fault.DEMOTE_SERVER_SEARCH, {"server_search"}, "reference"),
        (Fault.REJECT_STRUCTURED_OUTPUT, {"strict_tools", "structured_output"}, "reference"),
        (Fault.DROP_LONG_TTL, {"one_hour_ttl"}, "reference"),
        (Fault.DROP_CACHE_MARKERS, {"cache_reads", "one_hour_ttl"}, "reference"),
        (Fault.NO_CACHE_USAGE, {"usage_fields"}, "reference"),
        (Fault.DOUBLE_USAGE, {"usage_fields"}, "reference"),
        (Fault.ZERO_USAGE, {"usage_fields"}, "dispatch"),
        (Fault.SPREAD_BACKENDS, set(), "reference"),
    ],
)
def test_a_fault_fails_its_own_checks_and_no_others(api, doctor, fault, failing, delivery):
    api.faults = {fault}
    report = json.loads(doctor("--json").out)

    assert (having(report, False), report["delivery"]) == (failing, delivery)
    assert (report["cost"] is None) == ("usage_fields" in failing)


def test_a_cache_minimum_that_is_higher_than_assumed_is_refuted(api, doctor):
    api.aliases = {"claude-prod": "claude-sonnet-5"}
    report = json.loads(doctor("--json", "--model", "claude-prod", "--real-model", "claude-sonnet-5-6").out)

    assert having(report, False) == {"cache_minimum"}


def test_the_table_shows_evidence_as_text_and_no_password(api, doctor, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", api.url.replace("//", "//user:hunter2@"))
    monkeypatch.setenv("COLUMNS", "200")
    api.faults = {Fault.REJECT_DEFERRAL_ROUTER}
    table = doctor().out

    rows = {cells[1].strip(): cells[2].strip() for line in table.splitlines() if len(cells := line.split("│")) > 2}
    assert (rows["deferral"], rows["cache_reads"], rows["delivery"]) == ("no", "yes", "dispatch")
    assert rows["cost of this check"] == f"${api.cost:.4f}"
    assert "tools[]" in table
    assert "hunter2" not in table


def test_an_endpoint_that_refuses_everything_is_an_error(doctor):
    output = doctor("--model", "no-such-model", code=1)

    assert (output.out, output.err.strip()) == ("", "error: the endpoint answered 404: model: no-such-model")
