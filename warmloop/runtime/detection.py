"""Learning what an endpoint does from its responses, never from its name."""

from warmloop.conversation.entries import Delivery, Reply
from warmloop.policies.delivery import Feature
from warmloop.policies.fallback import Inquiry
from warmloop.runtime.run import Run


async def suspects_in_advance(run: Run, wanted: Delivery) -> dict[str, str]:
    """Features to leave out of the next request, with the evidence."""
    version = run.session.model.version
    if version and version < (4, 5):
        return {Feature.DEFERRAL: f"{run.session.model.name} is older than tool search"}
    return {}


async def learn(run: Run, inquiry: Inquiry, reply: Reply) -> None:
    """Take in a reply, which is now in the log, to a request made without the inquiry's suspects."""
    for feature, evidence in inquiry.named.items():
        run.session.knowledge.lose(feature, evidence, run.settings.clock())
