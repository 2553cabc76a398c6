"""Testing an agent with no key: a script plays the model, and the emulator holds requests to the API's rules.

pytest test_my_agent.py
"""

from warmloop import Agent, tool
from warmloop.testing import Emulator, Fail, Say, Script, Use


def test_a_large_refund_waits_for_approval_and_survives_an_outage() -> None:
    refunded = []

    @tool(needs_approval=lambda arguments: arguments["amount"] > 100)
    def refund(order: int, amount: float) -> str:
        """Refund an order."""
        refunded.append((order, amount))
        return "Refunded."

    script: Script = [Use("refund", {"order": 1182, "amount": 250}), Fail(529, retry_after=0), Say("It's on its way.")]
    with Emulator(script) as api:
        agent = Agent(tools=[refund], client=api.client())

        stopped = agent.run_sync("Refund order 1182.")
        assert stopped.status == "approval_required"
        assert not refunded

        result = agent.run_sync(conversation=stopped.conversation, approvals={stopped.pending[0].id: True})

    assert result.text == "It's on its way."
    assert refunded == [(1182, 250)]
    api.assert_healthy()
