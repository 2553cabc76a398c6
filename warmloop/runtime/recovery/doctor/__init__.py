"""What an endpoint really does, found out with small requests that hold nothing of the application's."""

from dataclasses import dataclass, replace
from typing import Any

from warmloop.conversation.entries import Delivery
from warmloop.conversation.log import Conversation
from warmloop.conversation.usage import Usage
from warmloop.policies.delivery import Feature, possible
from warmloop.runtime.recovery import detection
from warmloop.runtime.recovery.doctor import assumptions, features
from warmloop.runtime.recovery.doctor.checker import Check, Checker
from warmloop.runtime.run import Run
from warmloop.runtime.session import open_session
from warmloop.runtime.settings import Settings
from warmloop.runtime.spending import Spending

__all__ = ["Check", "DoctorReport", "diagnose_endpoint"]

# A run learns of these losses from its own requests, some turns in.
_LEARNED_LATER = {"server_search": Feature.SERVER_SEARCH, "discovery_keeps_cache": Feature.DEFERRAL}


@dataclass(frozen=True, slots=True)
class DoctorReport:
    endpoint: str
    model: str
    """As responses name it."""
    features: list[Check]
    assumptions: list[Check]
    """What warmloop relies on, and the API's documentation doesn't promise."""
    delivery: Delivery
    """What an agent with a large catalog settles on here."""
    why: str | None
    """The evidence, if that is a step down."""
    billed_requests: int
    usage: Usage
    cost: float | None


async def diagnose_endpoint(settings: Settings[Any], timeout: float) -> DoctorReport:
    """Raises `ModelError` if the endpoint won't answer the plainest request. `timeout` is for each request."""
    wanted: Delivery = "reference" if settings.delivery == "auto" else settings.delivery
    async with open_session(replace(settings, tools=(), code=False, max_cost=None)) as session:
        run = Run(
            session=session, conversation=Conversation(), permissions=settings.permissions, spending=Spending(session)
        )
        checker = Checker(run, timeout)
        await checker.begin()
        await detection.check_deferral(run, wanted)
        checks = [await checker.perform(check) for check in features.CHECKS]
        assumed = [await checker.perform(check) for check in assumptions.CHECKS]
    failed = (check for check in (*checks, *assumed) if check.holds is False and check.name in _LEARNED_LATER)
    lost = {_LEARNED_LATER[check.name]: check.detail for check in failed} | run.lost
    delivery = possible(wanted, lost)
    why = None if delivery == wanted else lost.get(Feature.DEFERRAL) or lost[Feature.SERVER_SEARCH]
    requests, total = len(run.conversation.entries), run.spending.total
    return DoctorReport(
        session.endpoint.public_url,
        session.model.name,
        checks,
        assumed,
        delivery,
        why,
        requests,
        total.usage,
        total.cost,
    )
