"""The demo's tasks, and the script that plays the model. Each step takes its values from the result before it."""

import json
import re

from warmloop.testing import Say, Step, Turn, Use

SYSTEM = "You run customer support for an online shop. Act on requests yourself, then say briefly what you did."
TASK = "Refund order 1182 in full, as it arrived broken, and tell #billing."
LATER_TASKS = {
    "then a different task": "Open a ticket for order 1207, as it is late, and tell #support.",
    "then another refund": "Refund order 1207 in full, as it arrived broken, and tell #billing.",
}


def model(turn: Turn) -> Step:
    order, channel = re.findall(r"\d+|#\w+", turn.prompt)
    if not turn.results:
        return Use("mcp__shop__get_order", {"id": int(order)}, query="fetch an order by id")
    match json.loads(turn.results[0].text):
        case {"status": "paid", "amount": amount} if turn.prompt.startswith("Refund"):
            refund = {"order": int(order), "amount": amount, "reason": "It arrived broken."}
            return Use("mcp__billing__create_refund", refund, query="create a refund")
        case {"status": "paid", "customer": customer}:
            ticket = {"customer": customer, "title": f"Order {order} is late", "status": "open"}
            return Use("mcp__support__create_ticket", ticket, query="create a support ticket")
        case {"channel": _, "text": text}:
            return Say(f"{text}, and told {channel}.")
        case {"amount": amount}:
            news = f"Refunded ${amount:.2f} for order {order}"
        case ticket:
            news = f"Opened ticket {ticket['id']} for order {order}"
    return Use("mcp__chat__create_message", {"channel": channel, "text": news}, query="create a chat message")
