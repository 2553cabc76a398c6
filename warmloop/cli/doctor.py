"""`warmloop doctor`. It exits with 0 whenever the endpoint answers: a missing feature is a finding, not a fault."""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter
from rich.table import Column, Table

from warmloop.cli.options import AgentFlags, Reference, build_agent
from warmloop.cli.startup import importing
from warmloop.cli.terminal import console, one_line, plain
from warmloop.conversation.errors import ConfigError
from warmloop.telemetry.legible import dollars

if TYPE_CHECKING:
    from warmloop.runtime.recovery.doctor import DoctorReport

_STYLES = {True: "green", False: "yellow", None: "dim"}


async def doctor(
    *,
    model: str | None = None,
    real_model: str | None = None,
    agent: Reference = None,
    timeout: float = 60.0,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
) -> None:
    """Find out what an endpoint supports. This sends some thirty small requests, which are billed.

    Args:
        model: A model's id, or your gateway's name for it.
        real_model: The model behind an alias or a deployment name.
        agent: An Agent of your own, whose client, model and headers are used.
        timeout: Seconds to wait for each answer.
        as_json: Print one JSON object.
    """
    with importing():
        from warmloop.runtime.recovery.doctor import diagnose_endpoint

    if not timeout > 0:
        raise ConfigError(f"--timeout must be above zero, not {timeout:g}")
    report = await diagnose_endpoint(build_agent(AgentFlags(agent=agent, model=model, real_model=real_model)), timeout)
    if as_json:
        print(json.dumps(asdict(report)))
    else:
        console().print(_table(report))


def _table(report: DoctorReport) -> Table:
    columns = Column("check", no_wrap=True), Column("result", no_wrap=True), Column("evidence", overflow="fold")
    table = Table(*columns, title=plain(one_line(f"{report.model} at {report.endpoint}")), title_justify="left")
    for checks, yes, no in ((report.features, "yes", "no"), (report.assumptions, "confirmed", "refuted")):
        for check in checks:
            word = {True: yes, False: no, None: "unknown"}[check.holds]
            table.add_row(check.name, plain(word, _STYLES[check.holds]), plain(one_line(check.detail)))
        table.add_section()
    table.add_row("delivery", plain(report.delivery, "bold"), plain(one_line(report.why or "")))
    tokens = report.usage.total_input_tokens
    table.add_row(
        "cost of this check",
        dollars(report.cost),
        f"{report.billed_requests} billed requests" + ("" if tokens is None else f", {tokens:,} input tokens"),
    )
    return table
