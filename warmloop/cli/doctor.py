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
    from warmloop.runtime.recovery.doctor import Checkup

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
        from warmloop.runtime.recovery.doctor import check_up

    if not timeout > 0:
        raise ConfigError(f"--timeout must be above zero, not {timeout:g}")
    checkup = await check_up(build_agent(AgentFlags(agent=agent, model=model, real_model=real_model)), timeout)
    if as_json:
        print(json.dumps(asdict(checkup)))
    else:
        console().print(_table(checkup))


def _table(checkup: Checkup) -> Table:
    columns = Column("check", no_wrap=True), Column("result", no_wrap=True), Column("evidence", overflow="fold")
    table = Table(*columns, title=plain(one_line(f"{checkup.model} at {checkup.endpoint}")), title_justify="left")
    for checks, yes, no in ((checkup.features, "yes", "no"), (checkup.assumptions, "confirmed", "refuted")):
        for check in checks:
            word = {True: yes, False: no, None: "unknown"}[check.holds]
            table.add_row(check.name, plain(word, _STYLES[check.holds]), plain(one_line(check.detail)))
        table.add_section()
    table.add_row("delivery", plain(checkup.delivery, "bold"), plain(one_line(checkup.why or "")))
    tokens = checkup.usage.total_input_tokens
    table.add_row(
        "cost of this check",
        dollars(checkup.cost),
        f"{checkup.billed_requests} billed requests" + ("" if tokens is None else f", {tokens:,} input tokens"),
    )
    return table
